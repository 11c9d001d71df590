import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
from support import LINE, close

import estimax as ex

POISSON = ex.Model(
    lambda p, d: dist.Poisson(jnp.exp(d.X @ p.beta)), {"beta": ex.Real(shape=2)}, observed="y"
)
MEAN = ex.Model(
    lambda p, y: dist.Normal(p.mu, 1),
    {"mu": ex.Real()},
    priors={"mu": dist.Normal(1, 2)},
    observed=True,
)
rng = np.random.default_rng(0)
X = sm.add_constant(rng.normal(size=90))
GROUP = np.repeat(np.arange(15), 6)
DATA = {"X": X, "y": rng.poisson(np.exp(X @ [1, 0.4] + rng.normal(0, 0.4, 15)[GROUP]))}


@pytest.mark.parametrize(
    ("ours", "kind", "theirs"),
    [
        ({"correction": False}, "HC0", None),
        ({"cluster": GROUP.astype(str), "correction": True}, "cluster", {"groups": GROUP}),
        ({"lags": 4}, "HAC", {"maxlags": 4}),
    ],
)
def test_sandwich_errors_match_statsmodels(ours, kind, theirs):
    peer = sm.Poisson(DATA["y"], X).fit(
        disp=0, cov_type=kind, **{"cov_kwds": theirs} if theirs else {}
    )
    fit = ex.robust(ex.mle(POISSON, DATA), **ours)
    close(fit.cov, peer.cov_params(), 1e-6)
    close(np.transpose(ex.interval(fit, "beta")), peer.conf_int(), 1e-6)
    with pytest.raises(ex.ModelError, match="sandwich"):
        ex.interval(fit, "beta", method="profile")


def test_frequency_weights_are_repeated_rows():
    counts = 1 + np.arange(90) % 3
    weighted = ex.robust(ex.mle(POISSON, DATA, frequency_weights=counts), correction=False)
    peer = sm.Poisson(np.repeat(DATA["y"], counts), np.repeat(X, counts, axis=0))
    close(weighted.stderr.beta, peer.fit(disp=0, cov_type="HC0").bse)


def test_clusters_are_checked():
    fit = ex.mle(POISSON, DATA)
    with pytest.raises(ex.DataError, match="89 cluster labels for 90 rows"):
        ex.robust(fit, cluster=GROUP[1:])
    with pytest.raises(ex.DataError, match="one cluster"):
        ex.robust(fit, cluster=0 * GROUP)
    close(
        ex.robust(ex.mle(fit.model, DATA | {"g": GROUP}), cluster="g").cov,
        ex.robust(fit, cluster=GROUP).cov,
    )


def test_predicted_means_match_statsmodels():
    new = np.array([[1, -1.0], [1, 0], [1, 2.5]])
    peer = sm.GLM(DATA["y"], X, sm.families.Poisson()).fit(tol=1e-12).get_prediction(new)
    found = ex.predict(ex.mle(POISSON, DATA), {"X": new})
    close(found.mean, peer.predicted_mean)
    close(found.stderr, peer.se_mean)
    close(np.transpose(found.mean_interval), peer.conf_int())
    close(found.density_at([0, 3]), scipy.stats.poisson.pmf([[0], [3]], peer.predicted_mean))
    close(found.plug_in_interval, scipy.stats.poisson.interval(0.95, peer.predicted_mean), atol=1)
    assert list(found.to_frame()) == ["mean", "stderr", "mean low", "mean high", "low", "high"]


def test_class_probabilities_keep_the_labels_of_the_fit():
    model = ex.Model(
        lambda p, d: dist.Bernoulli(p.chance[d.site]),
        {"chance": ex.Interval(0, 1, shape=2)},
        observed="y",
    )
    fit = ex.mle(model, pd.DataFrame({"site": list("aaaabbbb"), "y": [1, 0, 0, 0, 1, 1, 1, 0]}))
    found = ex.predict(fit, pd.DataFrame({"site": ["b"]}))
    close(found.probabilities, [[0.25, 0.75]])
    logit = np.log(3) + 1.959963985 * np.array([-1, 1]) / np.sqrt(4 * 0.75 * 0.25)
    close([end[0, 1] for end in found.probability_interval], scipy.special.expit(logit))
    with pytest.raises(ex.DataError, match="new labels"):
        ex.predict(fit, {"site": np.array(["c"])})


def test_the_plug_in_prediction_is_the_fitted_distribution():
    fit = ex.mle(LINE, {"x": [1.0, 2, 3, 4, 5], "y": [2.1, 3.9, 6.2, 7.8, 10.1]})
    exact = scipy.stats.norm(fit.params.a + fit.params.b * np.array([0.0, 6]), fit.params.s)
    found = ex.predict(fit, {"x": [0.0, 6], "y": [0.1, 12]}, level=0.9)
    close(found.log_density, exact.logpdf([0.1, 12]))
    close(found.plug_in_interval, exact.interval(0.9))
    close(ex.predict(fit).log_density.sum(), fit.log_likelihood)


def test_the_posterior_forms_match_the_conjugate_ones():
    y, variance = np.array([0.4, 2.2, 1.3]), 1 / 3.25
    exact = scipy.stats.norm(variance * (0.25 + y.sum()), np.sqrt(variance))
    posterior = ex.sample(MEAN, y, draws=4000)
    for method in ("quantile", "hdi"):
        close(ex.interval(posterior, "mu", method=method), exact.interval(0.95), atol=0.08)
    doubled = ex.derive(posterior, lambda p: 2 * p.mu)
    close([doubled.value, doubled.stderr], [2 * exact.mean(), 2 * exact.std()], 0.03)
    assert doubled.draws.shape == (4, 4000)
    grid, ahead = np.array([-1.0, 1, 2]), scipy.stats.norm(exact.mean(), np.sqrt(1 + variance))
    found = ex.predict(posterior, grid)
    close(found.density, ahead.pdf(grid), 0.05)
    assert scipy.stats.kstest(found.draws[:, 0], ahead.cdf).pvalue > 0.001


def test_the_prior_predictive_follows_a_hierarchical_truncated_prior():
    model = ex.Model(
        lambda p, y: dist.Normal(p.mu, 1),
        {"mu": ex.Real(), "top": ex.Positive()},
        priors={"mu": lambda p: dist.Normal(p.top, 1), "top": dist.Normal(0, 2)},
        observed=True,
    )
    draws = ex.predict(model, n=1, draws=20_000).draws
    half = scipy.stats.halfnorm(scale=2)
    close([draws.mean(), draws.var()], [half.mean(), 2 + half.var()], 0.04)
    with pytest.raises(ex.ModelError, match="flat prior"):
        ex.predict(LINE, {"x": [1.0]})


def test_a_mean_comes_by_quadrature_if_it_exists():
    def student(p, y):
        return dist.StudentT(p.df, 3.0).log_prob(y)

    model = ex.Model(student, {"df": ex.Positive()}, support=(-np.inf, np.inf))
    means = [ex.predict(model, params={"df": df}).mean[0] for df in (4.0, 1.0)]
    close(means, [3, np.nan])
