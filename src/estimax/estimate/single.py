"""Drives one fit from the host, compiling the careful solver only if the quick one needs it."""

from typing import Any

import numpy as np

from estimax.estimate import blocks, kernels
from estimax.estimate.precision import spoiled
from estimax.execute.compile import Purpose
from estimax.model.diagnose import ever_finite
from estimax.model.objective import Inputs, Objective, loaded
from estimax.results.fit import Report
from estimax.solve.status import Reason


def on_host(report: Report) -> Report:
    return Report(*map(np.asarray, report))


def fit_one(
    objective: Objective, arrays: Inputs, dense: bool, single: bool, split: bool = True
) -> tuple[Report, bool]:
    """The report, and whether single precision was asked for and was not enough.

    Unless `split`, the rows stay on this thread, as they must when it is a worker itself.
    """
    single &= dense
    if (
        single
        and not spoiled({name: np.asarray(arrays[name])[None] for name in objective.shapes})[0]
    ):
        found = _quickly(objective, arrays, dense, split, single)
        if found.reason == Reason.SOUND:
            return found, False
    found = _quickly(objective, arrays, dense, split, False)
    if int(found.reason) == Reason.UNDECIDED and kernels.can_diagnose(objective):
        if not np.isfinite(found.value) and not ever_finite(objective, arrays)[0].all():
            return found._replace(reason=np.asarray(Reason.IMPOSSIBLE, np.int32)), single
        finished = finish(objective, arrays, found.x)
        found = finished if dense else finished._replace(cov=found.cov)
    return found, single


def finish(objective: Objective, arrays: Inputs, x: Any) -> Report:
    """The careful solver is long, so it is only optimised if it has much to do."""
    light = (objective.size + 100) * objective.space.size < 10_000
    purpose: Purpose = "once" if light else "nested"
    return on_host(objective.kernel(kernels.fit_carefully, purpose)(loaded(arrays), x))


def _quickly(
    objective: Objective, arrays: Inputs, dense: bool, split: bool, single: bool
) -> Report:
    if dense and split and blocks.suits(objective, arrays):
        return on_host(blocks.fit(objective, arrays, single))
    kernel = kernels.fit_newton if dense else kernels.fit_lbfgs
    kernel = kernel if objective.space.size else kernels.fit_nothing
    return on_host(
        objective.kernel(kernel, "latency" if dense else "large")(loaded(arrays, single))
    )
