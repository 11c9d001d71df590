"""Maximisers for where Newton's method stalls: BFGS for kinks, and a simplex for cliffs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.newton import choose
from estimax.solve.terrain import Terrain, finite_or_worst

MOST_AT_A_CLIFF = 10  # beyond this many parameters a simplex cannot be trusted to finish


class _Search(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    root: Array  # a square root of the inverse curvature
    step: Array
    low: Array
    high: Array
    tries: Array
    count: Array


def bfgs(terrain: Terrain, x: Array, axes: Array) -> tuple[Array, Array]:
    """BFGS with a weak Wolfe line search, which converges linearly on kinked functions: its
    curvature estimate grows without bound across each kink, so its steps come to follow them."""
    zero, one, none = jnp.zeros(()), jnp.ones(()), jnp.zeros((), int)

    def advance(s: _Search) -> _Search:
        whitened = s.gradient @ s.root
        move = s.step * whitened
        shift = s.root @ move
        value, gradient = terrain.value_and_gradient(s.x + shift)
        rose = (finite_or_worst(value) > s.value) & jnp.isfinite(jnp.sum(gradient))
        turned = (gradient @ shift < 0.5 * move @ whitened) | (s.count == 0)

        change = (s.gradient - gradient) @ s.root
        curve = move @ change
        update = jnp.outer(shift, move / jnp.sqrt(move @ move * curve) - change / curve)
        root = jnp.where(curve > 0, s.root + update, s.root)
        moved = _Search(s.x + shift, value, gradient, root, one, zero, one * np.inf, none, s.count)

        low, high = jnp.where(rose, s.step, s.low), jnp.where(rose, s.high, s.step)
        step = jnp.where(jnp.isinf(high), 2 * low, (low + high) / 2)
        retry = s._replace(step=step, low=low, high=high, tries=s.tries + 1)
        return choose(rose & turned, moved, retry)._replace(count=s.count + 1)

    def unfinished(s: _Search) -> Array:
        promising = (jnp.sum((s.gradient @ s.root) ** 2) > 1e-15) | (s.count == 0)
        return promising & (s.tries < 60) & (s.count < 2000 + 500 * len(x))

    first = _Search(x, -one * np.inf, jnp.zeros_like(x), axes, one, zero, one * np.inf, none, none)
    last = lax.while_loop(unfinished, advance, first)
    return last.x, last.value


def _descending(values: Array) -> Array:
    """`argsort`, by counting, which for a few values fuses where a library sort does not."""
    index = np.arange(len(values))
    ahead = (values > values[:, None]) | ((values == values[:, None]) & (index < index[:, None]))
    return jnp.argmax(jnp.sum(ahead, axis=1) == index[:, None], axis=1)


def simplex(terrain: Terrain, x: Array, axes: Array) -> tuple[Array, Array]:
    """Nelder and Mead's search, which needs no slope and so can slide along a cliff."""
    size = len(x)
    # Reflection, expansion, and contraction outside and inside.
    factors = np.array([1, 1 + 2 / max(size, 2), 0.5, -0.5])[:, None]

    def advance(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        points, values, count = carry
        order = _descending(values)
        points, values = points[order], values[order]
        centre = jnp.mean(points[:-1], axis=0)
        tried = jnp.vstack([centre + factors * (centre - points[-1]), (points + points[0]) / 2])
        found = terrain.values(tried)
        outward = jnp.where((found[0] > values[0]) & (found[1] > found[0]), 1, 0)
        pick = jnp.where(found[0] > values[-2], outward, jnp.where(found[0] > values[-1], 2, 3))
        replaced = points.at[-1].set(tried[pick]), values.at[-1].set(found[pick])
        points, values = choose(found[pick] > values[-1], replaced, (tried[4:], found[4:]))
        return points, values, count + 1

    def unfinished(carry: tuple[Array, Array, Array]) -> Array:
        _, values, count = carry
        return ~(jnp.ptp(values) < 1e-13) & (count < 400 * size)

    points = jnp.vstack([x, x + axes.T])
    points, values, _ = lax.while_loop(
        unfinished, advance, (points, terrain.values(points), jnp.zeros((), int))
    )
    return points[jnp.argmax(values)], jnp.max(values)
