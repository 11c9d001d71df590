"""Algebra on stacks of dense matrices, most of which are too small for a library call to pay."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

_MOST_UNROLLED, _MOST_FORMED = 4, 40  # rows


def product(a: Array, b: Array) -> Array:
    if a.shape[-1] > _MOST_UNROLLED and b.shape[-1] > 1:
        return a @ b
    return jnp.sum(a[..., None] * b[..., None, :, :], axis=-2)


def times(matrices: Array, vectors: Array) -> Array:
    return jnp.sum(matrices * vectors[..., None, :], axis=-1)


def root(matrices: Array) -> Array:
    """The lower Cholesky factor."""
    return jnp.sqrt(matrices) if matrices.shape[-1] == 1 else jnp.linalg.cholesky(matrices)


class Inverse(NamedTuple):
    """Of positive definite matrices. A large one is not formed until it is needed in `full`, since
    its Cholesky factor takes a seventh of the time."""

    values: Array  # the inverses; or the matrices themselves, beside their factors
    lower: Array | None = None

    @classmethod
    def of(cls, matrices: Array) -> tuple[Inverse, Array]:
        """And the sum of the log-determinants."""
        if matrices.shape[-1] <= _MOST_FORMED:
            inverses, log_det = inverted(matrices)
            return cls(inverses), log_det
        return cls(matrices, lower := root(matrices)), _log_det(lower)

    def full(self) -> Array:
        return self.values if self.lower is None else _from_root(self.values, self.lower)

    def spread(self, v: Array | None, noise: Array | None) -> Array:
        """Itself times `v`, plus a root of itself times `noise`. None stands for zeros."""
        if self.lower is None:
            mean = 0.0 if v is None else times(self.values, v)
            return jnp.asarray(mean if noise is None else mean + times(root(self.values), noise))
        half = 0.0 if v is None else solve_triangular(self.lower, v[..., None], lower=True)
        half = half if noise is None else half + noise[..., None]
        return solve_triangular(self.lower, half, lower=True, trans=1)[..., 0]


def _log_det(lower: Array) -> Array:
    return 2 * jnp.sum(jnp.log(jnp.diagonal(lower, 0, -2, -1)))


@jax.custom_jvp
def _from_root(matrices: Array, lower: Array) -> Array:
    """Their inverses. Differentiating through the factor would cost several times as much."""
    eye = jnp.broadcast_to(jnp.eye(lower.shape[-1]), lower.shape)
    half = solve_triangular(lower, eye, lower=True)
    return half.mT @ half


_from_root.defjvps(lambda change, inverse, *_: -inverse @ change @ inverse, None)


@jax.custom_jvp
def inverted(matrices: Array) -> tuple[Array, Array]:
    """The inverses, and the sum of the log-determinants; NaN unless all are positive definite."""
    size = matrices.shape[-1]
    if size > _MOST_UNROLLED:
        return _from_root(matrices, lower := root(matrices)), _log_det(lower)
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
