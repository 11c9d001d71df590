"""Predictions from a fit with random effects, by the model that still has them.

A group of the fitted data has the effects that those data give it. A new group's are averaged over
their prior, by a fixed rule.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # which loads its slow `stats` only on first use
from jax import Array, lax
from scipy import special

from estimax.latent.conditional import Conditional, with_bounds_known
from estimax.latent.effects import Effects
from estimax.latent.quadrature import gauss_hermite
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.results.delta import Linearised
from estimax.uncertainty import predictive

_NODES = {0: 1, 1: 64, 2: 32, 3: 16}  # in each dimension of a new group's effects
_SOBOL = 13  # with more dimensions, 2 to this power points
_AT_ONCE = 2**20  # numbers


@dataclass(frozen=True)
class Band:
    """A feature of the `new` rows, its error, and the ends of its interval."""

    new: Objective
    feature: predictive.Feature

    def __call__(
        self, fitted: Objective, inputs: Inputs, rows: Inputs, cov: Array, multiple: Array
    ) -> tuple[Array, ...]:
        def at_mode(point: Array) -> Array:
            found = Conditional.at(fitted, inputs, point)
            return self._averaged(found, found.peak.at, rows).ravel()

        here = Conditional.at(fitted, inputs, inputs[GIVEN])
        value, slopes = jax.linearize(lambda u: self._averaged(here, u, rows), here.peak.at)
        cov = with_bounds_known(cov)
        errors = Linearised(value.ravel(), jax.jacfwd(at_mode)(inputs[GIVEN]), cov).errors()
        stderr = 0 * value + jnp.sqrt(
            errors.reshape(value.shape) ** 2 + _variances(here, slopes, value)
        )
        point = self.new.space.entries.join(_whole(here, self.new.model, here.peak.at, None), jnp)
        ends = predictive.range_of(self.feature, self.new, rows, point)
        return value, stderr, *predictive.around(value, multiple * stderr, *ends)

    def _averaged(self, found: Conditional, u: Array, rows: Inputs) -> Array:
        """A row reads one group of each term, so all new groups can visit a node together."""
        shapes = _new_shapes(found.effects, self.new.model)
        sizes = [math.prod(shape[1:]) for shape in shapes.values()]
        nodes, weights = map(jnp.asarray, _rule(sum(sizes)))

        def add(total: Array, each: tuple[Array, Array]) -> tuple[Array, None]:
            pieces = zip(shapes.items(), jnp.split(each[0], np.cumsum(sizes))[:-1], strict=True)
            noise = {n: jnp.broadcast_to(z.reshape(shape[1:]), shape) for (n, shape), z in pieces}
            p = _whole(found, self.new.model, u, noise)
            return total + each[1] * self.feature(self.new, p, rows), None

        like = jax.eval_shape(lambda: add(jnp.zeros(()), (nodes[0], weights[0]))[0])
        return lax.scan(add, jnp.zeros_like(like), (nodes, weights))[0]


@dataclass(frozen=True)
class Points:
    """Draws of every entry of the `joint` model, with the fitted parameters taken as known."""

    joint: Model
    count: int

    def __call__(self, fitted: Objective, inputs: Inputs, key: Array) -> Array:
        found = Conditional.at(fitted, inputs, inputs[GIVEN])
        shapes = _new_shapes(found.effects, self.joint)

        def one(key: Array) -> Array:
            first, *keys = jax.random.split(key, len(shapes) + 1)
            noise = {n: jax.random.normal(k, shapes[n]) for n, k in zip(shapes, keys, strict=True)}
            move = found.system.solve(
                found.peak.factor, None, jax.random.normal(first, found.peak.at.shape)
            )
            return self.joint.entries.join(
                _whole(found, self.joint, found.peak.at + move, noise), jnp
            )

        return fitted.map(one, jax.random.split(key, self.count))


def _new_shapes(effects: Effects, joint: Model) -> dict[str, tuple[int, ...]]:
    """Of the effects that `joint` has beyond the fitted ones."""
    known, shapes = dict(effects.model.entries.shapes), dict(joint.entries.shapes)
    grown = (name for name in effects.names if shapes[name] != known[name])
    return {name: (shapes[name][0] - known[name][0], *shapes[name][1:]) for name in grown}


def _whole(found: Conditional, joint: Model, u: Array, noise: dict[str, Array] | None) -> Namespace:
    values = found.effects.values(u, found.p)
    for name, shape in _new_shapes(found.effects, joint).items():
        standard = found.effects.standard(name, found.p)
        assert standard is not None  # a model that takes new groups has normal effects
        new = standard.value(noise[name] if noise else jnp.zeros(shape))
        values[name] = jnp.concatenate([values[name], new])
    values |= vars(found.p)
    return Namespace({name: values[name] for name in joint.params})


def _variances(found: Conditional, slopes: Callable[[Array], Array], like: Array) -> Array:
    """Of a linear function of the effects: by a solve for each value, or for each effect."""
    system, (at, factor) = found.system, found.peak
    batch = max(_AT_ONCE // (like.size + at.size), 1)

    def for_value(i: Array) -> Array:
        unit = (jnp.arange(like.size) == i).reshape(like.shape).astype(like.dtype)
        (row,) = jax.linear_transpose(slopes, at)(unit)
        return row @ system.solve(factor, row)

    def add_effect(j: Array, total: Array) -> Array:
        return (
            total
            + slopes(system.solve(factor, None, (jnp.arange(at.size) == j).astype(at.dtype))) ** 2
        )

    if like.size < at.size:
        return lax.map(for_value, jnp.arange(like.size), batch_size=batch).reshape(like.shape)
    return lax.fori_loop(0, at.size, add_effect, jnp.zeros_like(like))


def _rule(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights for a standard normal vector."""
    if dimensions not in _NODES:
        points = scipy.stats.qmc.Sobol(dimensions, rng=0).random_base2(_SOBOL)
        return special.ndtri(points), np.full(len(points), 1 / len(points))
    nodes, log_weights = gauss_hermite(_NODES[dimensions], dimensions)
    return nodes, np.exp(log_weights)
