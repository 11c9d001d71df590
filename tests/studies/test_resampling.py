import numpy as np
import pytest
import scipy.stats
from jax.scipy import stats
from support import LOG_RATE, NORMAL, close, reals

import estimax as ex

Y = np.random.default_rng(0).gamma(2, 1, 40)


def test_the_row_bootstrap_matches_scipy():
    found = ex.bootstrap(ex.mle(NORMAL, Y), of="s", replications=40_000)
    for method in ("bca", "percentile", "basic"):
        peer = scipy.stats.bootstrap(
            (Y,), np.std, method=method, n_resamples=40_000, random_state=0
        )
        close(found.interval(method=method), peer.confidence_interval, atol=0.1 * found.stderr)
    close(found.stderr, peer.standard_error, 0.02)
    assert "BCa" in str(found)


def test_the_parametric_bootstrap_finds_the_bias_of_the_variance():
    found = ex.bootstrap(
        ex.mle(NORMAL, Y), kind="parametric", of=lambda p: p.s**2, replications=20_000
    )
    close(found.bias, -Y.var() / 40, atol=3.5 * found.stderr / np.sqrt(20_000))
    close(found.stderr, Y.var() * np.sqrt(2 * 39) / 40, 0.02)
    with pytest.raises(ex.ModelError, match="BCa is for rows"):
        found.interval(method="bca")


def test_clusters_blocks_and_weights_have_their_exact_variances():
    fit, options = ex.mle(NORMAL, np.sort(Y)), {"of": "mu", "replications": 20_000}
    means = np.sort(Y).reshape(10, 4).mean(axis=1)
    found = ex.bootstrap(fit, cluster=np.arange(40) // 4, **options)
    close(found.stderr, means.std() / np.sqrt(10), 0.02)
    runs = np.mean([np.roll(np.sort(Y), k) for k in range(5)], axis=0)
    close(ex.bootstrap(fit, block=5, **options).stderr, runs.std() / np.sqrt(8), 0.02)
    counts = 1 + np.arange(40) % 4
    found, long = (
        ex.bootstrap(ex.mle(NORMAL, Y, frequency_weights=counts), **options),
        np.repeat(Y, counts),
    )
    close(found.stderr, long.std() / 10, 0.02)
    close(found.acceleration, scipy.stats.skew(long) / 60)


@pytest.mark.slow
def test_failed_replicates_are_counted():
    fit = ex.mle(LOG_RATE, [0, 0, 0, 2])
    with pytest.warns(ex.FitWarning, match="NO_FINITE_OPTIMUM"):
        found = ex.bootstrap(fit, replications=300)
    assert found.failed + len(found.samples) == 300
    assert scipy.stats.binomtest(found.failed, 300, 0.75**4).pvalue > 0.001


def test_rows_of_a_time_series_are_not_resampled():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y[1:], p.phi * y[:-1]), reals("phi"))
    with pytest.raises(ex.ModelError, match="block="):
        ex.bootstrap(ex.mle(model, Y))


@pytest.mark.slow
def test_the_bootstrap_of_an_estimate_on_its_bound_is_not_ok():
    model = ex.Model(lambda p, y: -((y - p.mu) ** 2) / 2, {"mu": ex.Positive()})
    with pytest.warns(ex.FitWarning, match="AT_BOUNDARY"):
        fit = ex.mle(model, [-0.9, 0.4, -0.6, 0.7])
    with pytest.warns(ex.FitWarning, match="do not hold"):
        assert not ex.bootstrap(fit, replications=20).ok
