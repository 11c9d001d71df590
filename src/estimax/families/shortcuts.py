"""Shortcuts for the families whose sufficient statistics `program.sums` cannot find.

If the few rows that stand for the data are not finite, the fit goes back to the whole data.
"""

import numpy as np

from estimax.model.model import Shortcuts

_BLOCK = 4096  # rows that fit in cache
_MIDDLE = 32  # values that are kept on each side of the median


def _by_moments(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two rows for each column, with the mean and the covariance of `y`."""
    (n, d), origin = y.shape, y[:: len(y) // 1000].mean(axis=0)
    total, scatter = np.zeros(d), np.zeros((d, d))
    for start in range(0, n, _BLOCK):
        centred = np.subtract(y[start : start + _BLOCK].T, origin[:, None], order="C")
        total += centred.sum(axis=1)
        scatter += centred @ centred.T
    shift = total / n
    try:
        arms = np.sqrt(d) * np.linalg.cholesky(scatter / n - np.outer(shift, shift)).T
    except np.linalg.LinAlgError:
        arms = np.full((d, d), np.nan)
    rows = origin + (shift + np.vstack([arms, -arms]))
    return _unless_blurred(rows, n, np.diag(arms)), np.full(2 * d, n / (2 * d))


def _about_median(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The middle values, and each tail as its mean: the distance to those is linear."""
    low, high = len(y) // 2 - _MIDDLE, len(y) // 2 + _MIDDLE
    y = np.partition(y, low)
    y[low:].partition(high - low)
    rows = np.r_[y[:low].mean(), y[low:high], y[high:].mean()]
    weights = np.r_[low, np.ones(high - low), len(y) - high]
    return _unless_blurred(rows, len(y), np.ptp(rows, keepdims=True)), weights


def _unless_blurred(rows: np.ndarray, n: int, spread: np.ndarray) -> np.ndarray:
    """Their rounding counts `n` times over, which matters if the mean dwarfs the spread."""
    blur = n * np.sum(np.spacing(np.abs(rows).max(axis=0)) / spread)
    return rows if blur < 1e-5 else rows * np.nan


def _is_collinear(y: np.ndarray) -> bool:
    """To the digits of a covariance. A search would find nothing there but rounding."""
    centred = y - y[0]
    centred -= centred.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return not lengths.all() or np.linalg.matrix_rank(centred / lengths, 3e-8) < len(lengths)


MULTIVARIATE_NORMAL = Shortcuts(_by_moments, _is_collinear)
LAPLACE = Shortcuts(_about_median)
