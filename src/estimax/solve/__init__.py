"""Maximisers, covariances and the verdict: pure kernels on flat, unconstrained vectors."""
