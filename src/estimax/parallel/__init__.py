"""Compiled kernels, run in chunks over threads and devices, and checked."""
