"""Predictions for new observations: plug-in, posterior and prior."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from estimax.accelerate import Purpose
from estimax.data import pairing
from estimax.environment import lenient
from estimax.errors import DataError, ModelError, UnknownNameError, check_count, check_level, warn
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
from estimax.uncertainty import mixed, predictive
from estimax.uncertainty.derived import check_result, pooled, two_sided
from estimax.uncertainty.intervals import Limits, central

_MOST_NUMBERS = 2**25  # in the draws of a mixed fit's effects


class _Band(NamedTuple):
    value: np.ndarray
    stderr: np.ndarray
    limits: Limits


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Tabular):
    """What to expect of new observations. Each part is worked out when it is first asked for.

    Attributes:
        kind: `"plug-in"`, `"posterior"` or `"prior"`.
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

    @property
    def _task(self) -> Task:
        return self._rows.task()

    @cached_property
    def mean(self) -> np.ndarray:
        """E[Y | X] for each row; NaN where it does not exist."""
        if self._cov is None or "_mean" in vars(self) or not self._has_exact_mean():
            return self._mean.value
        return self._at_one(predictive.mean)

    @property
    def stderr(self) -> np.ndarray:
        """The uncertainty of `mean` that comes from the parameters."""
        return self._mean.stderr

    @property
    def mean_interval(self) -> Limits:
        """For E[Y | X]. From a fit it is Wald's, on the log or logit scale if Y is bounded."""
        return self._mean.limits

    @cached_property
    def probabilities(self) -> np.ndarray:
        """P(Y = k | X) for a Bernoulli or categorical outcome, of shape (row, class)."""
        return self._chances.value if self._cov is None else self._at_one(predictive.probabilities)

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
        simulation.require_simulation(self._task.objective, "Drawing predictions")
        key = jax.random.fold_in(self._key, 1)  # the prior's draws took the key itself
        if self._cov is not None:
            found = draw_data(self._task, key, self._count)
        else:
            order = as_generator(key).permutation(len(self._points))
            points = self._points[np.resize(order, self._count)]
            require_valid(self._task, self._points)
            found = self._run(predictive.draws, points, key, purpose="often")
        return next(iter(found.values())) if len(found) == 1 else nested(found)

    @cached_property
    def interval(self) -> Limits:
        """For a new observation. A plug-in one leaves out the parameters' uncertainty."""
        if self._cov is not None and self._task.model.observed is not None:
            tails = np.array([1 - self.level, 1 + self.level]) / 2
            with suppress(NotImplementedError, ImportError):
                found = self._run(predictive.quantiles, self._points[0], tails, purpose="often")
                if not np.isnan(found).any():
                    return Limits(*found)
        return central(self._one_column(), self.level, method="inverted_cdf")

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
        title = f"{self.kind.capitalize()} predictions"
        return Table(title, {"row": np.arange(rows)} | parts, [note * ("low" in parts)])

    def _has_classes(self) -> bool:
        with suppress(ModelError):
            return self.probabilities is not None
        return False

    def _run(
        self, function: Callable[..., object], *args: ArrayLike, purpose: Purpose = "large"
    ) -> Any:
        task = self._task
        return jax.device_get(kernel_for(task.objective, function, purpose)(task.inputs(), *args))

    def _one_column(self) -> np.ndarray:
        if isinstance(self.draws, Mapping):
            raise ModelError("This model simulates several columns. Summarise its draws yourself.")
        return self.draws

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
        mean = self._one_column().mean(axis=0)
        return _Band(mean, mean * np.nan, Limits(mean * np.nan, mean * np.nan))

    @cached_property
    def _chances(self) -> _Band:
        return self._band(predictive.probabilities)

    def _band(self, feature: predictive.Feature) -> _Band:
        if self._cov is None:
            found = self._run(predictive.AtEach(feature), self._points)
            return _Band(found.mean(axis=0), found.std(axis=0, ddof=1), central(found, self.level))
        value, stderr, low, high = self._at_one(feature, self._cov, two_sided(self.level))
        return _Band(value, stderr, Limits(low, high))

    def _at_one(self, feature: predictive.Feature, *spread: ArrayLike) -> Any:
        kernel, task = predictive.AtOne(feature), self._task
        if are_many(task):
            return Blocks(task.objective, task.arrays).stacked(kernel, self._points[0], *spread)
        return self._run(kernel, self._points[0], *spread, purpose="often")


@dataclass(frozen=True, eq=False, repr=False)
class _OfMixedFit(Prediction):
    """Its points are draws of the effects. Means and probabilities are worked out without them."""

    _fit: Fit

    def _band(self, feature: predictive.Feature) -> _Band:
        fitted, task = self._fit.task(), self._task
        kernel = kernel_for(
            fitted.objective, mixed.Band(task.objective, feature), for_one_pass(fitted)
        )
        found = kernel(fitted.inputs(), task.inputs(), self._fit.cov, two_sided(self.level))
        value, stderr, low, high = jax.device_get(found)
        return _Band(value, stderr, Limits(low, high))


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
        result: A fit gives the plug-in prediction at its estimate, with the effects of the groups
            that it knows; those of new groups are averaged over. A posterior gives the likelihood
            averaged over its draws. A model gives the same average over its prior.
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
        model, fitted = model.inner if data is None else model.inner.widened(data), fit.task()
        most = min(count, max(_MOST_NUMBERS // model.entries.size, 100))
        kernel = kernel_for(fitted.objective, mixed.Points(model, most), for_one_pass(fitted))
        points, cov = np.asarray(kernel(fitted.inputs(), jax.random.fold_in(key, 2))), None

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
    return Prediction(*parts) if fit is None else _OfMixedFit(*parts, fit)


def _has_effects(model: Model) -> bool:
    """Whether it integrates them out of a model that can predict."""
    joint = model.inner if model.integral else None
    return joint is not None and simulation.predictor(joint).observed is not None
