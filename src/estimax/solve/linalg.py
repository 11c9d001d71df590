"""Axes along which a symmetric matrix is diagonal, by Gaussian elimination."""

import jax
import jax.numpy as jnp
from jax import Array, lax

# Up to this size a plain loop beats LAPACK under `vmap`.
SMALL_MATRIX = 16


def eliminate(matrix: Array, damping: Array | float, floor: Array) -> tuple[Array, Array]:
    """Unit upper-triangular `axes` and `pivots`, with `axes.T @ matrix @ axes = diag(pivots)`.

    Each pivot is first moved away from zero by its `damping`. Triangular axes, unlike
    eigenvectors, never mix a sound parameter with an unsound one of similar curvature. No later
    axis is adjusted for one whose pivot lies below its `floor`, since that pivot is rounding.
    """
    size = len(matrix)
    index = jnp.arange(size)
    damping = jnp.broadcast_to(damping, (size,))

    def away(pivot: Array, by: Array) -> Array:
        return pivot + jnp.where(pivot < 0, -by, by)

    def step(k: Array, stacked: Array) -> Array:
        pivot = away(stacked[k, k], damping[k])
        factors = jnp.where((index > k) & (jnp.abs(pivot) > floor[k]), stacked[k] / pivot, 0)
        return stacked - stacked[:, k, None] * factors

    def loop() -> tuple[Array, Array]:
        stacked = jnp.concatenate([matrix, jnp.eye(size, dtype=matrix.dtype)])
        stacked = lax.fori_loop(0, size - 1, step, stacked)
        return stacked[size:], away(_diagonal(stacked[:size]), damping)

    if size <= SMALL_MATRIX:
        return loop()
    root = jnp.linalg.cholesky(matrix + jnp.diag(damping), upper=True)
    scale = jnp.diag(root)

    def definite() -> tuple[Array, Array]:
        return jax.scipy.linalg.solve_triangular(root, jnp.diag(scale)), scale**2

    return lax.cond(jnp.all(scale**2 > floor), definite, loop)


def _diagonal(matrix: Array) -> Array:
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=0)


def invert(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, whatever its units; NaN for any other."""
    axes, pivots = eliminate(matrix, 0.0, jnp.zeros(len(matrix), matrix.dtype))
    return (axes * jnp.where(pivots > 0, 1 / pivots, jnp.nan)) @ axes.T
