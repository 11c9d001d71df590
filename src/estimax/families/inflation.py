"""More zeros than a family allows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import constraints

from estimax.errors import ModelError
from estimax.families import tails
from estimax.families.base import (
    built_on,
    remembered,
    require_distribution,
    response,
    started_on,
    united,
    with_response,
)
from estimax.families.discrete import log_chances
from estimax.model.distributions import ends
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Interval
from estimax.model.tails import Tails, log_tails
from estimax.simulate.samplers import draw
from estimax.types import Data


class ZeroInflated(tails.Tailed):
    pytree_data_fields = ("base", "log_zero", "log_rest")

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high = ends(self.base)
        low, high = tails.either("minimum", low, 0), tails.either("maximum", high, 0)
        return tails.span(low, high, self.base.support.is_discrete)

    def log_prob(self, value: Array) -> Array:
        found = self.log_rest + tails.guarded_log_prob(self.base, value)
        if self.base.support.is_discrete:
            return jnp.where(value == 0, tails.log_sum([self.log_zero, found]), found)
        return jnp.where(value == 0, self.log_zero, found)

    def log_tails(self, x: Array) -> Tails:
        lower, upper = log_tails(self.base, x)
        return (
            tails.log_sum([jnp.where(x >= 0, self.log_zero, -np.inf), self.log_rest + lower]),
            tails.log_sum([jnp.where(x < 0, self.log_zero, -np.inf), self.log_rest + upper]),
        )

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        zero = jax.random.bernoulli(first, jnp.exp(self.log_zero), self.shape(sample_shape))
        return jnp.where(zero, 0, draw(self.base, second, zero.shape))

    @property
    def mean(self) -> Array:
        return jnp.exp(self.log_rest) * self.base.mean

    @property
    def variance(self) -> Array:
        spread = self.base.variance + jnp.exp(self.log_zero) * self.base.mean**2
        return jnp.exp(self.log_rest) * spread


@remembered
def zero_inflated(model: Model) -> Model:
    """`model`, except that a value is zero outright with probability `zero`.

    If the model itself cannot give a zero, as with a gamma or `truncated(poisson(), low=1)`,
    this is a hurdle model. For predictors of `zero`, pass the result to `regression`.
    """
    require_distribution(model, "Zero inflation")
    observed = model.observed

    def distribution(p: Namespace, data: Data) -> ZeroInflated:
        base = model.log_density(p, data)
        if base.event_dim:
            raise ModelError("Zero inflation needs a distribution of single numbers.")
        return ZeroInflated(base, *log_chances(p, "zero"))

    def without_zeros(data: Data) -> Data:
        y = response(observed, data)
        typical = jnp.sum(y) / jnp.maximum(jnp.sum(y != 0), 1)
        return with_response(observed, data, jnp.where(y == 0, typical / 2, y))

    def start(data: Data) -> Array:
        return jnp.clip(jnp.mean(response(observed, data) == 0, dtype=float) / 2, 0.02)

    kinds = united(started_on(model.params, without_zeros), {"zero": Interval(0, 1, init=start)})
    return built_on(model, distribution, params=kinds)
