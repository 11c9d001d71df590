"""Drives one fit from the host, compiling the careful solver only if the quick one needs it."""

from typing import Any

import jax
import numpy as np

from estimax.estimate import blocks, kernels
from estimax.estimate.precision import spoiled
from estimax.execute.chunks import floats
from estimax.model.objective import Inputs, Objective
from estimax.results.fit import Report
from estimax.solve.status import Reason


def on_host(report: Report) -> Report:
    return Report(*map(np.asarray, report))


def fit_one(objective: Objective, arrays: Inputs, dense: bool, single: bool, split: bool = True) -> tuple[Report, bool]:
    """The report, and whether single precision was asked for and was not enough.

    Unless `split`, the rows stay on this thread, as they must when it is a worker itself.
    """
    if single and not spoiled({name: np.asarray(arrays[name])[None] for name in objective.shapes})[0]:
        with jax.enable_x64(False):
            found = _quickly(objective, arrays, dense, split)
        if found.reason == Reason.SOUND:
            return found, False
    found = _quickly(objective, arrays, dense, split)
    if found.reason == Reason.UNDECIDED and objective.space.size <= kernels.MOST_FOR_DIAGNOSIS:
        found = finish(objective, arrays, found.x)._replace(**{} if dense else {"cov": found.cov})
    return found, single


def finish(objective: Objective, arrays: Inputs, x: Any) -> Report:
    inputs = {name: floats(values) for name, values in arrays.items()}
    return on_host(objective.kernel(kernels.fit_carefully)(inputs, x))


def _quickly(objective: Objective, arrays: Inputs, dense: bool, split: bool) -> Report:
    if dense and split and blocks.suits(objective, arrays):
        return on_host(blocks.fit(objective, arrays))
    kernel = kernels.fit_newton if dense else kernels.fit_lbfgs
    kernel = kernel if objective.space.size else kernels.fit_nothing
    inputs = {name: floats(values) for name, values in arrays.items()}
    return on_host(objective.kernel(kernel, "latency" if dense else "large")(inputs))
