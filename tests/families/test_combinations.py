"""Blocks with each other, and with the verbs that follow a fit."""

import pickle

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats
from support import LINE, close

import estimax as ex
from estimax import families as fam

RNG = np.random.default_rng(0)
X, Z, NOISE = RNG.normal(size=(3, 200))
TABLE = pd.DataFrame({"x": X, "z": Z, "y": 1 + 3 * X + NOISE, "g": np.arange(200) % 5})
BY_X, BY_Z = (fam.linear_regression(f"y ~ {name}", TABLE) for name in "xz")
LIFE = 3 * RNG.weibull(1.5, 200)
LIVES = pd.DataFrame({"t": np.minimum(LIFE, 4), "alive": LIFE > 4})
WEIBULL = fam.censored(fam.weibull(observed="t"), right="alive")
GRADES = pd.Categorical.from_codes(np.arange(200) % 3, ["low", "mid", "high"], ordered=True)


def test_two_formulas_keep_their_own_predictors():
    both = fam.mixture({"a": BY_X, "b": BY_Z})
    p = {"weights": [0.5, 0.5]}
    p |= {
        "a_intercept": 1,
        "a_beta": [3],
        "a_scale": 1,
        "b_intercept": 0,
        "b_beta": [2],
        "b_scale": 1,
    }
    parts = stats.norm.pdf(TABLE.y, 1 + 3 * X), stats.norm.pdf(TABLE.y, 2 * Z)
    close(both.log_likelihood(p, TABLE), np.log(np.mean(parts, axis=0)).sum())

    fit, other = ex.mle(BY_X, TABLE), ex.mle(BY_Z, TABLE)
    one, two = (dist.Normal(ex.predict(f).mean, f.params.scale) for f in (fit, other))
    close(ex.kl_divergence(fit, other).value, dist.kl_divergence(one, two).mean())
    assert ex.derive(fit, "beta").names == ["beta[x]"]
    drawn = ex.simulate(fit)
    close(ex.mle(BY_Z, drawn).params.beta, np.polyfit(Z, drawn["y"], 1)[0])


def test_a_study_may_fit_a_covariate_that_the_truth_lacks():
    truth = {"intercept": 1, "beta": [3], "scale": 1}
    found = ex.study(BY_X, truth, data=TABLE, n=400, replications=50, of="scale", estimators=BY_Z)
    close(found.row().bias, np.sqrt(1 + 9 * X.var()) - 1, 0.02)


def test_columns_with_dots_and_spaces():
    table = TABLE.rename(columns={"x": "a.b", "z": "c d", "y": "e.f"})
    for formula in ("e.f ~ a.b + `c d`", "e.f ~ Q('a.b') + Q('c d')"):
        fit = ex.mle(fam.linear_regression(formula, table), table)
        close(fit.params.beta, smf.ols("y ~ x + z", TABLE).fit().params[1:])


def test_ordered_categories_are_followed():
    table = TABLE.assign(x=GRADES)
    fit = ex.mle(fam.linear_regression("y ~ x", table), table)
    close(fit.params.beta, smf.ols("y ~ x", table).fit().params[1:])
    close(ex.mle(LINE, table).params.b, np.polyfit(table.x.cat.codes, table.y, 1)[0])


def test_classes_keep_their_labels():
    model = fam.multinomial_regression(["x"], classes=[7, 2, 5])
    assert model.entries.labels == ("intercept[2]", "intercept[5]", "beta[x,2]", "beta[x,5]")
    p = {"intercept": [0.0, 30.0], "beta": [[0.0, 0.0]]}
    assert set(ex.simulate(model, p, {"x": X})["y"]) == {5}
    assert ex.predict(model, {"x": X}, params=p).classes == [7, 2, 5]


def test_new_priors_keep_that_of_the_effects():
    mixed = fam.linear_regression(["x"], TABLE, groups="g")
    p = {"intercept": 0, "beta": [0], "effect": np.ones(5), "effect_scale": 2, "scale": 1}
    found = mixed.replace(priors={"intercept": dist.Normal(0, 1)}).log_prior(p)
    close(found, stats.norm.logpdf(0) + 5 * stats.norm.logpdf(1, 0, 2))
    with pytest.raises(ex.ModelError, match="by name"):
        mixed.replace(priors=lambda p: 0.0)
    del p["effect"]
    new = ex.predict(ex.marginalize(mixed, "effect"), {"x": X[:5], "g": np.arange(5)}, params=p)
    close(new.draws.std(axis=0), np.sqrt(5), 0.05)


def test_a_histogram_has_ordinary_sandwich_errors():
    counts, edges = np.histogram(RNG.normal(size=4000), 60)
    fit = ex.mle(fam.binned(fam.normal(), edges), counts)
    close(ex.robust(fit).errors, fit.errors, 0.4)


def test_a_censored_fit_predicts_the_uncensored_value():
    fit = ex.mle(WEIBULL, LIVES)
    truth = stats.weibull_min(fit.params.shape, 0, fit.params.scale)
    close(ex.predict(fit, n=1).mean, fit.params.scale * special.gamma(1 + 1 / fit.params.shape))
    expected = np.where(LIVES.alive, truth.logsf(4), truth.logpdf(LIFE))
    close(ex.predict(fit).log_density, expected)
    with pytest.raises(ex.ModelError, match="not those of the result"):
        ex.predict(fit, n=1, model=fam.log_normal(observed="t"))

    logs = fam.censored(fam.normal(observed="log"), right="alive")
    with pytest.raises(ex.DataError, match="different data"):
        ex.compare(fit, ex.mle(logs, LIVES.assign(log=np.log(LIVES.t))))
    with pytest.raises(ex.DataError, match="1 for a censored row"):
        ex.mle(WEIBULL, LIVES.assign(alive=pd.Categorical(np.where(LIVES.alive, "alive", "dead"))))


def test_an_interval_may_be_open():
    model = fam.censored(fam.weibull(observed="t"), until="end")
    fit = ex.mle(model, LIVES.assign(end=np.where(LIVES.alive, np.inf, LIVES.t)))
    close(fit.optimum.estimate, ex.mle(WEIBULL, LIVES).optimum.estimate)


def test_a_mixture_can_be_censored():
    model = fam.censored(fam.mixture(fam.normal(), 2), high=1)
    p = {"weights": [0.3, 0.7], "loc": [0, 2], "scale": [1, 1]}
    close(model.log_likelihood(p, [1.0]), np.log(stats.norm.sf(1, [0, 2]) @ [0.3, 0.7]))


def test_results_of_a_batch_keep_its_groups():
    fits = ex.mle(LINE, TABLE.assign(g=TABLE.g + 10), by="g")
    for found in (ex.derive(fits, lambda p: p.a / p.b), ex.cramer_rao(fits)):
        assert found.to_frame().index.tolist() == [10, 11, 12, 13, 14]


@pytest.mark.slow
def test_a_marginal_model_in_a_batch_and_a_test_of_its_spread():
    table = TABLE.assign(y=TABLE.y + 0.15 * TABLE.g)
    model = ex.marginalize(fam.linear_regression(["x"], table, groups="g"), "effect")
    peer = smf.mixedlm("y ~ x", table, groups="g").fit(reml=False)
    fits = ex.mle(model, [table, table], batch=True)
    close(fits.log_likelihood, peer.llf, 1e-7)
    test = ex.lr_test(fits[0], {"effect_scale": 0})
    close(test.statistic, 2 * (peer.llf - smf.ols("y ~ x", table).fit().llf), 1e-4)
    assert test.method == "boundary"


def test_a_divergence_follows_the_weights():
    fit = ex.mle(LINE, TABLE, frequency_weights="g")
    p = dict(fit.params) | {"b": 0}
    expected = np.average((fit.params.b * X / fit.params.s) ** 2 / 2, weights=TABLE.g)
    close(ex.kl_divergence(fit, (LINE, p)).value, expected)


def test_a_pickled_fit_takes_only_its_own_data():
    fit = pickle.loads(pickle.dumps(ex.mle(LINE, TABLE)))
    assert ex.robust(fit, model=LINE, data=TABLE).cov_kind == "sandwich"
    with pytest.raises(ex.DataError, match="not the data"):
        ex.robust(fit, model=LINE, data=TABLE.assign(y=Z))
