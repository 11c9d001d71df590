"""What a solver returns: a point, and the verdict on it."""

import enum
from typing import Any, NamedTuple

import numpy as np
from jax import Array

ON_THE_BOUND = 800.0  # a logarithmic coordinate at which exp is exactly 0


class Status(enum.IntEnum):
    """The verdict on a fit. When several apply, it is the one with the highest value."""

    OK = 0
    NOT_IDENTIFIED = 1
    AT_BOUNDARY = 2
    NOT_SMOOTH = 3
    NOT_CONVERGED = 4
    NO_FINITE_OPTIMUM = 5
    BAD_DATA = 6
    APPROXIMATE = 7  # only of a fit that would otherwise be OK


class Reason:
    """The finding behind a status. Its tens digit is the status.

    These are plain integers, since NumPy takes ten times as long to compare with an enum.
    """

    SOUND = 0
    APPROXIMATE = 1  # sound, but for an integral's error. It alone has a status of another digit
    RIDGE = 10
    BOUND = 20
    EDGE = 21  # a cliff, beyond which a distribution's argument is not allowed
    KINK = 30
    CLIFF = 31
    UNDECIDED = 40  # from here on, no maximum was reached
    STALLED = 41
    PLATEAU = 42
    JUMPS = 43
    NAN_DERIVATIVE = 44
    STOCHASTIC = 45
    ASYMPTOTE = 50
    UNBOUNDED = 51
    BAD_VALUES = 60
    IMPOSSIBLE = 61


def status_of(reason: Any) -> Any:
    return reason // 10 + int(Status.APPROXIMATE) * (reason == Reason.APPROXIMATE)


def is_valid(reason: Any) -> Any:
    """Whether the point is a true maximum, even if it has no ordinary standard errors."""
    return (reason < Reason.UNDECIDED) & (reason != Reason.RIDGE)


def is_cliff(reason: Any) -> Any:
    return (reason == Reason.CLIFF) | (reason == Reason.EDGE)


def has_maximum(reason: Any) -> Any:
    """Whether the value is the greatest, or a limit that is never reached."""
    return (reason < Reason.UNDECIDED) | (reason == Reason.ASYMPTOTE)


class Ends(NamedTuple):
    """What lies at the far ends of each unconstrained coordinate."""

    logarithmic: np.ndarray  # a unit step multiplies a distance, so the scale is known
    bounded_below: np.ndarray  # minus infinity stands for a finite bound
    bounded_above: np.ndarray


class Solution(NamedTuple):
    """A point on the unconstrained scale, and what is known about it."""

    x: Array
    value: Array
    cov: Array  # over the sound directions only
    reason: Array
    suspect: Array  # the coordinates that the reason concerns
    side: Array  # -1 or 1 where a coordinate has run to that end, else 0
