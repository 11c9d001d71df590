"""Checks what accelerated code reports against the user's own function, and else redoes the work.

Only values of that function are taken, so the check shares no derivative with what it checks, and
is quick to compile.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from estimax.environment import is_plain, plain
from estimax.model.objective import Inputs, Objective
from estimax.model.repair import repaired
from estimax.model.task import Task
from estimax.parallel.members import each_member

_SAMPLE = 16  # members that are checked in each part of a batch
_POINTS = 4  # for each of them, if only values are claimed
# Along an axis, in standard errors. Rounding may spoil the shorter step, and skew the longer.
_STEPS = np.array([0.01, 0.2])
_MOST_SLOPE_ERROR, _MOST_CURVATURE_ERROR = 0.005, 0.01
_ROUNDING = 2**12  # units in the last place by which two ways of summing the terms may differ


class Claim(NamedTuple):
    """What accelerated code says of the objective near one point."""

    x: ArrayLike
    value: ArrayLike  # NaN claims nothing, and minus infinity only that the value is not finite
    slack: ArrayLike = 1e-6  # by how much the value may be off
    axis: ArrayLike | None = None  # about one standard error long, or zero to claim no derivative
    slope: ArrayLike = 0.0  # along the axis, like the next
    curvature: ArrayLike = 1.0


def guarded[T](work: Callable[[], T], holds: Callable[[T], bool]) -> T:
    """The result of `work` if that `holds`, and otherwise its result on the plain path."""
    found = work()
    if is_plain() or holds(found):
        return found
    with plain():
        return work()


def confirmed(task: Task, claims: Callable[[np.ndarray], Claim]) -> bool:
    """Whether `claims(members)` hold for a sample of the task's members.

    The arrays of those claims broadcast to leading axes of members and then points.
    """
    spread = [part.members[:: -(-len(part.members) // _SAMPLE)] for part in task.parts]
    members = np.sort(np.concatenate(spread))
    x, value, slack, axis, slope, curvature = claims(members)
    # A fixed number of points, so that one compiled check serves profiles and posteriors alike.
    shape = np.shape(value)
    points = np.linspace(0, shape[1] - 1, _POINTS if axis is None else 1).astype(int)
    value, slack, slope, curvature = (
        np.broadcast_to(a, shape) for a in (value, slack, slope, curvature)
    )
    chosen = jax.tree.map(lambda a: a[:, points], Claim(x, value, slack, axis, slope, curvature))
    found = each_member(task.subset(members), _all_hold, (chosen,), most=_SAMPLE, purpose="plain")
    return bool(found.all())


def holds(objective: Objective, function: Callable[[Array], Array], claim: Claim) -> Array:
    """The check itself, as a pure function, of the objective or some part of it."""
    x, axis = jnp.asarray(claim.x), claim.axis
    steps = np.zeros(1) if axis is None else np.r_[0, _STEPS, -_STEPS]
    points = x + steps[:, None] * (0 if axis is None else axis)
    values = repaired(lambda points: objective.in_turn(function, points)[0])(points)
    here, noise = values[0], _ROUNDING * jnp.finfo(x.dtype).eps * jnp.abs(values[0])
    agrees = jnp.abs(here - claim.value) <= claim.slack + noise
    if axis is not None:
        ahead, behind = values[1:].reshape(2, -1)
        slope_error = (ahead - behind) / (2 * _STEPS) - claim.slope
        curvature_error = (2 * here - ahead - behind) / _STEPS**2 - claim.curvature
        fits = jnp.abs(slope_error) <= _MOST_SLOPE_ERROR + noise / _STEPS
        fits &= jnp.abs(curvature_error) <= _MOST_CURVATURE_ERROR + noise / _STEPS**2
        agrees &= jnp.any(fits) | jnp.all(jnp.asarray(axis) == 0)
    return agrees | jnp.isnan(claim.value) | ((claim.value == -np.inf) & ~jnp.isfinite(here))


def _all_hold(objective: Objective, inputs: Inputs, claims: Claim) -> Array:
    return jnp.all(lax.map(partial(holds, objective, partial(objective, inputs=inputs)), claims))
