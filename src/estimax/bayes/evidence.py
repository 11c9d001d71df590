"""The marginal likelihood, and the comparison of models by it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Protocol

import jax
import numpy as np
import numpy.typing as npt
from scipy import optimize, special

from estimax.bayes.approximate import gaussian_at_mode
from estimax.bayes.metric import root_of
from estimax.bayes.modes import find_modes
from estimax.environment import lenient
from estimax.errors import ModelError, check_choice, listed, warn
from estimax.model.model import Model
from estimax.model.objective import Inputs, Objective
from estimax.model.parameters import Interval, Simplex
from estimax.model.task import Task
from estimax.parallel.kernels import kernel_for
from estimax.results.diagnostics import effective_size
from estimax.results.observations import Observations, require_same_data
from estimax.results.posterior import Posterior
from estimax.results.table import Cells, Table, Tabular, digits_for
from estimax.simulate.seeds import Seed, as_generator
from estimax.types import Data

_PROPOSALS = 4  # for each posterior draw, since they are cheap and independent
_MOST_ERROR = 0.2  # in the log evidence, before a warning: about 20% of a Bayes factor


class _HasEvidence(Protocol):
    @property
    def log_evidence(self) -> float: ...


@dataclass(frozen=True, repr=False)
class Evidence(Tabular):
    """The log marginal likelihood. `error` is its Monte Carlo error; NaN for Laplace's method."""

    log_evidence: float
    error: float
    method: str
    observations: Observations | None = None

    def table(self) -> Table:
        row = {"method": self.method, "log evidence": self.log_evidence, "error": self.error}
        return Table("Marginal likelihood", {name: [row[name]] for name in row}, digits=[6])


@dataclass(frozen=True, repr=False)
class BayesFactors(Tabular):
    """Each model against the first. All fields map the models' names to numbers."""

    log_evidence: dict[str, float]
    log_bayes_factor: dict[str, float]
    error: dict[str, float]
    probability: dict[str, float]

    def table(self) -> Table:
        logs = list(self.log_bayes_factor.values())
        columns: dict[str, Cells] = {
            "model": list(self.log_evidence),
            "log evidence": list(self.log_evidence.values()),
            "Bayes factor": np.exp(np.minimum(logs, 700)),  # more would overflow
            "log Bayes factor": logs,
            "error": list(self.error.values()),
            "probability": list(self.probability.values()),
        }
        digits = digits_for(list(self.log_evidence.values()), 1.0)
        return Table(f"Bayes factors against {next(iter(self.error))}", columns, digits=digits)


@lenient
def evidence(
    posterior: Posterior,
    *,
    method: str = "bridge",
    seed: Seed = 0,
    model: Model | None = None,
    data: Data = None,
) -> Evidence:
    """The log marginal likelihood of a posterior's model and data.

    The log-density must include its normalising constants. Priors must be proper, and given as
    distributions; a flat prior on a bounded `Interval` or a `Simplex` counts as uniform.

    Args:
        posterior: From `sample`; with `method="laplace"`, from `laplace` or `variational` too.
        method: `"bridge"` for bridge sampling, or `"laplace"` for the quick approximation.
        seed: For the bridge's own draws.
        model: Needed only if the posterior was pickled.
        data: Likewise.

    Raises:
        ModelError: If a prior is improper, or its normalising constant is unknown.
    """
    if not isinstance(posterior, Posterior):
        raise ModelError("ex.evidence takes a Posterior. Make one with ex.sample or ex.laplace.")
    check_choice("method", method, ("bridge", "laplace"))
    posterior.require_one("ex.evidence")
    task = posterior.task(model, data)
    constant = _flat_priors(task.objective)
    if method == "laplace":
        (x,), (root,), (peaked,) = gaussian_at_mode(task, find_modes(task), stay=False)
        if not peaked:
            raise ModelError('This posterior has no well-defined mode. Use method="bridge".')
        value = float(_density(task, x[None])[0] + _log_volume(root) + constant)
        return Evidence(value, math.nan, method, Observations.of(task))
    if posterior.method != "NUTS":
        raise ModelError('Bridge sampling needs draws from ex.sample. Or pass method="laplace".')
    value, error = _bridge(task, posterior, as_generator(seed))
    if not posterior.ok:
        warn(f"The evidence is no better than the posterior behind it. {posterior.message}")
    elif not error < _MOST_ERROR:
        warn(f"The log evidence is uncertain by at least {error:.2g}. Sample with more draws=.")
    return Evidence(value + constant, error, method, Observations.of(task))


@lenient
def bayes_factors(
    models: Mapping[str, Posterior | _HasEvidence],
    *,
    prior: Sequence[float] | None = None,
    seed: Seed = 0,
    check: bool = True,
) -> BayesFactors:
    """Bayes factors and posterior probabilities of models of the same data.

    Args:
        models: Maps names to posteriors, or to results that have a `log_evidence`.
        prior: The models' prior probabilities, in order. They are equal by default.
        seed: For bridge sampling.
        check: Whether to refuse results whose data differ, as for `compare`.
    """
    if not isinstance(models, Mapping) or len(models) < 2:
        raise ModelError('Give at least two models by name, as in {"null": a, "full": b}.')
    for one, other in combinations(models.values(), 2):
        require_same_data(one, other, check)
    found = [m if hasattr(m, "log_evidence") else evidence(m, seed=seed) for m in models.values()]
    logs, errors = np.array([(each.log_evidence, getattr(each, "error", 0.0)) for each in found]).T
    if np.isnan(logs).any():
        lacking = listed(np.array(list(models))[np.isnan(logs)])
        raise ModelError(f"There is no evidence for {lacking}, whose prior is improper.")
    weighted = logs + log_probabilities(prior, (len(logs),))
    factor_errors = np.r_[0, np.hypot(errors[0], errors[1:])]
    columns = logs, logs - logs[0], factor_errors, special.softmax(weighted)
    return BayesFactors(*(dict(zip(models, column.tolist(), strict=True)) for column in columns))


def log_probabilities(weights: npt.ArrayLike | None, shape: tuple[int, ...]) -> np.ndarray:
    weights = np.ones(shape) if weights is None else np.asarray(weights, float)
    if weights.shape != shape or not (np.all(weights >= 0) and 0 < weights.sum() < np.inf):
        raise ModelError(f"prior must hold non-negative probabilities, in the shape {shape}.")
    with np.errstate(divide="ignore"):
        return np.log(weights / weights.sum())


def _flat_priors(objective: Objective) -> float:
    """The log-density of the priors that are flat but bounded. Any other lack is refused."""
    space, prior, total = objective.space, objective.model.prior, 0.0
    for name, kind in space.kinds.items():
        if not space.varies(name):
            if callable(part := prior.parts.get(name)) and not hasattr(part, "log_prob"):
                raise ModelError(
                    f"{name!r} is fixed but has a hierarchical prior. Remove that prior."
                )
            continue
        free = ~space.fixed[space.entries.slices[name]].reshape(kind.shape)
        flat = prior.function is None and name not in prior.parts
        if flat and isinstance(kind, Interval) and np.all(np.isfinite(kind.high - kind.low)):
            total -= float(np.sum(free * np.log(kind.high - kind.low)))
        elif flat and isinstance(kind, Simplex):
            total += math.prod(kind.stack) * math.lgamma(kind.event[0])
        elif reason := prior.improper(name) or (
            not free.all() and f"only part of {name!r} is fixed"
        ):
            raise ModelError(
                f"The evidence needs a normalised prior, but {reason}. Give every free parameter "
                "a proper NumPyro distribution."
            )
    return total


def _values(objective: Objective, inputs: Inputs, points: jax.Array) -> jax.Array:
    return objective.map(lambda x: objective(x, inputs), points)


def _unconstrained(objective: Objective, samples: jax.Array) -> jax.Array:
    return jax.vmap(objective.space.unconstrain)(samples)


def _density(task: Task, points: np.ndarray) -> np.ndarray:
    values = np.asarray(kernel_for(task.objective, _values, "large")(task.inputs(), points))
    return np.where(np.isfinite(values), values, -np.inf)


def _log_volume(root: np.ndarray) -> float:
    return np.linalg.slogdet(root)[1] + len(root) / 2 * math.log(2 * math.pi)


def _bridge(task: Task, posterior: Posterior, rng: np.random.Generator) -> tuple[float, float]:
    """Meng and Wong's optimal bridge to a Gaussian, with the posterior mirrored about its mean
    to remove skew. Each half of the draws is bridged to a Gaussian fitted to the other half."""
    chains, draws, entries = posterior.samples.shape
    unconstrain = kernel_for(task.objective, _unconstrained, "once")
    x = np.asarray(unconstrain(posterior.samples.reshape(-1, entries)))
    size, half = x.shape[1], draws // 2
    halves = np.split(x.reshape(chains, draws, size)[:, : 2 * half], 2, axis=1)
    if chains * half < 5 * size:
        raise ModelError(
            f"Bridge sampling in {size} dimensions needs more draws=: {10 * size} in all."
        )

    def one(fitted: np.ndarray, used: np.ndarray) -> tuple[float, float]:
        fitted, used = fitted.reshape(-1, size), used.reshape(-1, size)
        mean, root = fitted.mean(axis=0), root_of(np.atleast_2d(np.cov(fitted.T)))
        proposals = rng.normal(size=(_PROPOSALS * len(used), size))
        z = np.vstack([np.linalg.solve(root, (used - mean).T).T, proposals])
        mirrored = _density(task, mean + np.vstack([z, -z]) @ root.T).reshape(2, -1)
        symmetric = np.logaddexp(*mirrored) - math.log(2)
        ratios = symmetric + np.sum(z**2, axis=1) / 2 + _log_volume(root)
        ours, theirs = np.split(ratios - math.log(_PROPOSALS), [len(used)])

        def imbalance(value: float) -> float:
            return special.expit(theirs - value).sum() - special.expit(value - ours).sum()

        value = optimize.brentq(imbalance, ours.min() - 50, ours.max() + 50)
        inward, outward = special.expit(value - ours), special.expit(theirs - value)
        variance = outward.var() / outward.mean() ** 2 / len(outward)
        if inward.var() > 0:
            effective = effective_size(inward.reshape(chains, -1))
            variance += inward.var() / inward.mean() ** 2 / effective
        return value, variance

    values, variances = np.array([one(*halves), one(*halves[::-1])]).T
    # The halves share draws through their proposals, so their errors are not taken to cancel.
    return float(values.mean()), float(np.sqrt(variances.mean()))
