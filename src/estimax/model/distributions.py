"""NumPyro's log-densities, with the checks that it skips inside `jit`."""

from collections.abc import Iterator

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
    """Minus infinity outside the support."""
    inner = unwrapped(distribution)
    if isinstance(inner, dist.MaskedDistribution | dist.Unit):  # any value is allowed there
        return distribution.log_prob(value)
    if isinstance(inner, _FINITE_AT_ZERO):  # NumPyro leaves zero out of their support
        value = jnp.where(value == 0, jnp.finfo(jnp.result_type(float)).tiny, value)
    result = distribution.log_prob(value)
    if not constraints.is_dependent(distribution.support):
        result = jnp.where(distribution.support(value), result, -np.inf)
    # `validity` checks the other arguments, but lets a bare density estimate a number of trials.
    if "total_count" in inner.arg_constraints and distribution.event_dim == inner.event_dim:
        result = jnp.where(inner.arg_constraints["total_count"](inner.total_count), result, np.nan)
    return result


def nested(distribution: dist.Distribution) -> Iterator[dist.Distribution]:
    """It, and every distribution that it is built on."""
    yield distribution
    parts = jax.tree.leaves(
        list(vars(distribution).values()), is_leaf=lambda each: isinstance(each, dist.Distribution)
    )
    for part in parts:
        if isinstance(part, dist.Distribution):
            yield from nested(part)


def unmasked(distribution: dist.Distribution, shape: tuple[int, ...]) -> Array | None:
    """Which rows of log-densities of this `shape` count, or None if it has no mask."""
    if not isinstance(inner := unwrapped(distribution), dist.MaskedDistribution) or not shape:
        return None
    whole = shape + distribution.event_shape[: distribution.event_dim - inner.event_dim]
    return jnp.broadcast_to(inner._mask, whole).reshape(shape[0], -1).any(axis=1)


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


def is_binary(found: dist.Distribution) -> bool:
    return isinstance(unwrapped(found).support, type(constraints.boolean))


def ends(found: dist.Distribution) -> tuple[Numbers | float, Numbers | float]:
    """The least and the greatest value that a distribution gives."""
    return (0, 1) if is_binary(found) else bounds(found)
