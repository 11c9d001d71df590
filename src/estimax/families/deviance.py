"""How far each observation is from the best that its distribution could do for it.

That best, the saturated model, moves the row's own mean and keeps its dispersion and shape.
"""

import copy

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array, lax

from estimax.errors import ModelError
from estimax.families import densities
from estimax.families.limits import Censored, Truncated
from estimax.model.distributions import log_prob, unwrapped

_FARTHEST = 40.0  # on a log or logit scale, where a rate or a chance is 0 to rounding
_HALVINGS = 60


def signed_root(fitted: dist.Distribution, y: Array) -> Array:
    """The deviance residuals. Each row's best mean is found by bisection on the slope."""
    fitted = unwrapped(fitted)

    def height(t: Array) -> Array:
        return log_prob(_moved(fitted, t), y)

    def slope(t: Array) -> Array:
        return jax.jvp(height, (t,), (jnp.ones_like(t),))[1]

    def halve(step: Array, near: Array) -> Array:
        middle = near + sign * _FARTHEST * 0.5 ** (step + 1)
        return jnp.where((sign * slope(middle) > 0) & jnp.isfinite(height(middle)), middle, near)

    sign = jnp.sign(slope(origin := jnp.zeros(y.shape)))
    best = lax.fori_loop(0, _HALVINGS, halve, origin)
    return sign * jnp.sqrt(2 * jnp.maximum(height(best) - height(origin), 0))


def _moved(d: dist.Distribution, t: Array) -> dist.Distribution:
    """With a mean that grows with `t`, and is the same at zero."""
    factor = jnp.exp(t)
    match d:
        case Censored() | Truncated():
            return type(d)(_moved(unwrapped(d.base), t), d.low, d.high)
        case densities.NegativeBinomial():
            return densities.NegativeBinomial(d.rate * factor, d.dispersion, None)
        case dist.NegativeBinomial2() | dist.GammaPoisson() | dist.Gamma():
            kind = dist.GammaPoisson if d.is_discrete else dist.Gamma
            return kind(d.concentration, d.rate / factor, validate_args=False)
        case dist.Poisson():
            return densities.Poisson(d.rate * factor)
        case dist.Exponential():
            return dist.Exponential(d.rate / factor, validate_args=False)
        case dist.Weibull():
            return densities.Weibull(d.scale * factor, d.concentration, validate_args=False)
        case dist.LogNormal():
            return dist.LogNormal(d.loc + d.scale * jnp.sinh(t), d.scale, validate_args=False)
        case dist.Beta():
            a, b = d.concentration1, d.concentration0
            scale = (a + b) / (a * factor + b)
            return densities.Beta(a * factor * scale, b * scale, validate_args=False)
        case densities.Binomial() | densities.Bernoulli():
            return _binomial(d, d.log_yes - d.log_no + t)
        case dist.BernoulliProbs() | dist.BinomialProbs():
            return _binomial(d, jax.scipy.special.logit(d.probs) + t)
        case dist.BernoulliLogits() | dist.BinomialLogits():
            return _binomial(d, d.logits + t)
    if not {"loc", "scale"} <= vars(d).keys() or isinstance(d, dist.TransformedDistribution):
        raise ModelError(
            f"A deviance needs a mean that each row could have to itself, and {type(d).__name__} "
            'has no such parameter. Use kind="quantile".'
        )
    moved = copy.copy(d)
    moved.loc = d.loc + d.scale * jnp.sinh(t)
    return moved


def _binomial(d: dist.Distribution, logits: Array) -> dist.Distribution:
    chances = jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
    return densities.Binomial(getattr(d, "total_count", 1), *chances)
