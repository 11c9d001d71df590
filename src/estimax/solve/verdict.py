"""From what was found around the final point to one reason, and the coordinates it concerns."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.solve.newton import RUNAWAY
from estimax.solve.scan import Scan
from estimax.solve.status import ON_THE_BOUND, Reason, Solution
from estimax.solve.surface import Surface
from estimax.solve.whitening import Whitening


class Findings(NamedTuple):
    local: Whitening
    side: Array  # of the coordinates held at an end
    sound: Array  # axes
    asymptote: Array
    seen: Scan
    verified: Array  # an independent search for a kinked maximum ended at the same value


def is_stationary(local: Whitening) -> Array:
    allowed = 1e-7 + jnp.minimum(16 * jnp.sum(local.rounding), 1e-2)
    return (local.decrement < allowed) & ~jnp.any(local.broken) & jnp.isfinite(local.value)


def has_collapsed(surface: Surface, x: Array, local: Whitening) -> Array:
    """Whether the climb ended only because floating point ran out."""
    # Second derivatives overflow long before values do, so a climb may stall well short of it.
    farthest = jnp.where(is_stationary(local), RUNAWAY, RUNAWAY / 2.3)
    runaway = jnp.abs(x) > jnp.where(surface.ends.logarithmic, farthest, 1e100)
    spike = (jnp.sum(local.rounding) > 0.1) | (jnp.max(local.stiffness) > 1e200)
    return (jnp.any(runaway) | spike) & jnp.isfinite(local.value)


def judge(surface: Surface, origin: Array, x: Array, findings: Findings) -> Solution:
    local, side, sound, asymptote, seen, verified = findings
    ends, stationary = surface.ends, is_stationary(local)
    cov = local.spread(sound)

    def moved_by(axes: Array) -> Array:
        """The coordinates that these axes move noticeably, beside their sound uncertainty."""
        return jnp.diag(local.spread(axes)) > 1e-2 * jnp.diag(cov)

    unsound = (side == 0) & ~sound
    at_bound = jnp.where(side < 0, ends.bounded_below, ends.bounded_above) & (side != 0)
    at_infinity = (side != 0) & ~at_bound
    travel = jnp.abs(x - origin)
    never_moved = travel <= 1e-9 * (1 + jnp.abs(origin))
    asymptote &= jnp.any(seen.drops)  # else it is what remains of a term that a bound has removed
    levelled = stationary & (asymptote | jnp.any(seen.one_sided))
    open_ended = jnp.where(asymptote, moved_by(unsound), moved_by(seen.one_sided))
    # Level ground that leads to finite bounds is no asymptote, if the value there is the same.
    heading = jnp.where(open_ended, jnp.sign(x - origin), side)
    is_finite = jnp.where(heading < 0, ends.bounded_below, ends.bounded_above) & (heading != 0)
    attained = levelled & jnp.all(is_finite | ~(open_ended | at_infinity)) & jnp.any(open_ended)
    if ends.logarithmic.any():
        limit = surface.values(jnp.where(is_finite, ON_THE_BOUND * heading, x)[None])[0]
        attained &= jnp.abs(limit - local.value) < 1e-6 + local.noise
    # A spike, or a shape so extreme that rounding stops the climb short of infinity.
    ran = (side == 0) & (travel > 15) & ends.logarithmic
    drowned = ~stationary & ~verified & jnp.any(ran & (local.stiffness > 1e9))
    resolved = jnp.where(local.rounding < 1e-3, travel, 0)
    ran = jnp.where(jnp.any(ran), ran, resolved == jnp.max(resolved))
    best = (stationary | verified) & surface.kinked

    cases = [
        (~jnp.isfinite(local.value), Reason.IMPOSSIBLE, x != x),
        (has_collapsed(surface, x, local) | drowned, Reason.UNBOUNDED, ran),
        (jnp.any(local.broken) & ~verified, Reason.NAN_DERIVATIVE, local.broken),
        (levelled & jnp.all(~open_ended | never_moved), Reason.PLATEAU, open_ended),
        (attained, Reason.BOUND, moved_by(unsound)),
        (levelled, Reason.ASYMPTOTE, open_ended | at_infinity),
        (best & jnp.any(seen.jump), Reason.JUMPS, moved_by(seen.jump)),
        (~stationary & ~verified, Reason.STALLED, moved_by(local.slopes**2 > 1e-8)),
        (jnp.any(at_infinity), Reason.ASYMPTOTE, at_infinity | moved_by(unsound)),
        (best & jnp.any(seen.wall), Reason.CLIFF, moved_by(seen.wall)),
        (best & jnp.any(seen.kink), Reason.KINK, moved_by(seen.kink)),
        (~stationary, Reason.STALLED, moved_by(local.slopes**2 > 1e-8)),
        (jnp.any(at_bound), Reason.BOUND, moved_by(unsound)),
        (jnp.any(unsound), Reason.RIDGE, moved_by(unsound)),
        (stationary, Reason.SOUND, x != x),
    ]
    conditions, reasons, suspects = zip(*cases, strict=True)
    first = jnp.argmax(jnp.stack(conditions))
    reason = jnp.asarray(reasons, np.int32)[first]
    side = jnp.where(attained & (reason == Reason.BOUND), heading, side)
    last_step = local.axes @ jnp.where(sound & stationary, local.slopes, 0)
    x = x + jnp.where(jnp.any(unsound), 0, last_step)
    return Solution(x, local.value, cov, reason, jnp.stack(suspects)[first], side)
