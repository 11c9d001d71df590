"""Parameters, priors, and the objective: a model bound to its data."""
