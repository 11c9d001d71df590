"""Damped Newton ascent, as a step kernel that leaves the evaluating to its driver.

A driver evaluates the function at `state.trial` and calls `step`, until `state.outcome` is no
longer `CLIMBING`. Every test is in units of log-density, so the data's units do not matter.

The climb starts boldly, which suits ordinary models. If the ground proves rough it starts again
cautiously, with steps limited relative to each parameter's size: a long step over rough ground
tends to land in another basin.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.derivatives import Quadratic
from estimax.solve.linalg import eliminate, invert
from estimax.solve.status import Ends, Reason, Solution

CLIMBING, CONVERGED, STOPPED = 0, 1, 2
RUNAWAY = 230.0  # a logarithmic coordinate beyond this stands for a factor of 1e100
QUICK_STEPS = 100  # the budget of a first attempt

_BOLD_DAMPING, _CAUTIOUS_DAMPING = 0.1, 1.0
_ROUGH = 4  # this many overshoots make the ground rough
_SMALL_GAIN = 1e-2  # below this, rounding in the value may outweigh the gain of a step
_LOG_REACH = 3.0


class State(NamedTuple):
    origin: Array
    x: Array
    here: Quadratic
    trial: Array
    move: Array  # from x to trial, in the coordinates of the derivatives
    predicted: Array  # the gain that the quadratic promises for that move
    pivots: Array
    scale: Array  # of each axis's damping
    damping: Array
    least_pivot: Array  # relative to the scale: damping far below it has no effect
    overshoots: Array  # long trials rejected so far
    stumbles: Array  # tiny trials rejected so far, which only rounding or a kink explains
    failures: Array  # trials rejected in a row
    idle: Array  # negligible steps in a row
    steps: Array
    outcome: Array


def off_round_numbers(x: Array) -> Array:
    """`x`, moved by a hair. Round numbers are where derivatives are wrong: at the tie inside a
    `maximum`, or at the corner of an `abs`. NumPyro's Bernoulli has both at a logit of zero."""
    hair = (1 + np.sqrt(np.arange(2.0, len(x) + 2)) % 0.7).astype(x.dtype)
    return x + hair * (1e-30 + 4 * jnp.finfo(x.dtype).eps * x)


def start(x: Array, cautious: bool = False) -> State:
    """The state before the first evaluation."""
    trial = off_round_numbers(x)
    zero, zeros, count = jnp.zeros((), x.dtype), jnp.zeros_like(x), jnp.zeros((), np.int32)
    nowhere = Quadratic(zero - np.inf, zeros, jnp.zeros(2 * x.shape, x.dtype))
    damping = zero + (_CAUTIOUS_DAMPING if cautious else _BOLD_DAMPING)
    counts = (count + _ROUGH * cautious, *[count] * 5)
    return State(x, x, nowhere, trial, zeros, zero + np.inf, zeros, zeros, damping, zero, *counts)


def resolution(x: Array, diagonal: Array) -> Array:
    """The log-density lost by rounding each coordinate of `x` to a neighbouring float."""
    return jnp.abs(diagonal) * (jnp.finfo(x.dtype).eps * x) ** 2


@jax.jit  # traced once for each size
def step(
    state: State, found: Quadratic, ends: Ends, limit: Any, basis: Array | None = None
) -> State:
    """Accept or reject the trial point, whose expansion is `found`, and choose the next.

    With a `basis`, derivatives are taken along its columns, and zero columns stay put.
    """
    eps = float(jnp.finfo(state.x.dtype).eps)
    cautious = state.overshoots >= _ROUGH
    accepted, faithful, ratio = _judge_trial(state, found, basis)
    x, here = choose(accepted, (state.trial, found), (state.x, state.here))
    failures = jnp.where(accepted, 0, state.failures + 1)
    damping = _next_damping(state, accepted, ratio, cautious)

    size = jnp.maximum(jnp.abs(x), jnp.abs(state.origin))
    reach = jnp.where(cautious & (state.origin != 0), 0.3 * size, 1e3 * (1 + size))
    diagonal, curvature = _tamed(here, jnp.where(ends.logarithmic, _LOG_REACH, reach), basis)
    scale = jnp.maximum(diagonal, 0.9 * cautious * state.scale)
    axes, pivots = eliminate(curvature, damping * scale + 16 * eps * diagonal, jnp.zeros_like(x))
    slopes = _times(axes.T, here.gradient)
    move = _times(axes, slopes / jnp.abs(pivots))
    shift = move if basis is None else basis @ move
    shorten = 1 / jnp.maximum(1, jnp.max(jnp.abs(shift) * ends.logarithmic) / (2 * _LOG_REACH))
    move, trial = move * shorten, x + shift * shorten
    predicted = jnp.sum(move * (here.gradient - _times(here.curvature, move) / 2))

    least_pivot = jnp.min(pivots / scale)
    decrement = jnp.sum(slopes**2 / jnp.abs(pivots))
    floor = 4 * _floor(x, here, basis)
    # In a sound problem the curvature settles as the steps shrink. On the way to a bound or to
    # infinity it changes by a fixed factor a step, however small the gradient becomes.
    settled = jnp.all(jnp.abs(pivots - state.pivots) <= 0.05 * pivots)
    # Stop when the step that is left would change neither the estimate nor its covariance.
    drift = jnp.max((here.curvature - state.here.curvature) ** 2 / diagonal / diagonal[:, None])
    steady = (decrement < 1e-11) & (drift * decrement < 1e-17 * least_pivot**2 * state.predicted)
    close = steady | (decrement < 4 * eps + jnp.minimum(floor, 1e-4))
    close &= damping < 0.1 * least_pivot
    converged = _stored(accepted & faithful & settled & close)
    negligible = (decrement < max(1e-10, 4 * eps) + floor) & (predicted < 1.01 * state.predicted)
    extreme = (damping < 1e-9) | (damping > 1e6)
    idle = jnp.where(negligible & extreme, state.idle + 1, state.idle * ~accepted)
    stumbles = state.stumbles + (~accepted & (state.predicted < 1e-6))
    # A start that is exactly right shows nothing of how the curvature settles, so step off it.
    kick = _times(axes, 0.01 * lax.rsqrt(pivots))
    exact = (decrement == 0) & (state.steps < 2) & ~cautious & ~converged
    exact = _stored(exact & jnp.all((jnp.diag(here.curvature) > 0) & (jnp.abs(kick) < 1 + size)))
    stopped = (
        (idle > 2)
        | (failures > 14)
        | (stumbles > 24)
        | (state.steps >= limit)
        | ~jnp.isfinite(here.value)
        | ((decrement == 0) & ~exact)
        | jnp.any(ends.logarithmic & (jnp.abs(x) > RUNAWAY))
    )
    outcome = jnp.where(converged, CONVERGED, jnp.where(stopped, STOPPED, CLIMBING))
    overshoots = state.overshoots + (~accepted & (state.predicted > _SMALL_GAIN))
    counts = (overshoots, stumbles, failures, idle, state.steps + 1, outcome.astype(np.int32))
    trial, predicted = jnp.where(exact, x + kick, trial), jnp.where(exact, np.inf, predicted)
    here = here._replace(value=jnp.where(exact, -np.inf, here.value))
    after = State(
        state.origin, x, here, trial, move, predicted, pivots, scale, damping, least_pivot, *counts
    )
    return choose(~cautious & (overshoots >= _ROUGH), start(state.origin, cautious=True), after)


def is_climbing(state: State) -> Array:
    return state.outcome == CLIMBING


def climb(
    evaluate: Callable[[Array], Quadratic],
    state: State,
    ends: Ends,
    limit: Any,
    basis: Array | None = None,
) -> State:
    """Drive `step` by a `while_loop`."""
    return lax.while_loop(
        is_climbing,
        lambda state: step(state, evaluate(state.trial), ends, limit, basis),
        state,
    )


def conclude(x: Array, here: Quadratic, outcome: Array, ends: Ends) -> Solution:
    """Clear a plainly sound fit at no further cost, and leave any other `UNDECIDED`."""
    cov = invert(here.curvature)
    inflation = jnp.diag(cov) * jnp.diag(here.curvature)
    most = 1e7 if x.dtype == np.float64 else 1e3  # leaves enough digits in the covariance
    resolved = jnp.sum(resolution(x, jnp.diag(here.curvature))) < 1e-4
    # A logarithm this uncertain may be a ripple of rounding on the way to a bound.
    vague = ends.logarithmic & (jnp.diag(cov) > 1e3)
    sound = (outcome == CONVERGED) & jnp.all((inflation < most) & ~vague) & resolved
    reason = jnp.where(sound, Reason.SOUND, Reason.UNDECIDED).astype(np.int32)
    x = jnp.where(sound, x + _times(cov, here.gradient), x)
    return Solution(x, here.value, cov, reason, jnp.zeros(x.shape, bool), jnp.zeros_like(x))


def choose[T](condition: Array, yes: T, no: T) -> T:
    """`jnp.where` over two trees of arrays."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


def _stored(flag: Array) -> Array:
    """XLA copies cheap arithmetic into each of its users, but works out a root only once."""
    return lax.sqrt(flag.astype(np.float32)) > 0


def _times(matrix: Array, vector: Array) -> Array:
    """A product that fuses with its neighbours, which for tiny matrices beats a library call."""
    return jnp.sum(matrix * vector, axis=1)


def _floor(x: Array, here: Quadratic, basis: Array | None) -> Array:
    diagonal = jnp.diag(here.curvature)
    if basis is not None:  # triangular, so this is a lower bound on the raw curvature
        own = jnp.diag(basis) ** 2
        diagonal = jnp.where(own > 0, diagonal / own, 0)
    return jnp.sum(resolution(x, diagonal))


def _judge_trial(state: State, found: Quadratic, basis: Array | None) -> tuple[Array, Array, Array]:
    """Whether to accept, whether value and gradient agreed, and the gain over the prediction."""
    here, predicted = state.here, state.predicted
    coarseness = 64 * jnp.finfo(state.x.dtype).eps * jnp.abs(found.value)
    rounding = coarseness + 8 * jnp.sqrt(_floor(state.trial, found, basis))
    actual = found.value - here.value
    before, after = jnp.sum(here.gradient * state.move), jnp.sum(found.gradient * state.move)
    integrated = (before + after) / 2  # the gain by the gradients, which no constant can swamp
    slack = 1e-10 if state.x.dtype == np.float64 else 1e-3
    faithful = jnp.abs(actual - integrated) <= 0.5 * jnp.abs(integrated) + rounding + slack
    contracting = (jnp.abs(after) <= 0.5 * before) & (actual > -_SMALL_GAIN - rounding)
    small = predicted < _SMALL_GAIN + coarseness
    gain = jnp.where(small, jnp.where(faithful | contracting, integrated, -1), actual)
    # At a start that is right to the last digit, the sign of any gain is rounding.
    gain = jnp.where((predicted > 0) & (predicted < 1e-20) & (state.steps < 5), predicted, gain)
    return _stored(_is_finite(found) & (gain >= 0)), faithful, gain / predicted


def _is_finite(found: Quadratic) -> Array:
    return jnp.isfinite(found.value + jnp.sum(found.gradient) + jnp.sum(found.curvature))


def _next_damping(state: State, accepted: Array, ratio: Array, cautious: Array) -> Array:
    trusted = jnp.clip(state.predicted, 0.01, 0.1)
    eased = jnp.where(ratio > 0.75, trusted, jnp.where(ratio > 0.25, 0.7, 2.0))
    eased = jnp.where(state.steps == 0, 1, eased)
    effective = 0.25 * jnp.abs(state.least_pivot) * (~cautious | (state.failures > 3))
    growth = (2 << state.failures).astype(state.damping.dtype)
    raised = jnp.maximum(state.damping, effective + 1e-14) * growth
    return jnp.where(accepted, state.damping * eased, raised)


def _tamed(here: Quadratic, reach: Array, basis: Array | None) -> tuple[Array, Array]:
    """The curvature and its diagonal's size, raised so that no axis alone oversteps `reach`."""
    per_step = 1 / reach if basis is None else jnp.max(jnp.abs(basis) / reach[:, None], axis=0)
    diagonal = jnp.diag(here.curvature)
    size = jnp.maximum(jnp.abs(diagonal), jnp.abs(here.gradient) * per_step)
    size = jnp.where(size > 1e3 * jnp.finfo(size.dtype).tiny, size, 1)
    raised = jnp.where(diagonal < 0, -size, size)
    return size, jnp.where(jnp.eye(len(size), dtype=bool), raised, here.curvature)
