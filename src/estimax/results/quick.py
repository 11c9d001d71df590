"""The intervals and tests of a fit's table, which follow from its estimates and errors alone."""

from typing import NamedTuple

import numpy as np
from scipy import special

from estimax.results.context import Metadata

_TAIL = 0.975
_MOST_STRETCH = 3.0  # how much further than Wald's an interval may reach, away from a bound
_AMPLE = 25  # values for each free parameter, with which these intervals cover about 95%
_CLEAR = 0.4  # the same needs half an interval to be under this share of the way to a bound


class Quick(NamedTuple):
    """Wald's intervals on the log or logit scale of each range. With a fitted dispersion they use
    Student's t and the errors of least squares, which makes them exact for a linear regression.
    A sandwich brings its own degrees of freedom, and its errors are used as they are."""

    low: np.ndarray
    high: np.ndarray
    statistic: np.ndarray  # for a value of zero; NaN but for a regression's coefficients
    p_value: np.ndarray
    freedom: np.ndarray  # Student's degrees of freedom; infinite for the normal distribution
    stretch: float  # by which the errors were multiplied
    is_rough: bool
    is_sandwich: bool

    @classmethod
    def of(
        cls,
        metadata: Metadata,
        estimate: np.ndarray,
        errors: np.ndarray,
        n_obs: float,
        sandwich: np.ndarray | None = None,
    ) -> Quick:
        count = n_obs * metadata.values_per_row
        freedom, stretch = student(metadata, n_obs, sandwich)
        half = special.stdtrit(freedom, _TAIL) * stretch * errors
        edges = metadata.ranges
        with np.errstate(all="ignore"):
            below, above = estimate - edges[0], edges[1] - estimate
            low, high = estimate - _reach(half, below, above), estimate + _reach(half, above, below)
            statistic = np.where(metadata.is_tested, estimate / (stretch * errors), np.nan)
            is_near = np.any(half > _CLEAR * np.minimum(below, above))
        is_rough = is_near or count < _AMPLE * metadata.dimensions or metadata.has_effects
        p_value = 2 * special.stdtr(freedom, -np.abs(statistic))
        is_sandwich = sandwich is not None
        freedoms = np.where(np.isnan(errors) & is_sandwich, np.inf, freedom)
        low, high = np.clip([low, high], *edges)
        return cls(low, high, statistic, p_value, freedoms, stretch, bool(is_rough), is_sandwich)

    @property
    def own_freedom(self) -> dict[str, np.ndarray]:
        """A column of degrees of freedom, where each row has its own."""
        is_finite = np.isfinite(self.freedom)
        is_shown = self.is_sandwich and is_finite.any()
        return {"df": np.where(is_finite, self.freedom, np.nan)} if is_shown else {}

    def note(self, remedy: str) -> str:
        note = "Intervals are Wald's, on the log or logit scale of any range."
        note += f" {student_note(self.freedom, self.stretch, self.is_sandwich)}".rstrip()
        if not self.is_rough or self.own_freedom:
            return note
        if self.is_sandwich:
            return f"{note} They make no allowance for the size of the sample."
        return f"{note} They may be far from 95% here: use {remedy}."


def student(
    metadata: Metadata, n_obs: float, sandwich: np.ndarray | None
) -> tuple[np.ndarray | float, float]:
    """The degrees of freedom of an estimate over its error, and the factor for that error."""
    count, used = n_obs * metadata.values_per_row, metadata.dimensions - 1
    if sandwich is not None:
        return sandwich, 1.0
    if not (metadata.has_dispersion and used > 0):
        return np.inf, 1.0
    freedom = max(count - used, 1)
    is_unbiased = metadata.restricted or metadata.has_reduced_errors
    return freedom, 1.0 if is_unbiased else np.sqrt(max(count, 1) / freedom)


def student_note(freedom: np.ndarray, stretch: float, is_sandwich: bool) -> str:
    if not np.isfinite(freedom).any():
        return ""
    if is_sandwich:
        return "They use t with Satterthwaite's degrees of freedom."
    factor = f", and errors times {stretch:.4g}" * bool(stretch > 1)
    return f"They use t with {freedom.min():.6g} degrees of freedom{factor}."


def _reach(half: np.ndarray, ahead: np.ndarray, behind: np.ndarray) -> np.ndarray:
    """How far an interval goes towards a bound that is `ahead`, with another one `behind`."""
    bend = half / ahead + half / behind  # its half-width on the logit scale
    grown = np.where(bend > 0, np.expm1(np.minimum(bend, 700)) / bend, 1) * half
    return np.where(half == 0, 0, np.minimum(grown / (1 + grown / ahead), _MOST_STRETCH * half))
