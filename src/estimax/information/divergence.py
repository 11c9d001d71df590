"""The Kullback-Leibler divergence between distributions, models and fits."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy import special
from numpyro.distributions import Distribution

from estimax.environment import lenient
from estimax.errors import ModelError, check_count
from estimax.information.design import check_values, design
from estimax.information.synthetic import as_fitted, nested, one_fit
from estimax.model.distributions import log_prob, unwrapped
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.parallel.kernels import kernel_for
from estimax.results.fit import Fit
from estimax.results.table import Table, Tabular
from estimax.simulate import simulation
from estimax.simulate.quadrature import LEAK, Rule, far, integrate
from estimax.simulate.seeds import Seed, as_key
from estimax.types import Data, Numbers

type Compared = Distribution | Fit | tuple[Model, Mapping[str, Data]]
type _State = Distribution | Inputs


@dataclass(frozen=True, eq=False, repr=False)
class Divergence(Tabular):
    """In nats for each observation.

    Attributes:
        value: An array for distributions with a batch shape, and otherwise a number.
        error: The Monte Carlo error, or an estimate of the quadrature's.
        method: `"closed form"`, `"quadrature"` or `"Monte Carlo"`.
    """

    value: Any
    error: Any
    method: str

    def __float__(self) -> float:
        return float(self.value)

    def table(self) -> Table:
        columns = {"": np.arange(np.size(self.value)), "value": np.ravel(self.value)}
        columns["error"] = np.ravel(self.error)
        return Table(f"Kullback-Leibler divergence, by {self.method}", columns)


@dataclass(frozen=True)
class _Side:
    """The static part of `p` or `q`. Its methods take the rest as `state`: a NumPyro distribution
    if there is no `objective`, and otherwise the objective's inputs."""

    objective: Objective | None = None

    def log_density(self, state: _State, y: Array | Inputs) -> Array:
        """Of each value of one column, or of each row of several."""
        if self.objective is None:
            return log_prob(state, next(iter(y.values())) if isinstance(y, dict) else y)
        objective = self.objective
        if isinstance(y, dict):
            return objective.terms(self._p(state), state | simulation.as_floats(y))
        name = simulation.response(objective)
        own = jnp.reshape(y, objective.shapes[name]).astype(float)
        return objective.terms(self._p(state), state | {name: own}).reshape(jnp.shape(y))

    def rule(self, state: _State) -> Rule | None:
        if self.objective is None:
            return simulation.rule_for(state)
        return simulation.rule(self.objective, self._p(state), state)

    def sampler(self, state: Any) -> Callable[[Array], Array | Inputs]:
        if self.objective is None:
            return state.sample
        return simulation.sampler(self.objective, self._p(state), state)

    def _p(self, state: Inputs) -> Namespace:
        assert self.objective is not None
        return self.objective.space.entries.split(state[GIVEN])


@lenient
def kl_divergence(
    p: Compared,
    q: Compared,
    *,
    data: Data = None,
    n: int | None = None,
    draws: int = 100_000,
    seed: Seed = 0,
) -> Divergence:
    """`E_p[log p(Y) - log q(Y)]`: what is lost, for each observation, by taking `q` for `p`.

    It is never negative, and is zero only if the two are the same. It is infinite if `p` puts
    mass where `q` has none, or if the expectation does not converge.

    Args:
        p: The truth: a NumPyro distribution, a fit, or a pair `(model, params)`. A model must be
            able to simulate.
        q: The approximation, in any of the same forms.
        data: The covariates to average over; by default those of a fit, with its weights.
        n: For a model of dependent observations without covariates, how many of them.
        draws: How many observations Monte Carlo uses, where there is no exact method.
        seed: For those draws.

    Example:
        >>> print(ex.kl_divergence(dist.Normal(0, 1), dist.Normal(1, 1)).value)
        0.5
    """
    weights = None
    for fit in (each for each in (p, q) if isinstance(each, Fit) and each.source.has_data):
        task = one_fit(fit, "ex.kl_divergence").task()
        if data is None and len(task.objective.shapes) > 1:
            data, weights = nested(task.table()), task.inputs().get(WEIGHTS)
    (a, truth, rows), (b, other, more) = _read(p, data, n, True), _read(q, data, n, False)
    rows = rows or more
    if a.objective is None and b.objective is None:
        if truth.is_discrete != other.is_discrete or truth.event_shape != other.event_shape:
            raise ModelError(
                "The two must describe the same kind of value: both discrete or both continuous, "
                "and of one shape."
            )
        shape = np.broadcast_shapes(truth.batch_shape, other.batch_shape)
        truth, other = (d if d.batch_shape == shape else d.expand(shape) for d in (truth, other))
    elif a.objective is None and b.objective is not None:
        shape = b.objective.shapes[simulation.response(b.objective)]
        truth = truth.expand(shape[: len(shape) - truth.event_dim])

    def average(values: Numbers, lead: tuple[int, ...] = ()) -> np.ndarray:
        """Over the observations, if they are those of a model."""
        if weights is None or n is not None:
            return np.reshape(values, (*lead, -1)).sum(-1) / rows if rows else np.asarray(values)
        each = np.reshape(values, (*lead, len(weights), -1)).sum(axis=-1)
        return np.where(weights > 0, each, 0) @ weights / weights.sum()

    found = _exact(a, b, truth, other)
    if found is None:
        count = max(check_count("draws", draws, 10) // (rows or 1), 10)
        ratios = _kernel(_log_ratios, a, b)(truth, other, jax.random.split(as_key(seed), count))
        samples, method = average(np.asarray(ratios), (count,)), "Monte Carlo"
        with np.errstate(invalid="ignore"):
            value, error = samples.mean(axis=0), samples.std(axis=0, ddof=1) / np.sqrt(count)
    else:
        value, error, method = average(found[0]), average(found[1]), found[2]
    if not np.all(value >= -6 * np.nan_to_num(error) - 1e-5):  # beyond chance and rounding
        raise ModelError(
            "The divergence came out negative or undefined. Check that each density integrates "
            "to one, and that its parameters are allowed."
        )
    error = np.where(np.isinf(value), 0, error)
    return Divergence(np.maximum(value, 0)[()], error[()], method)


def _read(given: Any, data: Data, n: int | None, draws: bool) -> tuple[_Side, Any, int | None]:
    """A side, its state, and the number of observations if it is a model."""
    if isinstance(given, dist.Distribution):
        return _Side(), given, None
    if fit := isinstance(given, Fit) and one_fit(given, "ex.kl_divergence"):
        given = fit.source.model_for(fit.metadata, None), fit.params, fit.source.labels
    elif not (isinstance(given, tuple) and len(given) == 2 and given[1] is not None):
        raise ModelError("Expected a NumPyro distribution, a fit, or a pair (model, params).")
    model, params, *labels = given
    task = design(model, params, data, n or (1 if data is None else None), None, *labels)[0]
    task = as_fitted(task, fit) if fit else task
    objective = task.objective
    if draws:
        simulation.require_simulation(objective, "The first argument of ex.kl_divergence")
    if simulation.route(objective) != "distribution":
        return _Side(objective), task.inputs(), objective.n_terms
    check_values(task, [simulation.response(objective)])
    return _Side(), kernel_for(objective, _distribution, "large")(task.inputs()), objective.n_terms


def _distribution(objective: Objective, inputs: Inputs) -> Distribution:
    return simulation.distribution(objective, objective.given(inputs), inputs)


def _exact(a: _Side, b: _Side, truth: _State, other: _State) -> tuple[Numbers, Numbers, str] | None:
    # Between different families, NumPyro's only form is a truncated series.
    if a == b == _Side() and type(unwrapped(truth)) is type(unwrapped(other)):
        with suppress(NotImplementedError):
            value = np.asarray(_closed_form(truth, other))
            return value, np.zeros_like(value), "closed form"
    found = _kernel(_quadrature, a, b)(truth, other)
    if found is None:
        return None
    mass, value, size, tail = map(np.asarray, found)
    if np.any(np.abs(mass - 1) > LEAK):
        if a.objective is None:
            return None
        raise ModelError(f"The first density integrates to {mass:.6g}, not to one.")
    with np.errstate(invalid="ignore"):
        # An integral to which the furthest nodes still add much does not converge.
        value = np.where(tail > 1e-3 * size + 1e-9, np.inf, value)
        return value, np.abs(mass - 1) * size + tail, "quadrature"


@jax.jit
def _closed_form(truth: Distribution, other: Distribution) -> Array:
    if isinstance(unwrapped(truth), dist.Poisson):  # which NumPyro lacks
        return jnp.broadcast_to(special.kl_div(truth.mean, other.mean), truth.shape())
    return dist.kl_divergence(truth, other)


def _quadrature(a: _Side, b: _Side, truth: _State, other: _State) -> tuple[Array, ...] | None:
    if (rule := a.rule(truth)) is None:
        return None

    def parts(y: Array, mass: Array) -> tuple[Array, ...]:
        ratio = a.log_density(truth, y) - b.log_density(other, y).reshape(y.shape)
        ratio = jnp.where(mass > 0, ratio, 0)
        return mass, mass * ratio, mass * jnp.abs(ratio), far(mass) * jnp.abs(ratio)

    return integrate(rule, partial(a.log_density, truth), parts)


def _log_ratios(a: _Side, b: _Side, truth: _State, other: _State, keys: Array) -> Array:
    draw = a.sampler(truth)

    def one(key: Array) -> Array:
        y = draw(key)
        own, rival = a.log_density(truth, y), b.log_density(other, y)
        return own - rival if own.shape == rival.shape else jnp.sum(own) - jnp.sum(rival)

    return jax.lax.map(one, keys, batch_size=min(len(keys), 1024))


def _kernel[T](function: Callable[..., T], a: _Side, b: _Side) -> Callable[..., T]:
    """Compiled once, and kept with a model if there is one."""
    if (owner := a.objective or b.objective) is None:
        return _between_distributions(function)
    return owner.cached((function, a, b), lambda: jax.jit(partial(function, a, b)))


@cache
def _between_distributions(function: Callable[..., object]) -> jax.stages.Wrapped:
    return jax.jit(partial(function, _Side(), _Side()))
