"""Families for measurements.

Each takes `observed`: `True` if the data are one array, or the name of a table's column.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln

from estimax.errors import check_count
from estimax.families import densities
from estimax.families.base import Centre, Kinds, Observed, family, remembered, started_by
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Covariance, Interval, Positive, Real
from estimax.types import Data

_UNCHECKED = {"validate_args": False}  # the model makes these checks itself


def _location_scale() -> Kinds:
    return {"loc": Real(), "scale": Positive()}


def _moments(y: Array) -> tuple[Array, Array]:
    return jnp.mean(y), jnp.std(y)


def _by_mean(name: str, convert: Callable[[Namespace], Array], observed: Observed) -> Centre:
    kinds = started_by({"mean": Positive()}, _moments, observed)
    return Centre(kinds, (name,), lambda p: {name: convert(p)})


def _normal(p: Namespace, _: Data) -> dist.Distribution:
    return dist.Normal(p.loc, p.scale, **_UNCHECKED)


def _multivariate_normal(p: Namespace, _: Data) -> dist.Distribution:
    return densities.MultivariateNormal(p.mean, p.cov, **_UNCHECKED)


def _is_collinear(y: np.ndarray) -> bool:
    """Whether the sample covariance is singular to double precision, so that no MLE exists."""
    centred = y - y[0]
    centred -= centred.mean(axis=0)
    lengths = np.linalg.norm(centred, axis=0)
    return not lengths.all() or np.linalg.matrix_rank(centred / lengths, 3e-8) < len(lengths)


def is_gaussian(model: Model | None) -> bool:
    return model is not None and model.log_density in (_normal, _multivariate_normal)


@remembered
def normal(*, observed: Observed = True) -> Model:
    """The normal distribution: `scipy.stats.norm(loc, scale)`.

    Example:
        >>> fit = ex.mle(ex.families.normal(), [1.0, 2.0, 6.0])
        >>> print(f"{fit.params.loc:.2f} {fit.params.scale:.2f}")
        3.00 2.16
    """
    return family(_normal, _location_scale(), _moments, observed)


@remembered
def multivariate_normal(d: int, *, observed: Observed = True) -> Model:
    """Rows of `d` numbers: `scipy.stats.multivariate_normal(mean, cov)`."""

    def start(y: Array) -> tuple[Array, Array]:
        y = y.reshape(-1, d)
        centred = y - jnp.mean(y, axis=0, keepdims=True)
        return jnp.mean(y, axis=0), centred.T @ centred / len(y)

    kinds = {"mean": Real(shape=check_count("d", d)), "cov": Covariance(d)}
    return family(_multivariate_normal, kinds, start, observed, is_unbounded=_is_collinear)


@remembered
def student_t(*, observed: Observed = True) -> Model:
    """Student's t: `scipy.stats.t(df, loc, scale)`.

    If the tails are no heavier than a normal's, `df` has no finite optimum, and the fit says so.
    """

    def start(y: Array) -> tuple[Array, Array, float]:
        loc, scale = _moments(y)
        for _ in range(8):  # Cauchy reweighting, which finds the core without the cost of a sort
            weights = 1 / (1 + ((y - loc) / scale) ** 2)
            loc = jnp.average(y, weights=weights)
            scale = jnp.sqrt(jnp.average((y - loc) ** 2, weights=weights))
        return loc, 1.4 * scale, 4.0

    return family(
        lambda p, _: densities.StudentT(p.df, p.loc, p.scale, **_UNCHECKED),
        _location_scale() | {"df": Positive()},
        start,
        observed,
    )


@remembered
def laplace(*, observed: Observed = True) -> Model:
    """The double exponential: `scipy.stats.laplace(loc, scale)`.

    The maximum lies on a kink, at the median, so it has no standard errors from a Hessian.
    """

    def start(y: Array) -> tuple[Array, Array]:
        middle = jnp.sort(jnp.ravel(y))[y.size // 2]
        return middle, jnp.mean(jnp.abs(y - middle))

    return family(
        lambda p, _: dist.Laplace(p.loc, p.scale, **_UNCHECKED), _location_scale(), start, observed
    )


@remembered
def exponential(*, observed: Observed = True) -> Model:
    """The exponential distribution with mean `scale`: `scipy.stats.expon(0, scale)`."""
    return family(
        lambda p, _: dist.Exponential(1 / p.scale, **_UNCHECKED),
        {"scale": Positive()},
        _moments,
        observed,
    )


@remembered
def gamma(*, observed: Observed = True) -> Model:
    """The gamma distribution: `scipy.stats.gamma(shape, 0, scale)`."""

    def start(y: Array) -> tuple[Array, Array]:
        gap = jnp.log(jnp.mean(y)) - jnp.mean(jnp.log(y))
        # Solves log(a) - digamma(a) = gap to about a percent.
        shape = (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)
        return shape, jnp.mean(y) / shape

    return family(
        lambda p, _: dist.Gamma(p.shape, 1 / p.scale, **_UNCHECKED),
        {"shape": Positive(), "scale": Positive()},
        start,
        observed,
        centre=_by_mean("scale", lambda p: p.mean / p.shape, observed),
    )


@remembered
def beta(*, observed: Observed = True) -> Model:
    """Fractions strictly between 0 and 1: `scipy.stats.beta(a, b)`.

    In a regression its parameters are the mean and `precision`, which is `a + b`.
    """

    def moments(y: Array) -> tuple[Array, Array]:
        mean = jnp.mean(y)
        return mean, mean * (1 - mean) / jnp.var(y) - 1

    def shapes(mean: Array, precision: Array) -> tuple[Array, Array]:
        return mean * precision, (1 - mean) * precision

    by_mean = started_by({"mean": Interval(0, 1), "precision": Positive()}, moments, observed)
    return family(
        lambda p, _: densities.Beta(p.a, p.b, **_UNCHECKED),
        {"a": Positive(), "b": Positive()},
        lambda y: shapes(*moments(y)),
        observed,
        centre=Centre(
            by_mean, ("a", "b"), lambda p: dict(zip("ab", shapes(p.mean, p.precision), strict=True))
        ),
    )


@remembered
def log_normal(*, observed: Observed = True) -> Model:
    """Values whose logarithm is normal: `scipy.stats.lognorm(sigma, 0, exp(mu))`."""
    return family(
        lambda p, _: dist.LogNormal(p.mu, p.sigma, **_UNCHECKED),
        {"mu": Real(), "sigma": Positive()},
        lambda y: _moments(jnp.log(y)),
        observed,
        centre=_by_mean("mu", lambda p: jnp.log(p.mean) - p.sigma**2 / 2, observed),
    )


def _gumbel_moments(y: Array) -> tuple[Array, Array]:
    scale = jnp.std(y) * math.sqrt(6) / math.pi
    return jnp.mean(y) - np.euler_gamma * scale, scale


@remembered
def weibull(*, observed: Observed = True) -> Model:
    """The Weibull distribution: `scipy.stats.weibull_min(shape, 0, scale)`."""

    def start(y: Array) -> tuple[Array, Array]:
        loc, scale = _gumbel_moments(-jnp.log(y))
        return 1 / scale, jnp.exp(-loc)

    return family(
        lambda p, _: densities.Weibull(p.scale, p.shape, **_UNCHECKED),
        {"shape": Positive(), "scale": Positive()},
        start,
        observed,
        centre=_by_mean("scale", lambda p: p.mean * jnp.exp(-gammaln(1 + 1 / p.shape)), observed),
    )


@remembered
def generalized_extreme_value(*, observed: Observed = True) -> Model:
    """Block maxima: `scipy.stats.genextreme(-shape, loc, scale)`.

    `shape` has the sign that is usual in extreme value theory: positive for a heavy upper tail.
    It starts at 0, where every observation is possible. A regression describes `loc`.
    """
    return family(
        lambda p, _: densities.ExtremeValue(p.loc, p.scale, p.shape),
        _location_scale() | {"shape": Real()},
        lambda y: (*_gumbel_moments(y), 0.0),
        observed,
    )
