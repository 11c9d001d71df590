"""Each family against SciPy: its density, its estimate, its errors and its draws."""

import warnings
from typing import NamedTuple

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.optimize import differential_evolution
from statsmodels.tools.numdiff import approx_hess3
from support import close, flagged

import estimax as ex
from estimax import families as fam
from estimax.families import densities
from estimax.model.gamma import log_rising
from estimax.model.namespace import Namespace
from estimax.model.tails import log_tails


class Case(NamedTuple):
    model: ex.Model
    truth: dict
    frozen: object  # SciPy's distribution, from our parameters
    peer: object  # SciPy's estimate, as our parameters


def counts_fit(family, y, bounds):
    return stats.fit(family, y, bounds, optimizer=seeded).params


def seeded(*args, **kwargs):
    return differential_evolution(*args, **kwargs | {"rng": 0})


def nbinom_fit(y):
    n, p, _ = counts_fit(stats.nbinom, y, {"n": (1, 30)})
    return n * (1 - p) / p, 1 / n


CASES = {
    "normal": Case(fam.normal(), {"loc": 3.0, "scale": 2.0}, stats.norm, stats.norm.fit),
    "student_t": Case(
        fam.student_t(),
        {"loc": 3.0, "scale": 2.0, "df": 3.0},
        lambda loc, scale, df: stats.t(df, loc, scale),
        lambda y: np.roll(stats.t.fit(y), -1),
    ),
    "exponential": Case(
        fam.exponential(),
        {"scale": 2.0},
        lambda scale: stats.expon(0, scale),
        lambda y: stats.expon.fit(y, floc=0)[1:],
    ),
    "gamma": Case(
        fam.gamma(),
        {"shape": 2.5, "scale": 3.0},
        lambda shape, scale: stats.gamma(shape, 0, scale),
        lambda y: stats.gamma.fit(y, floc=0)[::2],
    ),
    "beta": Case(
        fam.beta(),
        {"a": 2.0, "b": 5.0},
        stats.beta,
        lambda y: stats.beta.fit(y, floc=0, fscale=1)[:2],
    ),
    "log_normal": Case(
        fam.log_normal(),
        {"mu": 1.0, "sigma": 0.5},
        lambda mu, sigma: stats.lognorm(sigma, 0, np.exp(mu)),
        lambda y: (np.log(stats.lognorm.fit(y, floc=0)[2]), stats.lognorm.fit(y, floc=0)[0]),
    ),
    "weibull": Case(
        fam.weibull(),
        {"shape": 1.7, "scale": 4.0},
        lambda shape, scale: stats.weibull_min(shape, 0, scale),
        lambda y: stats.weibull_min.fit(y, floc=0)[::2],
    ),
    "extreme": Case(
        fam.generalized_extreme_value(),
        {"loc": 3.0, "scale": 2.0, "shape": 0.15},
        lambda loc, scale, shape: stats.genextreme(-shape, loc, scale),
        lambda y: np.roll(stats.genextreme.fit(y), -1) * [1, 1, -1],
    ),
    "bernoulli": Case(
        fam.bernoulli(),
        {"probability": 0.3},
        stats.bernoulli,
        lambda y: counts_fit(stats.bernoulli, y, {})[:1],
    ),
    "binomial": Case(
        fam.binomial(12),
        {"probability": 0.3},
        lambda probability: stats.binom(12, probability),
        lambda y: counts_fit(stats.binom, y, {"n": (12, 12)})[1:2],
    ),
    "poisson": Case(
        fam.poisson(),
        {"rate": 3.5},
        stats.poisson,
        lambda y: counts_fit(stats.poisson, y, {"mu": (0, 20)})[:1],
    ),
    "negative_binomial": Case(
        fam.negative_binomial(),
        {"mean": 6.0, "dispersion": 0.5},
        lambda mean, dispersion: stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean)),
        nbinom_fit,
    ),
}
N = 400
each_family = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def log_likelihood(frozen, y):
    return (frozen.logpmf if hasattr(frozen.dist, "pmf") else frozen.logpdf)(y).sum()


def sample(case, size=N):
    return case.frozen(*case.truth.values()).rvs(size, random_state=1)


@pytest.mark.slow
@each_family
def test_estimate_is_as_likely_as_scipys_and_errors_match_its_curvature(case):
    y = sample(case)
    fit = ex.mle(case.model, y)

    def total(values):
        return log_likelihood(case.frozen(*values), y)

    estimate = np.array([fit.params[name] for name in case.truth])
    close(fit.log_likelihood, total(estimate), 1e-11)
    assert total(estimate) >= total(case.peer(y)) - 1e-9
    close(fit.errors, np.sqrt(np.diag(np.linalg.inv(-approx_hess3(estimate, total)))), 1e-4)


@pytest.mark.slow
@each_family
def test_a_study_shows_nominal_coverage(case):
    count = 1000
    found = ex.study(case.model, case.truth, n=N, replications=count, seed=0).to_frame()
    assert len(found) == len(case.truth)
    close(found.coverage, 0.95, 0, 3.5 * np.sqrt(0.95 * 0.05 / count))


@pytest.mark.slow
@each_family
def test_tails_match_scipy_far_from_the_centre(case):
    frozen = case.frozen(*case.truth.values())
    x = np.r_[frozen.ppf([1e-12, 0.2, 0.5001]), frozen.isf(1e-12), -1e3, np.inf]
    p = Namespace(case.truth)
    lower, upper = jax.jit(lambda p, x: log_tails(case.model.log_density(p, x), x))(p, x)
    with np.errstate(divide="ignore"):
        close(lower, frozen.logcdf(x), 1e-8, 1e-11)
        close(upper, frozen.logsf(x), 1e-8, 1e-11)


@pytest.mark.slow
def test_laplace_finds_the_median():
    y = stats.laplace(3, 2).rvs(101, random_state=0)
    fit = flagged(ex.Status.NOT_SMOOTH, fam.laplace(), y)
    assert fit.log_likelihood >= stats.laplace(*stats.laplace.fit(y)).logpdf(y).sum() - 1e-9
    close(fit.params.loc, np.median(y))


@pytest.mark.slow
def test_multivariate_normal_matches_the_closed_forms():
    y = stats.multivariate_normal([1, -2], [[2, 0.8], [0.8, 1]]).rvs(N, random_state=0)
    model = fam.multivariate_normal(2)
    fit, (mean, cov) = ex.mle(model, pd.DataFrame(y)), stats.multivariate_normal.fit(y)
    close(fit.log_likelihood, stats.multivariate_normal(mean, cov).logpdf(y).sum(), 1e-12)
    close(fit.params.cov, cov)
    close(fit.stderr.mean, np.sqrt(np.diag(cov) / N))
    close(fit.stderr.cov, np.sqrt((cov**2 + np.outer(np.diag(cov), np.diag(cov))) / N))
    close(np.cov(ex.simulate(fit, n=100_000, seed=0).T), cov, 0.03)
    with pytest.raises(ValueError, match="row of 2 numbers"):
        ex.mle(model, y[:, :1])


def test_categorical_keeps_its_labels():
    y = np.array(["b"] * 5 + ["a"] * 3 + ["c"] * 2)
    fit = ex.mle(fam.categorical(["a", "b", "c"]), y)
    shares = np.array([0.3, 0.5, 0.2])
    assert fit.names[0] == "probabilities[a]"
    close(fit.params.probabilities, shares)
    close(fit.stderr.probabilities, np.sqrt(shares * (1 - shares) / 10))
    with pytest.raises(ex.DataError, match="new labels"):
        ex.mle(fit.model, ["a", "z"])


@pytest.mark.slow
def test_negative_binomial_becomes_the_poisson_at_its_bound():
    fit = flagged(ex.Status.AT_BOUNDARY, fam.negative_binomial(), [3, 4, 3, 5, 4, 4, 3, 4, 5, 5])
    assert fit.params.dispersion == 0
    close([fit.params.mean, fit.stderr.mean, fit.log_likelihood], [4, 0.63245553, -16.998195])


@pytest.mark.parametrize("alpha", [0.0, 1e-14, 1e-6, 0.02, 3.0, 1e6])
def test_log_rising_matches_its_product(alpha):
    expected = np.r_[0, np.cumsum(np.log1p(alpha * np.arange(60)))]
    close(log_rising(np.arange(61.0), alpha), expected, 1e-12, 1e-12)


@pytest.mark.parametrize("xi", [-0.3, 0.0, 1e-9, 0.4])
def test_extreme_value_is_smooth_through_gumbel(xi):
    ours, theirs = densities.ExtremeValue(1.0, 2.0, xi), stats.genextreme(-xi, 1, 2)
    x = np.array([-5.0, 0.0, 3.0, 9.0])
    close(ours.log_prob(x), theirs.logpdf(x), 1e-10)
    close(ours.icdf(0.9), theirs.ppf(0.9), 1e-10)
    close(ours.mean, theirs.mean())


def test_a_start_does_not_depend_on_the_units():
    y = sample(CASES["extreme"])
    model = fam.generalized_extreme_value()
    close(ex.mle(model, 1e9 + 1e6 * y).params.shape, ex.mle(model, y).params.shape)


def test_heavy_tails_do_not_mislead_the_t():
    y = stats.t(0.6, 50, 0.1).rvs(N, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        peer = stats.t(*stats.t.fit(y)).logpdf(y).sum()
    assert ex.mle(fam.student_t(), y).log_likelihood >= peer - 1e-9


def test_any_numpyro_distribution_is_one_line():
    y = stats.gumbel_r(1000, 3).rvs(N, random_state=0)
    fit = ex.mle(fam.from_distribution(dist.Gumbel), y)
    close([fit.params.loc, fit.params.scale], stats.gumbel_r.fit(y))
    assert list(fam.from_distribution(dist.StudentT, df=4.0).params) == ["loc", "scale"]
    with pytest.raises(ex.ModelError, match=r"concentration=ex\.Positive"):
        fam.from_distribution(dist.Dirichlet)
    with pytest.raises(ex.ModelError, match="Did you mean 'scale'"):
        fam.from_distribution(dist.Gumbel, scal=1.0)


def test_the_same_arguments_give_the_same_model():
    assert fam.gamma() is fam.gamma()
    assert fam.mixture(fam.normal(), 2) is fam.mixture(fam.normal(), 2)
    assert fam.binomial(3) is not fam.binomial(4)


def test_impossible_values_are_named():
    y = sample(CASES["poisson"]).astype(float)
    y[7] = 2.5
    with pytest.raises(ex.DataError, match="row 7"):
        ex.mle(fam.poisson(), y)
