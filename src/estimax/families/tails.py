"""Tail probabilities and quantiles of scalar distributions, accurate far from the centre."""

import math
from collections.abc import Callable
from functools import singledispatch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.scipy import special
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from estimax.errors import ModelError
from estimax.families import densities
from estimax.model.distributions import log_prob, unwrapped
from estimax.simulate.simulation import ends
from estimax.types import Numbers

type Tails = tuple[Array, Array]  # log P(X <= x) and log P(X > x)
type End = Numbers | float


def safe_log(x: Array) -> Array:
    """A logarithm whose derivative at 0 is 0, so that masking it out leaves no NaN."""
    return jnp.where(x <= 0, -np.inf, jnp.log(jnp.where(x <= 0, 1, x)))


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


def interior(distribution: dist.Distribution) -> Array:
    """A point at which the density and the tails can be differentiated."""
    low, high = (lax.stop_gradient(jnp.asarray(end, float)) for end in ends(distribution))
    point = jnp.where(jnp.isfinite(high), high - 1, 0)
    point = jnp.where(jnp.isfinite(low), jnp.minimum(low + 1, (low + high) / 2), point)
    return jnp.floor(point) if distribution.support.is_discrete else point


def guarded_log_prob(distribution: dist.Distribution, value: Array) -> Array:
    """The log-density, with a zero slope rather than NaN where it is minus infinity."""
    found = log_prob(distribution, value)
    if distribution.event_dim or distribution.support is constraints.real:
        return found
    impossible = found == -np.inf
    found = log_prob(distribution, jnp.where(impossible, interior(distribution), value))
    return jnp.where(impossible, -np.inf, found)


def log_tails(distribution: dist.Distribution, x: ArrayLike) -> Tails:
    """log P(X <= x) and log P(X > x), for any x."""
    if distribution.event_dim:
        raise ModelError("Limits and bins need a distribution of single numbers, not of vectors.")
    if isinstance(x, float) and math.isinf(x):  # an absent limit costs nothing
        nothing, everything = jnp.asarray(-np.inf), jnp.zeros(())
        return (nothing, everything) if x < 0 else (everything, nothing)
    distribution = unwrapped(distribution)
    low, high = ends(distribution)
    x = jnp.asarray(x, float)
    if distribution.support.is_discrete:
        x = jnp.floor(x)
        below = x < low
    else:
        below = x <= low
    above = x >= high
    lower, upper = inner_tails(distribution, jnp.where(below | above, interior(distribution), x))
    return (
        jnp.where(below, -np.inf, jnp.where(above, 0, lower)),
        jnp.where(below, 0, jnp.where(above, -np.inf, upper)),
    )


def log_between(start: Tails, stop: Tails) -> Array:
    """log P(a < X <= b), from the tails at a and at b, by whichever side cancels less."""
    right = start[0] > -math.log(2)
    large, small = jnp.where(right, start[1], stop[0]), jnp.where(right, stop[1], start[0])
    empty = large == -np.inf
    return large + safe_log(-jnp.expm1(small - jnp.where(empty, 0, large)))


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


@singledispatch
def inner_tails(distribution: dist.Distribution, x: Array) -> Tails:
    """The tails at a point strictly inside the support."""
    if hasattr(distribution, "log_tails"):
        return distribution.log_tails(x)
    try:
        below = distribution.cdf(x)
    except NotImplementedError:
        raise ModelError(
            f"Limits and bins need a CDF, and {type(distribution).__name__} has none. Give it a "
            "cdf method, or build its density with ex.families.normalized."
        ) from None
    return safe_log(below), safe_log(1 - below)


def _from_hazard(cumulative: Array) -> Tails:
    return safe_log(-jnp.expm1(-cumulative)), -cumulative


@jax.custom_jvp
def _log_normal_tail(z: Array) -> Array:
    """log P(Z > z) for z >= 0. JAX's `log_ndtr` takes several times longer to compile."""
    near = z < (30 if z.dtype == np.float64 else 10)  # beyond this, erfc underflows
    r = 1 / (z * z)
    series = (1 - r * (1 - 3 * r * (1 - 5 * r * (1 - 7 * r * (1 - 9 * r))))) / z
    size = jnp.where(near, special.erfc(z / math.sqrt(2)) / 2, series / math.sqrt(2 * math.pi))
    return jnp.log(size) - jnp.where(near, 0, z * z / 2)


@_log_normal_tail.defjvp
def _log_normal_tail_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (z,), (change,) = primals, tangents
    value = _log_normal_tail(z)
    return value, -change * jnp.exp(-z * z / 2 - value) / math.sqrt(2 * math.pi)


def _gaussian(z: Array) -> Tails:
    return _symmetric(z, _log_normal_tail(jnp.where(z < 0, -z, z)))


def _incomplete_gamma(a: Array, x: Array) -> Tails:
    return safe_log(special.gammainc(a, x)), safe_log(special.gammaincc(a, x))


def _incomplete_beta(a: Array, b: Array, x: Array, rest: Array) -> Tails:
    return safe_log(special.betainc(a, b, x)), safe_log(special.betainc(b, a, rest))


def _symmetric(z: Array, log_tail: Array) -> Tails:
    rest = jnp.log1p(-jnp.exp(log_tail))
    return jnp.where(z < 0, log_tail, rest), jnp.where(z < 0, rest, log_tail)


@inner_tails.register(dist.Laplace)
def _laplace(d: dist.Laplace, x: Array) -> Tails:
    z = (x - d.loc) / d.scale
    return _symmetric(z, jnp.where(z < 0, z, -z) - math.log(2))


@inner_tails.register(dist.StudentT)
def _student(d: dist.StudentT, x: Array) -> Tails:
    z = (x - d.loc) / d.scale
    # The incomplete beta function has an infinite slope at the centre, so use a series there.
    near = jnp.abs(z) < 1e-3
    far = jnp.where(near, 1, z)
    tail = special.betainc(d.df / 2, 0.5, d.df / (d.df + far * far)) / 2
    peak = jnp.exp(densities.log_rising(0.5, 2 / d.df)) / math.sqrt(2 * math.pi)
    central = 0.5 - peak * jnp.where(z < 0, -z, z) * (1 - (1 + 1 / d.df) * z * z / 6)
    return _symmetric(z, safe_log(jnp.where(near, central, tail)))


@inner_tails.register(densities.NegativeBinomial)
def _negative_binomial(d: densities.NegativeBinomial, x: Array) -> Tails:
    poisson = d.dispersion * (1 + d.rate) < 1e-8  # where the incomplete beta function fails
    dispersion = jnp.where(poisson, 1, d.dispersion)
    odds = dispersion * d.rate
    general = _incomplete_beta(1 / dispersion, x + 1, 1 / (1 + odds), odds / (1 + odds))
    upper, lower = _incomplete_gamma(x + 1, d.rate)
    return jnp.where(poisson, lower, general[0]), jnp.where(poisson, upper, general[1])


_CLOSED_FORMS: dict[type, Callable[[dist.Distribution, Array], Tails]] = {
    dist.Normal: lambda d, x: _gaussian((x - d.loc) / d.scale),
    dist.LogNormal: lambda d, x: _gaussian((jnp.log(x) - d.loc) / d.scale),
    dist.Exponential: lambda d, x: _from_hazard(d.rate * x),
    dist.Weibull: lambda d, x: _from_hazard(jnp.exp(d.concentration * jnp.log(x / d.scale))),
    dist.Gumbel: lambda d, x: _from_hazard(jnp.exp((d.loc - x) / d.scale))[::-1],
    densities.ExtremeValue: lambda d, x: _from_hazard(jnp.exp(-d.gumbel(x)))[::-1],
    dist.Gamma: lambda d, x: _incomplete_gamma(d.concentration, d.rate * x),
    dist.Beta: lambda d, x: _incomplete_beta(d.concentration1, d.concentration0, x, 1 - x),
    densities.Bernoulli: lambda d, x: (d.log_no, d.log_yes),
    dist.Poisson: lambda d, x: _incomplete_gamma(x + 1, d.rate)[::-1],
    densities.Binomial: lambda d, x: _incomplete_beta(
        d.total_count - x, x + 1, jnp.exp(d.log_no), jnp.exp(d.log_yes)
    ),
}
for _kind, _tails in _CLOSED_FORMS.items():
    inner_tails.register(_kind, _tails)


class Tailed(densities.Plain):
    """A distribution that gets its CDF, quantiles and draws from its method `log_tails`."""

    def cdf(self, value: Array) -> Array:
        return jnp.exp(log_tails(self, value)[0])

    def icdf(self, q: Array) -> Array:
        return quantile(self, jnp.asarray(q, float))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        least = jnp.finfo(jnp.result_type(float)).tiny
        return self.icdf(jax.random.uniform(key, self.shape(sample_shape), minval=least))
