"""Whitened axes at a point, and whether the function really is quadratic along them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.linalg import eliminate
from estimax.solve.newton import resolution
from estimax.solve.surface import Surface, coarseness

# Below this share of its coordinates' own curvature, an axis's curvature is rounding. It is the
# square of a relative singular value of 1e-12, which measuring along the axis can resolve.
_FLAT = 1e-24
_PROBES = np.array([1, 1e-1, 1e-2, 1e-3, 1e-4])  # in standard errors
_COARSEST = 0.05  # of a standard error: the most that rounding may keep an estimate from its place


class Whitening(NamedTuple):
    value: Array
    axes: Array  # columns, one standard error long where the function curves
    sign: Array  # of the curvature along each axis: 1 at a maximum, 0 where flat or held
    slopes: Array
    stiffness: Array  # the size of each coordinate's own curvature
    rounding: Array  # the log-density lost by rounding each coordinate
    skewed: Array  # whether the coordinates are too correlated to climb in
    broken: Array  # coordinates whose derivatives are not finite

    @property
    def decrement(self) -> Array:
        return jnp.sum(self.slopes**2)

    @property
    def noise(self) -> Array:
        return coarseness(self.value) + 4 * jnp.sqrt(jnp.sum(self.rounding))

    def spread(self, chosen: Array) -> Array:
        """The covariance that the `chosen` axes make up."""
        axes = jnp.where(chosen, self.axes, 0)
        return axes @ axes.T


def measure(surface: Surface, x: Array, free: Array) -> Whitening:
    """Whiten the free coordinates, measuring again along the new axes until digits suffice."""

    def refine(carry: tuple[Whitening, Array, Array]) -> tuple[Whitening, Array, Array]:
        old, passes, _ = carry
        first = passes == 0
        value, gradient, curvature = surface.expand(x, old.axes)
        broken = ~jnp.isfinite(gradient + jnp.diag(curvature)) & free
        gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
        curvature = jnp.where(jnp.isfinite(curvature), curvature, 0)
        diagonal = jnp.abs(jnp.diag(curvature))
        stiffness = jnp.where(first, diagonal, old.stiffness)
        rounding = resolution(x, diagonal) + (jnp.finfo(x.dtype).eps * x * gradient) ** 2

        floor = jnp.maximum(1e-13 * diagonal, _FLAT * stiffness @ old.axes**2)
        turn, pivots = eliminate((curvature + curvature.T) / 2, 0.0, floor)
        axes = old.axes @ turn
        own = stiffness @ axes**2
        size = jnp.maximum(jnp.abs(pivots), 1e-13 * diagonal)
        flat = (size <= _FLAT * own) | (size < 1e-290)
        nominal = jnp.where(own > 1e-280, 1e4 / jnp.sqrt(own), unit_length(surface, x, axes))
        length = jnp.where(flat, nominal, 1 / jnp.sqrt(size))
        share = jnp.min(jnp.where(flat, 1, size / diagonal))
        new = Whitening(
            value,
            axes * length,
            jnp.where(flat, 0, jnp.sign(pivots)),
            gradient @ turn * length,
            stiffness,
            jnp.where(first, rounding, old.rounding),
            jnp.where(first, share < 1e-9, old.skewed),
            jnp.where(first, broken, old.broken),
        )
        return new, passes + 1, (share < 1e-4) & (passes < 3)

    zeros, no = jnp.zeros_like(x), jnp.zeros((), bool)
    blank = Whitening(zeros[0], jnp.diag(free * 1.0), zeros, zeros, zeros, zeros, no, free)
    return lax.while_loop(lambda carry: carry[2], refine, (blank, jnp.zeros((), int), ~no))[0]


def unit_length(surface: Surface, x: Array, axes: Array) -> Array:
    """The multiple of each axis that changes some coordinate by about its own size."""
    size = jnp.where(surface.ends.logarithmic, 1, 1 + jnp.abs(x))
    largest = jnp.max(jnp.abs(axes) / size[:, None], axis=0)
    return jnp.where(largest > 0, 1 / largest, 1)


def probe(surface: Surface, x: Array, local: Whitening) -> tuple[Array, Array, Array]:
    """Which axes are sound, which of those are grainy, and whether the Newton step leads along an
    asymptote.

    An axis is sound if, at some distance, value and slope fall on both sides as the quadratic
    says. Short distances excuse a curved valley. On an asymptote the slope never turns.

    An axis is grainy if a step as short as the one that is left does not change the slope at all.
    The model then rounds it away, as `t + a` does for a large `t`, and no better point exists.
    """
    curved = local.sign > 0
    newton = local.axes @ jnp.where(curved, local.slopes, 0)
    steps = np.concatenate([_PROBES, -_PROBES])
    directions = jnp.vstack([local.axes.T, 8 * newton])
    value, slope = surface.lines(x, directions, steps, jnp.append(curved, True))

    turn = -slope[:-1] / steps
    drop, expected = local.value - value[:-1], steps**2 / 2
    falls = (drop > expected / 2 - local.noise) & (drop < 2 * expected + local.noise)
    agrees = ((turn > 0.5) & (turn < 2) & falls).reshape(len(x), 2, -1)
    sound = curved & jnp.any(jnp.all(agrees, axis=1), axis=1)

    left = jnp.abs(local.slopes)[:, None]
    frozen = jnp.abs(slope[:-1] - local.slopes[:, None]) < 1e-2 * jnp.minimum(abs(steps), left)
    # A kink freezes the slope too, but is not quadratic over a whole standard error.
    grainy = curved & jnp.all(agrees[..., 0], axis=1)
    grainy &= jnp.any(frozen & (left < np.minimum(10 * abs(steps), _COARSEST)), axis=1)

    onward = slope[-1] / (8 * jnp.sum(jnp.where(curved, local.slopes, 0) ** 2))
    level = value[-1, 0] > local.value - 1e-6 - local.noise
    fading = (onward[0] > -1e-3) & (onward[0] < 0.2) & (onward[1] > 0.25) & (onward[1] < 0.8)
    return (
        sound,
        grainy,
        fading & level & (onward[len(_PROBES) + 1] > 1.3) & jnp.any(curved & ~sound),
    )
