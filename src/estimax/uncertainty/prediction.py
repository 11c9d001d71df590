"""Predictions for new observations: plug-in, posterior and prior."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import jax
import numpy as np

from estimax.accelerate import Purpose
from estimax.data import pairing
from estimax.environment import lenient
from estimax.errors import (
    DataError,
    ModelError,
    UnknownNameError,
    check_count,
    check_level,
    listed,
    warn,
)
from estimax.information.design import check_values, design, require_valid, resized
from estimax.information.synthetic import as_fitted, class_labels, draw_data, nested, one_fit
from estimax.model.kept import Kept
from estimax.model.model import Model
from estimax.model.objective import GIVEN, objective_for
from estimax.model.task import Task, alone
from estimax.parallel.kernels import kernel_for
from estimax.parallel.members import for_one_pass
from estimax.parallel.rows import Blocks, are_many
from estimax.results.fit import Fit
from estimax.results.posterior import Posterior
from estimax.results.table import Table, Tabular
from estimax.simulate import simulation
from estimax.simulate.seeds import Seed, as_generator, as_key
from estimax.types import Data, Numbers
from estimax.uncertainty import mixed, predictive, widening
from estimax.uncertainty.derived import check_result, pooled, two_sided
from estimax.uncertainty.intervals import Limits, central

_MOST_NUMBERS = 2**25  # in the draws of a mixed fit's effects
_BASES = {
    "posterior": "the curvature of the posterior at its mode",
    "sandwich": "the sandwich covariance, but still trust the model's distribution",
    "reduced": "the covariance of the bias-reduced estimate",
}


class _Band(NamedTuple):
    value: np.ndarray
    stderr: np.ndarray
    limits: Limits


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Tabular):
    """What to expect of new observations. Each part is worked out when it is first asked for.

    Attributes:
        kind: `"plug-in"`, `"posterior"` or `"prior"`. From a fit, the means, densities and draws
            are those at the estimate, and the intervals allow for its errors.
        level: That of every interval here.
    """

    kind: str
    level: float
    _rows: Kept
    _points: np.ndarray  # the parameter values to average over
    _cov: Numbers | None  # of the one point of a plug-in prediction
    _scored: Kept | None  # for the observed values, if the data hold any
    _count: int
    _key: jax.Array
    _fit: Fit | None

    @property
    def _task(self) -> Task:
        return self._rows.task()

    @cached_property
    def mean(self) -> np.ndarray:
        """E[Y | X] for each row; NaN where it does not exist."""
        if self._cov is None or "_mean" in vars(self) or not self._has_exact_mean():
            return self._mean.value
        return self._by_rows(predictive.AtOne(predictive.mean))

    @property
    def stderr(self) -> np.ndarray:
        """The uncertainty of `mean` that comes from the parameters."""
        return self._mean.stderr

    @property
    def mean_interval(self) -> Limits:
        """For E[Y | X]. From a fit it is Wald's, on the log or logit scale if Y is bounded, and
        with Student's t where the fit's table uses it."""
        return self._mean.limits

    @cached_property
    def probabilities(self) -> np.ndarray:
        """P(Y = k | X) for a Bernoulli or categorical outcome, of shape (row, class)."""
        if self._cov is None:
            return self._chances.value
        return self._by_rows(predictive.AtOne(predictive.probabilities))

    @property
    def probability_interval(self) -> Limits:
        """For each of the `probabilities`."""
        return self._chances.limits

    @property
    def classes(self) -> list[Hashable]:
        """The labels of the columns of `probabilities`."""
        known = class_labels(self._task)
        return list(known or range(self.probabilities.shape[-1]))

    @cached_property
    def draws(self) -> Data:
        """New observations, of shape (draw, row, ...); a mapping if several columns are random."""
        return self._drawn(self._points, self._count)

    @cached_property
    def interval(self) -> Limits:
        """For a new observation, with the uncertainty of the parameters.

        From a fit, each limit is `m -+ t * k * sqrt((q - m)**2 / z**2 + var(m))`, on the log or
        logit scale if Y is bounded. Here `m` is the fitted median, `q` the plug-in limit and `z`
        the normal quantile. Student's `t` has Satterthwaite's degrees of freedom for `q - m`, and
        `k` undoes the bias of a fitted spread. For a normal linear regression this is exact.

        Example:
            >>> fit = ex.mle(ex.families.normal(), [4.0, 5.0, 5.0, 6.0, 7.0, 9.0])
            >>> print(np.ravel(ex.predict(fit, n=1).interval).round(2))
            [ 1.03 10.97]

        References:
            Satterthwaite (1946), Biometrics Bulletin 2, 110.
        """
        if (fit := self._fit) is None:
            return self.plug_in_interval
        if lacking := _lacking_errors(fit):
            warn(lacking)
        allowance = widening.Allowance.of(fit, self.level)
        if found := self._exactly(lambda: self._by_rows(widening.exact, allowance)):
            return found
        marks = widening.simulated(self._drawn_at, _one_column(self.draws), fit, allowance)
        found = self._run(widening.widened, self._points[0], *marks, allowance, purpose="often")
        return Limits(*found)

    @cached_property
    def plug_in_interval(self) -> Limits:
        """The quantiles of what `draws` samples. From a fit they take its estimate as known, so
        they are too close together. Otherwise they are `interval`."""
        tails = np.array([1 - self.level, 1 + self.level]) / 2
        return self._exactly(
            lambda: self._run(predictive.quantiles, self._points[0], tails, purpose="often")
        ) or central(_one_column(self.draws), self.level, method="inverted_cdf")

    @cached_property
    def log_density(self) -> np.ndarray:
        """The log predictive density, or probability, of each observed value in the data."""
        if self._scored is None:
            raise DataError("The data hold no observed values. Add them, or use density_at.")
        task = self._scored.task()
        kernel = kernel_for(task.objective, predictive.log_density, "large")
        return np.asarray(kernel(task.inputs(), self._points))

    @property
    def density(self) -> np.ndarray:
        """The exponential of `log_density`."""
        return np.exp(self.log_density)

    def density_at(self, values: Data) -> np.ndarray:
        """The predictive density of each of `values` for each row, of shape (value, row)."""
        objective, inputs = self._task.objective, self._task.inputs()
        name = simulation.response(objective)
        column = pairing.read_all({name: values}, {name: int}, self._task.labels)[name]
        kernel = kernel_for(objective, predictive.log_density, "large")
        shape = objective.shapes[name]
        found = [
            kernel(inputs | {name: np.broadcast_to(value, shape)}, self._points)
            for value in np.atleast_1d(np.asarray(column.values, float))
        ]
        return np.exp(np.stack(found))

    def table(self) -> Table:
        percent, parts = f"{100 * self.level:g}%", {}
        if self._task.objective.cached("has classes", self._has_classes):
            parts = {f"P({c})": p for c, p in zip(self.classes, self.probabilities.T, strict=True)}
        if not parts:
            with suppress(ModelError):
                parts |= {"mean": self._mean.value, "stderr": self.stderr}
                parts |= dict(zip(("mean low", "mean high"), self.mean_interval, strict=True))
                parts |= dict(zip(("low", "high"), self.interval, strict=True))
        parts = {name: np.ravel(values) for name, values in parts.items()}
        rows = len(next(iter(parts.values()))) if parts else np.size(self.log_density)
        with suppress(DataError):
            if np.size(self.log_density) == rows:
                parts["log density"] = np.ravel(self.log_density)
        note = f"Intervals are {percent}: first for the mean, then for a new observation."
        if (fit := self._fit) is not None:
            basis = _BASES.get(fit.cov_kind, "the errors of the estimates")
            note += f" They allow for {basis}. {_lacking_errors(fit)}".rstrip()
        title = f"{self.kind.capitalize()} predictions"
        return Table(title, {"row": np.arange(rows)} | parts, [note * ("low" in parts)])

    def _has_classes(self) -> bool:
        with suppress(ModelError):
            return self.probabilities is not None
        return False

    def _run(
        self, function: Callable[..., object], *args: object, purpose: Purpose = "large"
    ) -> Any:
        task = self._task
        return jax.device_get(kernel_for(task.objective, function, purpose)(task.inputs(), *args))

    def _by_rows(self, function: Callable[..., object], *args: object) -> Any:
        """A function of the one point, for a block of rows at a time if they are many."""
        if are_many(task := self._task):
            return Blocks(task.objective, task.arrays).stacked(function, self._points[0], *args)
        return self._run(function, self._points[0], *args, purpose="often")

    def _exactly(self, limits: Callable[[], Numbers]) -> Limits | None:
        """Limits that need the quantiles of one distribution, if there are those."""
        if self._cov is not None and self._task.model.observed is not None:
            with suppress(NotImplementedError, ImportError):
                if not np.isnan(found := np.asarray(limits())).any():
                    return Limits(*found)
        return None

    def _drawn(self, points: np.ndarray, count: int) -> Data:
        simulation.require_simulation(self._task.objective, "Drawing predictions")
        key = jax.random.fold_in(self._key, 1)  # the prior's draws took the key itself
        if self._cov is not None:
            found = draw_data(self._task.changed(points[0]), key, count)
        else:
            order = as_generator(key).permutation(len(points))
            require_valid(self._task, points)
            found = self._run(
                predictive.draws, points[np.resize(order, count)], key, purpose="often"
            )
        return next(iter(found.values())) if len(found) == 1 else nested(found)

    def _drawn_at(self, estimate: np.ndarray, count: int) -> np.ndarray:
        """As `draws`, had the fit's estimate been another."""
        return self._drawn(estimate[None], count)

    @property
    def _multiple(self) -> float:
        """Of the standard error, in a band."""
        fit = self._fit
        return two_sided(self.level) if fit is None else widening.table_multiple(fit, self.level)

    def _has_exact_mean(self) -> bool:
        if self._task.model.observed is None:
            return simulation.route(self._task.objective) == "support"
        if self._scored is None:
            simulation.require_simulation(self._task.objective, "Predicting unobserved rows")
        return True

    @cached_property
    def _mean(self) -> _Band:
        if self._has_exact_mean():
            return self._band(predictive.mean)
        mean = _one_column(self.draws).mean(axis=0)
        return _Band(mean, mean * np.nan, Limits(mean * np.nan, mean * np.nan))

    @cached_property
    def _chances(self) -> _Band:
        return self._band(predictive.probabilities)

    def _band(self, feature: predictive.Feature) -> _Band:
        if self._cov is None:
            found = self._run(predictive.AtEach(feature), self._points)
            return _Band(found.mean(axis=0), found.std(axis=0, ddof=1), central(found, self.level))
        value, stderr, low, high = self._by_rows(
            predictive.AtOne(feature), self._cov, self._multiple
        )
        return _Band(value, stderr, Limits(low, high))


@dataclass(frozen=True, eq=False, repr=False)
class _OfMixedFit(Prediction):
    """Its points are draws of the effects. Means and probabilities are worked out without them."""

    _fit: Fit
    _joint: Model

    def _band(self, feature: predictive.Feature) -> _Band:
        fitted, task = self._fit.task(), self._task
        kernel = kernel_for(
            fitted.objective, mixed.Band(task.objective, feature), for_one_pass(fitted)
        )
        found = kernel(fitted.inputs(), task.inputs(), self._fit.cov, self._multiple)
        value, stderr, low, high = jax.device_get(found)
        return _Band(value, stderr, Limits(low, high))

    def _drawn_at(self, estimate: np.ndarray, count: int) -> np.ndarray:
        fitted = self._fit.task().changed(estimate)
        return self._drawn(_with_effects(fitted, self._joint, count, self._key), count)


@lenient
def predict(
    result: Fit | Posterior | Model,
    data: Data = None,
    *,
    params: Mapping[str, Data] | None = None,
    n: int | None = None,
    level: float = 0.95,
    draws: int = 4000,
    seed: Seed = 0,
    model: Model | None = None,
) -> Prediction:
    """The predictive distribution: its mean, class probabilities, intervals, density and draws.

    Args:
        result: A fit gives the prediction at its estimate, with intervals that allow for its
            errors. It has the effects of the groups that it knows; those of new groups are
            averaged over. A posterior gives the likelihood averaged over its draws. A model gives
            the same average over its prior.
        data: New rows; by default those of the result. The observed column may be left out. If
            it is there, its values are scored in `log_density`.
        params: With a model, predict at these known values instead of over the prior.
        n: The number of rows, for a model without covariates.
        level: Of the intervals.
        draws: How many new data sets `draws` holds, and how many times the prior is drawn.
        seed: For those draws.
        model: For a pickled result.

    Example:
        >>> line = ex.Model(lambda p, d: dist.Normal(p.b * d.x, 1), {"b": ex.Real()}, observed="y")
        >>> fit = ex.mle(line, {"x": [3.0, 4.0], "y": [6.0, 8.0]})
        >>> new = ex.predict(fit, {"x": [10.0]})
        >>> print(new.mean.round(6), new.stderr.round(6))
        [20.] [2.]
    """
    check_level(level)
    count, key, labels = check_count("draws", draws, 2), as_key(seed), None
    cov: Numbers | None = None
    points = None
    if isinstance(result, Model):
        model, kind = result, "prior" if params is None else "plug-in"
        model.refresh()
        if params is None:
            points = predictive.prior_draws(result, count, key)
        else:
            cov = np.zeros((result.entries.size,) * 2)
    else:
        one_fit(check_result(result), "ex.predict")
        if params is not None:
            raise ModelError("A result supplies its own parameters. With params=, pass the model.")
        model, labels = result.source.model_for(result.metadata, model), result.source.labels
        if isinstance(result, Fit):
            kind, points, cov = "plug-in", np.asarray(result.optimum.estimate)[None], result.cov
        else:
            kind, points = "posterior", pooled(result.samples)
        if not result.ok:
            warn(result.message)

    if model.integral and model.inner and model.inner.entries == model.entries:
        model = model.inner  # a restricted likelihood, with no effects
    fit = result if isinstance(result, Fit) and _has_effects(model) else None
    if fit is not None:
        assert model.inner is not None
        model = model.inner if data is None else model.inner.widened(data)
        points, cov = _with_effects(fit.task(), model, count, key), None

    def bound_to(chosen: Model) -> tuple[Task, bool]:
        if isinstance(result, Model):
            return design(chosen, params, data, n)
        if data is not None:
            task, seen = design(chosen, params, data, n, labels=labels)
            return as_fitted(task, result), seen
        own = result.source.fetch()
        signature, arrays = own.objective.signature, own.arrays
        if fit is not None:  # the joint model has other entries
            signature = signature._replace(fixed=bytes(chosen.entries.size), plan=None)
            arrays = arrays | {GIVEN: np.zeros(chosen.entries.size)}
        task = alone(objective_for(chosen, signature), arrays, own)
        return (task, True) if n is None else (as_fitted(resized(task, n), result), False)

    predictor = simulation.predictor(model)
    task, seen = bound_to(predictor)
    points = np.asarray(task.arrays[GIVEN])[None] if points is None else points
    task = task.changed(points[0], target="likelihood")
    check_values(task, [model.outcome] if model.outcome else [])
    # Its parts are worked out later, so a prediction copies its rows, as large as its results are.
    rows = scored = Kept(task, np.inf)
    if seen and predictor is not model:  # a censored row is scored as censored
        with suppress(UnknownNameError):  # but new rows need not say whether they are
            whole = bound_to(model)[0]
            scored = Kept(whole, np.inf) if whole.objective.term_shape else rows
    parts = kind, level, rows, points, cov, scored if seen else None, count, key
    if fit is not None:
        return _OfMixedFit(*parts, fit, model)
    return Prediction(*parts, result if isinstance(result, Fit) else None)


def _with_effects(fitted: Task, joint: Model, count: int, key: jax.Array) -> np.ndarray:
    """Points of the `joint` model: the task's own values, with draws of the effects."""
    most = min(count, max(_MOST_NUMBERS // joint.entries.size, 100))
    kernel = kernel_for(fitted.objective, mixed.Points(joint, most), for_one_pass(fitted))
    return np.asarray(kernel(fitted.inputs(), jax.random.fold_in(key, 2)))


def _one_column(draws: Data) -> np.ndarray:
    if isinstance(draws, Mapping):
        raise ModelError("This model simulates several columns. Summarise its draws yourself.")
    return draws


def _lacking_errors(fit: Fit) -> str:
    names = list(compress(fit.names, np.isnan(np.asarray(fit.errors))))
    return bool(names) * (
        f"The interval for a new observation takes {listed(names)} as known, for lack of standard "
        "errors, so it may be too narrow. A prediction from ex.sample needs none."
    )


def _has_effects(model: Model) -> bool:
    """Whether it integrates them out of a model that can predict."""
    joint = model.inner if model.integral else None
    return joint is not None and simulation.predictor(joint).observed is not None
