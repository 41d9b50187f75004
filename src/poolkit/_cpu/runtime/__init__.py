"""Runs a CPU's kernels on threads, and asks for large pages."""
