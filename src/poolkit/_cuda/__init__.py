"""NVIDIA GPUs: the driver, and their schedules."""
