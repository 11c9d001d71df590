"""Bayes' theorem as a sum, over a grid of values or a list of hypotheses."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from scipy import special

from estimax.bayes.evidence import log_probabilities
from estimax.data.arrays import padded
from estimax.environment import lenient
from estimax.errors import DataError, ModelError, listed
from estimax.model import diagnose
from estimax.model.batches import make_task
from estimax.model.model import Model
from estimax.model.namespace import Namespace, Values
from estimax.model.objective import Inputs, Objective
from estimax.model.space import assign
from estimax.model.task import Request, Weights
from estimax.parallel.chunks import in_chunks
from estimax.parallel.kernels import kernel_for
from estimax.results.observations import Observations
from estimax.results.table import Table, Tabular, digits_for
from estimax.types import Data

_MOST_POINTS, _CHUNK = 20_000_000, 2000


@dataclass(frozen=True, eq=False, repr=False)
class GridPosterior(Tabular):
    """Probabilities of points. Arrays have an axis for each grid axis, or one for hypotheses.

    Attributes:
        points: Each parameter's value at every point.
        prior: The prior probability of each point.
        log_likelihood: At each point.
        probability: The posterior probability of each point.
        log_evidence: The logarithm of the sum of prior times likelihood; NaN if the prior is
            declared as an improper one.
        mean: Posterior means, by name.
        sd: Posterior standard deviations, by name.
        mode: The most probable point.
    """

    points: Namespace
    prior: np.ndarray
    log_likelihood: np.ndarray
    probability: np.ndarray
    log_evidence: float
    mean: Namespace
    sd: Namespace
    mode: Namespace
    observations: Observations
    _summary: Table

    def table(self) -> Table:
        return self._summary


@lenient
def grid_posterior(
    model: Model,
    data: Data,
    grid: Values | None = None,
    *,
    hypotheses: Sequence[Values] | None = None,
    prior: npt.ArrayLike | None = None,
    fixed: Values | None = None,
    missing: str = "raise",
    frequency_weights: Weights = None,
) -> GridPosterior:
    """The posterior over finitely many points, whose prior probabilities sum to one.

    Args:
        model: Its priors weight the points, unless `prior` is given.
        data: As for `mle`.
        grid: Maps names or labels to increasing values. Every combination is a point that stands
            for the cell around it, so uneven spacing does not distort a continuous prior.
        hypotheses: Instead of a grid, a list of parameter values, each a point of its own.
        prior: The points' prior probabilities.
        fixed: Values for the remaining parameters.
        missing: As for `mle`.
        frequency_weights: As for `mle`.
    """
    if (grid is None) == (hypotheses is None):
        raise ModelError("Give either a grid or hypotheses=.")
    task = make_task(model, data, Request("likelihood", None, None, missing, frequency_weights))
    if grid is not None:
        values, log_cells = _combinations(grid)
    else:
        values, log_cells = _listed(hypotheses or [])
    shape, space = log_cells.shape, task.objective.space
    points, known = assign(
        space.kinds, space.entries, {"grid": {**(fixed or {}), **values}}, log_cells.size
    )
    if not known.all():
        names = listed(np.array(space.entries.labels)[~known])
        raise ModelError(f"There is no value for {names}. Add it to the points, or to fixed=.")

    inputs, kernel = task.inputs(), kernel_for(task.objective, _densities, "large")
    pieces = in_chunks(
        lambda start, stop: jax.device_get(kernel(inputs, padded(points[start:stop], _CHUNK))),
        len(points),
        _CHUNK,
    )
    *densities, usable = zip(*pieces, strict=True)
    if not usable[0]:
        raise diagnose.bad_values(task)
    log_likelihood, log_prior = (
        np.concatenate(each)[: len(points)].reshape(shape) for each in densities
    )
    varied = {space.entries.locate(label)[0] for label in grid or ()}
    is_improper = prior is None and any(map(model.prior.is_flat, varied & set(model.prior.parts)))
    if prior is None:
        log_prior = np.where(np.isnan(log_prior), -np.inf, log_prior) + log_cells
        if not np.isfinite(log_prior.max()):
            raise ModelError(
                "The prior density is zero at every point, or infinite at one. Move the points."
            )
        prior = np.exp(log_prior - log_prior.max())
    log_prior = log_probabilities(prior, shape)
    joint = np.where(log_prior > -np.inf, log_likelihood, 0) + log_prior
    if (undefined := np.flatnonzero(~(joint < np.inf))).size:
        point = dict(space.entries.split(points[undefined[0]]))
        raise ModelError(f"The log-density is NaN or infinite at {point}. Leave that point out.")
    if not np.isfinite(log_evidence := float(special.logsumexp(joint))):
        raise DataError("The data are impossible at every point that has prior probability.")

    probability = np.exp(joint - log_evidence)
    mean = probability.ravel() @ points
    sd, mode = np.sqrt(probability.ravel() @ (points - mean) ** 2), points[probability.argmax()]
    columns = {"parameter": space.entries.labels, "mean": mean, "sd": sd, "mode": mode}
    notes = [f"Log evidence {log_evidence:.4f}."]
    if is_improper:
        log_evidence, notes = math.nan, ["There is no evidence, since a prior is improper."]
    table = Table(f"Posterior over {len(points):,} points", columns, notes, digits_for(mean, sd))
    named, mean, sd, mode = map(space.entries.split, (points.reshape(*shape, -1), mean, sd, mode))
    return GridPosterior(
        named,
        np.exp(log_prior),
        log_likelihood,
        probability,
        log_evidence,
        mean,
        sd,
        mode,
        Observations.of(task),
        table,
    )


def _combinations(grid: Values) -> tuple[dict[str, np.ndarray], np.ndarray]:
    axes = [np.asarray(values, float) for values in grid.values()]
    if not axes or any(a.ndim != 1 or len(a) < 2 or not np.all(np.diff(a) > 0) for a in axes):
        raise ModelError("Each axis of a grid needs increasing values. For one value, use fixed=.")
    if (count := math.prod(map(len, axes))) > _MOST_POINTS:
        raise ModelError(
            f"This grid has {count:,} points; the limit is {_MOST_POINTS:,}. Use ex.sample."
        )
    widths = np.meshgrid(*(np.log(np.gradient(axis)) for axis in axes), indexing="ij", sparse=True)
    values = (each.ravel() for each in np.meshgrid(*axes, indexing="ij"))
    return dict(zip(grid, values, strict=True)), np.asarray(sum(widths))


def _listed(hypotheses: Sequence[Values]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    if not hypotheses or any(set(each) != set(hypotheses[0]) for each in hypotheses):
        raise ModelError(
            'hypotheses must be a list such as [{"q": 0.5}, {"q": 0.9}], alike in names.'
        )
    values = {name: np.array([each[name] for each in hypotheses], float) for name in hypotheses[0]}
    return values, np.zeros(len(hypotheses))


def _densities(objective: Objective, inputs: Inputs, points: jax.Array) -> tuple[jax.Array, ...]:
    def one(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        p = objective.space.entries.split(point)
        with objective.model.running():
            log_prior = jnp.asarray(objective.model.prior.log_prob(p))
        return objective.log_likelihood(p, inputs), log_prior

    return *objective.map(one, points), objective.usable(objective.start(inputs), inputs)
