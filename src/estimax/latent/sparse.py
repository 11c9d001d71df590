"""A sparse Hessian: assembled term by term, and factorised by blocks in a few compiled loops."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from estimax.latent import ordering
from estimax.latent.small import Inverse, product, times
from estimax.latent.systems import Factor, Function
from estimax.types import Numbers

_ZERO, _ONE = 0, 1  # two entries that pad blocks to an identity


class _Step(NamedTuple):
    """Blocks that are eliminated together: their effects, and the places of their entries."""

    pivots: Numbers
    neighbours: Numbers
    own: Numbers  # among the pivots
    cross: Numbers  # between neighbours and pivots
    outer: Numbers  # among the neighbours
    lower: Numbers  # the lower triangle of that


class _Eliminated(NamedTuple):
    inverse: Inverse  # of a block's own entries
    weights: Array  # its cross entries times that


class Sparse:
    """A `System` for terms that each read a few effects, as the rows of `reads` say.

    Its entries are the lower triangle of the factor's pattern. The effects are coloured so that no
    term reads two alike. Then they take one second derivative for each pair of colours.
    """

    def __init__(self, reads: sparse.csr_array, pattern: sparse.csr_array, colours: np.ndarray):
        self.size = size = pattern.shape[0]
        rounds = ordering.stages(pattern, colours)
        pairs = [(each.pivots, side) for each in rounds for side in each]
        self._keys = np.unique(np.concatenate([self._key(*_crossed(*p)).ravel() for p in pairs]))
        self._keys = self._keys[self._keys < size * (size + 1)]
        self._stages = [self._step(each) for each in rounds]
        self._rows, self._columns = (
            _indices(np.r_[size, size, each]) for each in np.divmod(self._keys, size + 1)
        )
        self._diagonal = self._places(np.arange(size), np.arange(size))

        by_colour = np.full((colours.max() + 1, reads.shape[0]), size)
        terms, effects = reads.nonzero()
        by_colour[colours[effects], terms] = effects
        is_read = by_colour < size
        self.colours = colours.astype(np.int8)
        self._pairs = np.array(np.nonzero(np.tril(is_read @ is_read.T)), np.int8)
        first, second = by_colour[self._pairs]
        self._sources = _indices(np.flatnonzero((first < size) & (second < size)))
        self._targets = self._places(first.ravel()[self._sources], second.ravel()[self._sources])
        self.work = first.size + sum(each.outer.size + each.own.size for each in self._stages)

    def zeros(self) -> Array:
        return jnp.zeros(len(self._rows))

    def entries(self, function: Function, u: Array) -> Array:
        colours, sources, targets = _opaque((self.colours, self._sources, self._targets))

        def bend(first: Array, second: Array) -> Array:
            def slope(u: Array) -> Array:
                return jax.jvp(function.terms, (u,), ((colours == first).astype(u.dtype),))[1]

            return jax.jvp(slope, (u,), ((colours == second).astype(u.dtype),))[1]

        bends = _take(jax.vmap(bend)(*self._pairs).ravel(), sources)
        return _add(1.0 * (jnp.arange(len(self._rows)) == _ONE), targets, -bends)

    def diagonal(self, entries: Array) -> Array:
        return _take(entries, _opaque(self._diagonal))

    def raised(self, entries: Array, by: Array) -> Array:
        return _add(entries, _opaque(self._diagonal), by)

    def quadratic(self, entries: Array, v: Array) -> Array:
        (rows, columns), v = _opaque((self._rows, self._columns)), jnp.append(v, 0)
        return jnp.sum(entries * _take(v, rows) * _take(v, columns) * (2 - (rows == columns)))

    def factor(self, entries: Array) -> Factor:
        def eliminate(
            entries: Array, step: _Step, _: None
        ) -> tuple[Array, tuple[Array, _Eliminated]]:
            inverse, log_det = Inverse.of(_take(entries, step.own))
            cross = _take(entries, step.cross)
            weights = product(cross, inverse.full())
            lower = (slice(None), *np.tril_indices(cross.shape[1]))
            entries = _add(entries, step.lower, -product(weights, cross.mT)[lower])
            return entries, (log_det, _Eliminated(inverse, weights))

        found = self._sweep(eliminate, entries, [None] * len(self._stages))[1]
        log_dets, parts = zip(*found, strict=True)
        return Factor(jnp.concatenate(log_dets).sum(), parts)

    def solve(self, factor: Factor, v: Array | None, noise: Array | None = None) -> Array:
        def pass_on(v: Array, step: _Step, part: _Eliminated) -> tuple[Array, Array]:
            own = _take(v, step.pivots)
            return _add(v, step.neighbours, -times(part.weights, own)), own

        def back(
            x: Array, step: _Step, given: tuple[_Eliminated, Array | None]
        ) -> tuple[Array, None]:
            (inverse, weights), own = given
            found = inverse.spread(own, None if noise is None else _take(noise, step.pivots))
            return _add(x, step.pivots, found - times(weights.mT, _take(x, step.neighbours))), None

        v, noise = jax.tree.map(lambda each: jnp.append(each, 0), (v, noise))
        passed = (
            [None] * len(self._stages) if v is None else self._sweep(pass_on, v, factor.parts)[1]
        )
        given = list(zip(factor.parts, passed, strict=True))
        return self._sweep(back, jnp.zeros(self.size + 1), given, reverse=True)[0][:-1]

    def slopes(self, factor: Factor) -> Array:
        """Takahashi's recursion. An entry off the diagonal stands for two, so it is doubled."""

        def extend(found: Array, step: _Step, part: _Eliminated) -> tuple[Array, None]:
            outer = _take(found, step.outer) * (1 + jnp.eye(step.outer.shape[1])) / 2
            cross = -product(outer, part.weights)
            own = part.inverse.full() - product(part.weights.mT, cross)
            places = jnp.concatenate([step.own, step.cross], axis=1)
            return _add(found, places, jnp.concatenate([own, 2 * cross], axis=1)), None

        return self._sweep(extend, self.zeros(), factor.parts, reverse=True)[0]

    def covariances(self, factor: Factor, rows: np.ndarray, columns: np.ndarray) -> Array:
        return _take(self.slopes(factor), self._places(rows, columns)) / (2 - (rows == columns))

    def _sweep[G, R](
        self,
        visit: Callable[[Array, _Step, G], tuple[Array, R]],
        carry: Array,
        given: Sequence[G],
        reverse: bool = False,
    ) -> tuple[Array, list[R]]:
        """Over every step of every stage. What is `given`, and what is found, are by stage."""
        found, order = [], -1 if reverse else 1
        for each in list(zip(_opaque(self._stages), given, strict=True))[::order]:
            carry, results = lax.scan(lambda c, xs: visit(c, *xs), carry, each, reverse=reverse)
            found.append(results)
        return carry, found[::order]

    def _step(self, blocks: ordering.Round) -> _Step:
        pivots, neighbours = blocks
        sides = (pivots, pivots), (neighbours, pivots), (neighbours, neighbours)
        own, cross, outer = (self._places(*_crossed(*each)) for each in sides)
        own[np.eye(pivots.shape[-1], dtype=bool) & (own == _ZERO)] = _ONE
        lower = np.ascontiguousarray(outer[..., *np.tril_indices(outer.shape[-1])])
        return _Step(_indices(pivots), _indices(neighbours), own, cross, outer, lower)

    def _key(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.maximum(rows, columns).astype(int) * (self.size + 1) + np.minimum(rows, columns)

    def _places(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        keys = self._key(rows, columns)
        found = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return _indices(np.where(self._keys[found] == keys, found + 2, _ZERO))


def _crossed(rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return rows[..., None], columns[..., None, :]


def _indices(values: np.ndarray) -> np.ndarray:
    """Without a sign, so that JAX does not look for negative ones."""
    return values.astype(np.uint32)


def _opaque[T](constants: T) -> T:
    """XLA would otherwise evaluate all that follows from them as it compiles, and very slowly."""
    return lax.optimization_barrier(constants)


def _take(values: Array, places: Numbers) -> Array:
    return values.at[places].get(mode="promise_in_bounds")


def _add(values: Array, places: Numbers, more: Array) -> Array:
    return values.at[places].add(more, mode="promise_in_bounds")
