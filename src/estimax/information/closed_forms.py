"""The information of well-known distributions, which needs no integral.

Each is given as features of the distribution whose Jacobian `J`, in any parameters, makes the
information `J.T @ J`. The features are functions of a distribution `q`, with coefficients taken
from the one that is `here`.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from estimax.model.gamma import trigamma

type Features = Callable[[Distribution, Distribution], Array]


def features_of(distribution: Distribution) -> Features | None:
    """A subclass counts as its parent if it draws in the same way."""
    for kind in type(distribution).__mro__:
        if kind in _KNOWN and type(distribution).sample is kind.sample:  # type: ignore[attr-defined]
            return _KNOWN[kind]
    return None


def has_mean_features(distribution: Distribution) -> bool:
    """Whether its features are linear in the means of an exponential family's statistics.

    Single trials are left out: a sum over their outcomes keeps its digits at extreme logits.
    """
    linear = dist.Poisson, dist.Exponential, dist.MultinomialProbs, dist.MultinomialLogits
    normal = dist.Normal, dist.LogNormal, dist.MultivariateNormal
    return isinstance(distribution, linear + normal) and features_of(distribution) is not None


def _stacked(*features: ArrayLike) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*features), axis=-1)


def _per_root(values: Array, variance: ArrayLike) -> Array:
    # At zero variance, the floor gives no information if the slope is zero too, else a vast amount.
    return values * lax.rsqrt(jnp.where(variance == 0, 1e-300, variance))


def _trigamma(x: ArrayLike) -> Array:
    return trigamma(jnp.asarray(x, float))


def _by_mean(q: Distribution, here: Distribution) -> Array:
    """In an exponential family in y itself, the information about the mean is 1 / variance."""
    return _stacked(_per_root(q.mean, here.variance))


def _cells(q: Distribution, here: Distribution) -> Array:
    count = jnp.asarray(getattr(here, "total_count", 1), float)[..., None]
    return jnp.sqrt(count) * _per_root(q.probs, here.probs)


def _symmetric(location: float, scale: float) -> Features:
    """For a location and a scale, about which the standard form has this much information."""
    return lambda q, here: _stacked(
        np.sqrt(location) * q.loc / here.scale, np.sqrt(scale) * q.scale / here.scale
    )


def _normal(q: Distribution, here: Distribution) -> Array:
    """The mean and the mean square of the standardised value."""
    shift = (q.loc - here.loc) / here.scale
    return _stacked(shift, ((q.scale / here.scale) ** 2 + shift**2) / np.sqrt(2))


def _gamma(q: Distribution, here: Distribution) -> Array:
    a = here.concentration
    mean = jnp.sqrt(a) * (q.rate / here.rate - q.concentration / a)
    return _stacked(mean, q.concentration * jnp.sqrt(_trigamma(a) - 1 / a))


def _beta(q: Distribution, here: Distribution) -> Array:
    a, b = here.concentration1, here.concentration0
    first, second, both = _trigamma(a), _trigamma(b), _trigamma(a + b)
    own = jnp.sqrt(first - both)
    rest = jnp.sqrt(second - both - (both / own) ** 2)
    return _stacked(own * q.concentration1 - both / own * q.concentration0, rest * q.concentration0)


def _weibull(q: Distribution, here: Distribution) -> Array:
    shape = q.concentration / here.concentration
    scale = here.concentration * q.scale / here.scale
    return _stacked(scale - (1 - np.euler_gamma) * shape, np.pi / np.sqrt(6) * shape)


def _student(q: Distribution, here: Distribution) -> Array:
    df = here.df
    scale = jnp.sqrt(2 * df / (df + 3))
    shared = -2 / ((df + 1) * (df + 3) * scale)
    tails = (_trigamma(df / 2) - _trigamma((df + 1) / 2)) / 4
    tails -= (df + 5) / (2 * df * (df + 1) * (df + 3)) + shared**2
    tails = jnp.where(df > 1e4, 1.5 / df**4, tails)  # its limit, where the difference cancels
    location = jnp.sqrt((df + 1) / (df + 3)) * q.loc / here.scale
    return _stacked(location, scale * q.scale / here.scale + shared * q.df, jnp.sqrt(tails) * q.df)


def _multivariate_normal(q: Distribution, here: Distribution) -> Array:
    root = jnp.linalg.inv(here.scale_tril)
    location = jnp.einsum("...ij,...j->...i", root, q.loc - here.loc)
    spread = root @ q.covariance_matrix @ root.mT + location[..., None] * location[..., None, :]
    spread = spread.reshape(*spread.shape[:-2], -1) / np.sqrt(2)
    return jnp.concatenate([location, spread], axis=-1)


_KNOWN: dict[type, Features] = {
    **dict.fromkeys((dist.Poisson, dist.Exponential), _by_mean),
    **dict.fromkeys((dist.BernoulliProbs, dist.BinomialProbs, dist.GeometricProbs), _by_mean),
    **dict.fromkeys((dist.BernoulliLogits, dist.BinomialLogits, dist.GeometricLogits), _by_mean),
    **dict.fromkeys((dist.CategoricalProbs, dist.MultinomialProbs), _cells),
    **dict.fromkeys((dist.CategoricalLogits, dist.MultinomialLogits), _cells),
    **dict.fromkeys((dist.Normal, dist.LogNormal), _normal),
    dist.Laplace: _symmetric(1, 1),
    dist.Cauchy: _symmetric(1 / 2, 1 / 2),
    dist.Logistic: _symmetric(1 / 3, (3 + np.pi**2) / 9),
    dist.Gamma: _gamma,
    dist.Beta: _beta,
    dist.Weibull: _weibull,
    dist.StudentT: _student,
    dist.MultivariateNormal: _multivariate_normal,
}
