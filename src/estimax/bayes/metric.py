"""The linear map that whitens a posterior, learnt from draws and their gradients together.

For a Gaussian, the covariance of the gradients is the inverse of that of the draws, and their
geometric mean recovers it exactly from very few draws (Seyboldt, Carlson and Carpenter, 2026).
All arrays here have a leading axis of batch members.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

_RANK = 12  # how many directions a metric that is not dense can stretch


class Metric(NamedTuple):
    """`x = matrix @ z` if it is dense, else `x = scale * (z + axes @ (stretch * (z @ axes)))`."""

    matrix: Any = None
    scale: Any = None
    axes: Any = None
    stretch: Any = None

    def colour(self, z: Array) -> Array:
        """`x` from whitened `z`, for one member."""
        if self.matrix is not None:
            return self.matrix @ z
        return self.scale * (z + self.axes @ (self.stretch * (z @ self.axes)))

    def whiten_gradient(self, gradient: Array) -> Array:
        if self.matrix is not None:
            return gradient @ self.matrix
        gradient = self.scale * gradient
        return gradient + self.axes @ (self.stretch * (gradient @ self.axes))


def diagonal(scale: np.ndarray) -> Metric:
    return Metric(None, scale, np.zeros((*scale.shape, _RANK)), np.zeros((len(scale), _RANK)))


def root_of(cov: np.ndarray) -> np.ndarray:
    """A square root that does not depend on the coordinates' units."""
    scale = np.sqrt(np.diagonal(cov, axis1=-2, axis2=-1))[..., None]
    return scale * _power(cov / scale / scale.mT, 0.5)


def refine(
    metric: Metric, x: np.ndarray, gradients: np.ndarray
) -> tuple[Metric, np.ndarray, np.ndarray]:
    """From centred draws and whitened gradients, of shape (member, draw, dimension): the new
    metric, the most that it changed a log-length, and how far from Gaussian they are (0 to 2)."""
    count, size = x.shape[1:]
    dense = metric.matrix is not None
    if dense:
        x = x @ np.linalg.inv(metric.matrix).mT
    else:
        shrink = (1 / (1 + metric.stretch) - 1)[:, None]
        gradients = gradients + gradients @ metric.axes * shrink @ metric.axes.mT
        gradients = gradients / metric.scale[:, None]
    with np.errstate(all="ignore"):
        scale = (x.var(axis=1) / gradients.var(axis=1)) ** 0.25
        fallback = 1 if dense else metric.scale
        flat = np.where(x.var(axis=1) > 0, x.std(axis=1), fallback)  # no gradient to learn from
    scale = np.where((scale > 0) & (scale < 1e3 * flat), scale, flat)
    x, gradients = x / scale[:, None], gradients * scale[:, None]

    span = None
    if not dense:  # only a few directions can be stretched, so look among the widest of each
        span = np.linalg.qr(np.concatenate([_widest(x), _widest(gradients)], axis=-1))[0]
        x, gradients = x @ span, gradients @ span
    ridge = (1e-10 if count > 4 * x.shape[-1] else 1e-3) * np.eye(x.shape[-1])
    spread, steepness = (a.mT @ a / count + ridge for a in (x, gradients))
    half, inverse_half = _power(steepness, 0.5), _power(steepness, -0.5)
    middle = _power(half @ spread @ half, 0.5)
    variances, axes = np.linalg.eigh(inverse_half @ middle @ inverse_half)
    # For a Gaussian the two covariances are inverses, and `middle` is the identity.
    fit = -np.mean(x * gradients, axis=(1, 2)) / np.diagonal(middle, axis1=1, axis2=2).mean(axis=1)
    mismatch = np.clip(2 * (1 - fit), 0, 2)

    logs = np.log(np.maximum(variances, 1e-20)) / 2
    # A stretch no larger than sampling noise would only make the metric worse, so it is dropped.
    noise = 2.5 * np.sqrt(mismatch * size / count)[:, None]
    logs = np.where(np.abs(logs) > noise, logs, 0)
    if span is None:
        change = np.maximum(np.abs(logs).max(axis=1), np.abs(np.log(scale)).max(axis=1))
        matrix = metric.matrix * scale[:, None] @ (axes * np.exp(logs)[:, None] @ axes.mT)
        return Metric(matrix), change, mismatch
    strongest = np.argsort(-np.abs(logs), axis=1)[:, :_RANK]
    axes = span @ np.take_along_axis(axes, strongest[:, None], axis=2)
    stretch = np.expm1(np.take_along_axis(logs, strongest, axis=1))
    change = np.abs(np.log(scale / metric.scale)).max(axis=1)
    return Metric(None, scale, axes, stretch), change, mismatch


def _widest(draws: np.ndarray) -> np.ndarray:
    """Nearly the leading principal axes, by a few rounds of subspace iteration."""
    axes = draws[:, :: max(draws.shape[1] // _RANK, 1)][:, :_RANK].mT
    for _ in range(3):
        axes = np.linalg.qr(draws.mT @ (draws @ axes))[0]
    return axes


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, axes = np.linalg.eigh(matrix)
    values = np.maximum(values, 1e-16 * values[..., -1:])
    return axes * values[..., None, :] ** exponent @ axes.mT
