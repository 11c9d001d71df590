"""Walks far along the unsound axes, to find higher ground or learn why there is none."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.solve.surface import Surface, finite_or_worst
from estimax.solve.whitening import Whitening, unit_length

_RUNGS = 4.0 ** np.arange(-25, 23)
_DROP = 1e-3


class Scan(NamedTuple):
    """The best point seen, and for each axis what ends the level ground along it."""

    x: Array
    value: Array
    reach: Array  # the multiple of the axis within which the function stays level
    drops: Array  # it falls somewhere
    one_sided: Array  # it stays level much further on one side
    kink: Array
    wall: Array  # it stops being finite
    jump: Array  # it drops by more than its slope explains


def blank(x: Array, local: Whitening) -> Scan:
    no = jnp.zeros(x.shape, bool)
    return Scan(x, local.value, jnp.ones_like(x), *[no] * 5)


def scan(surface: Surface, x: Array, local: Whitening, wanted: Array) -> Scan:
    unit = unit_length(surface, x, local.axes)
    directions = (local.axes * unit).T
    steps = np.concatenate([_RUNGS, -_RUNGS])
    value, slope, curvature = (
        table.reshape(len(x), 2, -1)
        for table in surface.lines(x, directions, steps, wanted, order=2)
    )
    slope = slope * np.array([[1], [-1]])  # outwards on both sides
    # Further out, rounding or overflow would pass for a feature of the model.
    logarithmic = jnp.max(jnp.abs(directions) * surface.ends.logarithmic, axis=1)
    farthest = jnp.minimum(1e8 / jnp.sqrt(directions**2 @ local.stiffness), 100 / logarithmic)
    seen = wanted[:, None, None] & (farthest[:, None, None] >= _RUNGS)
    drop = jnp.where(seen, local.value - finite_or_worst(value), 0)

    dropped = drop > _DROP + local.noise
    drops = jnp.any(dropped, axis=2)
    rung = jnp.where(drops, jnp.argmax(dropped, axis=2), len(_RUNGS) - 1)
    distance = jnp.asarray(_RUNGS)[rung]

    def at_drop(table: Array) -> Array:
        return jnp.take_along_axis(table, rung[..., None], axis=2)[..., 0]

    wall = drops & jnp.isinf(at_drop(drop)) & (at_drop(value) != np.inf)
    jump = drops & ~wall & ~(at_drop(drop) < -8 * distance * at_drop(slope))
    # At a kink the two outward slopes differ by more than the curvature between them explains.
    bend = -jnp.sum(slope, axis=1)
    near = seen[:, 0] & (np.arange(len(_RUNGS)) <= jnp.min(rung, axis=1)[:, None])
    sharp = (bend > 10 * _RUNGS * jnp.sum(jnp.abs(curvature), axis=1)) & (bend * _RUNGS > 1e-10)

    axis, which = jnp.divmod(jnp.argmin(drop), len(steps))
    return Scan(
        x=x + jnp.asarray(steps)[which] * directions[axis],
        value=local.value - jnp.min(drop),
        reach=_reach(unit, distance, drops, wall),
        drops=jnp.any(drops, axis=1),
        one_sided=drops[:, 0] != drops[:, 1],
        kink=jnp.any(near & sharp, axis=1) & jnp.all(drops, axis=1),
        wall=jnp.any(wall, axis=1),
        jump=jnp.any(jump, axis=1),
    )


def _reach(unit: Array, distance: Array, drops: Array, wall: Array) -> Array:
    """The nearer drop, unless that is a wall, which says nothing of the function's scale."""
    usable = drops & ~wall
    nearest = jnp.min(jnp.where(usable, distance, np.inf), axis=1)
    widest = jnp.where(jnp.all(drops, axis=1), jnp.max(distance, axis=1), 1e-3)
    return unit * jnp.where(jnp.any(usable, axis=1), nearest, jnp.maximum(widest, 1e-9))
