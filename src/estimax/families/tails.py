"""Distributions that are built from other distributions' tails."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from estimax.families import densities
from estimax.model.distributions import log_prob
from estimax.model.tails import (
    Tails,
    from_hazard,
    incomplete_beta,
    incomplete_gamma,
    inner_tails,
    interior,
    log_between,
    log_tails,
    safe_log,
)
from estimax.types import Numbers

type End = Numbers | float


def log_sum(logs: list[Array]) -> Array:
    """log(sum(exp(...))) without stacking, which keeps it in one fused loop."""
    top = lax.stop_gradient(logs[0])
    for each in logs[1:]:
        top = jnp.maximum(top, lax.stop_gradient(each))
    top = jnp.where(jnp.isfinite(top), top, 0)
    return top + safe_log(sum(jnp.exp(each - top) for each in logs))  # type: ignore[arg-type]


def span(low: End, high: End, discrete: bool) -> constraints.Constraint:
    """The support from `low` to `high`, in the narrowest of NumPyro's terms."""
    below, above = (
        isinstance(end, jax.core.Tracer) or np.isfinite(np.asarray(end)).any()
        for end in (low, high)
    )
    if discrete:
        whole = constraints.integer_interval(low, high)
        return whole if above else constraints.integer_greater_than(low)
    if above:
        return constraints.interval(low, high) if below else constraints.less_than_eq(high)
    return constraints.greater_than_eq(low) if below else constraints.real


def either(choose: str, a: End, b: End) -> End:
    """The `"minimum"` or `"maximum"`, left as a constant if both are."""
    traced = isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer)
    return getattr(jnp if traced else np, choose)(a, b)


def guarded_log_prob(distribution: dist.Distribution, value: Array) -> Array:
    """The log-density, with a zero slope rather than NaN where it is minus infinity."""
    found = log_prob(distribution, value)
    if distribution.event_dim or distribution.support is constraints.real:
        return found
    impossible = found == -np.inf
    found = log_prob(distribution, jnp.where(impossible, interior(distribution), value))
    return jnp.where(impossible, -np.inf, found)


def log_bins(distribution: dist.Distribution, edges: Numbers) -> Array:
    """The log probability between each edge and the next, for a continuous distribution."""
    if hasattr(distribution, "log_bins"):
        return distribution.log_bins(edges)
    lower, upper = log_tails(distribution, edges)
    return log_between((lower[:-1], upper[:-1]), (lower[1:], upper[1:]))


def just_below(distribution: dist.Distribution, x: ArrayLike) -> ArrayLike:
    """Where to take the tails so that the lower one leaves `x` out."""
    return jnp.ceil(x) - 1 if distribution.support.is_discrete else x


def quantile(distribution: dist.Distribution, q: Array) -> Array:
    """The least x with P(X <= x) >= q, by bisection over all floats. It has no derivative."""
    q = jnp.broadcast_to(q, jnp.broadcast_shapes(q.shape, distribution.batch_shape))
    integer = np.int64 if q.dtype == np.float64 else np.int32
    largest = np.array(np.finfo(q.dtype).max ** 0.25, q.dtype).view(integer).item()

    def number(rank: Array) -> Array:
        return jnp.sign(rank) * lax.bitcast_convert_type(jnp.abs(rank), q.dtype)

    def halve(_: int, pair: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = pair
        middle = (low >> 1) + (high >> 1) + (low & high & 1)
        lower, upper = log_tails(distribution, number(middle))
        reached = jnp.where(q < 0.5, lower >= jnp.log(q), upper <= jnp.log1p(-q))
        return jnp.where(reached, low, middle), jnp.where(reached, middle, high)

    pair = jnp.full(q.shape, -largest, integer), jnp.full(q.shape, largest, integer)
    found = lax.stop_gradient(number(lax.fori_loop(0, 8 * q.dtype.itemsize, halve, pair)[1]))
    found = jnp.where(jnp.abs(found) <= jnp.finfo(q.dtype).tiny, 0, found)  # a point mass at 0
    return jnp.round(found) if distribution.support.is_discrete else found


@inner_tails.register(densities.NegativeBinomial)
def _negative_binomial(d: densities.NegativeBinomial, x: Array) -> Tails:
    poisson = d.dispersion * (1 + d.rate) < 1e-8  # where the incomplete beta function fails
    dispersion = jnp.where(poisson, 1, d.dispersion)
    odds = dispersion * d.rate
    general = incomplete_beta(1 / dispersion, x + 1, 1 / (1 + odds), odds / (1 + odds))
    upper, lower = incomplete_gamma(x + 1, d.rate)
    return jnp.where(poisson, lower, general[0]), jnp.where(poisson, upper, general[1])


@inner_tails.register(densities.Binomial)
def _binomial(d: densities.Binomial, x: Array) -> Tails:
    return incomplete_beta(d.total_count - x, x + 1, jnp.exp(d.log_no), jnp.exp(d.log_yes))


inner_tails.register(densities.Bernoulli, lambda d, x: (d.log_no, d.log_yes))
inner_tails.register(densities.ExtremeValue, lambda d, x: from_hazard(jnp.exp(-d.gumbel(x)))[::-1])


class Tailed(densities.Plain):
    """A distribution that gets its CDF, quantiles and draws from its method `log_tails`."""

    def cdf(self, value: Array) -> Array:
        return jnp.exp(log_tails(self, value)[0])

    def icdf(self, q: Array) -> Array:
        return quantile(self, jnp.asarray(q, float))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        least = jnp.finfo(jnp.result_type(float)).tiny
        return self.icdf(jax.random.uniform(key, self.shape(sample_shape), minval=least))
