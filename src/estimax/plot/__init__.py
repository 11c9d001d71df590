"""Figures of results. Each takes `ax=` and returns its axes. They need the `plot` extra."""

from estimax.plot.fitted import batch, fit
from estimax.plot.likelihood import bayes, contour, profile
from estimax.plot.studies import sampling_distribution, study

__all__ = ["batch", "bayes", "contour", "fit", "profile", "sampling_distribution", "study"]
