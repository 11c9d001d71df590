"""Intervals, derived quantities, robust errors and prediction."""

from estimax.uncertainty.derived import derive
from estimax.uncertainty.intervals import interval
from estimax.uncertainty.prediction import predict
from estimax.uncertainty.profiles import contour, profile
from estimax.uncertainty.sandwich import robust

__all__ = ["contour", "derive", "interval", "predict", "profile", "robust"]
