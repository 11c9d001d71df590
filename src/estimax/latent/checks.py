"""How far an integral can be trusted that was worked out around one peak."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.latent.integrand import Integrand
from estimax.latent.laplace import Peak, irregular
from estimax.latent.systems import System

_DRAWS = 8  # for the error. Its terms are many and local, so their noise averages out
_DISTANCES = 1.5 ** np.arange(1, 16)  # in standard deviations; no basin fits between two
_MOST_UNEXPLAINED = 1e-3  # of the change along a line, for each effect on it
_LINE = np.polynomial.legendre.leggauss(16)


def error(system: System, function: Integrand, found: Peak) -> Array:
    """The next term of the expansion, which Laplace's approximation leaves out.

    It contracts the third and fourth derivatives with the inverse Hessian. Pairs of fixed Gaussian
    draws stand in for that inverse, so the result is a smooth function of the context.
    """

    def along(direction: Array, inner: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda u: jax.jvp(inner, (u,), (direction,))[1]

    def one(key: Array) -> Array:
        noise = jax.random.rademacher(key, (2, len(found.at)), found.at.dtype)
        a, b = jax.vmap(partial(system.solve, found.factor, None))(noise)

        def third(v: Array, w: Array) -> Array:
            return along(v, along(w, jax.grad(function)))(found.at)

        aa, bb, ab = jax.vmap(third)(jnp.stack([a, b, a]), jnp.stack([a, b, b]))
        pushed = jax.vmap(partial(system.solve, found.factor))(jnp.stack([bb, ab]))
        fourth = along(a, along(a, along(b, along(b, function))))(found.at)
        return fourth / 8 + aa @ pushed[0] / 8 + ab @ pushed[1] / 12

    return jnp.mean(lax.map(one, jax.random.split(jax.random.key(0), _DRAWS)))


def has_jumps(system: System, function: Integrand, found: Peak) -> Array:
    """Whether slopes fail to add up to the change along a line through the peak."""
    reach = 2 * irregular(len(found.at)) * _widths(system, function, found)

    def along(t: Array) -> tuple[Array, Array]:
        return jax.jvp(function, (found.at + t * reach,), (reach,))

    values, slopes = lax.map(along, np.r_[-1, 1, _LINE[0]])
    unexplained = values[1] - values[0] - slopes[2:] @ _LINE[1]
    rounding = 1e3 * jnp.finfo(values.dtype).eps * jnp.abs(values[0])
    return jnp.abs(unexplained) > _MOST_UNEXPLAINED * np.sqrt(len(reach)) + rounding


def has_other_modes(system: System, function: Integrand, found: Peak, beyond: float = 0) -> Array:
    """Whether the function rises again along some effect, `beyond` so many deviations out.

    Effects of one colour share no term, so they can all be moved at once.
    """
    widths, colours = _widths(system, function, found), system.colours
    distances = _DISTANCES[np.greater(_DISTANCES, beyond)]
    moves = np.meshgrid(np.arange(colours.max() + 1), np.r_[distances, -distances])

    def rises(move: tuple[Array, Array]) -> Array:
        step = jnp.where(colours == move[0], move[1] * widths, 0)
        slope = jax.grad(function)(found.at + step)
        return jnp.any((slope * step > 1) & jnp.isfinite(slope))

    return jnp.any(lax.map(rises, (moves[0].ravel(), moves[1].ravel())))


def _widths(system: System, function: Integrand, found: Peak) -> Array:
    """The standard deviation of each effect, given all the others."""
    return lax.rsqrt(system.diagonal(system.entries(function, found.at)))
