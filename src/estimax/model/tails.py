"""Tail probabilities of scalar distributions, accurate far from the centre."""

import math
from collections.abc import Callable
from functools import singledispatch

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.nn import log_sigmoid
from jax.scipy import special
from jax.typing import ArrayLike

from estimax.errors import ModelError
from estimax.model.distributions import ends, unwrapped
from estimax.model.gamma import log_beta, log_rising

type Tails = tuple[Array, Array]  # log P(X <= x) and log P(X > x)


def safe_log(x: Array) -> Array:
    """A logarithm whose derivative at 0 is 0, so that masking it out leaves no NaN."""
    return jnp.where(x <= 0, -np.inf, jnp.log(jnp.where(x <= 0, 1, x)))


def interior(distribution: dist.Distribution) -> Array:
    """A point at which the density and the tails can be differentiated."""
    low, high = (lax.stop_gradient(jnp.asarray(end, float)) for end in ends(distribution))
    point = jnp.where(jnp.isfinite(high), high - 1, 0)
    point = jnp.where(jnp.isfinite(low), jnp.minimum(low + 1, (low + high) / 2), point)
    return jnp.floor(point) if distribution.support.is_discrete else point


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
    # By asking whether a column is infinite, a model also shows that it may be.
    is_outside = below | above | jnp.isinf(x)
    lower, upper = inner_tails(distribution, jnp.where(is_outside, interior(distribution), x))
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


def from_hazard(cumulative: Array) -> Tails:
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


def incomplete_gamma(a: Array, x: Array) -> Tails:
    def front(x: Array) -> Array:
        return a * jnp.log(x) - x - special.gammaln(a)

    def lower(x: Array) -> Array:
        rest = a + 6
        for k in (2, 1, 0):
            rest = a + 2 * k - (a + k) * x / (a + 2 * k + 1 + (k + 1) * x / rest)
        return front(x) - jnp.log(rest)

    def upper(x: Array) -> Array:
        rest = x + 7 - a
        for k in (3, 2, 1):
            rest = x + 2 * k - 1 - a - k * (k - a) / rest
        return front(x) - jnp.log(rest)

    return (
        _log_tail(special.gammainc(a, x), lower, x, a / 10),
        _log_tail(special.gammaincc(a, x), upper, x, 10 * a + 10),
    )


def incomplete_beta(a: Array, b: Array, x: Array, rest: Array) -> Tails:
    """`rest` is `1 - x`, which the caller may know to more digits."""

    def lower(a: Array, b: Array, x: Array) -> Array:
        def fraction(x: Array) -> Array:
            rest: Array | float = 1.0
            for k in (2, 1, 0):
                odd = (a + k) * (a + b + k) / ((a + 2 * k) * (a + 2 * k + 1))
                even = (k + 1) * (b - k - 1) / ((a + 2 * k + 1) * (a + 2 * k + 2))
                rest = 1 - odd * x / (1 + even * x / rest)
            return a * jnp.log(x) + b * jnp.log1p(-x) - log_beta(a, b) - jnp.log(a * rest)

        return _log_tail(special.betainc(a, b, x), fraction, x, a / (a + b) / 10)

    return lower(a, b, x), lower(b, a, rest)


def _log_tail(tail: Array, fraction: Callable[[Array], Array], x: Array, safe: Array) -> Array:
    """Where a tail nears underflow, a few levels of its continued fraction give the logarithm.
    Elsewhere those are evaluated at a `safe` point, so that no derivative is NaN."""
    is_far = (tail < jnp.finfo(tail.dtype).tiny ** 0.4) & (x > 0)
    far = fraction(jnp.where(is_far, x, lax.stop_gradient(safe)))
    return jnp.where(is_far, far, safe_log(jnp.where(is_far, 1, tail)))


def _symmetric(z: Array, log_tail: Array) -> Tails:
    rest = jnp.log1p(-jnp.exp(log_tail))
    return jnp.where(z < 0, log_tail, rest), jnp.where(z < 0, rest, log_tail)


@inner_tails.register(dist.Laplace)
def _laplace(d: dist.Laplace, x: Array) -> Tails:
    z = (x - d.loc) / d.scale
    return _symmetric(z, jnp.where(z < 0, z, -z) - math.log(2))


def _cauchy(z: Array) -> Tails:
    return _symmetric(z, jnp.log(jnp.arctan2(1, jnp.where(z < 0, -z, z)) / math.pi))


def _logistic(z: Array) -> Tails:
    return log_sigmoid(z), log_sigmoid(-z)


def _folded(tails: Tails) -> Tails:
    """For the size of a symmetric variate."""
    return from_hazard(-tails[1] - math.log(2))


@inner_tails.register(dist.StudentT)
def _student(d: dist.StudentT, x: Array) -> Tails:
    z = (x - d.loc) / d.scale
    # The incomplete beta function has an infinite slope at the centre, so use a series there.
    near = jnp.abs(z) < 1e-3
    far = jnp.where(near, 1, z)
    tail = special.betainc(d.df / 2, 0.5, d.df / (d.df + far * far)) / 2
    peak = jnp.exp(log_rising(0.5, 2 / d.df)) / math.sqrt(2 * math.pi)
    central = 0.5 - peak * jnp.where(z < 0, -z, z) * (1 - (1 + 1 / d.df) * z * z / 6)
    return _symmetric(z, safe_log(jnp.where(near, central, tail)))


_CLOSED_FORMS: dict[type, Callable[[dist.Distribution, Array], Tails]] = {
    dist.Normal: lambda d, x: _gaussian((x - d.loc) / d.scale),
    dist.HalfNormal: lambda d, x: _folded(_gaussian(x / d.scale)),
    dist.LogNormal: lambda d, x: _gaussian((jnp.log(x) - d.loc) / d.scale),
    dist.Cauchy: lambda d, x: _cauchy((x - d.loc) / d.scale),
    dist.HalfCauchy: lambda d, x: _folded(_cauchy(x / d.scale)),
    dist.Logistic: lambda d, x: _logistic((x - d.loc) / d.scale),
    dist.Exponential: lambda d, x: from_hazard(d.rate * x),
    dist.Pareto: lambda d, x: from_hazard(d.alpha * jnp.log(x / d.scale)),
    dist.Weibull: lambda d, x: from_hazard(jnp.exp(d.concentration * jnp.log(x / d.scale))),
    dist.Gumbel: lambda d, x: from_hazard(jnp.exp((d.loc - x) / d.scale))[::-1],
    dist.Gamma: lambda d, x: incomplete_gamma(d.concentration, d.rate * x),
    dist.InverseGamma: lambda d, x: incomplete_gamma(d.concentration, d.rate / x)[::-1],
    dist.Beta: lambda d, x: incomplete_beta(d.concentration1, d.concentration0, x, 1 - x),
    dist.Poisson: lambda d, x: incomplete_gamma(x + 1, d.rate)[::-1],
}
for _kind, _tails in _CLOSED_FORMS.items():
    inner_tails.register(_kind, _tails)
