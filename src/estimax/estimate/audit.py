"""Flags a fit that the error of an approximate integral may have moved."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Optimum, array_module
from estimax.results.messages import SUSPECT
from estimax.solve.status import Reason

_MOST_SHIFT = 0.5  # in standard errors
_STEP = 1e-3  # likewise


def audited(task: Task, optimum: Optimum) -> Optimum:
    plans = [part.objective.signature.plan for part in task.parts]
    if not any(plan and plan.is_audited for plan in plans) or not optimum.cov.size:
        return optimum
    given = jax.lax.stop_gradient((optimum.estimate, optimum.cov))
    shifts = map_members(task, _shifts, given, most=16, purpose=for_one_pass(task))
    xp = array_module(shifts)
    is_moved = ~(xp.abs(shifts) < _MOST_SHIFT) & (optimum.reason == Reason.SOUND)[..., None]
    reason = xp.where(is_moved.any(axis=-1), Reason.APPROXIMATE, optimum.reason)
    flags = optimum.flags | (SUSPECT * is_moved).astype(np.int8)
    return optimum._replace(reason=reason.astype(np.int32), flags=flags)


def _shifts(objective: Objective, inputs: Inputs, estimate: Array, cov: Array) -> Array:
    """How far a Newton step on the corrected likelihood would move each entry, in its errors."""
    integral, plan = objective.model.integral, objective.signature.plan
    if not (integral and plan and plan.is_audited):
        return jnp.zeros_like(estimate)

    def error(move: Array) -> Array:
        with objective.viewing(lax.stop_gradient(inputs)) as view:
            return integral.error(objective.space.entries.split(estimate + move), view, plan)

    variances = jnp.diag(cov)[:, None]
    moves = _STEP * cov * lax.rsqrt(jnp.where(variances > 0, variances, 1))
    errors = lax.map(error, jnp.vstack([jnp.zeros_like(estimate), moves]))
    return (errors[1:] - errors[0]) / _STEP
