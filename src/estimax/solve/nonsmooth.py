"""Maximisers for where Newton's method stalls: BFGS for kinks, and a swarm for cliffs."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.newton import choose
from estimax.solve.surface import Surface, coarseness, finite_or_worst

MOST_AT_A_CLIFF = 10  # beyond this many parameters a swarm takes too long


class _Search(NamedTuple):
    x: Array
    value: Array
    gradient: Array
    root: Array  # a square root of the inverse curvature
    step: Array
    low: Array
    high: Array
    tries: Array
    calls: Array


def bfgs(surface: Surface, x: Array, axes: Array) -> tuple[Array, Array]:
    """BFGS with a weak Wolfe line search, which converges linearly on kinked functions: its
    curvature estimate grows without bound across each kink, so its steps come to follow them."""
    zero, one, none = jnp.zeros(()), jnp.ones(()), jnp.zeros((), int)

    def advance(s: _Search) -> _Search:
        whitened = s.gradient @ s.root
        move = s.step * whitened
        shift = s.root @ move
        value, gradient = surface.value_and_gradient(s.x + shift)
        rose = (finite_or_worst(value) > s.value) & jnp.isfinite(jnp.sum(gradient))
        turned = (gradient @ shift < 0.5 * move @ whitened) | (s.calls == 0)

        change = (s.gradient - gradient) @ s.root
        curve = move @ change
        update = jnp.outer(shift, move / jnp.sqrt(move @ move * curve) - change / curve)
        root = jnp.where(curve > 0, s.root + update, s.root)
        moved = _Search(s.x + shift, value, gradient, root, one, zero, one * np.inf, none, s.calls)

        low, high = jnp.where(rose, s.step, s.low), jnp.where(rose, s.high, s.step)
        step = jnp.where(jnp.isinf(high), 2 * low, (low + high) / 2)
        retry = s._replace(step=step, low=low, high=high, tries=s.tries + 1)
        return choose(rose & turned, moved, retry)._replace(calls=s.calls + 1)

    def unfinished(s: _Search) -> Array:
        promising = (jnp.sum((s.gradient @ s.root) ** 2) > 1e-15) | (s.calls == 0)
        return promising & (s.tries < 60) & (s.calls < 2000 + 500 * len(x))

    first = _Search(x, -one * np.inf, jnp.zeros_like(x), axes, one, zero, one * np.inf, none, none)
    last = lax.while_loop(unfinished, advance, first)
    return last.x, last.value


def swarm(surface: Surface, x: Array, axes: Array, seed: Array) -> tuple[Array, Array]:
    """Walkers that roam above a slowly rising level. They need no slope, and as they move by
    each other's differences, the swarm takes the shape of whatever corner holds the maximum."""
    size = len(x)
    count, settling = 16 + 6 * size, 60 * size
    rng = np.random.default_rng(0)
    strides = jnp.asarray(10 ** rng.uniform(-1, 0.2, (251, count, 1)) / np.sqrt(size))
    jitters = jnp.asarray(
        rng.normal(size=(31, count, size)) * 10 ** rng.uniform(-4, 2, (31, count, 1))
    )
    partners = jnp.asarray(rng.integers(count, size=(241, 2, count)))

    def advance(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        points, values, level, turn = carry
        draw = turn + 53 * seed
        first, second = points[partners[draw % len(partners)]]
        jitter = jnp.where(turn < settling / 2, jitters[draw % len(jitters)] @ axes.T, 0)
        tried = points + strides[draw % len(strides)] * (first - second) + jitter
        found = surface.values(tried)
        moves = found > jnp.minimum(level, values)
        points, values = jnp.where(moves[:, None], tried, points), jnp.where(moves, found, values)
        lagging = jnp.mean(values) - jnp.std(values)
        return (
            points,
            values,
            jnp.where(turn < settling, level, jnp.maximum(level, lagging)),
            turn + 1,
        )

    def unfinished(carry: tuple[Array, Array, Array, Array]) -> Array:
        _, values, _, turn = carry
        spread = jnp.ptp(values) > 1e-10 + coarseness(jnp.max(values))
        return (turn < settling) | (spread & (turn < 3000 * size))

    value = surface.values(x[None])
    first = jnp.tile(x, (count, 1)), jnp.tile(value, count), value[0] - 1, jnp.zeros((), int)
    points, values, _, _ = lax.while_loop(unfinished, advance, first)
    return points[jnp.argmax(values)], jnp.max(values)
