"""The one choice of a driver for the quick solver, and of what follows where that is not enough."""

from typing import NamedTuple

import numpy as np

from estimax.accelerate import Purpose
from estimax.estimate import batch, blocks, integrals, kernels
from estimax.model.diagnose import ever_finite
from estimax.model.task import Task
from estimax.parallel.guard import Claim, confirmed, guarded
from estimax.parallel.members import each_member, lifted, place
from estimax.parallel.rows import are_many
from estimax.results.fit import Optimum
from estimax.solve.status import Reason

_FEW_HARD = 8  # members, which are not worth optimising the careful solver for


class Solved(NamedTuple):
    optimum: Optimum  # with a leading axis of members, even for one data set
    refitted: int  # how many members needed more than single precision


def solve(task: Task, dense: bool, float32: bool) -> Solved:
    """The quick solver; then in double precision, and then the careful solver, for the members
    that are left; and all of it again on the plain path if the guard objects."""
    in_blocks = dense and are_many(task)
    # In blocks, a pilot fit has already saved what single precision would.
    float32 &= (
        dense and not in_blocks and not integrals.suits(task) and task.objective.space.size > 0
    )

    def work() -> Solved:
        found, refitted = _quickly(task, dense, in_blocks, float32), 0
        if float32 and len(again := _left(task, found.reason != Reason.SOUND)):
            place(found, again, _quickly(task.subset(again), dense, in_blocks, False))
            refitted = int(np.sum(found.reason[again] != Reason.BAD_VALUES))
        if kernels.can_diagnose(task.objective) and len(hard := _hard(task, found)):
            settled = carefully(task.subset(hard), found.x[hard])
            place(found, hard, settled if dense else settled._replace(cov=found.cov[hard]))
        return Solved(found, refitted)

    def holds(solved: Solved) -> bool:
        if in_blocks:
            return blocks.confirmed(task, Optimum(*(array[0] for array in solved.optimum)))
        return is_confirmed(task, solved.optimum)

    return guarded(work, holds)


def is_confirmed(task: Task, found: Optimum) -> bool:
    def claims(members: np.ndarray) -> Claim:
        return kernels.claim(Optimum(*(array[members, None] for array in found)))

    return confirmed(task, claims)


def carefully(task: Task, x: np.ndarray) -> Optimum:
    """The careful solver from `x`, which has a row for each member.

    It is long, so it is optimised only for many rows, many members or a kink's search. A CPU takes
    the members in turn, as their work differs.
    """
    objective = task.objective
    is_brief = objective.is_light and not objective.cornered and len(x) <= _FEW_HARD
    purpose: Purpose = "once" if is_brief else "search"
    return each_member(task, kernels.fit_carefully, (x,), most=1, purpose=purpose)


def _quickly(task: Task, dense: bool, in_blocks: bool, float32: bool) -> Optimum:
    if in_blocks:
        return lifted(blocks.fit(task))
    if not task.objective.space.size:
        found = each_member(task, kernels.fit_nothing)
    elif not dense:
        found = each_member(task, kernels.fit_lbfgs, most=1, purpose="large")
    elif integrals.suits(task):
        found = lifted(integrals.fit(task))
    elif task.count is None:
        found = each_member(task, kernels.fit_newton_in_float32 if float32 else kernels.fit_newton)
    else:
        found = batch.fit(task, float32)
    absent = np.isnan(found.n_obs) & (found.reason == Reason.SOUND)  # they belong to no part
    found.reason[absent], found.n_obs[absent] = Reason.BAD_VALUES, 0
    return found


def _left(task: Task, unfinished: np.ndarray) -> np.ndarray:
    """The members that are `unfinished`, and have data to fit."""
    members = np.concatenate([part.members for part in task.parts])
    return np.sort(members[unfinished[members]])


def _hard(task: Task, found: Optimum) -> np.ndarray:
    """The members for the careful solver, once those that need no search have their verdict."""
    signature, is_unbounded = task.objective.signature, task.model.is_unbounded
    is_bare = (
        signature.target == "likelihood" and not any(signature.fixed) and not task.request.weighting
    )
    if is_unbounded and is_bare:
        for i in np.flatnonzero(found.reason == Reason.UNDECIDED).tolist():
            outcome = (task.member(i) if task.count else task).inputs()[task.model.outcome or ""]
            if outcome.ndim == 2 and is_unbounded(np.asarray(outcome)):
                found.reason[i], found.log_likelihood[i] = Reason.UNBOUNDED, np.nan
    # An impossible row is the commonest fault, and is named far sooner without the careful solver.
    is_suspect = (
        task.count is None
        and found.reason[0] == Reason.UNDECIDED
        and not np.isfinite(found.value[0])
    )
    # Nor is an integral whose peak cannot be found worth a search, in which each value is slow.
    if is_suspect and (
        task.model.integral or not ever_finite(task.objective, task.arrays)[0].all()
    ):
        found.reason[0] = Reason.IMPOSSIBLE
    return np.flatnonzero(found.reason == Reason.UNDECIDED)
