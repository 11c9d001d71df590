"""The Laplace approximation to an integral whose variables fall into independent groups.

The variables are a matrix with a row for each group. The Hessian is then block diagonal, and one
Hessian-vector product gives a column of every block at once, so the cost is linear in the groups.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.linalg import SMALL_MATRIX, eliminate
from estimax.solve.newton import choose

type LogJoint = Callable[[Array], Array]

_STEPS = 200


class Peak(NamedTuple):
    at: Array
    value: Array
    axes: Array  # with `pivots`, the factors of each group's block of the Hessian
    pivots: Array
    move: Array  # Newton's step from here
    decrement: Array


class _Climb(NamedTuple):
    here: Peak
    length: Array  # of the next step, as a share of Newton's
    steps: Array
    idle: Array  # how many steps have barely moved the point


def curvature(function: LogJoint, u: Array) -> tuple[Array, Array, Array]:
    """The value, the gradient, and each group's block of minus the Hessian."""

    def column(unit: Array) -> tuple[Array, Array, Array]:
        direction = jnp.broadcast_to(unit, u.shape)
        (value, slope), (_, change) = jax.jvp(jax.value_and_grad(function), (u,), (direction,))
        return value, slope, -change

    return jax.vmap(column, out_axes=(None, None, -1))(jnp.eye(u.shape[1]))


def is_coupled(function: LogJoint, u: Array, blocks: Array) -> Array:
    """Whether the blocks fail to reproduce the Hessian's product with an irregular vector."""
    widths = lax.rsqrt(jnp.abs(jnp.diagonal(blocks, axis1=1, axis2=2)))
    widths = jnp.where(jnp.isfinite(widths), widths, 1)
    probe = widths * irregular(u.shape)
    missed = jax.jvp(jax.grad(function), (u,), (probe,))[1] + _times(blocks, probe)
    return jnp.max(jnp.abs(missed * widths)) > jnp.finfo(u.dtype).eps ** 0.4


def irregular(shape: tuple[int, ...]) -> Array:
    """Fixed values with no pattern that a model could share: 2.4 is about the golden angle."""
    return jnp.cos(2.4 * jnp.arange(math.prod(shape))).reshape(shape)


def _times(blocks: Array, vectors: Array) -> Array:
    return jnp.sum(blocks * vectors[:, None], axis=-1)


def _factored(blocks: Array) -> tuple[Array, Array]:
    def one(block: Array) -> tuple[Array, Array]:
        return eliminate(block, 0.0, jnp.zeros(len(block)))

    if blocks.shape[1] == 1:
        return jnp.ones_like(blocks), blocks[:, 0]
    return jax.vmap(one)(blocks) if blocks.shape[1] <= SMALL_MATRIX else lax.map(one, blocks)


def _solved(axes: Array, pivots: Array, slope: Array) -> Array:
    return _times(axes, _times(axes.swapaxes(1, 2), slope) / jnp.abs(pivots))


def climb(function: LogJoint, start: Array) -> Peak:
    """Newton's method with backtracking. `at` is NaN unless it converged."""
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(carry: _Climb) -> _Climb:
        here, length, count, idle = carry
        u = here.at + length * here.move
        value, slope, blocks = curvature(function, u)
        axes, pivots = _factored(blocks)
        move = _solved(axes, pivots, slope)
        found = Peak(u, value, axes, pivots, move, jnp.sum(move * slope))
        rose = jnp.isfinite(found.decrement) & (value >= here.value - 256 * eps * jnp.abs(value))
        # Rounding is in control once a step moves the point by only a few floats.
        idle += jnp.all(jnp.abs(u - here.at) <= 64 * eps * jnp.max(jnp.abs(u))) & (count > 0)
        return _Climb(choose(rose, found, here), jnp.where(rose, 1, length / 4), count + 1, idle)

    def unfinished(carry: _Climb) -> Array:
        here, _, count, idle = carry
        started = jnp.isfinite(here.value) | (count == 0)
        return started & (here.decrement > eps**0.65) & (count < _STEPS) & (idle < 2)

    zeros, one = jnp.zeros_like(start), jnp.ones(())
    axes = jnp.zeros(start.shape + start.shape[1:])
    first = Peak(start, -np.inf * one, axes, zeros, zeros, np.inf * one)
    peak = lax.while_loop(unfinished, advance, _Climb(first, one, *jnp.zeros(2, int))).here
    return peak._replace(at=jnp.where(peak.decrement < eps**0.3, peak.at + peak.move, np.nan))


def log_integral(function: LogJoint, frozen: LogJoint, start: Array) -> Array:
    """log of the integral of exp(function). `frozen` is the same function, without derivatives.

    It is NaN if no mode is found, or if the groups are not independent.
    """
    peak = lax.stop_gradient(climb(frozen, start))
    # Each step from the mode, with its Hessian held, makes one more derivative of the mode exact.
    u = peak.at
    for _ in range(3):
        u = u + _solved(peak.axes, peak.pivots, jax.grad(function)(u))
    value, _, blocks = curvature(function, u)
    if u.shape[1] <= SMALL_MATRIX:
        log_det = jnp.sum(jnp.log(_factored(blocks)[1]))
    else:
        log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(jnp.linalg.cholesky(blocks), 0, 1, 2)))
    coupled = len(u) > 1 and is_coupled(frozen, *lax.stop_gradient((u, blocks)))
    return jnp.where(coupled, np.nan, value + (u.size * math.log(2 * math.pi) - log_det) / 2)
