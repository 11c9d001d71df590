"""Laplace's approximation to an integral, with exact derivatives."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from estimax.latent.integrand import Integrand
from estimax.latent.systems import Entries, Factor, System
from estimax.solve.newton import choose

_STEPS = 200
_LEAST_DAMPING = 0.01
_BRISK = 0.03  # a factor is kept while each step leaves under this share of the decrement


class Peak(NamedTuple):
    at: Array  # NaN if no mode was found
    factor: Factor  # of minus the Hessian there. It carries no derivative


type _Search = tuple[Integrand, Array, Peak | None]
type _Matrix = tuple[Entries, Factor]


class _Climb(NamedTuple):
    at: Array
    value: Array
    move: Array
    decrement: Array  # twice the gain that the move promises
    length: Array  # of the next step, as a share of the move
    damping: Array
    steps: Array
    is_done: Array
    keeps_factor: Array  # whether the next step can do without a new one
    entries: Entries
    factor: Factor


def irregular(size: int) -> Array:
    """Fixed values with no pattern that a model could share: 2.4 is about the golden angle."""
    return jnp.cos(1 + 2.4 * jnp.arange(size))


def no_peak(system: System) -> Peak:
    """Stands for a peak nearby, before any has been found."""
    shapes = jax.eval_shape(lambda: Peak(system.diagonal(e := system.zeros()), system.factor(e)))
    return jax.tree.map(lambda each: np.full(each.shape, np.nan, each.dtype), shapes)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def peak(system: System, function: Integrand, start: Array, near: Peak | None = None) -> Peak:
    """`near` is that of a similar function. Its place and its factor save most of the search."""
    if function.is_gaussian:
        factor = system.factor(entries := system.entries(function, start))
        at, is_found = start + system.solve(factor, jax.grad(function)(start)), jnp.array(True)
    else:
        at, *_, is_found, _, entries, factor = _climbed(system, function, start, near)
    is_found &= has_pattern(system, function, at, entries) & jnp.isfinite(factor.log_det)
    return Peak(jnp.where(is_found, at, np.nan), factor)


@peak.defjvp
def _peak_moves(system: System, primals: _Search, tangents: _Search) -> tuple[Peak, Peak]:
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
def log_det(system: System, entries: Entries, factor: Factor) -> Array:
    """From their `factor`. Its derivative needs only the inverse on the matrix's own pattern."""
    return factor.log_det


@log_det.defjvp
def _log_det_moves(system: System, primals: _Matrix, tangents: _Matrix) -> tuple[Array, Array]:
    return log_det(system, *primals), optax.tree.vdot(_slopes(system, *primals), tangents[0])


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slopes(system: System, entries: Entries, factor: Factor) -> Entries:
    """Only a second derivative has to factorise the entries again."""
    return system.slopes(factor)


@_slopes.defjvp
def _slopes_move(system: System, primals: _Matrix, tangents: _Matrix) -> tuple[Entries, Entries]:
    return jax.jvp(lambda entries: system.slopes(system.factor(entries)), primals[:1], tangents[:1])


def log_integral(system: System, function: Integrand, found: Peak, entries: Array) -> Array:
    """Of the exponential of `function`, whose matrix has these `entries` at the peak."""
    volume = found.at.size * np.log(2 * np.pi) - log_det(system, entries, found.factor)
    return function(found.at) + volume / 2


def has_pattern(system: System, function: Integrand, u: Array, entries: Array) -> Array:
    """Whether the entries give the curvature along an irregular direction, as they do unless the
    function couples effects that the system takes to be apart."""
    widths = lax.rsqrt(jnp.abs(system.diagonal(entries)))
    v = irregular(len(u)) * jnp.where(jnp.isfinite(widths), widths, 1)
    bend = jax.jvp(lambda u: jax.jvp(function, (u,), (v,))[1], (u,), (v,))[1]
    return jnp.abs(bend + system.quadratic(entries, v)) < len(u) * jnp.finfo(u.dtype).eps ** 0.6


def _climbed(system: System, function: Integrand, start: Array, near: Peak | None) -> _Climb:
    """Newton's method with backtracking, and with damping where the function is not concave."""
    eps = float(jnp.finfo(start.dtype).eps)

    def advance(last: _Climb) -> _Climb:
        u = last.at + last.length * last.move
        value, slope = jax.value_and_grad(function)(u)
        rose = jnp.isfinite(value) & (value >= last.value - 256 * eps * jnp.abs(value))
        rose |= jnp.isfinite(value) & (last.decrement < eps**0.4)  # too small a gain to be seen

        def factorised() -> _Matrix:
            entries = system.entries(function, u)
            more = last.damping * (jnp.abs(system.diagonal(entries)) + eps**0.25 * jnp.abs(slope))
            return entries, system.factor(system.raised(entries, more))

        # Searches with no peak nearby are mostly under `vmap`, which would take both branches.
        is_new = near is None or rose & ~last.keeps_factor
        entries, factor = lax.cond(is_new, factorised, lambda: (last.entries, last.factor))
        move = system.solve(factor, slope)
        decrement = move @ slope
        is_concave = jnp.isfinite(decrement + factor.log_det)
        is_newton = rose & is_concave & (last.damping == 0)
        # Rounding is in control once a tiny decrement no longer falls.
        is_level = (decrement < eps**0.4) & (decrement > last.decrement / 4)
        is_done = is_new & is_newton & (is_level | (decrement < eps**1.1))
        # The last step has a new factor, since the determinant is wanted at the peak itself.
        is_last = decrement**2 < eps**1.1 * jnp.minimum(last.decrement, 1)
        keeps = is_newton & ~is_last & (decrement < _BRISK * jnp.minimum(last.decrement, len(u)))
        eased = jnp.where(last.damping > _LEAST_DAMPING, last.damping / 8, 0)
        damping = jnp.where(is_concave, eased, jnp.maximum(8 * last.damping, 0.25))
        move, decrement = jnp.where(is_concave, move, 0), jnp.where(is_concave, decrement, np.inf)
        taken = choose(rose, (u, value, move, decrement), last[:4])
        length, damping = jnp.where(rose, 1, last.length / 4), choose(rose, damping, last.damping)
        return _Climb(*taken, length, damping, last.steps + 1, is_done, keeps, entries, factor)

    def goes_on(now: _Climb) -> Array:
        has_begun = jnp.isfinite(now.value) | (now.steps == 0)
        is_stuck = (now.length < eps) | (now.damping > 1 / eps)
        return has_begun & ~now.is_done & ~is_stuck & (now.steps < _STEPS)

    entries = system.zeros()
    zero, zeros = jnp.zeros((), start.dtype), jnp.zeros_like(start)
    no_steps, far, no = jnp.zeros((), int), zero + np.inf, zero > 0
    if near is None:
        is_near, factor = no, jax.tree.map(jnp.zeros_like, jax.eval_shape(system.factor, entries))
    else:
        is_near, factor = jnp.isfinite(near.at[0]), near.factor
        start = jnp.where(is_near, near.at, start)
    first = _Climb(start, -far, zeros, far, zero + 1, zero, no_steps, no, is_near, entries, factor)
    return lax.while_loop(goes_on, advance, first)
