"""Minus the Hessian of an integrand, in the forms that it takes. The sparse one is in `sparse`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.latent.small import Inverse, inverted, root, times

type Entries = Any  # arrays, in a system's own layout

MOST_COLOURS = 24


class Function(Protocol):
    def __call__(self, u: Array, /) -> Array: ...

    def terms(self, u: Array, /) -> Array: ...


class Factor(NamedTuple):
    log_det: Array
    parts: Any  # arrays, in the system's own layout


class System(Protocol):
    """Holds the pattern of a matrix, whose `entries` have its own layout."""

    @property
    def colours(self) -> np.ndarray:
        """Effects of one colour share no term. Those that would need too many have -1."""

    def zeros(self) -> Entries: ...

    def entries(self, function: Function, u: Array) -> Entries: ...

    def diagonal(self, entries: Entries) -> Array: ...

    def raised(self, entries: Entries, by: Array) -> Entries:
        """With `by` added to the diagonal."""

    def quadratic(self, entries: Entries, v: Array) -> Array: ...

    def factor(self, entries: Entries) -> Factor:
        """Its `log_det` is NaN unless the matrix is positive definite."""

    def solve(self, factor: Factor, v: Array | None, noise: Array | None = None) -> Array:
        """The inverse times `v`, plus a root of the inverse times `noise`."""

    def slopes(self, factor: Factor) -> Entries:
        """Of the log-determinant in the entries: the inverse, as far as the pattern goes."""

    def covariances(self, factor: Factor, rows: np.ndarray, columns: np.ndarray) -> Array:
        """Entries of the inverse, for pairs of effects that meet in a term."""


@dataclass(frozen=True)
class Blocks:
    """A block for each of some `groups`. Each parameter gives every group one of the `widths`.

    One Hessian-vector product gives a column of every block. A dense matrix is one group.
    """

    groups: int
    widths: Sequence[int]

    @property
    def width(self) -> int:
        return sum(self.widths)

    @property
    def colours(self) -> np.ndarray:
        return np.where((columns := self.places()[1]) < MOST_COLOURS, columns, -1)

    def by_group(self, u: Array) -> Array:
        pieces = jnp.split(u, self.groups * np.cumsum(self.widths)[:-1])
        return jnp.hstack([piece.reshape(self.groups, -1) for piece in pieces])

    def flat(self, rows: Array) -> Array:
        pieces = jnp.split(rows, np.cumsum(self.widths)[:-1], axis=1)
        return jnp.concatenate([piece.ravel() for piece in pieces])

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The group of each effect, and its column in that group's block."""
        grids = np.split(np.indices((self.groups, self.width)), np.cumsum(self.widths)[:-1], axis=2)
        groups, columns = np.hstack([grid.reshape(2, -1) for grid in grids])
        return groups, columns

    def zeros(self) -> Array:
        return jnp.zeros((self.groups, self.width, self.width))

    def entries(self, function: Callable[[Array], Array], u: Array) -> Array:
        def column(unit: Array) -> Array:
            direction = self.flat(jnp.broadcast_to(unit, (self.groups, self.width)))
            return -self.by_group(jax.jvp(jax.grad(function), (u,), (direction,))[1])

        return jax.vmap(column, out_axes=-1)(jnp.eye(self.width))

    def diagonal(self, entries: Array) -> Array:
        return self.flat(jnp.diagonal(entries, axis1=1, axis2=2))

    def raised(self, entries: Array, by: Array) -> Array:
        return entries + self.by_group(by)[:, None] * jnp.eye(self.width)

    def quadratic(self, entries: Array, v: Array) -> Array:
        return jnp.sum(self.by_group(v) * times(entries, self.by_group(v)))

    def factor(self, entries: Array) -> Factor:
        return Factor(*Inverse.of(entries)[::-1])

    def solve(self, factor: Factor, v: Array | None, noise: Array | None = None) -> Array:
        rows = jax.tree.map(self.by_group, (v, noise))
        return self.flat(factor.parts.spread(*rows))

    def slopes(self, factor: Factor) -> Array:
        return factor.parts.full()

    def covariances(self, factor: Factor, rows: np.ndarray, columns: np.ndarray) -> Array:
        group, column = self.places()
        return self.slopes(factor)[group[rows], column[rows], column[columns]]


@dataclass(frozen=True)
class _Head:
    """A function of its first coordinates, with the `rest` held."""

    function: Function
    rest: Array

    def __call__(self, u: Array) -> Array:
        return self.function(jnp.append(u, self.rest))

    def terms(self, u: Array) -> Array:
        return self.function.terms(jnp.append(u, self.rest))


@dataclass(frozen=True)
class Bordered:
    """An `inner` system followed by `count` full rows, as of coefficients that every term reads."""

    inner: System
    count: int

    @property
    def colours(self) -> np.ndarray:
        return np.pad(self.inner.colours, (0, self.count), constant_values=-1)

    def zeros(self) -> Entries:
        return self.inner.zeros(), *self._split(jnp.zeros((self.count, len(self.colours))))

    def entries(self, function: Function, u: Array) -> Entries:
        units = jnp.eye(self.count, len(u), len(u) - self.count)
        rows = jax.vmap(lambda v: -jax.jvp(jax.grad(function), (u,), (v,))[1])(units)
        head, rest = self._split(u)
        return self.inner.entries(_Head(function, rest), head), *self._split(rows)

    def diagonal(self, entries: Entries) -> Array:
        return jnp.append(self.inner.diagonal(entries[0]), jnp.diag(entries[2]))

    def raised(self, entries: Entries, by: Array) -> Entries:
        (inner, cross, own), (head, rest) = entries, self._split(by)
        return self.inner.raised(inner, head), cross, own + jnp.diag(rest)

    def quadratic(self, entries: Entries, v: Array) -> Array:
        (inner, cross, own), (head, rest) = entries, self._split(v)
        return self.inner.quadratic(inner, head) + rest @ (2 * cross @ head + own @ rest)

    def factor(self, entries: Entries) -> Factor:
        inner = self.inner.factor(entries[0])
        weights = jax.vmap(lambda row: self.inner.solve(inner, row))(entries[1])
        inverse, log_det = inverted(entries[2] - weights @ entries[1].T)
        return Factor(inner.log_det + log_det, (inner, weights, inverse))

    def solve(self, factor: Factor, v: Array | None, noise: Array | None = None) -> Array:
        inner, weights, inverse = factor.parts
        heads, rests = (jax.tree.map(lambda a, i=i: self._split(a)[i], (v, noise)) for i in (0, 1))
        rest = Inverse(inverse).spread(
            None if v is None else rests[0] - weights @ heads[0], rests[1]
        )
        return jnp.append(self.inner.solve(inner, *heads) - rest @ weights, rest)

    def slopes(self, factor: Factor) -> Entries:
        inner, weights, inverse = factor.parts
        each = jax.vmap(self.inner.quadratic, (None, 0))
        own = self.inner.slopes(inner)
        more = jax.grad(lambda entries: each(entries, root(inverse).T @ weights).sum())(own)
        return own + more, -2 * inverse @ weights, inverse

    def covariances(self, factor: Factor, rows: np.ndarray, columns: np.ndarray) -> Array:
        inner, weights, inverse = factor.parts
        more = jnp.einsum("a...,ab,b...->...", weights[:, rows], inverse, weights[:, columns])
        return self.inner.covariances(inner, rows, columns) + more

    def _split(self, values: Array) -> tuple[Array, Array]:
        return values[..., : -self.count], values[..., -self.count :]
