"""Parameters, priors and data, and the objective that they make together."""
