"""Point estimates: the verbs, and the drivers that run the solvers' kernels."""
