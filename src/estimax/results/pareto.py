"""Pareto-smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).

ArviZ smooths one row at a time. Here all rows go together, and the result is tested against it.
"""

import numpy as np


def psis(log_ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: the smoothed, normalised log weights, and the shape k of their tail."""
    count = log_ratios.shape[1]
    length = int(min(3 * np.sqrt(count), count / 5))
    logs = np.maximum(log_ratios - log_ratios.max(axis=1, keepdims=True), -700)  # or exp gives 0
    places = np.argpartition(logs, -length - 1)[:, -length - 1 :]
    places = np.take_along_axis(places, np.take_along_axis(logs, places, 1).argsort(), 1)
    ratios = np.exp(np.take_along_axis(logs, places, 1))
    cutoff, tail = ratios[:, :1], ratios[:, 1:]

    with np.errstate(all="ignore"):
        shape, scale = _generalised_pareto(tail - cutoff)
        hazards = -np.log1p(-(np.arange(length) + 0.5) / length)
        smoothed = np.minimum(cutoff + scale * np.expm1(shape * hazards) / shape, 1)
    level = tail[:, :1] > 1 - 1e-6  # the largest ratios are all equal, so need no smoothing
    smoothed = np.where(level | ~(smoothed > 0), tail, smoothed)
    np.put_along_axis(logs, places[:, 1:], np.log(smoothed), 1)
    shape = np.where(level, 0, np.where(np.isnan(shape) | (length < 5), np.inf, shape))
    return logs - np.log(np.exp(logs).sum(axis=1, keepdims=True)), shape[:, 0]


def _generalised_pareto(excess: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale of each sorted row, by Zhang and Stephens's average over a grid of
    their ratio. The shape is then drawn towards 1/2, by a prior worth ten values."""
    n = excess.shape[1]
    size = 30 + int(np.sqrt(n))
    quartile = excess[:, int(n / 4 + 0.5) - 1, None]
    grid = (np.sqrt(size / (np.arange(size) + 0.5)) - 1) / (3 * quartile) - 1 / excess[:, -1:]

    def shape_at(ratio: np.ndarray) -> np.ndarray:
        return np.log1p(ratio[..., None] * excess[:, None]).mean(axis=-1)

    shapes = shape_at(grid)
    profile = n * (np.log(grid / shapes) - shapes)
    weights = np.exp(profile - profile.max(axis=1, keepdims=True))
    ratio = np.sum(weights * grid, axis=1, keepdims=True) / weights.sum(axis=1, keepdims=True)
    shape = shape_at(ratio)
    return (n * shape + 5) / (n + 10), shape / ratio
