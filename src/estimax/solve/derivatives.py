"""Derivatives, each by the mode that suits it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

UNSUPPORTED = (TypeError, ValueError, NotImplementedError)  # how JAX refuses a transformation

# Long enough to rise above the error of an ODE solver, and short enough to leave five digits.
_STEP_IN_ERRORS = 3e-3
_LONGEST_STEP = 1e-3  # relative to the entry, or to 1 if that is more
_STRAIGHT = 1e-3  # a difference whose two sides are this alike is right to about its square
_TRIES = 8


class Quadratic(NamedTuple):
    """A function near one point. `curvature` is minus the Hessian."""

    value: Array
    gradient: Array
    curvature: Array


def expand(function: Callable[[Array], Array], x: Array) -> Quadratic:
    """Forward over reverse mode, as `jax.hessian`: the best order for vectors of parameters."""

    def gradient(x: Array) -> tuple[Array, tuple[Array, Array]]:
        value, slope = jax.value_and_grad(function)(x)
        return slope, (value, slope)

    def column(unit: Array) -> tuple[Array, tuple[Array, Array]]:
        return jax.jvp(gradient, (x,), (unit,), has_aux=True)[1:]

    # Each column repeats the value and the gradient: `vmap` batches any reference that it meets.
    hessian, (values, gradients) = jax.vmap(column, out_axes=(1, 0))(_basis(x))
    return Quadratic(values[0], gradients[0], -hessian)


def slopes(function: Callable[[Array], Array], x: Array) -> Array:
    """The Jacobian, with a first axis for `x`; by differences if JAX has no forward mode for it."""
    try:
        return jax.vmap(lambda unit: jax.jvp(function, (x,), (unit,))[1])(_basis(x))
    except UNSUPPORTED:
        return differences(function, x)


def differences(function: Callable[[Array], Array], x: Array, is_gradient: bool = False) -> Array:
    """`slopes` by central differences, with steps that adapt to the scale of each entry.

    For the gradient of a log-density, a step is a small share of a standard error. For any other
    function, it changes the values by a small share of their size.
    """
    tiny = float(jnp.finfo(x.dtype).eps)

    def column(i: Array) -> Array:
        def attempt(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            step, best, left = now
            ends = x[i] + step * np.array([-1, 1], x.dtype)
            below, above = lax.map(lambda end: function(x.at[i].set(end)), ends)
            change = jnp.where(above == below, 0, above - below)  # both may be infinite
            if is_gradient and change.shape == x.shape:
                wanted = _STEP_IN_ERRORS * lax.rsqrt(jnp.abs(change[i]) * step / 2)
            else:
                size = jnp.sum(jnp.abs(jnp.where(change == 0, 0, above))) + tiny
                wanted = tiny ** (1 / 3) * size / jnp.sum(jnp.abs(change))
                # Values that pass straight through zero have no size to go by.
                bend = jnp.sum(jnp.abs(jnp.where(change == 0, 0, above + below)))
                wanted = jnp.where(bend < _STRAIGHT * jnp.sum(jnp.abs(change)), 1, wanted)
            finite = jnp.all(jnp.isfinite(change))
            factor = jnp.where(finite, jnp.clip(wanted, 1e-3, 1e3), 1e-2)
            after = jnp.clip(step * factor, 64 * tiny * jnp.abs(x[i]), longest)
            settled = finite & (after < 10 * step) & (after > step / 10)
            best = jnp.where(finite, change / (ends[1] - ends[0]), best)
            return after, best, jnp.where(settled, 0, left - 1)

        longest = _LONGEST_STEP * jnp.maximum(jnp.abs(x[i]), 1)
        first = _LONGEST_STEP / 10 * jnp.where(jnp.abs(x[i]) > 1e-20, jnp.abs(x[i]), 1)
        unknown = jnp.full_like(jax.eval_shape(function, x), np.nan)
        return lax.while_loop(
            lambda now: now[2] > 0, attempt, (first, unknown, jnp.asarray(_TRIES))
        )[1]

    return lax.map(column, jnp.arange(len(x)))


def _basis(x: Array) -> Array:
    return jnp.eye(len(x), dtype=x.dtype)


def expand_scalars(function: Callable[[list[Array]], Array], x: Array) -> Quadratic:
    """Forward mode for each pair of a few scalars, which skips every structural zero."""

    def along[T](i: int, f: Callable[[list[Array]], T]) -> Callable[[list[Array]], tuple[T, T]]:
        def value_and_slope(xs: list[Array]) -> tuple[T, T]:
            one = jnp.ones_like(xs[i])
            return jax.jvp(lambda t: f([*xs[:i], t, *xs[i + 1 :]]), (xs[i],), (one,))

        return value_and_slope

    xs, size = list(x), range(len(x))
    lower = [[along(j, along(i, function))(xs) for j in range(i + 1)] for i in size]
    curvature = jnp.stack([-lower[max(i, j)][min(i, j)][1][1] for i in size for j in size])
    gradient = jnp.stack([lower[i][i][0][1] for i in size])
    return Quadratic(lower[0][0][0][0], gradient, curvature.reshape(len(x), len(x)))


def expand_forward(function: Callable[[Array], Array], x: Array) -> Quadratic:
    """Forward mode for all pairs at once: a loop then runs once, and stores nothing."""
    rows, columns = np.tril_indices(len(x))
    unit = np.eye(len(x), dtype=x.dtype)

    def pair(u: ArrayLike, v: ArrayLike) -> tuple[Array, Array, Array]:
        (value, slope), (_, second) = jax.jvp(lambda x: jax.jvp(function, (x,), (u,)), (x,), (v,))
        return value, slope, second

    value, slope, second = jax.vmap(pair)(unit[rows], unit[columns])
    place = np.zeros(unit.shape, int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return Quadratic(value[0], slope[np.diag(place)], -second[place])


def along_line(function: Callable[[Array], Array], x: Array, direction: Array) -> Quadratic:
    """The expansion of `t -> function(x + t * direction)` at zero."""

    def first(x: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (x,), (direction,))

    (value, slope), (_, second) = jax.jvp(first, (x,), (direction,))
    return Quadratic(value, slope, -second)


def with_gradient(evaluate: Callable[[Array], tuple[Array, Array]]) -> Callable[[Array], Array]:
    """The function with this value and gradient, for a library that calls `jax.grad` itself."""
    function = jax.custom_vjp(lambda x: evaluate(x)[0])
    function.defvjp(evaluate, lambda gradient, scale: (scale * gradient,))
    return function
