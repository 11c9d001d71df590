"""Recognises logarithmic coordinates that have run to one of their ends.

Only the way back is examined, because further out many formulas lose all their digits.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.solve.surface import Surface, coarseness

_HAIRS = np.array([0, 1e-6, 2e-6, 3e-6])  # too short to change anything but the rounding
_BACK = np.array([1.0, 2, 3, 4, 5, 6, 8, 11, 15, 20, 26, 33, 41, 50, 60, 100, 200])


class Reached(NamedTuple):
    side: Array  # -1 or 1 for a coordinate at that end, else 0
    correction: Array  # from the value here to its limit, where rounding forced an early stop


def ends_reached(surface: Surface, origin: Array, x: Array) -> Reached:
    """A coordinate is at its end if the slope has died away, and points there all the way."""
    if not surface.ends.logarithmic.any():
        return Reached(jnp.zeros_like(x), jnp.zeros(()))
    side = jnp.where(x == origin, jnp.sign(x), jnp.sign(x - origin))
    far = ((jnp.abs(x - origin) > 3) | (jnp.abs(x) > 8)) & surface.ends.logarithmic
    value, slope = surface.lines(x, jnp.diag(side), -np.concatenate([_HAIRS, _BACK]), far)
    hairs = len(_HAIRS)
    scatter = jnp.ptp(value[:, :hairs], axis=1) - 4 * coarseness(value[:, 0])
    noise = jnp.minimum(jnp.maximum(jnp.ptp(slope[:, :hairs], axis=1), scatter), 1e-4)
    tolerance = 1e-7 + 30 * noise
    here, value, slope = value[:, 0], value[:, hairs:], slope[:, hairs:]
    steep = slope > 1e-2
    before_steep = jnp.cumsum(steep, axis=1) == 0
    inward = jnp.any(before_steep & (slope < -tolerance[:, None]), axis=1)
    held = far & (jnp.abs(slope[:, 0]) < tolerance) & jnp.any(steep, axis=1) & ~inward

    # Near a bound the function is linear in the distance to it, so value + slope is its limit.
    clean = jnp.argmax(slope > 0.2 * noise[:, None] ** (2 / 3), axis=1)
    limit = (value + slope)[np.arange(len(x)), clean]
    correction = jnp.where(held & (noise > 1e-9), limit - here, 0)
    return Reached(jnp.where(held, side, 0), jnp.sum(correction))
