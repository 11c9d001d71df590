"""Many parameters: optax's L-BFGS, and a verdict that never forms the Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve import newton
from estimax.solve.status import Ends, Reason, Solution
from estimax.solve.surface import coarseness, finite_or_worst

type Function = Callable[[Array], Array]

_ROUNDS, _STEPS = 8, 2500


def curvature_product(function: Function, x: Array) -> tuple[Array, Function]:
    """The gradient at `x`, and a function that multiplies by minus the Hessian there."""
    gradient, product = jax.linearize(jax.grad(function), x)
    return gradient, lambda v: -product(v)


def equilibrate(product: Function, size: int) -> Array:
    """A scale for each coordinate that evens out the curvature, from a few random products."""
    signs = jnp.asarray(np.random.default_rng(0).choice([-1.0, 1.0], (4, size)))

    def refine(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scale, _, count = carry
        rows = jnp.sqrt(
            jnp.mean(jax.vmap(lambda v: scale * product(scale * v))(signs) ** 2, axis=0)
        )
        logs = jnp.log(rows)
        known = jnp.isfinite(logs)
        typical = jnp.sum(jnp.where(known, logs, 0)) / jnp.maximum(jnp.sum(known), 1)
        offset = jnp.where(known, logs - typical, 0)
        # Small differences are sampling noise, and following them would spoil the conditioning.
        offset = jnp.where(jnp.abs(offset) > 1.5, offset, 0)
        return scale * jnp.exp(-(typical + offset) / 2), jnp.max(jnp.abs(offset)), count + 1

    first = jnp.ones(size), jnp.asarray(np.inf), jnp.zeros((), int)
    return lax.while_loop(lambda c: (c[1] > 3) & (c[2] < 12), refine, first)[0]


def ascend(
    function: Function, x: Array, scale: Array, tolerance: Any, steps: int = _STEPS
) -> Array:
    import optax  # on use: small fits should not wait for it

    def loss(z: Array) -> Array:
        value = function(x + scale * z)
        return jnp.where(jnp.isfinite(value), -value, np.nan)  # optax backs out of NaN only

    optimiser, evaluate = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def advance(carry: tuple[Array, Any, Array, Array]) -> tuple[Array, Any, Array, Array]:
        z, state, _, count = carry
        value, gradient = evaluate(z, state=state)
        move, state = optimiser.update(
            gradient, state, z, value=value, grad=gradient, value_fn=loss
        )
        fine = jnp.isfinite(optax.tree.get(state, "value"))
        return jnp.where(fine, z + move, z), state, jnp.where(fine, -move @ gradient, 0), count + 1

    zero = jnp.zeros_like(x)
    first = zero, optimiser.init(zero), jnp.asarray(np.inf), jnp.zeros((), int)
    return (
        x + scale * lax.while_loop(lambda c: (c[2] > tolerance) & (c[3] < steps), advance, first)[0]
    )


def _solve(product: Function, target: Array) -> tuple[Array, Array]:
    """Conjugate gradients, until even one singular direction would have shown in the residual.

    Returns the solution, or else the direction that had no curvature, and which it was.
    """

    def advance(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        solution, residual, direction, _, count = carry
        pushed = product(direction)
        curve, size = direction @ pushed, residual @ residual
        curved = curve > 1e-11 * (direction @ direction)
        left = residual - size / curve * pushed
        onward = left + (left @ left) / size * direction
        return (
            jnp.where(curved, solution + size / curve * direction, direction),
            left,
            onward,
            curved,
            count + 1,
        )

    def unfinished(carry: tuple[Array, ...]) -> Array:
        return carry[3] & (carry[1] @ carry[1] > 1e-3) & (carry[4] < 2 * _STEPS)

    first: Any = jnp.zeros_like(target), target, target, jnp.ones((), bool), jnp.zeros((), int)
    solution, residual, _, curved, _ = lax.while_loop(unfinished, advance, first)
    return solution, curved & (residual @ residual <= 1e-3)


class _Round(NamedTuple):
    solution: Solution
    number: Array
    again: Array


def maximise(function: Function, x: Array, ends: Ends) -> Solution:
    """Climb in rounds, rescaling the coordinates before each. `cov` is left empty."""
    size = len(x)
    rng = np.random.default_rng(1)
    target = rng.choice([-1.0, 1.0], size) * rng.uniform(0.5, 1.5, size)

    def one_round(last: _Round) -> _Round:
        x = last.solution.x
        scale = equilibrate(curvature_product(function, x)[1], size)
        x = ascend(function, x, scale, 1e-10 * 0.1**last.number)
        value = finite_or_worst(function(x))
        gradient, product = curvature_product(function, x)
        weak, definite = _solve(lambda v: scale * product(scale * v), jnp.asarray(target))
        # `weak @ target` estimates the trace of the covariance, so this bounds the decrement.
        trace = jnp.where(definite, weak @ target, size)
        stationary = jnp.sum((scale * gradient) ** 2) * trace < 1e-8 * size

        direction = scale * weak / jnp.sqrt(jnp.where(definite, trace, weak @ weak))
        values, slopes = jax.vmap(jax.value_and_grad(function))(
            x + np.array([[0.2], [-0.2]]) * direction
        )
        drops = value - values
        quadratic = jnp.all(jnp.abs(drops / 0.02 - 1) < 0.5 + 50 * coarseness(value))
        lopsided = ~(jnp.max(drops) < 10 * jnp.abs(jnp.min(drops)) + 1e-6)
        uneven = jnp.nan_to_num(jnp.abs(jnp.sum(slopes, axis=0) * direction), nan=1e300)
        share = jnp.where(definite, uneven, jnp.abs(weak))
        suspect = share > 0.1 * jnp.max(share)
        far = ends.logarithmic & (jnp.abs(x) > 8) & (jnp.abs(gradient) < 1e-6) & suspect
        bounded = far & jnp.where(x < 0, ends.bounded_below, ends.bounded_above)
        reason = jnp.select(
            [~stationary, definite & quadratic, jnp.any(bounded), lopsided | definite],
            [Reason.STALLED, Reason.SOUND, Reason.UNDECIDED, Reason.ASYMPTOTE],
            Reason.RIDGE,
        ).astype(np.int32)
        suspect &= reason != Reason.SOUND
        found = last.solution._replace(x=x, value=value, reason=reason, suspect=suspect)
        progress = value > last.solution.value + coarseness(value)
        doubtful = ~stationary | ((reason != Reason.SOUND) & (last.number == 0))
        return _Round(found, last.number + 1, doubtful & progress & (last.number < _ROUNDS))

    x = newton.off_round_numbers(x)
    undecided = jnp.asarray(Reason.UNDECIDED, np.int32)
    blank = Solution(x, x[0] - np.inf, jnp.zeros((0, 0)), undecided, x != x, jnp.zeros_like(x))
    first = _Round(blank, jnp.zeros((), int), jnp.ones((), bool))
    return lax.while_loop(lambda r: r.again, one_round, first).solution
