from functools import partial

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.stats
from support import LINE, NORMAL, close, reals

import estimax as ex

rng = np.random.default_rng(0)
X = np.linspace(0, 1, 30)
DATA = {"x": X, "y": 1.5 * X + rng.normal(0, 0.7, 30)}
Y = np.array([0.9, 1.4, -0.6, 0.1, 1.5, 0.3])
SIGNAL = ex.Model(lambda p, y: dist.Normal(p.mu, 1), {"mu": ex.Positive()}, observed=True)


def test_the_three_tests_have_their_closed_forms():
    fit, null = ex.mle(LINE, DATA), ex.mle(LINE, DATA, fixed={"b": 0})
    plain = partial(ex.lr_test, method="chi2")
    r2 = np.corrcoef(X, DATA["y"])[0, 1] ** 2
    expected = [
        (plain(fit, {"b": 0}), -30 * np.log1p(-r2)),
        (plain(null, fit), -30 * np.log1p(-r2)),
        (plain(fit, ex.mle(NORMAL, DATA["y"])), -30 * np.log1p(-r2)),
        (ex.wald_test(fit, {"b": 0}), 30 * r2 / (1 - r2)),
        (ex.wald_test(fit, lambda p: jnp.stack([p.b, 2 * p.b])), 30 * r2 / (1 - r2)),
        (ex.score_test(null), 30 * r2),
    ]
    for found, statistic in expected:
        close([found.statistic, found.p_value], [statistic, scipy.stats.chi2.sf(statistic, 1)])
        assert (found.df, found.method) == (1, "chi2")


def test_a_null_on_a_bound_halves_the_p_value():
    fit, null = ex.mle(SIGNAL, Y), ex.mle(SIGNAL, Y, fixed={"mu": 0})
    other = ex.Model(lambda p, y: dist.Normal(0, p.s), {"s": ex.Positive()}, observed=True)
    exact = scipy.stats.norm.sf(Y.mean() * np.sqrt(6))
    for found in (
        ex.lr_test(fit, null),
        ex.lr_test(fit, ex.mle(other, Y, fixed={"s": 1})),
        ex.wald_test(fit, {"mu": 0}),
        ex.score_test(null),
    ):
        close(found.p_value, exact)
    assert ex.score_test(ex.mle(SIGNAL, -Y, fixed={"mu": 0})).p_value == 1
    close(ex.lr_test(fit, {"mu": 0.1}).p_value, scipy.stats.chi2.sf(6 * (Y.mean() - 0.1) ** 2, 1))


@pytest.mark.slow
def test_an_unidentified_null_is_simulated():
    # An amplitude and a phase span a plane, so the exact null is chi-squared with two df, though
    # only one parameter is fixed.
    wave = ex.Model(
        lambda p, d: dist.Normal(p.size * jnp.cos(d.t - p.phase), 1),
        {"size": ex.Real(init=0.5), "phase": ex.Real()},
        observed="y",
    )
    t = 2 * np.pi * np.arange(24) / 24
    fit = ex.mle(
        wave, {"t": t, "y": 0.4 * np.cos(t - 1) + np.random.default_rng(2).normal(size=24)}
    )
    found = ex.lr_test(fit, {"size": 0}, starts=2)
    assert found.method == "simulation"
    assert abs(found.p_value - scipy.stats.chi2.sf(found.statistic, 2)) < 3.5 * found.error
    assert scipy.stats.kstest(found.null_statistics, scipy.stats.chi2(2).cdf).pvalue > 0.001


def test_fits_are_ranked_and_other_data_refused():
    line, flat = ex.mle(LINE, DATA), ex.mle(NORMAL, DATA["y"])
    found = ex.compare({"flat": flat, "line": line})
    assert found.names == ["line", "flat"]
    close(found.aic, [6 - 2 * line.log_likelihood, 4 - 2 * flat.log_likelihood])
    close(found.aic_weight[1] / found.aic_weight[0], np.exp((line.aic - flat.aic) / 2))
    assert list(found.to_frame().index) == found.names
    for verb in (ex.compare, ex.lr_test):
        for y in (DATA["y"] + 1, Y):
            with pytest.raises(ex.DataError, match="different data"):
                verb(line, ex.mle(NORMAL, y))
    with pytest.raises(ex.ModelError, match="sandwich"):
        ex.lr_test(ex.robust(line), flat)


def test_posteriors_are_ranked_as_arviz_ranks_them():
    posteriors = {
        "line": ex.sample(LINE, DATA, draws=2000),
        "flat": ex.sample(LINE, DATA, fixed={"b": 0}, draws=2000),
    }
    found = ex.compare(posteriors)
    for name, elpd in zip(found.names, found.elpd, strict=True):
        peer = arviz.loo(posteriors[name].to_arviz(), reff=1.0)
        close(elpd, peer.elpd if hasattr(peer, "elpd") else peer.elpd_loo, 1e-4)


@pytest.mark.slow
def test_a_null_at_an_infinite_limit_lies_on_a_bound():
    def normal(variance):
        return lambda p, y: dist.Normal(p.m, variance(p) ** 0.5)

    y = np.random.default_rng(0).normal(0, 1.3, 40)
    wider = ex.Model(normal(lambda p: 1 + np.e**p.t), reals("m", "t"), observed=True)
    null = ex.Model(normal(lambda p: 1.0), reals("m"), observed=True)
    found = ex.lr_test(ex.mle(wider, y), ex.mle(null, y))
    close(found.p_value, scipy.stats.chi2.sf(40 * (y.var() - 1 - np.log(y.var())), 1) / 2)
