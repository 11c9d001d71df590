import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
from support import GAMMA, NORMAL, close

import estimax as ex

COIN = ex.Model(lambda p, y: dist.Bernoulli(p.theta), {"theta": ex.Interval(0, 1)}, observed=True)
TRUTH = {"mu": 1.0, "s": 2.0}


def agrees(row, name, expected):
    assert abs(row[name] - expected) < 3.5 * row[f"{name}_error"], (name, row[name], expected)


def test_the_sample_mean_attains_the_bernoulli_bound():
    found = ex.study(COIN, {"theta": 0.3}, n=60, replications=10_000, estimators=["mle", np.mean])
    close(found.bound, [[0.21 / 60]])
    close(found.estimates[0], found.estimates[1], 1e-7)
    row = found.row("mle")
    agrees(row, "bias", 0)
    agrees(row, "efficiency", 1)
    agrees(row, "skewness", 0.4 / np.sqrt(60 * 0.21))
    close(row.efficiency_error, np.sqrt(2 / 10_000), 0.1)
    close(found.mse, found.variance + found.bias**2, 1e-12)
    share = np.arange(61) / 60
    covers = np.abs(share - 0.3) <= 1.959964 * np.sqrt(share * (1 - share) / 60)
    agrees(row, "coverage", scipy.stats.binom.pmf(np.arange(61), 60, 0.3) @ covers)


def test_the_variance_with_divisor_n_is_biased_and_the_corrected_one_is_not():
    estimators = {
        "mle": "mle",
        "n": lambda y: ex.moments(y).variance,
        "n - 1": lambda y: ex.moments(y).unbiased_variance,
    }
    found = ex.study(
        NORMAL, TRUTH, n=6, replications=6000, estimators=estimators, of=lambda p: p.s**2
    )
    close(found.estimates[0], found.estimates[1])
    agrees(found.row("n"), "bias", 5 / 6 * 4 - 4)
    agrees(found.row("n - 1"), "bias", 0)
    agrees(found.row("n - 1"), "efficiency", 5 / 6)
    assert found.row("n").bias < -10 * found.row("n").bias_error


def test_the_first_observation_is_unbiased_but_inefficient_and_inconsistent():
    estimators = {"mean": np.mean, "first": lambda y: {"mu": y[0]}}
    found = ex.study(
        NORMAL, TRUTH, n=[6, 96], replications=6000, estimators=estimators, of="mu", epsilon=0.5
    )
    for n in (6, 96):
        first, mean = found.row("first", n), found.row("mean", n)
        agrees(first, "bias", 0)
        agrees(first, "variance", n * 4 / n)
        agrees(first, "relative_efficiency", 1 / n)
        agrees(first, "within", 2 * scipy.stats.norm.cdf(0.25) - 1)
        agrees(mean, "within", 2 * scipy.stats.norm.cdf(0.25 * np.sqrt(n)) - 1)
        agrees(mean, "kurtosis", 0)
        assert mean.normal_distance < 0.02
    assert found.to_frame().shape[0] == 4
    assert "first" in str(found)


@pytest.mark.slow
def test_a_prior_trades_bias_for_variance_and_profiles_cover():
    model = NORMAL.replace(priors={"mu": dist.Normal(0, 1)})
    found = ex.study(model, TRUTH, n=4, fixed=["s"], estimators=["mle", "map"], interval="profile")
    agrees(found.row("map"), "bias", -0.5)
    agrees(found.row("map"), "variance", 0.25)
    agrees(found.row("mle"), "coverage", 0.95)


def test_failures_are_counted_and_reported():
    def positive_mean(y):
        return y.mean() if y.mean() > 1 else np.nan

    with pytest.warns(ex.FitWarning, match="positive_mean at n = 6"):
        found = ex.study(NORMAL, TRUTH, n=6, estimators=[np.mean, positive_mean], of="mu")
    assert found.row("positive_mean").failed == np.sum(found.estimates[0] <= 1) > 400
    with pytest.raises(ex.ModelError, match="the study is of mu, s"):
        ex.study(NORMAL, TRUTH, n=6, estimators=[np.mean])


def test_sample_moments_are_stable_and_have_errors():
    x = np.random.default_rng(0).integers(-50, 50, (400, 2)) / 8
    found = ex.moments(pd.DataFrame(x + 2.0**40, columns=["u", "v"]))
    close(found.covariance, np.cov(x.T, ddof=0), 1e-12)
    close(found.unbiased_covariance, np.cov(x.T), 1e-12)
    close(found.stderr.mean, scipy.stats.sem(x), 1e-12)
    close(found.stderr.unbiased_variance**2, scipy.stats.kstatvar(x, axis=0), 0.02)
    with pytest.raises(ex.DataError, match="row 1"):
        ex.moments([1, np.nan, 3])
    assert ex.moments([1, np.nan, 3], missing="drop").mean == 2


def test_the_method_of_moments_matches_closed_forms():
    y = np.random.default_rng(0).gamma(3, 2, 50)
    found = ex.moments(GAMMA.replace(support=(0, np.inf)), y)
    close([found.params.a, found.params.scale], [y.mean() ** 2 / y.var(), y.var() / y.mean()])
    halved = ex.Model(lambda p, y: dist.Normal(p.half * 2, 1), {"half": ex.Real()}, observed=True)
    found = ex.moments(halved, y)
    close([found.params.half, found.stderr.half], [y.mean() / 2, y.std() / np.sqrt(50) / 2])
