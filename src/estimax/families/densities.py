"""The distributions that NumPyro lacks, or has in a form that is wrong at a limit or slow."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from scipy.special import zeta

from estimax.errors import DataError
from estimax.model.gamma import expm1_ratio, log1p_ratio, log_rising, over_argument
from estimax.simulate.samplers import draw
from estimax.solve.linalg import SMALL_MATRIX, eliminate

_MOST_UNROLLED = 4  # a few columns vectorise far better one by one than as a thin matrix


def _times(count: Array, log: Array) -> Array:
    """`count * log`, with 0 * -inf = 0: an impossible outcome that never occurred costs nothing."""
    return count * jnp.where(count == 0, 0, log)


class Plain(dist.Distribution):
    """A scalar distribution that is made of its `pytree_data_fields`, in that order."""

    def __init__(self, *values: Any) -> None:
        for name, value in zip(self.pytree_data_fields, values, strict=True):
            setattr(self, name, value)
        shapes = (getattr(value, "batch_shape", None) for value in values)
        sizes = [np.shape(v) if s is None else s for v, s in zip(values, shapes, strict=True)]
        super().__init__(jnp.broadcast_shapes(*sizes), validate_args=False)


class Binomial(Plain):
    """From the logarithms of both chances. NumPyro's has wrong gradients at a logit of 0."""

    pytree_data_fields = ("total_count", "log_yes", "log_no")

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self.total_count)

    def log_prob(self, value: Array) -> Array:
        n = jnp.asarray(self.total_count, float)
        ways = gammaln(n + 1) - gammaln(value + 1.0) - gammaln(n - value + 1)
        found = ways + _times(value, self.log_yes) + _times(n - value, self.log_no)
        return jnp.where(n % 1 == 0, found, np.nan)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        n, shape = jnp.asarray(self.total_count, float), self.shape(sample_shape)
        if n.dtype != np.float64:  # then an integer might not hold it
            return jax.random.binomial(key, n, self.probs, shape).astype(int)
        return draw(dist.BinomialProbs(self.probs, n, validate_args=False), key, shape)

    @property
    def probs(self) -> Array:
        return jnp.broadcast_to(jnp.exp(self.log_yes), self.batch_shape)

    @property
    def mean(self) -> Array:
        return self.total_count * self.probs

    @property
    def variance(self) -> Array:
        return self.mean * jnp.exp(self.log_no)


class Bernoulli(dist.BernoulliProbs):
    """From the logarithms of both chances, like `Binomial`."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"probs": constraints.dependent}
    pytree_data_fields = ("log_yes", "log_no")

    def __init__(self, log_yes: Array, log_no: Array) -> None:
        super().__init__(jnp.exp(log_yes), validate_args=False)
        self.log_yes, self.log_no = log_yes, log_no

    def log_prob(self, value: Array) -> Array:
        return jnp.where(value == 1, self.log_yes, self.log_no)


class Categorical(dist.CategoricalLogits):
    """From normalised logits. A comparison is quicker to differentiate than an index."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"logits": constraints.dependent}

    def log_prob(self, value: Array) -> Array:
        logits = jnp.moveaxis(self.logits, -1, 0)
        return sum(jnp.where(value == i, logit, 0) for i, logit in enumerate(logits))  # type: ignore[return-value]


class Poisson(dist.Poisson):
    """It takes the logarithm of the rate too, and has a slope at a rate of 0."""

    pytree_data_fields = ("log_rate",)

    def __init__(self, rate: Array, log_rate: Array | None = None) -> None:
        super().__init__(rate, validate_args=False)
        self.log_rate = log_rate

    def log_prob(self, value: Array) -> Array:
        return _counted(value, self.rate, self.log_rate) - self.rate


def _counted(y: Array, mean: Array, log_mean: Array | None) -> Array:
    """log(mean^y / y!)"""
    if log_mean is None:
        log_mean = jnp.where(mean == 0, -np.inf, jnp.log(jnp.where(mean == 0, 1, mean)))
    return _times(y, log_mean) - gammaln(y + 1.0)


class NegativeBinomial(Plain):
    """With variance `rate + dispersion * rate**2`. At a dispersion of 0 it is the Poisson."""

    pytree_data_fields = ("rate", "dispersion", "log_rate")
    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {
        "rate": constraints.nonnegative,
        "dispersion": constraints.nonnegative,
    }
    support = constraints.nonnegative_integer

    def log_prob(self, value: Array) -> Array:
        excess = self.dispersion * self.rate
        decay = (value * excess + self.rate) * log1p_ratio(excess)
        counted = _counted(value, self.rate, self.log_rate)
        return counted + log_rising(value, self.dispersion) - decay

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, second = jax.random.split(key)
        size = 1 / jnp.maximum(self.dispersion, 1e-12)
        factor = draw(dist.Gamma(size, size, validate_args=False), first, self.shape(sample_shape))
        return draw(Poisson(self.rate * factor), second)

    @property
    def mean(self) -> Array:
        return jnp.broadcast_to(self.rate, self.batch_shape)

    @property
    def variance(self) -> Array:
        return self.mean * (1 + self.dispersion * self.rate)


class StudentT(dist.StudentT):
    """NumPyro's loses its digits as `df` grows, and then shows maxima that are only rounding."""

    def log_prob(self, value: Array) -> Array:
        z = (value - self.loc) / self.scale
        constant = log_rising(0.5, 2 / self.df) - jnp.log(self.scale) - math.log(2 * math.pi) / 2
        return constant - (self.df + 1) / 2 * jnp.log1p(z * z / self.df)


class MultivariateNormal(dist.MultivariateNormal):
    def log_prob(self, value: Array) -> Array:
        if jnp.shape(value)[-1:] != self.event_shape:  # NumPyro would broadcast one column
            raise DataError(
                f"The observed values have shape {jnp.shape(value)}, but this family needs a row "
                f"of {self.event_shape[0]} numbers for each observation."
            )
        cov, (d,) = self.covariance_matrix, self.event_shape
        if cov.size > d * d or d > SMALL_MATRIX:
            return super().log_prob(value)
        axes, pivots = eliminate(cov.reshape(d, d), 0.0, jnp.zeros(d))
        if d <= _MOST_UNROLLED:
            y = [value[..., i] - self.loc[..., i] for i in range(d)]
            whitened = (y[j] + sum(axes[i, j] * y[i] for i in range(j)) for j in range(d))
            squares = sum(z**2 * (1 / pivots[j]) for j, z in enumerate(whitened))
        else:
            loc = jnp.broadcast_to(self.loc, jnp.broadcast_shapes(self.loc.shape, value.shape))
            squares = ((value - loc) @ axes) ** 2 @ (1 / pivots)
        return -(squares + jnp.sum(jnp.log(2 * math.pi * pivots))) / 2


class Beta(dist.Beta):
    support = constraints.open_interval(0.0, 1.0)

    def log_prob(self, value: Array) -> Array:
        a, b = self.concentration1, self.concentration0
        constant = gammaln(a + b) - gammaln(a) - gammaln(b)
        return constant + (a - 1) * jnp.log(value) + (b - 1) * jnp.log1p(-value)


class Weibull(dist.Weibull):
    def log_prob(self, value: Array) -> Array:
        log_value = jnp.log(value)
        z = self.concentration * (log_value - jnp.log(self.scale))
        return jnp.log(self.concentration) - log_value + z - jnp.exp(z)


class ExtremeValue(Plain):
    """The generalised extreme value distribution, smooth through Gumbel's at `xi` = 0."""

    pytree_data_fields = ("loc", "scale", "xi")
    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {"scale": constraints.positive}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        end = self.loc - self.scale / jnp.where(self.xi == 0, 1, self.xi)
        low, high = jnp.where(self.xi > 0, end, -np.inf), jnp.where(self.xi < 0, end, np.inf)
        return constraints.open_interval(low, high)

    def gumbel(self, value: Array) -> Array:
        """The standard Gumbel variate at the same quantile, for a value inside the support."""
        z = (value - self.loc) / self.scale
        return z * log1p_ratio(jnp.where(self.xi * z > -1, self.xi * z, 0))

    def log_prob(self, value: Array) -> Array:
        g = self.gumbel(value)
        found = -jnp.log(self.scale) - (1 + self.xi) * g - jnp.exp(-g)
        return jnp.where(self.support(value), found, -np.inf)

    def cdf(self, value: Array) -> Array:
        return jnp.where(self.support(value), jnp.exp(-jnp.exp(-self.gumbel(value))), self.xi < 0)

    def icdf(self, q: Array) -> Array:
        return self._from_gumbel(-jnp.log(-jnp.log(q)))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        return self._from_gumbel(jax.random.gumbel(key, self.shape(sample_shape)))

    def _from_gumbel(self, g: Array) -> Array:
        return self.loc + self.scale * g * expm1_ratio(self.xi * g)

    @property
    def mean(self) -> Array:
        series = [np.euler_gamma, *(zeta(k) / k for k in range(2, 10))]
        slope = over_argument(lambda t: gammaln(1 - t), series, jnp.where(self.xi < 1, self.xi, 0))
        return jnp.where(self.xi < 1, self._from_gumbel(slope), np.inf)
