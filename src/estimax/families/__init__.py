"""Ready-made models, the blocks that combine them, and methods for latent variables."""

from estimax.families.adapter import from_distribution
from estimax.families.continuous import (
    beta,
    exponential,
    gamma,
    generalized_extreme_value,
    laplace,
    log_normal,
    multivariate_normal,
    normal,
    student_t,
    weibull,
)
from estimax.families.counting import binned, extended
from estimax.families.discrete import bernoulli, binomial, categorical, negative_binomial, poisson
from estimax.families.expectation import MixtureFit, em
from estimax.families.fractions import fractional
from estimax.families.inflation import zero_inflated
from estimax.families.limits import censored, truncated
from estimax.families.mixtures import mixture
from estimax.families.random_effects import random_effects
from estimax.families.regressions import (
    linear_regression,
    logistic_regression,
    multinomial_regression,
    negative_binomial_regression,
    poisson_regression,
    regression,
)
from estimax.families.shapes import normalized
from estimax.families.simultaneous import constrained, joint
from estimax.latent.marginal import marginalize

__all__ = [
    "MixtureFit",
    "bernoulli",
    "beta",
    "binned",
    "binomial",
    "categorical",
    "censored",
    "constrained",
    "em",
    "exponential",
    "extended",
    "fractional",
    "from_distribution",
    "gamma",
    "generalized_extreme_value",
    "joint",
    "laplace",
    "linear_regression",
    "log_normal",
    "logistic_regression",
    "marginalize",
    "mixture",
    "multinomial_regression",
    "multivariate_normal",
    "negative_binomial",
    "negative_binomial_regression",
    "normal",
    "normalized",
    "poisson",
    "poisson_regression",
    "random_effects",
    "regression",
    "student_t",
    "truncated",
    "weibull",
    "zero_inflated",
]
