"""Loads and launches kernels through the CUDA driver."""
