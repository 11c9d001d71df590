"""Bias reduction, against closed forms and R's brglm2 0.9.2 with type = "AS_mean"."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from support import bernoulli, close, flagged, poisson, reals

import estimax as ex
from estimax import families

ROWS = {
    "x": np.array([-2.1, -1.3, -0.6, -0.2, 0.3, 0.9, 1.4, 2.5]),
    "z": np.array([0.0, 1, 0, 1, 1, 0, 1, 0]),
}
SEPARATED, MIXED = np.repeat([0.0, 1.0], 4), np.array([0.0, 0, 1, 0, 1, 0, 1, 1])
FIRTH_SEPARATED = [-0.215353657871, 1.402377567060, 0.145234779518]
FIRTH_MIXED = [-0.110840525287, 0.632437934437, 0.079218628565]
SIX = np.array([1.3, 0.2, 2.9, 1.1, 4.0, 0.7])
SPREAD = {"mu": ex.Real(), "v": ex.Positive()}


def linear(p, d):
    return p.a + p.b * d.x + p.c * d.z


def reduced(model, data, **options):
    return ex.mle(model, data, reduce_bias=True, **options)


LOGISTIC = ex.Model(lambda p, d: dist.Bernoulli(logits=linear(p, d)), reals(*"abc"), observed="y")
VARIANCE = ex.Model(lambda p, y: dist.Normal(p.mu, jnp.sqrt(p.v)), SPREAD, observed=True)
BARE = ex.Model(lambda p, y: stats.norm.logpdf(y, p.mu, jnp.sqrt(p.v)), SPREAD)
RATE = ex.Model(lambda p, y: jnp.log(p.rate) - p.rate * y, {"rate": ex.Positive()})


def test_separation_offers_firths_estimates_and_gets_them():
    data = ROWS | {"y": SEPARATED}
    assert "reduce_bias=True" in flagged(ex.Status.NO_FINITE_OPTIMUM, LOGISTIC, data).message
    fit = reduced(LOGISTIC, data)
    close(fit.optimum.estimate, FIRTH_SEPARATED)
    close(fit.errors, [1.484730352994, 0.976176634614, 1.896665414336])
    close(fit.log_likelihood, LOGISTIC.log_likelihood(fit.params, data))
    assert fit.ok and fit.cov_kind == "reduced" and "bias-reduced" in str(fit)
    backwards = reduced(LOGISTIC, {name: values[::-1] for name, values in data.items()})
    close(backwards.optimum.estimate, FIRTH_SEPARATED)


@pytest.mark.slow
def test_a_batch_with_a_bad_member():
    data = ROWS | {"y": np.stack([SEPARATED, MIXED * np.nan, MIXED])}
    with pytest.warns(ex.FitWarning, match="1 BAD_DATA"):
        fits = reduced(LOGISTIC, data, batch="y")
    close(fits.optimum.estimate, [FIRTH_SEPARATED, [np.nan] * 3, FIRTH_MIXED])


@pytest.mark.slow
def test_a_bare_logistic_density_is_recognised():
    model = ex.Model(lambda p, d: bernoulli(d.y, linear(p, d)), reals(*"abc"))
    close(reduced(model, ROWS | {"y": SEPARATED}).optimum.estimate, FIRTH_SEPARATED)


@pytest.mark.slow
def test_a_poisson_family_with_a_level_of_no_events():
    data = ROWS | {"y": [1, 0, 2, 0, 0, 4, 0, 9]}
    fit = reduced(families.poisson_regression(["x", "z"]), data)
    close(fit.optimum.estimate, [1.071902264589, 0.460938204907, -3.260613805783])


@pytest.mark.slow
def test_gamma_regression_by_quadrature():
    model = ex.Model(
        lambda p, d: dist.Gamma(1 / p.phi, jnp.exp(-p.a - p.b * d.x) / p.phi),
        reals("a", "b") | {"phi": ex.Positive()},
        observed="y",
    )
    fit = reduced(model, ROWS | {"y": [0.4, 1.1, 0.7, 2.3, 1.2, 3.1, 2.2, 7.9]})
    close(fit.optimum.estimate, [0.505035692339, 0.561636212268, 0.176397901232])


def test_a_normal_variance_is_unbiased_in_any_units():
    for unit in (1.0, 1e-8, 1e8):
        fit = reduced(VARIANCE, SIX * unit)
        close(fit.optimum.estimate, [SIX.mean() * unit, SIX.var(ddof=1) * unit**2])
    close(reduced(VARIANCE, SIX, fixed={"mu": 1.0}).params.v, np.mean((SIX - 1) ** 2))


def test_the_declared_scale_decides():
    """The bias of the root of a mean square is -3 sigma / 4n, which makes its divisor n - 3/2."""
    close(reduced(families.normal(), SIX).params.scale, SIX.std(ddof=1.5))


@pytest.mark.slow
def test_a_covariance_matrix_is_unbiased():
    y = np.random.default_rng(0).normal(size=(7, 2))
    close(reduced(families.multivariate_normal(2), y).params.cov, np.cov(y.T))


def test_a_bare_variance_takes_one_empirical_step():
    close(reduced(BARE, SIX).params.v, SIX.var() * (1 + 1 / 6))


@pytest.mark.slow
@pytest.mark.parametrize("model", [VARIANCE, BARE])
def test_frequency_weights_repeat_rows_and_groups_are_padded(model):
    times = np.array([2, 0, 1, 3, 1, 1])
    long = np.repeat(SIX, times)
    expected = [long.var(ddof=1), SIX.var(ddof=1)]
    if model is BARE:
        expected = [long.var() * 9 / 8, SIX.var() * 7 / 6]
    close(reduced(model, SIX, frequency_weights=times).params.v, expected[0])
    close(reduced(model, [long, SIX], batch=True).params.v, expected)


@pytest.mark.slow
def test_sampling_weights():
    """A weighted variance lacks that of the weighted mean, and has the bias of a ratio."""
    weights = np.array([2.0, 1, 1, 3, 1, 1]) / 9
    squares = (SIX - weights @ SIX) ** 2
    fit = reduced(VARIANCE, SIX, sampling_weights=weights)
    variance = weights @ squares
    close(fit.params.v, variance + weights**2 @ squares + weights**2 @ (squares - variance))
    assert fit.cov_kind == "sandwich"


@pytest.mark.slow
def test_a_density_with_a_support():
    close(reduced(RATE.replace(support=(0, np.inf)), SIX).params.rate, 5 / SIX.sum())


@pytest.mark.slow
def test_one_total_is_simulated():
    model = RATE.replace(
        log_density=lambda p, y: jnp.sum(RATE.log_density(p, y)),
        simulate=lambda key, p, y: jax.random.exponential(key, y.shape) / p.rate,
    )
    fit = reduced(model, SIX)
    assert abs(fit.params.rate - 5 / SIX.sum()) < 0.1 * fit.stderr.rate  # the MLE is 0.5 away
    assert reduced(model, SIX).params.rate == fit.params.rate


@pytest.mark.slow
def test_the_bootstrap_reduces_each_replicate():
    fit = reduced(VARIANCE, SIX)
    found = ex.bootstrap(fit, kind="parametric", replications=2000)
    assert abs(found.bias.v) < 4 * found.stderr.v / np.sqrt(2000)  # the MLE's is 12 such errors


@pytest.mark.slow
def test_what_has_no_root_says_so():
    fit = flagged(ex.Status.AT_BOUNDARY, families.bernoulli(), [0, 0, 0], reduce_bias=True)
    assert fit.params.probability == 0 and "Only a fit that is OK" in fit.message
    rate = RATE.replace(log_density=lambda p, y: dist.Exponential(p.rate), observed=True)
    fit = flagged(ex.Status.NOT_CONVERGED, rate, [2.0], reduce_bias=True)  # (n - 1) / sum(y) is 0
    assert "No bias-reduced estimate" in fit.message and np.isnan(fit.errors).all()
    bare = ex.Model(lambda p, y: poisson(y, p.b), reals("b"))
    fit = flagged(ex.Status.NO_FINITE_OPTIMUM, bare, [0, 0, 0], reduce_bias=True)
    assert "can simulate" in fit.message


def test_refusals():
    total = ex.Model(lambda p, y: -jnp.sum((y - p.mu) ** 2), reals("mu"))
    with pytest.raises(ex.ModelError, match=r"cannot simulate.*returns a total"):
        reduced(total, SIX)
    series = ex.Model(lambda p, y: -((y[1:] - p.rho * y[:-1]) ** 2), reals("rho"))
    with pytest.raises(ex.ModelError, match="own row alone"):
        reduced(series, SIX)
    with pytest.raises(ex.ModelError, match="batch=True"):
        jax.jit(lambda y: reduced(VARIANCE, y).params.v)(SIX)
