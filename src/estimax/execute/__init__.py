"""Compiling kernels, and running them over chunks, threads, devices and clusters."""
