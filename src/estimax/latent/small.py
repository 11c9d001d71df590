"""Algebra on stacks of dense matrices, most of which are too small for a library call to pay."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_MOST_UNROLLED = 4


def product(a: Array, b: Array) -> Array:
    if a.shape[-1] > _MOST_UNROLLED and b.shape[-1] > 1:
        return a @ b
    return jnp.sum(a[..., None] * b[..., None, :, :], axis=-2)


def times(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[..., None, :], axis=-1)


def root(matrices: Array) -> Array:
    """The lower Cholesky factor."""
    return jnp.sqrt(matrices) if matrices.shape[-1] == 1 else jnp.linalg.cholesky(matrices)


def spread(inverses: Array, v: Array | None, noise: Array | None) -> Array:
    """A draw from the Gaussian whose mean is `inverses` times `v`. None stands for zeros."""
    mean = 0.0 if v is None else times(inverses, v)
    return jnp.asarray(mean if noise is None else mean + times(root(inverses), noise))


@jax.custom_jvp
def inverted(matrices: Array) -> tuple[Array, Array]:
    """The inverses, and the sum of the log-determinants; NaN unless all are positive definite."""
    size = matrices.shape[-1]
    if size > _MOST_UNROLLED:
        lower = root(matrices)
        eye = jnp.broadcast_to(jnp.eye(size), lower.shape)
        half = jax.scipy.linalg.solve_triangular(lower, eye, lower=True)
        return half.mT @ half, 2 * jnp.sum(jnp.log(jnp.diagonal(lower, 0, -2, -1)))
    log_det = jnp.zeros(())
    for k, is_own in enumerate(np.eye(size, dtype=bool)):  # Gauss-Jordan's sweeps
        pivot = matrices[..., k, k, None]
        log_det += jnp.sum(jnp.log(pivot))
        row = jnp.where(is_own, -1, matrices[..., k, :])
        rest = jnp.where(is_own | is_own[:, None], 0, matrices)
        matrices = rest - (row / pivot)[..., None] * row[..., None, :]
    return -matrices, log_det


@inverted.defjvp
def _tangent(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    (inverse, log_det), (change,) = inverted(*primals), tangents
    return (inverse, log_det), (
        -product(product(inverse, change), inverse),
        jnp.sum(inverse * change),
    )
