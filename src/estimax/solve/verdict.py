"""From what was found around the final point to one reason, and the coordinates it concerns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.solve.frame import Frame
from estimax.solve.newton import RUNAWAY
from estimax.solve.status import Reason, Solution
from estimax.solve.survey import Survey
from estimax.solve.terrain import Terrain


class Findings(NamedTuple):
    frame: Frame
    side: Array  # of the coordinates held at an end
    sound: Array  # axes
    asymptote: Array
    seen: Survey
    verified: Array  # an independent search for a kinked maximum ended at the same value


def is_stationary(frame: Frame) -> Array:
    allowed = 1e-7 + jnp.minimum(16 * jnp.sum(frame.rounding), 1e-2)
    return (frame.decrement < allowed) & ~jnp.any(frame.broken) & jnp.isfinite(frame.value)


def has_collapsed(terrain: Terrain, x: Array, frame: Frame) -> Array:
    """Whether the climb ended only because floating point ran out."""
    # Second derivatives overflow long before values do, so a climb may stall well short of it.
    farthest = jnp.where(is_stationary(frame), RUNAWAY, RUNAWAY / 2.3)
    runaway = jnp.abs(x) > jnp.where(terrain.ends.logarithmic, farthest, 1e100)
    spike = (jnp.sum(frame.rounding) > 0.1) | (jnp.max(frame.stiffness) > 1e200)
    return (jnp.any(runaway) | spike) & jnp.isfinite(frame.value)


def judge(terrain: Terrain, origin: Array, x: Array, findings: Findings) -> Solution:
    frame, side, sound, asymptote, seen, verified = findings
    ends, stationary = terrain.ends, is_stationary(frame)
    cov = frame.spread(sound)

    def moved_by(axes: Array) -> Array:
        """The coordinates that these axes move noticeably, beside their sound uncertainty."""
        return jnp.diag(frame.spread(axes)) > 1e-2 * jnp.diag(cov)

    unsound = (side == 0) & ~sound
    at_bound = jnp.where(side < 0, ends.bounded_below, ends.bounded_above) & (side != 0)
    at_infinity = (side != 0) & ~at_bound
    travel = jnp.abs(x - origin)
    never_moved = travel <= 1e-9 * (1 + jnp.abs(origin))
    asymptote &= jnp.any(seen.drops)  # else it is what remains of a term that a bound has removed
    levelled = stationary & (asymptote | jnp.any(seen.one_sided))
    open_ended = jnp.where(asymptote, moved_by(unsound), moved_by(seen.one_sided))
    # A spike, or a shape so extreme that rounding stops the climb short of infinity.
    ran = ends.logarithmic & (side == 0) & (travel > 15)
    drowned = ~stationary & ~verified & jnp.any(ran & (frame.stiffness > 1e9))
    resolved = jnp.where(frame.rounding < 1e-3, travel, 0)
    ran = jnp.where(jnp.any(ran), ran, resolved == jnp.max(resolved))
    best = (stationary | verified) & terrain.kinked

    cases = [
        (~jnp.isfinite(frame.value), Reason.IMPOSSIBLE, x != x),
        (has_collapsed(terrain, x, frame) | drowned, Reason.UNBOUNDED, ran),
        (jnp.any(frame.broken) & ~verified, Reason.NAN_DERIVATIVE, frame.broken),
        (levelled & jnp.all(~open_ended | never_moved), Reason.PLATEAU, open_ended),
        (levelled, Reason.ASYMPTOTE, open_ended | at_infinity),
        (best & jnp.any(seen.jump), Reason.JUMPS, moved_by(seen.jump)),
        (~stationary & ~verified, Reason.STALLED, moved_by(frame.slopes**2 > 1e-8)),
        (jnp.any(at_infinity), Reason.ASYMPTOTE, at_infinity | moved_by(unsound)),
        (best & jnp.any(seen.wall), Reason.CLIFF, moved_by(seen.wall)),
        (best & jnp.any(seen.kink), Reason.KINK, moved_by(seen.kink)),
        (~stationary, Reason.STALLED, moved_by(frame.slopes**2 > 1e-8)),
        (jnp.any(at_bound), Reason.BOUND, moved_by(unsound)),
        (jnp.any(unsound), Reason.RIDGE, moved_by(unsound)),
        (stationary, Reason.SOUND, x != x),
    ]
    conditions, reasons, suspects = zip(*cases, strict=True)
    first = jnp.argmax(jnp.stack(conditions))
    reason = jnp.asarray(reasons, np.int32)[first]
    last_step = frame.axes @ jnp.where(sound & stationary, frame.slopes, 0)
    x = x + jnp.where(jnp.any(unsound), 0, last_step)
    return Solution(x, frame.value, cov, reason, jnp.stack(suspects)[first], side)
