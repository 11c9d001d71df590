"""The function that the careful solver explores, and the ways in which it may be looked at."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.derivatives import Quadratic, along_line, expand
from estimax.solve.status import Ends


@dataclass(frozen=True, eq=False)
class Surface:
    function: Callable[[Array], Array]
    ends: Ends
    kinked: bool  # whether it holds any operation that could make a kink or a cliff
    size: int  # roughly how many numbers one evaluation touches
    landmarks: Array  # some of the data's values
    repaired: Callable[
        [Callable[..., Any]], Callable[..., Any]
    ]  # mends 0 * inf in what it is given

    def expand(self, x: Array, basis: Array) -> Quadratic:
        """The expansion along the columns of `basis`, which keeps the digits that transforming
        an ill-conditioned Hessian afterwards would lose."""
        zero = jnp.zeros_like(x)
        return self.repaired(lambda z: expand(lambda z: self.function(x + basis @ z), z))(zero)

    def value_and_gradient(self, x: Array) -> tuple[Array, Array]:
        return self.repaired(jax.value_and_grad(self.function))(x)

    def values(self, points: Array) -> Array:
        """The value at each point, with minus infinity for any that is not finite."""
        return finite_or_worst(self._map(self.repaired(self.function), points))

    def lines(self, x: Array, directions: Array, steps: Any, wanted: Array, order: int = 1) -> Any:
        """The value and `order` derivatives along each `wanted` direction, at each of the steps."""

        def line(direction: Array) -> Any:
            at = self.repaired(
                lambda t: along_line(self.function, x + t * direction, direction)[: order + 1]
            )
            return self._map(at, steps)

        def fill(k: Array, table: Any) -> Any:
            row = jnp.argmax(jnp.cumsum(wanted) > k)
            return jax.tree.map(lambda a, b: a.at[row].set(b), table, line(directions[row]))

        blank = jnp.zeros((len(directions), len(steps)))
        return lax.fori_loop(0, jnp.sum(wanted), fill, (blank,) * (order + 1))

    def _map(self, function: Callable[[Array], Any], inputs: Array) -> Any:
        at_once = len(inputs) * self.size <= 2**21
        return jax.vmap(function)(inputs) if at_once else lax.map(function, inputs)


def finite_or_worst(value: Array) -> Array:
    return jnp.where(jnp.isfinite(value), value, -np.inf)


def coarseness(value: Array) -> Array:
    """The least change in `value` that cannot be rounding."""
    return 16 * jnp.finfo(value.dtype).eps * jnp.abs(value)


def when(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Like `lax.cond`, but under `vmap` it still skips `compute` if no lane needs it."""
    return lax.while_loop(
        lambda s: s[0], lambda s: (jnp.zeros((), bool), compute()), (condition, otherwise)
    )[1]


def scatter(x: Array, ends: Ends, count: int = 256) -> Array:
    """Points around `x` at every scale, each differing from it in some of its coordinates."""
    rng = np.random.default_rng(0)
    shape = (count, len(ends.logarithmic))
    powers = np.interp(np.linspace(0, 1, count), [0, 0.1, 0.7, 1], [-3, -1, 4, 13])
    magnitude = 10 ** powers[:, None]
    moved = rng.random(shape) < rng.choice([0.5, 1.0], (count, 1))
    offset = rng.normal(size=shape) * np.where(ends.logarithmic, np.log1p(magnitude), magnitude)
    kept = np.where(moved, rng.choice([1.0, 1.0, 0.0, 1e-3], (count, 1)), 1)
    return x * kept + offset * moved
