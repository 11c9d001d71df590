"""Mixtures by expectation-maximisation: restarts, ordered labels and the final verdict."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import is_traced, lenient
from estimax.errors import DataError, ModelError, check_count, warn
from estimax.estimate.engine import Settings, maximise, raise_for_data
from estimax.families import gaussians
from estimax.families.mixtures import Mixture
from estimax.families.steps import Numerical, Step, log_parts
from estimax.information.design import check_values
from estimax.information.synthetic import on_data
from estimax.model import diagnose
from estimax.model.batches import make_task
from estimax.model.independence import require_independent
from estimax.model.model import Model
from estimax.model.namespace import Values
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.model.task import Request, Task, Weights, alone
from estimax.parallel.chunks import progress_bar
from estimax.parallel.kernels import kernel_for
from estimax.results.context import Metadata, Source
from estimax.results.fit import Fit
from estimax.simulate.seeds import Seed, as_generator
from estimax.simulate.simulation import observed_column
from estimax.solve.status import Reason, is_valid
from estimax.types import Data

_MOST_FOR_RESTARTS = 10_000  # rows; larger data are sampled until the best start is known
_MOST_FOR_SUMS = 1000  # parameters; beyond this the Hessian waits until it is asked for
_LEAP_GROWTH = 4.0  # the factor by which the limit on an extrapolated step grows or shrinks
_MOST_FINISHED = 3  # runs that may be finished, if the best ones prove to be no maxima

type Stepper = gaussians.Gaussian | Numerical


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class MixtureFit(Fit):
    """A `Fit` from `ex.em`.

    Attributes:
        history: The log-likelihood at each EM step of the winning run.
    """

    history: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def responsibilities(self, data: Data = None, *, model: Model | None = None) -> np.ndarray:
        """The chance that each row came from each component; by default for the fitted rows."""
        task = on_data(self, model, data)
        check_values(task)
        found = np.asarray(kernel_for(task.objective, _responsibilities)(task.inputs()))
        if np.isnan(found).any():
            row = np.flatnonzero(np.isnan(found).any(axis=-1))[0]
            raise DataError(f"No component can give row {row}, so it has no responsibilities.")
        return found

    def classify(self, data: Data = None, *, model: Model | None = None) -> np.ndarray:
        """The likeliest component of each row."""
        return self.responsibilities(data, model=model).argmax(axis=-1)


class Run(NamedTuple):
    estimate: np.ndarray
    history: list[float]
    collapsed: bool


@lenient
def em(
    model: Model,
    data: Data,
    *,
    starts: int = 10,
    seed: Seed = 0,
    steps: int = 300,
    tolerance: float = 1e-7,
    init: Values | None = None,
    fixed: Values | None = None,
    missing: str = "raise",
    frequency_weights: Weights = None,
) -> MixtureFit:
    """The maximum likelihood estimate of a mixture, by EM from several starts.

    Runs in which a component collapses onto a few points are set aside. The solver of `ex.mle`
    finishes the best run, so the verdict and the errors are those of the observed-data
    likelihood. Copies of one family are numbered by increasing mean, unless any are `fixed`.

    Args:
        model: From `ex.families.mixture`.
        data: As for `ex.mle`.
        starts: How many runs. They start from random partitions, or first from `init`.
        seed: For the partitions.
        steps: The most EM steps in one run.
        tolerance: A run ends when a step gains less log-likelihood than this for each row.
        init: Starting values for the first run.
        fixed: Values to hold.
        missing: `"drop"` omits rows with missing values.
        frequency_weights: How often each row occurred.

    Example:
        >>> model = ex.families.mixture(ex.families.normal(), 2)
        >>> fit = ex.em(model, [9.0, 10.0, 11.0, -1.0, 0.0, 1.0])
        >>> fit.classify().tolist()
        [1, 1, 1, 0, 0, 0]
    """
    if not isinstance(model, Mixture):
        raise ModelError("ex.em needs a model from ex.families.mixture. Use ex.mle for others.")
    if is_traced():
        raise ModelError("ex.em runs on the host. Inside jit or vmap, use ex.mle.")
    if not tolerance >= 0:
        raise ModelError(f"tolerance must not be negative, but it is {tolerance}.")
    check_count("starts", starts)
    check_count("steps", steps)
    task = make_task(model, data, Request("likelihood", init, fixed, missing, frequency_weights))
    check_values(task)
    if WEIGHTS in task.arrays and not np.all(task.inputs()[WEIGHTS] >= 0):
        raise diagnose.bad_values(task)
    require_independent(task.objective, "EM")
    if len(task.objective.term_shape) != 1:
        raise DataError(
            f"EM needs one observation in each row, but there are {task.objective.term_shape}. "
            "Flatten the data, or use a multivariate family."
        )

    rng = as_generator(seed)
    sample = _sampled(task, rng)
    method = stepper(sample)
    least = tolerance * _size(sample)
    runs = [_climb(method, start, steps, least) for start in _starts(sample, method, starts, rng)]
    sound = sorted((run for run in runs if not run.collapsed), key=lambda run: -run.history[-1])

    best = None
    for run in sound[:_MOST_FINISHED] or runs[:1]:
        if sample is not task and not run.collapsed:
            run = _climb(stepper(task), run.estimate, steps, tolerance * _size(task))
        fit = _finished(task, run.estimate)
        if best is None or is_valid(fit.optimum.reason):
            best = fit, run
        if is_valid(fit.optimum.reason):
            break
    assert best is not None
    fit, run = best
    raise_for_data(task, fit.optimum)

    note = f"The best of {starts} EM runs took {len(run.history)} steps."
    if lost := len(runs) - len(sound):
        note += f" In {lost} of the runs a component collapsed."
    metadata = replace(fit.metadata, notes=(*fit.metadata.notes, note))
    found = MixtureFit(
        fit.optimum, metadata, fit.cov_kind, fit.source, (), fit.deferred, np.array(run.history)
    )
    if not found.ok:
        warn(found.message)
    return found


def stepper(task: Task) -> Stepper:
    return gaussians.Gaussian(task) if gaussians.suits(task) else Numerical(task)


def _climb(method: Stepper, estimate: np.ndarray, steps: int, least_gain: float) -> Run:
    """EM from one start, until it gains too little or a component collapses."""
    history: list[float] = []
    trail, reach = [estimate], _LEAP_GROWTH  # the points since the last leap, and its limit
    with progress_bar(steps, " steps") as bar:
        while len(history) < steps:
            leap = None
            if len(trail) == 3:
                leap, reach = _leap(method, trail, reach, history[-1])
                trail = [] if leap else [estimate]
            found = leap or method.step(estimate)
            history.append(found.value)
            if not found.usable:
                return Run(estimate, history, True)
            trail.append(estimate := found.after)
            if len(trail) == 3 and found.value - history[-2] < least_gain:
                break
            bar.update()
    return Run(estimate, history, False)


def _leap(
    method: Stepper, trail: list[np.ndarray], reach: float, least: float
) -> tuple[Step | None, float]:
    """A step from where the last two are heading, if that is higher; and the next leap's limit.

    This is Varadhan and Roland's SQUAREM.
    """
    (move, _), (bend,) = np.diff(trail, axis=0), np.diff(trail, 2, axis=0)
    units = np.abs(trail).max(axis=0) + 1e-300
    length = min(np.linalg.norm(move / units) / (np.linalg.norm(bend / units) + 1e-30), reach)
    found = method.step(trail[0] + 2 * length * move + length**2 * bend) if length > 1 else None
    if found and found.usable and found.value > least:
        return found, reach * _LEAP_GROWTH if length == reach else reach
    return None, max(reach / _LEAP_GROWTH, _LEAP_GROWTH)


def _size(task: Task) -> float:
    weights = task.arrays.get(WEIGHTS)
    return task.objective.n_rows if weights is None else float(np.sum(weights[:]))


def _sampled(task: Task, rng: np.random.Generator) -> Task:
    objective, count = task.objective, _MOST_FOR_RESTARTS
    if objective.n_rows <= 2 * count:
        return task
    rows, inputs = np.sort(rng.choice(objective.n_rows, count, replace=False)), task.inputs()
    inputs |= {n: inputs[n][rows] for n in (*objective.rows, WEIGHTS) if n in inputs}
    return alone(objective.with_rows(count), inputs, task)


def _starts(
    task: Task, method: Stepper, count: int, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    objective, model, inputs = task.objective, task.model, task.inputs()
    # Named components play different parts, which their own starts know and a partition does not.
    if task.request.init or getattr(model, "component", None) is None:
        count -= 1
        yield np.asarray(kernel_for(objective, _own_start, "once")(inputs))
    observed = observed_column(model)
    k = model.params["weights"].shape[-1]
    for number in range(count):
        names = objective.rows if number % 2 else (observed,)
        table = np.hstack([np.reshape(inputs[name], (objective.n_rows, -1)) for name in names])
        nearest = _partition(table, k, rng, 0 if number % 3 == 2 else 10)
        # No share is quite 0, so that no component starts empty or without width.
        yield method.begin(np.eye(k)[nearest] + 0.01 / len(table))


def _partition(table: np.ndarray, k: int, rng: np.random.Generator, rounds: int) -> np.ndarray:
    """Greedy k-means++ seeds, then some rounds of k-means, in units of each column's spread."""
    table = (table - table.mean(axis=0)) / np.where(table.std(axis=0) > 0, table.std(axis=0), 1)
    squares = np.sum(table**2, axis=1)

    def distances(centres: np.ndarray) -> np.ndarray:
        found = squares + np.sum(centres**2, axis=1)[:, None] - 2 * centres @ table.T
        return np.maximum(found, 1e-30)

    centres = table[rng.integers(len(table), size=1)]
    while len(centres) < k:
        nearest = distances(centres).min(axis=0)
        tried = table[rng.choice(len(table), 4 if rounds else 1, p=nearest / nearest.sum())]
        best = np.minimum(nearest, distances(tried)).sum(axis=1).argmin()
        centres = np.vstack([centres, tried[best]])
    for _ in range(rounds):
        members = np.eye(k)[distances(centres).argmin(axis=0)].T
        sizes = members.sum(axis=1, keepdims=True)
        centres = np.where(sizes > 0, members @ table / np.maximum(sizes, 1), centres)
    return distances(centres).argmin(axis=0)


def _finished(task: Task, estimate: np.ndarray) -> Fit:
    fit = _maximised(task, _in_order(task, estimate))
    ordered = _in_order(task, fit.optimum.estimate)
    if fit.ok and not np.array_equal(ordered, fit.optimum.estimate):
        return _maximised(task, ordered)
    return fit


def _maximised(task: Task, estimate: np.ndarray) -> Fit:
    task = task.changed(estimate)
    if gaussians.suits(task) and task.objective.space.size <= _MOST_FOR_SUMS:
        optimum = gaussians.Gaussian(task).finish(estimate)
        if optimum.reason == Reason.SOUND:
            return Fit(optimum, Metadata.of(task), "observed", Source.of(task))
    return maximise(task, Settings())


def _in_order(task: Task, estimate: np.ndarray) -> np.ndarray:
    """Components by increasing mean; or by their first parameter, if a mean does not exist."""
    model = task.model
    assert isinstance(model, Mixture)
    if model.component is None or task.objective.space.fixed.any():
        return estimate
    named, own = dict(vars(model.entries.split(estimate))), dict(model.component.entries.shapes)
    stacked = [name for name, values in named.items() if np.shape(values) != own.get(name)]
    keys = named[stacked[min(1, len(stacked) - 1)]].reshape(len(named["weights"]), -1)[:, 0]
    with suppress(NotImplementedError):
        inputs = task.inputs() | {GIVEN: estimate}
        means = np.asarray(kernel_for(task.objective, _means, "once")(inputs))
        keys = means if np.isfinite(means).all() and np.ptp(means) > 0 else keys
    order = np.argsort(keys, kind="stable")
    return model.entries.join(named | {name: named[name][order] for name in stacked})


def _means(objective: Objective, inputs: Inputs) -> Array:
    p = objective.given(inputs)
    found = objective.evaluate(p, inputs)
    first = (..., *[0] * found.event_dim)
    return jnp.stack([jnp.mean(jnp.asarray(each.mean)[first]) for each in found.components])


def _own_start(objective: Objective, inputs: Inputs) -> Array:
    return objective.space.declared(objective.start(inputs), inputs[GIVEN])


def _responsibilities(objective: Objective, inputs: Inputs) -> Array:
    p = objective.given(inputs)
    return jax.nn.softmax(log_parts(objective, p, inputs))
