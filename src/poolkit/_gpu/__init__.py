"""NVIDIA GPUs: their schedules, the cost model that chooses tiles, and the driver."""
