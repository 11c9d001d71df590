"""Derivatives, each by the mode that suits it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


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

    hessian, (value, slope) = jax.vmap(column, out_axes=(1, None))(_basis(x))
    return Quadratic(value, slope, -hessian)


def slopes(function: Callable[[Array], Array], x: Array) -> Array:
    """As `jax.jacfwd`, but along the first axis, so that loops run along the rows of data."""
    return jax.vmap(lambda unit: jax.jvp(function, (x,), (unit,))[1])(_basis(x))


def _basis(x: Array) -> Any:
    """As a constant, it lets a later rule skip its product with a design matrix."""
    return (np if len(x) <= 256 else jnp).eye(len(x), dtype=x.dtype)


def expand_scalars(function: Callable[[list[Array]], Array], x: Array) -> Quadratic:
    """Forward mode for each pair of a few scalars, which skips every structural zero."""

    def along(i: int, f: Callable[[list[Array]], Array]) -> Callable[[list[Array]], Array]:
        def derivative(xs: list[Array]) -> Array:
            one = jnp.ones_like(xs[i])
            return jax.jvp(lambda t: f([*xs[:i], t, *xs[i + 1 :]]), (xs[i],), (one,))[1]

        return derivative

    xs, size = list(x), range(len(x))
    lower = [[-along(j, along(i, function))(xs) for j in range(i + 1)] for i in size]
    curvature = jnp.stack([lower[max(i, j)][min(i, j)] for i in size for j in size])
    gradient = jnp.stack([along(i, function)(xs) for i in size])
    return Quadratic(function(xs), gradient, curvature.reshape(len(x), len(x)))


def expand_forward(function: Callable[[Array], Array], x: Array) -> Quadratic:
    """Forward mode for all pairs at once: a loop then runs once, and stores nothing."""
    rows, columns = np.tril_indices(len(x))
    unit = np.eye(len(x), dtype=x.dtype)

    def pair(u: Any, v: Any) -> tuple[Array, Array, Array]:
        (value, slope), (_, second) = jax.jvp(lambda x: jax.jvp(function, (x,), (u,)), (x,), (v,))
        return value, slope, second

    value, slope, second = jax.vmap(pair, out_axes=(None, 0, 0))(unit[rows], unit[columns])
    place = np.zeros(unit.shape, int)
    place[rows, columns] = place[columns, rows] = np.arange(len(rows))
    return Quadratic(value, slope[np.diag(place)], -second[place])


def along_line(function: Callable[[Array], Array], x: Array, direction: Array) -> Quadratic:
    """The expansion of `t -> function(x + t * direction)` at zero."""

    def first(x: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (x,), (direction,))

    (value, slope), (_, second) = jax.jvp(first, (x,), (direction,))
    return Quadratic(value, slope, -second)
