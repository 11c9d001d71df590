"""A fit never rests where the density is none, and tails and limits are exact."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from jax.scipy import stats
from jax.scipy.stats.poisson import logpmf
from support import close, flagged, reals

import estimax as ex
from estimax import families

BOUNDARY = ex.Status.AT_BOUNDARY
COUNTS = {"n": [5, 2, 0, 1], "signal": [0, 1, 3, 1], "background": [4, 3, 1, 3]}
RATE = ex.Model(lambda p, d: logpmf(d.n, p.mu * d.signal + d.background), reals("mu"))


@pytest.mark.slow
def test_a_relative_risk_ends_on_the_boundary():
    y = np.concatenate([np.arange(10) < events for events in (2, 4, 6)] + [[True]])
    data = {"x": np.r_[np.repeat([0, 1, 2], 10), 4], "y": y}
    fit = flagged(BOUNDARY, families.logistic_regression(["x"], inverse_link=jnp.exp), data)
    found = fit.params.intercept, fit.params.beta[0], fit.log_likelihood
    close(found, [-1.290465, 0.322616, -18.739101], 1e-5)
    assert "fitted probability must be between 0 and 1" in fit.message


def test_a_negative_rate_is_not_rewarded():
    fit = flagged(BOUNDARY, RATE, COUNTS)
    close(fit.params.mu, -1 / 3)
    assert "mu in jax.scipy.stats.poisson must be at least 0" in fit.message
    assert np.isnan(RATE.log_likelihood({"mu": -2.4}, COUNTS))
    assert np.isfinite(jax.jit(logpmf)(0, -6.2))  # outside a model, JAX is as it was


@pytest.mark.slow
def test_in_a_batch():
    data = COUNTS | {"n": [COUNTS["n"], [4, 5, 7, 5]]}
    with pytest.warns(ex.FitWarning, match="must be at least 0"):
        fits = ex.mle(RATE, data, batch="n")
    assert list(fits.status) == [BOUNDARY, ex.Status.OK]
    close(fits.params.mu, [-1 / 3, 2])


@pytest.mark.slow
def test_the_weights_of_a_nested_distribution():
    def mixture(p, y):
        weights = dist.Categorical(jnp.stack([p.w, 1 - p.w]))
        return dist.MixtureSameFamily(weights, dist.Normal(jnp.array([0.0, 2.0]), 1))

    model = ex.Model(mixture, {"w": ex.Real(init=0.5)}, observed=True)
    fit = flagged(BOUNDARY, model, [-0.5, 0.1, -1, 0.4, 0.2, -0.3])
    close(fit.params.w, 1)
    assert "probs of a Categorical" in fit.message


@pytest.mark.parametrize(
    "density",
    [
        lambda t, y: stats.bernoulli.logpmf(y, 2 * t),
        lambda t, y: stats.binom.logpmf(y, 1, 2 * t),
        lambda t, y: stats.geom.logpmf(y, 2 * t),
        lambda t, y: stats.norm.logpdf(y, 0, 0.5 - t),
        lambda t, y: stats.gamma.logpdf(y, 0.5 - t),
        lambda t, y: jax.lax.map(jax.jit(lambda each: stats.poisson.logpmf(each - 1, 0.5 - t)), y),
        lambda t, y: dist.Bernoulli(2 * t).log_prob(y),
        lambda t, y: dist.ZeroInflatedPoisson(0.5 - t, 1.0).log_prob(y),
        lambda t, y: dist.ZeroInflatedDistribution(dist.Poisson(0.5 - t), gate=0.1).log_prob(y - 1),
        lambda t, y: dist.OrderedLogistic(0.0, jnp.stack([t, 0.5])).log_prob(y + 1),
    ],
)
def test_no_density_has_a_value_beyond_its_arguments_range(density):
    model = ex.Model(lambda p, y: density(p.t, y), reals("t"))
    at = jax.jit(lambda t: model.log_likelihood({"t": t}, np.ones(2)))
    assert np.isfinite(at(0.25)) and not np.isfinite(at(0.75))


INTERVALS = {"y": [0, 0, 1, 2, 2, 4, 6, 8], "end": [1, 2, 3, 4, 5, 7, np.inf, np.inf]}
CENSORED = [1.120997, 1.212215, -11.192675]


def test_censoring_limits_of_zero_and_infinity():
    fit = ex.mle(families.censored(families.log_normal(observed="y"), until="end"), INTERVALS)
    close([*fit.optimum.estimate, fit.log_likelihood], CENSORED)
    with np.errstate(divide="ignore"):
        logs = {name: np.log(values) for name, values in INTERVALS.items()}
    fit = ex.mle(families.censored(families.normal(observed="y"), until="end"), logs)
    close([*fit.optimum.estimate, fit.log_likelihood], CENSORED)


@pytest.mark.slow
def test_infinite_limits_in_a_model_of_ones_own():
    def between(p, d):
        return jnp.log(stats.norm.cdf(d.end, p.m, p.s) - stats.norm.cdf(d.y, p.m, p.s))

    with np.errstate(divide="ignore"):
        logs = {name: np.log(values) for name, values in INTERVALS.items()}
    fit = ex.mle(ex.Model(between, {"m": ex.Real(), "s": ex.Positive()}), logs)
    close([*fit.optimum.estimate, fit.log_likelihood], CENSORED)


@pytest.mark.parametrize(
    ("prior", "reference", "mu"),
    [
        (dist.Normal, scipy.stats.norm, -9.0),
        (dist.Normal, scipy.stats.norm, -60.0),
        (dist.Logistic, scipy.stats.logistic, -50.0),
        (dist.Cauchy, scipy.stats.cauchy, -1e17),
    ],
)
def test_a_prior_that_is_cut_off_far_in_its_tail(prior, reference, mu):
    model = ex.Model(
        lambda p, y: -y * p.t,
        {"t": ex.Positive(), "mu": ex.Real()},
        priors={"t": lambda p: prior(p.mu, 1)},
    )
    expected = reference.logpdf(0.1, mu) - reference.logsf(0, mu)
    close(model.log_prior({"t": 0.1, "mu": mu}), expected)


@pytest.mark.parametrize(
    ("family", "params", "limit", "logs"),
    [
        (families.gamma(), {"shape": 2, "scale": 1}, {"high": 900}, [np.log(901) - 900]),
        (
            families.poisson(),
            {"rate": 1},
            {"high": 200},
            scipy.stats.poisson.logpmf(range(200, 260), 1),
        ),
        (families.poisson(), {"rate": 900}, {"low": 2}, scipy.stats.poisson.logpmf(range(3), 900)),
        (
            families.poisson(),
            {"rate": 1e4},
            {"low": 7000},
            scipy.stats.poisson.logpmf(range(7001), 1e4),
        ),
        (
            families.binomial(4000),
            {"probability": 0.5},
            {"low": 700},
            scipy.stats.binom.logpmf(range(701), 4000, 0.5),
        ),
    ],
)
def test_tails_beyond_underflow(family, params, limit, logs):
    at = jax.jit(families.censored(family, **limit).log_likelihood)
    found = at(
        {name: float(value) for name, value in params.items()}, np.array([*limit.values()], float)
    )
    close(found, scipy.special.logsumexp(logs), 1e-9)


def test_nothing_is_drawn_from_an_invalid_distribution():
    model = ex.Model(lambda p, d: dist.Poisson(p.a - d.x), reals("a"), observed="y")
    close(ex.predict(model, {"x": [1.0, 9.0]}, params={"a": 5}).mean, [4, np.nan])
    with pytest.raises(ex.ModelError, match="rate of a Poisson must be at least 0"):
        ex.simulate(model, {"a": 5}, {"x": [1.0, 9.0]})
