"""Flags a result that the error of an approximate integral may have moved."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.model.integral import ASKED, Question
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Optimum, array_module
from estimax.results.messages import SUSPECT
from estimax.solve.status import Reason
from estimax.types import Numbers

_MOST_SHIFT = 0.5  # in standard errors
_STEP = 1e-3  # likewise


def needs_audit(task: Task) -> bool:
    return any(part.objective.is_approximate for part in task.parts)


def audited(task: Task, optimum: Optimum, cov: Numbers) -> Optimum:
    is_moved = moved(task, optimum.estimate, cov)
    xp, is_moved = array_module(is_moved), is_moved & (optimum.reason == Reason.SOUND)[..., None]
    reason = xp.where(is_moved.any(axis=-1), Reason.APPROXIMATE, optimum.reason)
    flags = optimum.flags | (SUSPECT * is_moved).astype(np.int8)
    return optimum._replace(reason=reason.astype(np.int32), flags=flags)


def moved(task: Task, centre: Numbers, cov: Numbers) -> Numbers:
    """Which entries that error may move by a good part of their spread."""
    given = lax.stop_gradient((centre, cov)) if isinstance(centre, Array) else (centre, cov)
    shifts = map_members(task, _shifts, given, most=16, purpose=for_one_pass(task))
    return ~(abs(shifts) < _MOST_SHIFT) & ~task.objective.space.fixed


def _shifts(objective: Objective, inputs: Inputs, centre: Array, cov: Array) -> Array:
    """By a Newton step on the corrected likelihood, in standard errors; NaN if it is unknown."""

    def answer(question: Question, move: Array) -> Array:
        """The sum of the integrals' answers, also where they are parts of a larger model."""
        p, totals = objective.space.entries.split(centre + move), []
        for asked in (question, "nothing"):
            with ASKED(asked):
                totals.append(objective.log_likelihood(p, lax.stop_gradient(inputs)))
        return totals[0] - totals[1]

    variances, still = jnp.diag(cov)[:, None], jnp.zeros_like(centre)
    moves = _STEP * cov * lax.rsqrt(jnp.where(variances > 0, variances, 1))
    errors, peak = objective.in_turn(lambda move: answer("error", move), jnp.vstack([moves, still]))
    doubt = objective.from_near(lambda: answer("doubt", still), peak)[0]
    return jnp.where(doubt == 0, (errors[:-1] - errors[-1]) / _STEP, np.nan)
