"""NumPyro's log-densities, with the checks that it skips inside `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from estimax.types import Numbers

_FINITE_AT_ZERO = (dist.Exponential, dist.HalfNormal, dist.HalfCauchy)


def unwrapped(distribution: dist.Distribution) -> dist.Distribution:
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def log_prob(distribution: dist.Distribution, value: ArrayLike) -> Array:
    """Minus infinity outside the support, and NaN where the parameters are not allowed."""
    inner = unwrapped(distribution)
    if isinstance(inner, dist.MaskedDistribution | dist.Unit):  # any value is allowed there
        return distribution.log_prob(value)
    if isinstance(inner, _FINITE_AT_ZERO):  # NumPyro leaves zero out of their support
        value = jnp.where(value == 0, jnp.finfo(jnp.result_type(float)).tiny, value)
    result = distribution.log_prob(value)
    if not constraints.is_dependent(distribution.support):
        result = jnp.where(distribution.support(value), result, -np.inf)
    for name, constraint in inner.arg_constraints.items():
        ordinary = not constraints.is_dependent(constraint) and constraint.event_dim == 0
        if ordinary and constraint is not constraints.real and name in vars(inner):
            argument = vars(inner)[name]
            allowed = constraint(argument)
            if isinstance(inner, dist.Poisson):
                allowed |= argument == 0
            if distribution.event_dim:  # each event is judged alone
                batch = distribution.shape()[: len(distribution.shape()) - inner.event_dim]
                allowed = jnp.broadcast_to(allowed, batch)
                allowed = jnp.all(allowed, axis=range(inner.event_dim - distribution.event_dim, 0))
            result = jnp.where(allowed, result, np.nan)
    return result


def count_trials(distribution: dist.Distribution) -> None:
    """Make the trials of any binomial within it integers. NumPyro cannot draw from floats."""

    def has_trials(part: object) -> bool:
        return isinstance(part, dist.BinomialProbs | dist.BinomialLogits | dist.BetaBinomial)

    for part in filter(has_trials, jax.tree.leaves(distribution, is_leaf=has_trials)):
        trials = part.total_count
        traced = isinstance(trials, jax.core.Tracer)
        part.total_count = (trials if traced else np.asarray(trials)).astype(int)


def bounds(distribution: dist.Distribution) -> tuple[Numbers | float, Numbers | float]:
    """The ends of an elementwise support."""
    support = distribution.support
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
