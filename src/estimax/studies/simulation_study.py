"""Simulation studies: how estimators behave when the truth is known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import numpy as np

from estimax.environment import lenient
from estimax.errors import ModelError, check_choice, check_count, check_level, unknown, warn
from estimax.estimate.engine import Settings
from estimax.information.bound import bound
from estimax.information.design import Fixed, check_values, design
from estimax.information.fisher import measure
from estimax.information.quantity import Of, quantity
from estimax.information.synthetic import draw_data
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN
from estimax.model.task import Task
from estimax.results.table import Table, Tabular, frame
from estimax.simulate.seeds import Seed, as_generator, as_key
from estimax.simulate.simulation import require_simulation
from estimax.studies.estimators import Estimates, Estimator, Trial, by_name
from estimax.studies.replicates import blocks, failures, require_host
from estimax.studies.scores import MEASURES, score
from estimax.types import Data
from estimax.uncertainty.intervals import METHODS

if TYPE_CHECKING:
    from pandas import DataFrame

_PRINTED = ("bias", "variance", "mse", "efficiency", "coverage")


@dataclass(frozen=True, eq=False, repr=False)
class Study(Tabular):
    """Each score is an array of shape (estimator, n, quantity), with its error in `errors`.

    A score is NaN for a quantity that an estimator does not estimate.

    Attributes:
        estimators: Their names.
        n: The numbers of observations.
        names: Of the quantities.
        truth: Their true values.
        epsilon: For each quantity, the distance that `within` refers to.
        bound: The Cramér-Rao bound on the variance, of shape (n, quantity).
        estimates: Of shape (estimator, n, replication, quantity); NaN for a failure.
        failed: How many replications gave no estimate, and were left out of the scores.
        bias: The mean error.
        variance: With the number of replications as divisor, so `mse = variance + bias**2`.
        mse: The mean squared error.
        efficiency: `bound / variance`. Only a biased estimator can exceed one.
        relative_efficiency: The first estimator's `mse` over this one's.
        within: The chance of being within `epsilon` of the truth. It tends to one as n grows if
            the estimator is consistent.
        skewness: Zero for a normal distribution.
        kurtosis: The excess, also zero for a normal distribution.
        normal_distance: The largest gap between the estimates' distribution function and that
            of the normal with their mean and variance.
        coverage: How often a fit's interval held the truth. A missing interval is a miss.
        errors: The Monte Carlo standard error of each score, by name.
        message: What failed, and why any bound is missing.
    """

    estimators: list[str]
    n: np.ndarray
    names: list[str]
    truth: np.ndarray
    epsilon: np.ndarray
    bound: np.ndarray
    estimates: np.ndarray
    failed: np.ndarray
    errors: Namespace
    message: str
    _given: np.ndarray
    bias: np.ndarray
    variance: np.ndarray
    mse: np.ndarray
    efficiency: np.ndarray
    relative_efficiency: np.ndarray
    within: np.ndarray
    skewness: np.ndarray
    kurtosis: np.ndarray
    normal_distance: np.ndarray
    coverage: np.ndarray

    @property
    def ok(self) -> bool:
        """Whether every replication gave an estimate."""
        return not self.failed.any()

    def row(
        self, estimator: str | None = None, n: int | None = None, name: str | None = None
    ) -> Namespace:
        """One line of `to_frame`, as in `row("mle", 50).bias`. By default, the first of each."""
        axes = {"estimator": self.estimators, "n": self.n.tolist(), "quantity": self.names}
        index = []
        for (noun, known), asked in zip(axes.items(), (estimator, n, name), strict=True):
            if asked is not None and asked not in known:
                raise unknown(noun, asked, known)
            index.append(0 if asked is None else known.index(asked))
        return Namespace({key: values[tuple(index)] for key, values in self._columns().items()})

    def to_frame(self) -> DataFrame:
        """A pandas data frame of every score and its error, by estimator, n and quantity."""
        return frame({name: values[self._given] for name, values in self._columns().items()}, 3)

    def table(self) -> Table:
        found = {name: values[self._given] for name, values in self._columns().items()}
        columns = {name: found[name] for name in ("estimator", "n", "quantity")}
        for name in _PRINTED:
            columns[name] = list(map(_with_error, found[name], found[f"{name}_error"], strict=True))
        note = "Brackets hold the Monte Carlo error of the last digits. to_frame() has more scores."
        title = f"Study of {self.estimates.shape[2]:,} replications"
        return Table(title, columns | {"failed": found["failed"]}, [note, self.message])

    def _columns(self) -> dict[str, np.ndarray]:
        found = {"estimator": np.array(self.estimators)[:, None, None], "n": self.n[:, None]}
        found |= {"quantity": np.array(self.names), "truth": self.truth, "bound": self.bound}
        for name in MEASURES:
            found |= {name: getattr(self, name), f"{name}_error": self.errors[name]}
        found["failed"] = self.failed
        return {name: np.broadcast_to(a, self.failed.shape) for name, a in found.items()}


def _with_error(value: float, error: float) -> str:
    if not np.isfinite(value) or not error > 1e-12 * abs(value):
        return "-" if np.isnan(value) else f"{value:.4g}"
    places = 1 - int(np.floor(np.log10(error)))
    if not 0 <= places <= 7:
        return f"{value:.3e} +- {error:.0e}"
    return f"{value:.{places}f}({error * 10**places:.0f})"


@lenient
def study(
    model: Model,
    truth: Mapping[str, Data],
    *,
    n: int | Sequence[int] | None = None,
    replications: int = 1000,
    seed: Seed = 0,
    estimators: Estimator | Sequence[Estimator] | Mapping[str, Estimator] = "mle",
    data: Data = None,
    of: Of = None,
    fixed: Fixed = None,
    level: float = 0.95,
    interval: str | None = "wald",
    epsilon: Data = None,
    starts: int = 1,
) -> Study:
    """Simulate data sets from the truth, and score estimators on them.

    Every estimator sees the same data sets. The model's own fits start from the truth.

    Args:
        model: A model that can simulate.
        truth: The true parameter values.
        n: The number of observations, or several of them.
        replications: How many data sets for each `n`.
        seed: An integer or a JAX key.
        estimators: A list, or a mapping by name. Each is `"mle"`, `"map"`, another model to fit
            by maximum likelihood, or a function of one data set. A function gets NumPy arrays
            and returns every quantity, a mapping of some by name, or a fit; NaN is a failure.
        data: The covariates, whose rows are repeated up to `n`; or a function of `n` that
            returns them.
        of: What is estimated: a name, a list of names or a function of `p`. By default, every
            parameter that is not fixed.
        fixed: Parameters that the fits, and the bound, take as known.
        level: Of the intervals.
        interval: Whose coverage is scored: `"wald"`, `"profile"`, `"rstar"` or `None`.
        epsilon: For `within`; by default the first estimator's root mean squared error at the
            first `n`.
        starts: How many starts each fit tries.

    Example:
        >>> coin = ex.Model(lambda p, y: dist.Bernoulli(p.theta), {"theta": ex.Interval(0, 1)},
        ...                 observed=True)
        >>> found = ex.study(coin, {"theta": 0.3}, n=50, replications=4000, estimators=[np.mean])
        >>> bool(abs(found.row().efficiency - 1) < 0.1)
        True
    """
    require_host("ex.study")
    check_model(model)
    check_level(level)
    check_choice("interval", interval, (*METHODS, None))
    count, named = check_count("replications", replications, 2), by_name(estimators)
    counts: Sequence[int | None] = list(n) if isinstance(n, Iterable) else [n]
    if truth is None or not counts or (n is None and (data is None or callable(data))):
        raise ModelError("A study needs the true values, and the number of observations as n=.")
    designs = [(data(size), None) if callable(data) else (data, size) for size in counts]
    tasks = [design(model, truth, rows, size, fixed)[0] for rows, size in designs]
    require_simulation(tasks[0].objective, "ex.study")
    entries, free = model.entries, ~tasks[0].objective.space.fixed
    wanted = quantity(
        np.array(entries.labels)[free].tolist() if of is None and not free.all() else of, entries
    )
    true = wanted.at(tasks[0].arrays[GIVEN])
    trial = Trial(entries, of, wanted, true, level, interval, Settings(starts, seed))

    rng = as_generator(seed)
    runs = [_run(trial, named, task, as_key(int(rng.integers(2**63))), count) for task in tasks]
    bounds = [bound(task, measure(task, None, None, "expected"), wanted) for task in tasks]
    least = np.stack([np.diag(each.cov) for each in bounds])
    estimates = np.stack([[run[name].values for run in runs] for name in named])
    given = np.stack([[run[name].given for run in runs] for name in named])
    errors = np.where(np.isfinite(estimates), estimates - true, np.nan)
    # Each quantity's rival is the first estimator that estimates it.
    rivals = np.take_along_axis(errors, given.argmax(axis=0)[None, :, None], axis=0)[0]
    if epsilon is None:
        epsilon = np.sqrt(np.ma.masked_invalid(rivals[0] ** 2).mean(axis=0).filled(np.nan))
    elif np.shape(epsilon) not in ((), true.shape) or not np.all(np.asarray(epsilon) > 0):
        raise ModelError(f"epsilon must be a positive number, or {len(true)} of them.")
    epsilon = np.broadcast_to(epsilon, true.shape)

    scores = {name: np.empty((2, *given.shape)) for name in MEASURES}
    for e, s, q in np.ndindex(given.shape):
        covered = list(runs[s].values())[e].covered
        covered = None if covered is None else covered[:, q]
        found = score(errors[e, s, :, q], rivals[s, :, q], least[s][q], epsilon[q], covered)
        for name, pair in found.items():
            scores[name][:, e, s, q] = pair

    sizes = np.array([task.objective.n_rows for task in tasks])
    failed = np.isnan(errors).sum(axis=2) * given
    if trouble := _trouble(runs, sizes, failed):
        warn(trouble)
    message = " ".join(dict.fromkeys([trouble, *(b.message for b in bounds if not b.ok)])).strip()
    spread = Namespace({name: pair[1] for name, pair in scores.items()})
    parts = list(named), sizes, wanted.shape.names, true, epsilon, least, estimates, failed, spread
    return Study(*parts, message, given, **{name: pair[0] for name, pair in scores.items()})


def _run(
    trial: Trial, estimators: dict[str, Estimator], task: Task, key: jax.Array, count: int
) -> dict[str, Estimates]:
    pieces: dict[str, list[Estimates]] = {name: [] for name in estimators}
    for first, size in blocks(task, count):
        drawn = draw_data(task, key, size, first)
        check_values(task, list(drawn))
        for name, estimator in estimators.items():
            pieces[name].append(trial.run(estimator, task, drawn))
    return {name: Estimates.joined(found) for name, found in pieces.items()}


def _trouble(runs: list[dict[str, Estimates]], sizes: np.ndarray, failed: np.ndarray) -> str:
    causes = []
    for e, s in zip(*np.nonzero(failed.any(axis=-1)), strict=True):
        name, found = list(runs[s].items())[e]
        cause = failures(found.reasons) or f"{failed[e, s].max():,} not finite"
        causes.append(f"{name} at n = {sizes[s]} ({cause})")
    if not causes:
        return ""
    return f"Some replications failed, and the scores describe only the rest: {'; '.join(causes)}."
