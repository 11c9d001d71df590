"""What a model says about new observations, at each of some parameter values: pure kernels."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike

from estimax.errors import ModelError, UnknownNameError
from estimax.model.distributions import ends, is_binary, unwrapped
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.model.parameters import Interval, Ordered
from estimax.results.delta import Linearised
from estimax.simulate import simulation
from estimax.simulate.quadrature import LEAK, far, integrate
from estimax.simulate.quantiles import quantile
from estimax.solve.derivatives import slopes
from estimax.solve.newton import off_round_numbers

type Feature = Callable[[Objective, Namespace, Inputs], Array]
_MOST_TRIES = 10_000  # for a draw from a prior to land in the parameter's range


def mean(objective: Objective, p: Namespace, inputs: Inputs) -> Array:
    """E[Y | X]."""
    shape = objective.shapes[simulation.response(objective)]
    if objective.model.observed is not None:
        found = simulation.distribution(objective, p, inputs)
        if isinstance(unwrapped(found), dist.CategoricalProbs | dist.CategoricalLogits):
            return jnp.full(shape, np.nan)
        try:
            return jnp.broadcast_to(found.mean, shape).astype(float)
        except NotImplementedError:
            pass
    if (rule := simulation.rule(objective, p, inputs)) is None:
        return jnp.full(shape, np.nan)
    log_f = simulation.elementwise(objective, p, inputs)
    mass, first, size, tail = integrate(
        rule, log_f, lambda y, mass: (mass, mass * y, mass * abs(y), far(mass) * abs(y))
    )
    # An integral misses any point mass, as at a censoring limit. Heavy tails have no mean.
    missed = (jnp.abs(mass - 1) > LEAK) & (objective.model.observed is not None)
    return jnp.broadcast_to(jnp.where(missed | (tail > 1e-3 * size), np.nan, first / mass), shape)


def probabilities(objective: Objective, p: Namespace, inputs: Inputs) -> Array:
    """P(Y = k | X), with the classes along a last axis."""
    found = objective.model.observed and simulation.distribution(objective, p, inputs)
    inner = unwrapped(found)
    if found is not None and is_binary(found):
        chances = jnp.stack([1 - inner.mean, inner.mean], axis=-1)
    elif isinstance(inner, dist.CategoricalProbs | dist.CategoricalLogits):
        chances = inner.probs
    else:
        raise ModelError(
            "Class probabilities need a Bernoulli or categorical distribution, with observed=. "
            "For the chance of given values, use density_at."
        )
    shape = objective.shapes[simulation.response(objective)]
    return jnp.broadcast_to(chances, (*shape, chances.shape[-1]))


@dataclass(frozen=True)
class AtEach:
    feature: Feature

    def __call__(self, objective: Objective, inputs: Inputs, points: Array) -> Array:
        split = objective.space.entries.split
        return objective.map(lambda point: self.feature(objective, split(point), inputs), points)


@dataclass(frozen=True)
class AtOne:
    """A feature at one point. Given the point's covariance and a multiple of the error, also
    the feature's error by the delta method, and the ends of its interval."""

    feature: Feature

    def __call__(
        self, objective: Objective, inputs: Inputs, point: Array, *spread: Array
    ) -> Array | tuple[Array, ...]:
        @objective.with_derivatives
        def at(point: Array) -> Array:
            return self.feature(objective, objective.space.entries.split(point), inputs)

        if not spread:
            return at(point)
        value, jacobian = at(point), slopes(lambda x: at(x).ravel(), off_round_numbers(point))
        cov, multiple = spread
        errors = Linearised(value.ravel(), jacobian.T, cov).errors().reshape(value.shape)
        stderr = 0 * value + errors  # NaN where the value is not finite
        ends = range_of(self.feature, objective, inputs, point)
        return value, stderr, *around(value, multiple * stderr, *ends)


def around(value: Array, half: Array, low: ArrayLike, high: ArrayLike) -> tuple[Array, Array]:
    """`value -+ half` to first order, by steps on the log or logit scale that stay in range."""
    down, up = 1 / (value - low), 1 / (high - value)
    stretch = half * (down + up)
    gone, left = -jnp.expm1(-stretch), jnp.exp(-stretch)
    below, above = (
        jnp.where(stretch > 0, gone / (a + b * left), half) for a, b in ((down, up), (up, down))
    )
    return jnp.maximum(value - below, low), jnp.minimum(value + above, high)


def range_of(
    feature: Feature, objective: Objective, inputs: Inputs, point: Array
) -> tuple[ArrayLike, ArrayLike]:
    if feature is probabilities:
        return 0, 1
    if objective.model.observed is None:
        return objective.model.support or (-np.inf, np.inf)
    found = simulation.distribution(objective, objective.space.entries.split(point), inputs)
    return ends(found)


def quantiles(objective: Objective, inputs: Inputs, point: Array, tails: Array) -> Array:
    """Exact ones, where the distribution has them."""
    found = simulation.distribution(objective, objective.space.entries.split(point), inputs)
    return quantile(found, tails)


def draws(objective: Objective, inputs: Inputs, points: Array, key: Array) -> Inputs:
    """One data set for each point."""

    def one(each: tuple[Array, Array]) -> Inputs:
        p = objective.space.entries.split(each[0])
        return simulation.sampler(objective, p, inputs)(each[1])

    return simulation.each_draw(one, (points, jax.random.split(key, len(points))))


def log_density(objective: Objective, inputs: Inputs, points: Array) -> Array:
    """Of each observation, with the likelihood averaged over the points."""
    terms = AtEach(Objective.terms)(objective, inputs, points)
    return jax.nn.logsumexp(terms, axis=0) - np.log(len(points))


def prior_draws(model: Model, count: int, key: jax.Array) -> np.ndarray:
    def many(key: jax.Array) -> jax.Array:
        with model.running():
            return jax.vmap(partial(_prior_draw, model))(jax.random.split(key, count))

    found = np.asarray(model.cached(("prior draws", count), lambda: jax.jit(many))(key))
    if np.isnan(found).any():
        raise ModelError(
            "A prior has almost no mass in its parameter's range, so it cannot be drawn from. "
            "Give it as a truncated distribution."
        )
    return found


def _prior_draw(model: Model, key: Array) -> Array:
    """All entries, each drawn once those that its prior reads have been."""
    prior = model.prior
    values: dict[str, Array] = {}
    keys = dict(zip(prior.kinds, jax.random.split(key, len(prior.kinds)), strict=True))
    while waiting := [name for name in prior.kinds if name not in values]:
        for name in waiting:
            try:
                values[name] = _within_range(model, name, Namespace(values), keys[name])
            except UnknownNameError:
                continue
        if not any(name in values for name in waiting):
            raise ModelError(f"The priors of {', '.join(waiting)} read each other in a circle.")
    return model.entries.join(values, jnp)


def _within_range(model: Model, name: str, p: Namespace, key: Array) -> Array:
    prior, kind = model.prior, model.prior.kinds[name]
    flat = prior.function is None and name not in prior.parts
    if flat and isinstance(kind, Interval) and np.isfinite(kind.high - kind.low).all():
        return jax.random.uniform(key, kind.shape, minval=kind.low, maxval=kind.high)
    if cause := prior.improper(name):
        raise ModelError(
            f"Prior predictions need draws from the prior, but {cause}. Give each parameter a "
            "proper NumPyro distribution, or pass params= to predict at known values."
        )
    found = prior.distribution(name, p)
    found = found.expand(kind.shape[: len(kind.shape) - found.event_dim])
    if not isinstance(kind, Interval | Ordered):
        return found.sample(key)

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        new = found.sample(jax.random.fold_in(key, state[0]))
        new = jnp.where((new >= kind.low) & (new <= kind.high), new, np.nan)
        return state[0] + 1, jnp.where(jnp.isnan(state[1]), new, state[1])

    value = lax.while_loop(
        lambda state: jnp.any(jnp.isnan(state[1])) & (state[0] < _MOST_TRIES),
        retry,
        (jnp.zeros((), np.int32), jnp.full(kind.shape, np.nan)),
    )[1]
    return jnp.sort(value) if isinstance(kind, Ordered) else value
