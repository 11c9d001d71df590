"""Gamma functions in plain arithmetic, which vectorises and compiles quickly."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln

SHIFT = 8  # from here up, the asymptotic series reach double precision
_SERIES_BELOW = 0.01  # nearer to zero than this, a ratio is taken from its Taylor series
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def polynomial(coefficients: Sequence[float], z: Array) -> Array:
    """The coefficients are in rising order."""
    total = coefficients[-1] * z + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * z + coefficient
    return total


def sine(t: Array) -> Array:
    """sin(πt) / π, for t from -1/2 to 1/2."""
    series = [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)]
    return t * polynomial(series, t * t)


def stirling_tail(r: Array) -> Array:
    """What Stirling's formula lacks of log Γ(1 / r)."""
    return r * polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)], r * r)


def digamma(x: Array) -> Array:
    z, first, _ = _shifted(x)
    r, t = 1 / z, x - jnp.round(x)
    tail = r * r * polynomial([b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)], r * r)
    reflection = jnp.where(
        x > 0, 0, np.pi * sine(0.5 - jnp.abs(t)) / sine(jnp.where(x > 0, 0.5, t))
    )
    return jnp.log(z) - r / 2 - tail - first - reflection


def trigamma(x: Array) -> Array:
    z, _, second = _shifted(x)
    r, t = 1 / z, jnp.where(x > 0, 0.5, x - jnp.round(x))
    found = r + r * r * (0.5 + r * polynomial(_BERNOULLI, r * r)) + second
    return jnp.where(x > 0, found, 1 / sine(t) ** 2 - found)


def _shifted(x: Array) -> tuple[Array, Array, Array]:
    """`x`, reflected unless it is positive and then raised to where the series hold; and the sums
    of 1 / t and of 1 / t² over the values t that it passed on the way."""
    x = jnp.where(x > 0, x, 1 - x)
    small = x < SHIFT
    low = jnp.where(small, x, 1)
    # Both sums come from the derivatives of one product, which needs a single division.
    value, slope, curve = low, jnp.ones_like(x), jnp.zeros_like(x)
    for factor in (low + k for k in range(1, SHIFT)):
        value, slope, curve = value * factor, slope * factor + value, curve * factor + 2 * slope
    first = slope * (1 / value)
    second = first**2 - curve * (1 / value)
    return jnp.where(small, x + SHIFT, x), jnp.where(small, first, 0), jnp.where(small, second, 0)


def log_beta(a: Array, b: Array) -> Array:
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    far = jnp.minimum(large, small + large) >= SHIFT  # where two log-gammas would cancel
    s, z = jnp.where(far, small, 0), jnp.where(far, large, SHIFT)
    stirling = s - (z - 0.5) * jnp.log1p(s / z) - s * jnp.log(z + s)
    stirling += stirling_tail(1 / z) - stirling_tail(1 / (z + s))
    return gammaln(small) + jnp.where(far, stirling, gammaln(large) - gammaln(small + large))


def over_argument(function: Callable[[Array], Array], coefficients: list[float], t: Array) -> Array:
    """`function(t) / t`, with every derivative right at zero."""
    small = jnp.abs(t) < _SERIES_BELOW
    far = jnp.where(small, 1, t)
    return jnp.where(small, polynomial(coefficients, jnp.where(small, t, 0)), function(far) / far)


def log1p_ratio(t: Array) -> Array:
    return over_argument(jnp.log1p, [(-1) ** k / (k + 1) for k in range(9)], t)


def expm1_ratio(t: Array) -> Array:
    return over_argument(jnp.expm1, [1 / math.factorial(k + 1) for k in range(8)], t)


def log_rising(y: Array | float, alpha: Array) -> Array:
    """log(Γ(r + y) / (Γ(r) r^y)) for r = 1 / alpha. Unlike two `gammaln`, it is exact at 0."""
    shifted = alpha / (1 + SHIFT * alpha)
    between = math.prod(1 + y * (alpha / (1 + j * alpha)) for j in range(SHIFT))
    t = shifted * y
    tails = stirling_tail(shifted / (1 + t)) - stirling_tail(shifted)
    stirling = log1p_ratio(t) * (y + (y - 0.5) * t) - y + tails
    return stirling + y * jnp.log1p(SHIFT * alpha) - jnp.log(between)
