"""Intervals for new observations allow for the errors of the estimates."""

import pickle

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import close

import estimax as ex
from estimax import families

KINDS = {"a": ex.Real(), "b": ex.Real(), "s": ex.Positive()}
LINE = ex.Model(lambda p, d: dist.Normal(p.a + p.b * d.x, p.s), KINDS, observed="y")
X = np.linspace(0, 1, 7)
DATA = pd.DataFrame({"x": X, "y": 1 + 2 * X + np.random.default_rng(0).normal(0, 0.5, 7)})
NEW = {"x": np.array([0.5, 1, 30])}


def exact(new=NEW, level=0.95, obs=True):
    return smf.ols("y ~ x", DATA).fit().get_prediction(pd.DataFrame(new)).conf_int(obs, 1 - level).T


@pytest.mark.parametrize("level", [0.5, 0.95, 0.999])
def test_a_line_has_the_t_intervals(level):
    found = ex.predict(ex.mle(LINE, DATA), NEW, level=level)
    close(found.interval, exact(level=level))
    close(found.mean_interval, exact(level=level, obs=False))


def test_units_order_and_lost_data_change_nothing():
    fit = pickle.loads(pickle.dumps(ex.mle(LINE, DATA[::-1] * [1e-4, 1e6])))
    close(ex.predict(fit, {"x": NEW["x"] * 1e-4}, model=LINE).interval, exact() * 1e6)


def test_many_new_rows():
    new = {"x": np.linspace(2, 50, 150_000)}
    close(ex.predict(ex.mle(LINE, DATA), new).interval, exact(new))


def test_a_log_normal_has_the_t_interval_of_its_logarithms():
    found = ex.predict(ex.mle(families.log_normal(), np.exp(DATA.y.to_numpy())), n=1).interval
    logs = stats.t(6, DATA.y.mean(), DATA.y.std() * np.sqrt(8 / 7))
    close(np.ravel(found), np.exp(logs.interval(0.95)))


def test_a_simulator_comes_near_the_t_interval():
    model = ex.Model(
        lambda p, d: LINE.log_density(p, d).log_prob(d.y),
        KINDS,
        simulate=lambda key, p, d: {"y": LINE.log_density(p, d).sample(key)},
    )
    found = ex.predict(ex.mle(model, DATA), NEW | {"y": np.zeros(3)}, draws=40_000).interval
    close(np.diff(found, axis=0), np.diff(exact(), axis=0), 0.02)


def curve(p, x):
    return p.a * x / (jnp.exp(p.b) + x)


CASES = {
    "curve": (
        lambda p, d: dist.Normal(curve(p, d.x), p.s),
        {"a": 10.0, "b": -1.5, "s": 0.5},
        lambda x: stats.norm(10 * x / (np.exp(-1.5) + x), 0.5),
    ),
    "gamma": (
        lambda p, d: dist.Gamma(p.s, jnp.exp(-p.a - p.b * d.x)),
        {"a": 0.0, "b": 1.0, "s": 3.0},
        lambda x: stats.gamma(3, scale=np.exp(x)),
    ),
    "Weibull": (
        lambda p, d: dist.Weibull(jnp.exp(p.a + p.b * d.x), p.s),
        {"a": 0.0, "b": 1.0, "s": 1.5},
        lambda x: stats.weibull_min(1.5, scale=np.exp(x)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_coverage_from_seven_points(case):
    density, truth, law = CASES[case]
    model, x, new = ex.Model(density, KINDS, observed="y"), X + 0.1, np.array([0.5, 2])
    covered = []
    for y in law(x).rvs((400, 7), random_state=0):
        fit = ex.mle(model, {"x": x, "y": y}, init=truth)
        low, high = ex.predict(fit, {"x": new}).interval
        covered.append(law(new).cdf(high) - law(new).cdf(low))
    close(np.mean(covered, axis=0), 0.95, 0, 0.025)


def test_counts_come_within_one_of_the_conjugate_limits():
    found = ex.predict(ex.mle(families.poisson(), [95, 105]), n=1)
    close(np.ravel(found.interval), stats.nbinom(200, 2 / 3).interval(0.95), 0, 1)
    close(np.ravel(found.plug_in_interval), stats.poisson(100).interval(0.95))


@pytest.mark.slow
def test_a_new_group_carries_the_errors_of_a_mixed_fit():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(6), 4)
    table = pd.DataFrame({"g": g, "y": rng.normal(0, 10, 6)[g] + rng.normal(0, 0.1, 24)})
    fit = ex.mle(families.linear_regression("y ~ 1 + (1|g)", table), table, reml=True)
    means = table.groupby("g").y.mean()  # with so little noise, these are the whole sample
    low, high = ex.predict(fit, {"g": [9]}, draws=40_000).interval
    close(high - low, 2 * stats.t.ppf(0.975, 5) * means.std() * np.sqrt(7 / 6), 0.02)


def test_it_says_what_it_rests_on():
    fit = ex.mle(LINE, DATA)
    assert "sandwich" in repr(ex.predict(ex.robust(fit), NEW))
    cov = np.array(fit.cov)
    cov[2], cov[:, 2] = np.nan, np.nan
    vars(fit)["cov"] = cov
    with pytest.warns(ex.FitWarning, match="takes s as known"):
        high = ex.predict(fit, NEW).interval.high
    errors = np.sqrt(1 + 1 / 7 + (NEW["x"] - 0.5) ** 2 / (7 * X.var()))
    close(
        high, stats.norm(fit.params.a + fit.params.b * NEW["x"], fit.params.s * errors).isf(0.025)
    )


def test_a_truncation_far_away_changes_nothing():
    y = DATA.y.to_numpy()
    found = ex.predict(ex.mle(families.truncated(families.normal(), low=-1e8), y), n=1).interval
    close(np.ravel(found), stats.t(6, y.mean(), DATA.y.std() * np.sqrt(8 / 7)).interval(0.95), 1e-4)
