"""Synthetic data from a model or a fit."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import jax
import numpy as np
from jax import Array

from estimax.data import columns
from estimax.data.columns import ARRAY, SEPARATOR
from estimax.data.levels import Labels
from estimax.environment import is_traced, lenient
from estimax.errors import ModelError, check_count
from estimax.information.design import check_values, design, require_valid, resized, unfolded
from estimax.information.fitted import FITTED, with_fitted_statistics
from estimax.model.model import Model
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.space import assign
from estimax.model.task import Task
from estimax.parallel.chunks import chunk_size, in_chunks
from estimax.parallel.kernels import kernel_for
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Fit, array_module
from estimax.results.posterior import Posterior
from estimax.simulate import simulation
from estimax.simulate.seeds import Seed, as_key
from estimax.types import Data


@lenient
def simulate(
    model: Model | Fit,
    params: Mapping[str, Data] | None = None,
    data: Data = None,
    *,
    n: int | None = None,
    replications: int | None = None,
    seed: Seed = 0,
    expected: bool = False,
) -> Data:
    """Draw data from a model at given parameters, or from a fit at its estimate.

    Args:
        model: A model that can simulate, or one fit of it.
        params: The true values. A fit supplies its own.
        data: The covariates, if the model has any; by default a fit's own, each as often as its
            frequency weight says. The observed column may be left out.
        n: The number of rows. With covariates, their rows are repeated up to it.
        replications: Draw this many data sets, along a leading axis that suits `batch=True`.
        seed: An integer or a JAX key.
        expected: Give each value's mean, `E[y]`, in place of a draw: the Asimov data of Cowan,
            Cranmer, Gross and Vitells (2011). Fit such counts with `families.fractional(model)`.

    Returns:
        An array if the model reads one, and otherwise a dictionary of its columns.

    Example:
        >>> normal = ex.Model(lambda p, y: dist.Normal(p.mu, 1), {"mu": ex.Real()}, observed=True)
        >>> ex.simulate(normal, {"mu": 3.0}, n=50, replications=200).shape
        (200, 50)
        >>> ex.simulate(ex.families.poisson(), {"rate": 2.5}, n=2, expected=True)
        array([2.5, 2.5])
    """
    if isinstance(model, Fit):
        task = _fitted_design(one_fit(model, "ex.simulate"), params, data, n)
    elif params is None:
        raise ModelError("Give the true parameter values as the second argument, or pass a fit.")
    else:
        task = design(model, params, data, n)[0]
    simulation.require_simulation(task.objective, "ex.simulate")
    if data is None and n is None and isinstance(model, Model) and task.objective.n_rows == 1:
        raise ModelError("Say how many observations to draw, with n= or with data=.")
    count = None if replications is None else check_count("replications", replications)
    check_values(task, simulation.random_columns(task.objective))
    if expected and count is not None:
        raise ModelError("The expected data are the same every time. Leave replications= out.")
    drawn = _means(task) if expected else labelled(task, draw_data(task, as_key(seed), count or 1))
    found = {
        name: task.arrays[name] for name in task.objective.shapes if not name.startswith(FITTED)
    }
    if count is None:
        if task.data is not None and task.kept is None and ARRAY not in found:
            found |= columns.native(columns.split(task.data))  # for `prepare`, or another model
        return nested(found | {name: values[0] for name, values in drawn.items()})
    xp = array_module(next(iter(drawn.values())))
    return nested({n: xp.broadcast_to(v, (count, *v.shape)) for n, v in found.items()} | drawn)


def _means(task: Task) -> Inputs:
    """In the form of one draw."""
    found = map_members(task, _expected, purpose=for_one_pass(task))
    if class_labels(task) or not (is_traced() or all(np.isfinite(a).all() for a in found.values())):
        raise ModelError(
            "These data have no mean: they are classes, or have heavy tails, or an argument of "
            "their distribution is out of range. Leave expected= out."
        )
    return {name: values[None] for name, values in found.items()}


def _expected(objective: Objective, inputs: Inputs) -> Inputs:
    return simulation.expected(objective, objective.given(inputs), inputs)


def labelled(task: Task, drawn: Inputs) -> Inputs:
    """Classes whose labels are numbers, as those numbers: codes would be mistaken for them."""
    name = task.model.outcome or ""
    labels = () if is_traced() or name not in drawn else class_labels(task)
    if not labels or isinstance(labels[0], str):
        return drawn
    return drawn | {name: np.array(labels).take(drawn[name].astype(int))}


def class_labels(task: Task) -> Labels:
    """The outcome's labels, if it has any. A family may know them before there are data."""
    name = simulation.observed_column(task.model)
    if name in task.labels or type(task.model) is Model or name not in task.objective.shapes:
        return task.labels.get(name, ())

    def prepared() -> Labels:
        blank = {name: np.full(task.objective.shapes[name], np.nan)}
        raws = columns.split(task.model.prepare(nested(task.table() | blank)))
        return columns.read(name, raws[name]).labels or ()

    return task.model.cached("classes", prepared)


def one_fit[R: Fit | Posterior](fit: R, purpose: str) -> R:
    if fit.batched:
        raise ModelError(f"{purpose} takes one result, not a batch. Choose one, as in fits[0].")
    return fit


def on_data(fit: Fit, model: Model | None, data: Data) -> Task:
    """The fit's task, for `data` if given. Its parameters keep the meaning that they have in it."""
    task = fit.task_for(model, data)
    is_own = task.model is fit.source.model and fit.source.has_data and not fit.batched
    return as_fitted(task, fit) if data is not None and is_own else task


def _fitted_design(fit: Fit, params: Mapping[str, Data] | None, data: Data, n: int | None) -> Task:
    params = fit.params if params is None else params
    if data is not None or not fit.source.has_data:
        model = fit.source.model_for(fit.metadata, None)
        return as_fitted(design(model, params, data, n, labels=fit.source.labels)[0], fit)
    entries = fit.metadata.entries
    given, is_given = assign(
        vars(fit.model.params),
        entries,
        {"params": params},
        None,
        (fit.source.labels or {}).values(),
    )
    task = fit.task().changed(np.where(is_given, given, fit.optimum.estimate))
    if task.request.weighting == "frequency":
        return as_fitted(unfolded(task, n), fit)
    return task if n is None else as_fitted(resized(task, n), fit)


def as_fitted(task: Task, result: Fit | Posterior) -> Task:
    """New rows for a result's model, which keeps the column statistics of the fitted rows."""
    point = result.optimum.estimate if isinstance(result, Fit) else result.samples[0, 0]
    if len(point) != task.model.entries.size:  # the model has the effects that the fit left out
        point = np.full(task.model.entries.size, 0.5)
    held = with_fitted_statistics(task, result.source, point)
    if held is task or not (classes := class_labels(task)):
        return held
    return replace(held, labels={**held.labels, simulation.observed_column(task.model): classes})


def nested(flat: Mapping[str, Data]) -> Data:
    """Columns by their flat names, in the form that a model reads."""
    if ARRAY in flat:
        return flat[ARRAY]
    found: dict[str, Data] = {}
    for name, values in flat.items():
        *path, last = name.split(SEPARATOR)
        level = found
        for key in path:
            level = level.setdefault(key, {})
        level[last] = values
    return found


@dataclass(frozen=True)
class _Draws:
    """Each data set has a key of its own, so it does not depend on how many are drawn."""

    count: int

    def __call__(self, objective: Objective, inputs: Inputs, key: Array, first: Array) -> Inputs:
        draw = simulation.sampler(objective, objective.given(inputs), inputs)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + np.arange(self.count))
        return simulation.each_draw(draw, keys)


def draw_data(task: Task, key: Array, count: int, first: int = 0) -> Inputs:
    """The random columns of `count` data sets, numbered from `first`."""
    objective, inputs = task.objective, task.inputs()
    if is_traced():
        return kernel_for(objective, _Draws(count))(inputs, key, first)
    if first == 0:
        require_valid(task, inputs[GIVEN][None])
    size = 1 if count == 1 else chunk_size(objective.size, 2**16, 256)
    kernel = kernel_for(objective, _Draws(size))

    def run(start: int, _: int) -> Inputs:
        return jax.device_get(kernel(inputs, key, np.int32(first + start)))

    pieces = list(in_chunks(run, count, size))
    return {n: np.concatenate([piece[n] for piece in pieces])[:count] for n in pieces[0]}
