"""BFGS ascent for a function whose gradient is exact and whose Hessian is dear.

The curvature is measured by differences of gradients: roughly at the start, and closely at the end.
Only that last measurement is reported, never the running estimate. Every test is in units of
log-density or of standard errors, so the data's units do not matter.

`climb` is the one pure function, so the gradient is compiled once. The host measures with it too.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.newton import CONVERGED, QUICK_STEPS, RUNAWAY, STOPPED, choose

type _Gradients = Callable[[np.ndarray], np.ndarray]  # a row for each point

_PROBE = 1e-4  # the step of a difference, in standard errors
_CLOSE = 1e-9  # the squared distance from the maximum, likewise
_WORTH_MEASURING = 1e-3  # a climb that stalls this close has a poor estimate of the curvature
_LOST = 1e-4  # a gain that the rounding of a long sum may hide
_LOG_REACH = 1.0  # the longest step in a logarithmic coordinate
_LEAST_SHARE = 0.01  # of the axes' own curvature, which every direction is given at the start
_MOST_BEND = 0.01  # by which the curvature may differ between the two sides of a sound maximum
_MOST_ASYMMETRY = 1e-4  # which only rounding or a jump can cause
_TRIES = 4


class Local(NamedTuple):
    """The function near one point. `curvature` is minus the Hessian."""

    value: Any
    gradient: Any
    curvature: Any


class State[M](NamedTuple):
    x: Any
    here: Local
    memory: M  # what the evaluation at `x` left, for the next to start from
    step: Any  # to the next trial
    reach: Any  # how long a step may be, in standard errors
    decrement: Any  # the squared distance from the maximum, likewise


def climb[M](
    evaluate: Callable[[Array, M], tuple[Array, Array, M]],
    state: State[M],
    logarithmic: np.ndarray,
    budget: Array,
) -> State[M]:
    """At most `budget` trials, and at least one."""

    def advance(now: State[M]) -> State[M]:
        x, here, memory, step, reach, _ = now
        value, gradient, found = evaluate(x + step, memory)
        gain = jnp.where(jnp.isfinite(value + gradient.sum()), value - here.value, -np.inf)
        slope, length = step @ here.gradient, jnp.sqrt(step @ here.curvature @ step)
        # Near the top a gain is lost in the rounding of the values, and the slopes tell it better.
        is_level = (jnp.abs(gain) < _LOST) & (slope < _LOST) & (jnp.abs(gradient @ step) < slope)
        there = Local(value, gradient, _updated(here.curvature, step, here.gradient - gradient))
        shorter = length * jnp.maximum(slope / (2 * (slope - gain)), 0.2)  # a parabola's top
        x, here, memory, reach = choose(
            (gain > 0) | is_level, (x + step, there, found, 2 * reach), (x, here, memory, shorter)
        )
        move, decrement = _restrained(here, logarithmic)
        step = move * jnp.minimum(1, reach * lax.rsqrt(move @ here.curvature @ move))
        return State(x, here, memory, step, reach, decrement)

    def goes_on(now: tuple[State[M], Array]) -> Array:
        (x, _, _, _, reach, decrement), trials = now
        has_room = (reach**2 > _CLOSE) & jnp.all(jnp.abs(x) * logarithmic < RUNAWAY)
        return (trials == 0) | ((trials < budget) & (decrement > _CLOSE) & has_room)

    first = state, jnp.zeros_like(budget)
    return lax.while_loop(goes_on, lambda now: (advance(now[0]), now[1] + 1), first)[0]


@np.errstate(all="ignore")
def maximise[M](
    run: Callable[[State[M], np.int32], State[M]],
    x: np.ndarray,
    memory: M,
    spread: Callable[[Callable[[np.ndarray], np.ndarray], np.ndarray], Iterable[np.ndarray]] = map,
) -> tuple[np.ndarray, Local, int]:
    """Where the climb ended, the function there, and the outcome as `newton` gives it.

    `run(state, budget)` is a compiled `climb`, and `spread` is like `map`.
    """

    def from_point(x: np.ndarray, curvature: np.ndarray, budget: int) -> State[M]:
        unknown, far = Local(np.float64(-np.inf), x * np.nan, curvature), np.float64(np.inf)
        return run(State(x, unknown, memory, 0 * x, far, far), np.int32(budget))

    def gradients(points: np.ndarray) -> np.ndarray:
        return np.array(
            [*spread(lambda x: np.asarray(from_point(x, unit, 1).here.gradient), points)]
        )

    state = from_point(x, unit := np.eye(len(x)), 1)
    here, memory = Local(*map(np.asarray, state.here)), state.memory
    if not np.isfinite(here.value):
        return x, here, STOPPED
    curvature = _first_curvature(gradients, x, here.gradient)
    with suppress(np.linalg.LinAlgError):  # the curvature is not that of a maximum
        for _ in range(_TRIES):
            state = from_point(x, curvature, QUICK_STEPS + 5 * len(x))
            x, here, memory = np.asarray(state.x), Local(*map(np.asarray, state.here)), state.memory
            if not 0 <= float(state.decrement) < _WORTH_MEASURING:
                break
            curvature, is_settled = _measured(gradients, x, here)
            here = here._replace(curvature=curvature)
            if (
                is_settled
                and np.linalg.solve(curvature, here.gradient) @ here.gradient < 10 * _CLOSE
            ):
                return x, here, CONVERGED
    return x, here, STOPPED


def _restrained(here: Local, logarithmic: np.ndarray) -> tuple[Array, Array]:
    """Newton's move, with the logarithms damped until none goes far; and twice the gain that the
    whole move promises. Merely shortening it would let a logarithm that no longer matters, on its
    way to a bound, hold up all the rest."""

    def damped(last: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, decrement, damping = last
        move = jnp.linalg.solve(here.curvature + damping * np.diag(logarithmic), here.gradient)
        decrement = jnp.where(damping == 0, move @ here.gradient, decrement)
        least = decrement / jnp.sum(move**2 * logarithmic) / 8
        return move, decrement, jnp.where(damping == 0, jnp.abs(least) + 1e-300, 2 * damping)

    def is_long(now: tuple[Array, Array, Array]) -> Array:
        return (now[2] == 0) | (jnp.max(jnp.abs(now[0]) * logarithmic) > _LOG_REACH)

    return lax.while_loop(is_long, damped, (here.gradient, jnp.zeros(()), jnp.zeros(())))[:2]


def _updated(curvature: Array, step: Array, fall: Array) -> Array:
    """By the `fall` of the gradient along a step. Powell's damping keeps it positive definite."""
    expected = curvature @ step
    was, now = expected @ step, fall @ step
    fall = jnp.where(now < 0.2 * was, expected + (fall - expected) * 0.8 * was / (was - now), fall)
    change = jnp.outer(fall, fall) / (fall @ step) - jnp.outer(expected, expected) / was
    return curvature + jnp.where(was > 0, change, 0)


def _first_curvature(gradients: _Gradients, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """By forward differences whose steps adapt to each scale; and made positive definite."""
    steps = _PROBE * np.where(abs(x) > 1e-20, abs(x), 1)
    found, left = np.zeros((len(x), len(x))), np.arange(len(x))
    for _ in range(_TRIES):
        found[left] = (gradient - gradients(x + np.diag(steps)[left])) / steps[left, None]
        wanted = np.nan_to_num(_PROBE / (steps * np.sqrt(abs(np.diag(found)))))
        if not len(left := np.flatnonzero(abs(np.log10(wanted)) > 3)):
            break
        steps[left] *= np.clip(wanted[left], 1e-4, 1e4)
    found = np.where(np.isfinite(found), found, 0)
    scales = np.sqrt(np.where(np.diag(found) == 0, 1, abs(np.diag(found))))
    sizes, axes = np.linalg.eigh((found + found.T) / 2 / scales / scales[:, None])
    sizes = sizes if sizes[0] > 1e-8 else np.maximum(abs(sizes), _LEAST_SHARE)
    return (axes * sizes) @ axes.T * scales * scales[:, None]


def _measured(gradients: _Gradients, x: np.ndarray, here: Local) -> tuple[np.ndarray, bool]:
    """The curvature by central differences along axes of one standard error, and whether it is
    settled. On the way to a bound or to infinity it is not: it differs between the two sides."""
    root = np.linalg.cholesky(here.curvature)
    axes = np.linalg.inv(root)
    points = x + np.linalg.solve(here.curvature, here.gradient) + _PROBE * np.vstack([axes, -axes])
    moves, falls = (points - x) @ root, (here.gradient - gradients(points)) @ axes.T
    unit = np.linalg.solve(*(np.subtract(*np.split(each, 2)) for each in (moves, falls)))
    bend, asymmetry = np.max(abs(falls - moves @ unit)) / _PROBE, np.max(abs(unit - unit.T))
    unit = (unit + unit.T) / 2
    least = np.linalg.eigvalsh(unit)[0]
    is_settled = least > 0.1 and bend < _MOST_BEND * least and asymmetry < _MOST_ASYMMETRY * least
    return root @ unit @ root.T, bool(is_settled)
