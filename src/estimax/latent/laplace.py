"""Laplace's approximation to an integral, with exact derivatives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from estimax.latent.integrand import Integrand
from estimax.latent.systems import Factor, System
from estimax.solve.newton import choose

_STEPS = 200
_LEAST_DAMPING = 0.01


class Peak(NamedTuple):
    at: Array  # NaN if no mode was found
    factor: Factor  # of minus the Hessian there. It carries no derivative


class _Climb(NamedTuple):
    at: Array
    value: Array
    move: Array
    decrement: Array  # twice the gain that the move promises
    length: Array  # of the next step, as a share of the move
    damping: Array
    steps: Array
    is_done: Array
    entries: Array
    factor: Factor


def irregular(size: int) -> Array:
    """Fixed values with no pattern that a model could share: 2.4 is about the golden angle."""
    return jnp.cos(1 + 2.4 * jnp.arange(size))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def peak(system: System, function: Integrand, start: Array) -> Peak:
    if function.is_gaussian:
        factor = system.factor(entries := system.entries(function, start))
        at, is_found = start + system.solve(factor, jax.grad(function)(start)), jnp.array(True)
    else:
        at, *_, is_found, entries, factor = _climbed(system, function, start)
    is_found &= has_pattern(system, function, at, entries) & jnp.isfinite(factor.log_det)
    return Peak(jnp.where(is_found, at, np.nan), factor)


@peak.defjvp
def _peak_moves(
    system: System, primals: tuple[Integrand, Array], tangents: tuple[Integrand, Array]
) -> tuple[Peak, Peak]:
    """The gradient stays zero: the implicit function theorem."""
    found = peak(system, *primals)
    push = jax.jvp(lambda function: jax.grad(function)(found.at), primals[:1], tangents[:1])[1]
    still = jax.tree.map(jnp.zeros_like, found.factor)
    return found, Peak(solved(system, primals[0], found, push), still)


def solved(system: System, function: Integrand, found: Peak, v: Array) -> Array:
    """The inverse of minus the Hessian at the peak, times `v`, with derivatives in all of them."""
    return lax.custom_linear_solve(
        lambda v: -jax.jvp(jax.grad(function), (found.at,), (v,))[1],
        v,
        lambda _, v: system.solve(lax.stop_gradient(found.factor), v),
        symmetric=True,
    )


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def log_det(system: System, entries: Array, known: Array) -> Array:
    """`known` is its value. Its derivative needs only the inverse on the matrix's own pattern."""
    return known


@log_det.defjvp
def _log_det_moves(
    system: System, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    slopes = system.slopes(system.factor(primals[0]))
    return log_det(system, *primals), optax.tree.vdot(slopes, tangents[0])


def log_integral(system: System, function: Integrand, found: Peak, entries: Array) -> Array:
    """Of the exponential of `function`, whose matrix has these `entries` at the peak."""
    volume = found.at.size * np.log(2 * np.pi) - log_det(system, entries, found.factor.log_det)
    return function(found.at) + volume / 2


def has_pattern(system: System, function: Integrand, u: Array, entries: Array) -> Array:
    """Whether the entries give the curvature along an irregular direction, as they do unless the
    function couples effects that the system takes to be apart."""
    widths = lax.rsqrt(jnp.abs(system.diagonal(entries)))
    v = irregular(len(u)) * jnp.where(jnp.isfinite(widths), widths, 1)
    bend = jax.jvp(lambda u: jax.jvp(function, (u,), (v,))[1], (u,), (v,))[1]
    return jnp.abs(bend + system.quadratic(entries, v)) < len(u) * jnp.finfo(u.dtype).eps ** 0.6


def _climbed(system: System, function: Integrand, start: Array) -> _Climb:
    """Newton's method with backtracking, and with damping where the function is not concave."""
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(last: _Climb) -> _Climb:
        u = last.at + last.length * last.move
        (value, slope), entries = jax.value_and_grad(function)(u), system.entries(function, u)
        more = last.damping * (jnp.abs(system.diagonal(entries)) + eps**0.25 * jnp.abs(slope))
        factor = system.factor(system.raised(entries, more))
        move = system.solve(factor, slope)
        decrement = move @ slope
        rose = jnp.isfinite(value) & (value >= last.value - 256 * eps * jnp.abs(value))
        rose |= jnp.isfinite(value) & (last.decrement < eps**0.4)  # too small a gain to be seen
        is_concave = jnp.isfinite(decrement + factor.log_det)
        # Rounding is in control once a tiny decrement no longer falls.
        is_level = (decrement < eps**0.4) & (decrement > last.decrement / 4)
        is_done = rose & is_concave & (last.damping == 0) & (is_level | (decrement < eps**1.1))
        eased = jnp.where(last.damping > _LEAST_DAMPING, last.damping / 8, 0)
        damping = jnp.where(is_concave, eased, jnp.maximum(8 * last.damping, 0.25))
        move, decrement = jnp.where(is_concave, move, 0), jnp.where(is_concave, decrement, np.inf)
        last = last._replace(steps=last.steps + 1, is_done=is_done)
        taken = last._replace(at=u, value=value, move=move, decrement=decrement, damping=damping)
        found = choose(rose, taken, last)._replace(length=jnp.where(rose, 1, last.length / 4))
        return found._replace(entries=entries, factor=factor)

    def goes_on(now: _Climb) -> Array:
        has_begun = jnp.isfinite(now.value) | (now.steps == 0)
        is_stuck = (now.length < eps) | (now.damping > 1 / eps)
        return has_begun & ~now.is_done & ~is_stuck & (now.steps < _STEPS)

    def blank() -> tuple[Array, Factor]:
        return (entries := system.entries(function, start)), system.factor(entries)

    zero, zeros = jnp.zeros((), start.dtype), jnp.zeros_like(start)
    matrices = jax.tree.map(jnp.zeros_like, jax.eval_shape(blank))
    no_steps, far = jnp.zeros((), int), zero + np.inf
    first = _Climb(start, -far, zeros, far, zero + 1, zero, no_steps, zero > 0, *matrices)
    return lax.while_loop(goes_on, advance, first)
