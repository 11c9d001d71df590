"""Drives one fit from the host, compiling the careful solver only if the quick one needs it."""

from typing import Any

import numpy as np
from jax import Array

from estimax.estimate import blocks, kernels
from estimax.estimate.precision import spoiled
from estimax.execute.chunks import floats
from estimax.execute.compile import Purpose
from estimax.execute.devices import has_doubles
from estimax.execute.workers import fetched
from estimax.model.diagnose import ever_finite
from estimax.model.model import Shortcuts
from estimax.model.objective import WEIGHTS, Inputs, Objective, loaded
from estimax.model.rows import are_many
from estimax.results.fit import Report
from estimax.solve.status import Reason

_WORTH_CONDENSING = 5000  # rows


def on_host(report: Report) -> Report:
    return Report(*map(np.asarray, report))


def fit_one(
    objective: Objective, arrays: Inputs, dense: bool, single: bool, split: bool = True
) -> tuple[Report, bool]:
    """The report, and whether single precision was asked for and was not enough.

    Unless `split`, the rows stay on this thread, as they must when it is a worker itself.
    """
    single &= dense
    if (few := _condensed(objective, arrays)) is not None:
        found, refitted = fit_one(*few, dense, single)
        if found.reason in (Reason.SOUND, Reason.KINK):
            return found._replace(n_obs=np.asarray(objective.n_terms, float)), refitted
    if (
        single
        and not spoiled({name: np.asarray(arrays[name])[None] for name in objective.shapes})[0]
    ):
        found = _quickly(objective, arrays, dense, split, single)
        if found.reason == Reason.SOUND:
            return found, False
    found = _quickly(objective, arrays, dense, split, False)
    if int(found.reason) == Reason.UNDECIDED and kernels.can_diagnose(objective):
        if _is_unbounded(objective, arrays):
            reason = np.asarray(Reason.UNBOUNDED, np.int32)
            return found._replace(reason=reason, log_likelihood=np.asarray(np.nan)), single
        if not np.isfinite(found.value) and not ever_finite(objective, arrays)[0].all():
            return found._replace(reason=np.asarray(Reason.IMPOSSIBLE, np.int32)), single
        finished = finish(objective, arrays, found.x)
        found = finished if dense else finished._replace(cov=found.cov)
    return found, single


def finish(objective: Objective, arrays: Inputs, x: Any) -> Report:
    """The careful solver is long, so it is only optimised for many rows, or for a kink's search."""
    purpose: Purpose = "once" if objective.is_light and not objective.cornered else "nested"
    return on_host(objective.kernel(kernels.fit_carefully, purpose)(loaded(arrays), x))


def _shortcuts(objective: Objective, arrays: Inputs) -> tuple[Shortcuts, str] | None:
    """A family's own, and the column that they read. They hold for its plain likelihood."""
    shortcuts, form = objective.model.shortcuts, objective.form
    if shortcuts is None or form.target != "likelihood" or form.weights or any(form.fixed):
        return None
    (name,) = objective.shapes
    in_memory = type(arrays[name]) is np.ndarray and len(objective.term_shape) == 1
    return (shortcuts, name) if in_memory and has_doubles() else None


def _condensed(objective: Objective, arrays: Inputs) -> tuple[Objective, Inputs] | None:
    if objective.n_terms < _WORTH_CONDENSING or not (found := _shortcuts(objective, arrays)):
        return None
    shortcuts, name = found
    with np.errstate(all="ignore"):
        rows, weights = shortcuts.condensed(floats(arrays[name]))
    few = objective.with_rows(len(rows), weights="frequency")
    return few, arrays | {name: rows, WEIGHTS: weights}


def _is_unbounded(objective: Objective, arrays: Inputs) -> bool:
    found = _shortcuts(objective, arrays)
    return found is not None and found[0].is_unbounded(floats(arrays[found[1]]))


def _quickly(
    objective: Objective, arrays: Inputs, dense: bool, split: bool, single: bool
) -> Report:
    if dense and split and are_many(objective, arrays, strict=False):
        return blocks.fit(objective, arrays, single)
    if dense:
        kernel = objective.kernel(_by_newton, "nested")
        return Report.unpacked(fetched(kernel(loaded(arrays, single))), objective)
    return on_host(objective.kernel(kernels.fit_lbfgs, "large")(loaded(arrays)))


def _by_newton(objective: Objective, inputs: Inputs) -> Array:
    fit = kernels.fit_newton if objective.space.size else kernels.fit_nothing
    return fit(objective, inputs).packed()
