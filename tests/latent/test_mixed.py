"""Formulas with random terms, against Gaussian and lognormal closed forms."""

import pickle

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support import LINE, close, compilations, flagged

import estimax as ex
from estimax import families

RNG = np.random.default_rng(0)
A, B = np.repeat(np.arange(10), 9), np.tile(np.arange(3), 30)
X = RNG.normal(size=90)
TABLE = pd.DataFrame({"a": np.array(list("abcdefghij"))[A], "b": B, "x": X})
TABLE["y"] = X + 2 * RNG.normal(size=10)[A] + RNG.normal(size=90)
TABLE["n"] = RNG.poisson(np.exp(1 + 0.3 * X + 0.6 * RNG.normal(size=10)[A]))
SAME = 1.0 * (A[:, None] == A)


@pytest.mark.parametrize(
    ("terms", "spreads", "cov"),
    [
        ("(1|a/b)", {"a_scale": 2, "a_b_scale": 3}, SAME * (4 + 9 * (B[:, None] == B))),
        ("(x||a)", {"a_scale": [2, 3]}, SAME * (4 + 9 * np.outer(X, X))),
        ("(1|a) + (0 + x|a)", {"a_scale": 2, "a_2_scale": 3}, SAME * (4 + 9 * np.outer(X, X))),
        (
            "(x|a) + (1|b)",
            {"a_scale": [2, 3], "a_correlation": 0.5, "b_scale": 1},
            SAME * (4 + 9 * np.outer(X, X) + 3 * (X[:, None] + X)) + (B[:, None] == B),
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_terms_mean_what_they_do_in_lme4(terms, spreads, cov):
    model = families.linear_regression(f"y ~ {terms} + x", TABLE)
    marginal = ex.marginalize(model, list(model.prior.parts))
    found = jax.jit(lambda p: marginal.log_likelihood(p, TABLE))(
        jax.tree.map(float, {"intercept": 1, "beta": [2], "scale": 1} | spreads)
    )
    close(found, stats.multivariate_normal(1 + 2 * X, cov + np.eye(90)).logpdf(TABLE.y), 1e-9)


def test_how_terms_may_be_written():
    def names(formula):
        return list(families.linear_regression(formula, TABLE.rename(columns={"b": "b|c"})).params)

    assert names("y ~ (1|`b|c`)") == ["intercept", "b|c", "b|c_scale", "scale"]
    assert names("y ~ (1|a) - 1") == names("y ~ 0 + (1|a)") == ["a", "a_scale", "scale"]
    assert names("y ~ (x + n) + I((x > 0) | (n > 1))") == ["intercept", "beta", "scale"]
    with pytest.raises(ex.ModelError, match="Write the random term"):
        names("y ~ (|a)")
    with pytest.raises(KeyError, match="ward"):
        names("y ~ (1|ward)")


@pytest.mark.slow
def test_a_gaussian_prediction_is_hendersons():
    fit = ex.mle(families.linear_regression("y ~ x + (1|a)", TABLE), TABLE)
    spread, scale = fit.params.a_scale, fit.params.scale
    design = np.c_[np.ones(90), X, np.eye(10)[A]]

    def solution(spread, scale):
        return np.linalg.inv(design.T @ design / scale**2 + np.diag([0, 0, *[spread**-2] * 10]))

    cov = solution(spread, scale)
    rows = np.c_[np.ones(3), [0.5, -1, 2], np.eye(11)[[3, 0, 10], :10]]
    found = ex.predict(fit, {"x": rows[:, 1], "a": ["d", "a", "new"]})
    close(found.mean, rows @ cov @ design.T @ TABLE.y / scale**2)
    # The spreads' own uncertainty adds a little.
    close(found.stderr, np.sqrt(np.diag(rows @ cov @ rows.T)), 0.02)
    close(found.draws[:, 2].std(), np.hypot(spread, scale), 0.05)
    close(ex.predict(fit).mean, design @ cov @ design.T @ TABLE.y / scale**2)
    assert np.array_equal(
        ex.predict(fit, {"x": rows[:, 1], "a": ["d", "a", "z"]}, seed=1).mean, found.mean
    )


@pytest.mark.slow
def test_a_new_groups_count_has_the_lognormal_mean():
    fit = ex.mle(families.poisson_regression("n ~ x + (1|a)", TABLE), TABLE)
    found = ex.predict(fit, {"x": [1.0], "a": ["new"]})
    mean = np.exp(fit.params.intercept + fit.params.beta[0] + fit.params.a_scale**2 / 2)
    slopes = mean * np.array([1, 1, fit.params.a_scale])
    close([found.mean[0], found.stderr[0]], [mean, np.sqrt(slopes @ fit.cov @ slopes)])

    joint, stored = (
        families.poisson_regression("n ~ x + (1|a)", TABLE),
        pickle.loads(pickle.dumps(fit)),
    )
    close(
        families.random_effects(stored, model=joint, data=TABLE).modes.a,
        families.random_effects(fit).modes.a,
    )

    other = TABLE.sample(frac=1, random_state=0)
    with compilations() as seen:
        close(ex.mle(fit.model, other).log_likelihood, fit.log_likelihood, 1e-10)
    assert not seen


@pytest.mark.slow
def test_restricted_likelihoods():
    gappy = TABLE.assign(
        a=TABLE.a.mask(TABLE.index < 3), x=TABLE.x.mask(TABLE.index.isin(range(3, 7)))
    )
    fit = ex.mle(
        families.linear_regression("y ~ x + (1|a)", gappy), gappy, reml=True, missing="drop"
    )
    peer = smf.mixedlm("y ~ x", TABLE[7:], groups="a").fit(reml=True, gtol=1e-9)
    close([fit.log_likelihood, fit.params.scale**2], [peer.llf, peer.scale], 1e-5)
    assert "Restricted" in str(fit)

    line, peer = ex.mle(LINE, TABLE, reml=["a", "b"]), smf.ols("y ~ x", TABLE).fit()
    close([line.params.s**2, line.stderr.a, line.stderr.b], [peer.scale, *peer.bse])
    found, expected = ex.predict(line, {"x": [1.0]}), peer.get_prediction({"x": [1.0]})
    close([found.mean, found.stderr], [expected.predicted_mean, expected.se_mean])
    close(ex.predict(line).mean, peer.fittedvalues)
    with pytest.raises(ex.ModelError, match="Name the coefficients"):
        ex.mle(LINE, TABLE, reml=True)


@pytest.mark.slow
def test_a_correlation_of_one_is_called_singular():
    x, rng = np.tile(np.arange(9.0) - 4, 10), np.random.default_rng(0)
    noise = rng.normal(size=(10, 9))
    lines = np.linalg.qr(np.c_[np.ones(9), x[:9]])[0]
    y = rng.normal(size=10)[A] * (1 + x) + (noise - noise @ lines @ lines.T).ravel()
    table = {"x": x, "y": y, "a": A}
    fit = flagged(ex.Status.AT_BOUNDARY, families.linear_regression("y ~ x + (x|a)", table), table)
    assert fit.params.a_correlation == 1 and "covariance is singular" in fit.message


@pytest.mark.slow
def test_a_prediction_keeps_the_fitted_mean_of_a_column():
    kinds = {"u": ex.Real(shape=10), "b": ex.Real(), "t": ex.Positive(), "s": ex.Positive()}
    model = ex.Model(
        lambda p, d: dist.Normal(p.b * (d.x - d.x.mean()) + p.u[d.a], p.s),
        kinds,
        priors={"u": lambda p: dist.Normal(0, p.t)},
        observed="y",
    )
    fit, new = ex.mle(ex.marginalize(model, "u"), TABLE), {"x": [5.0, 6.0], "a": ["c", "c"]}
    line = fit.params.b * (new["x"] - X.mean())
    close(ex.predict(fit, new).mean, line + families.random_effects(fit).modes.u[2])
    close(ex.simulate(fit, data=new, replications=4000)["y"].mean(axis=0), line, 0, 0.2)


def test_a_second_term_takes_the_first_free_name():
    model = families.linear_regression("y ~ (1|a_3) + (1|a) + (0 + x|a)", TABLE.assign(a_3=B))
    assert list(model.prior.parts) == ["a_3", "a", "a_2"]


def _balanced(y, times):
    """The maximum for random intercepts and slopes at common times, in closed form; and whether
    their covariance has full rank there."""
    groups, count = y.shape
    design = np.c_[np.ones(count), times]
    lines = np.linalg.lstsq(design, y.T)[0]
    within = np.sum((y.T - design @ lines) ** 2) / groups
    between = np.sort(np.linalg.eigvals(np.cov(lines, bias=True) @ design.T @ design).real)
    for pooled in range(3):  # a direction with less variance than the residuals' joins them
        variance = (within + between[:pooled].sum()) / (count - 2 + pooled)
        if np.all(between[pooled:] > variance):
            volume = (count - 2 + pooled) * np.log(variance) + np.log(between[pooled:]).sum()
            return -groups * (count * (1 + np.log(2 * np.pi)) + volume) / 2, not pooled


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::estimax.FitWarning")
def test_random_slopes_have_one_maximum_wherever_time_starts():
    times, table = np.arange(6) - 2.5, {"g": np.arange(120) // 6, "x": np.arange(120.0)}
    model = families.linear_regression("y ~ x + (x|g)", table | {"y": np.arange(120.0)})
    for seed in range(10):
        rng = np.random.default_rng(seed)
        y = 1 + 0.3 * rng.normal(size=(20, 1)) + (0.5 + 0.15 * rng.normal(size=(20, 1))) * times
        y += rng.normal(size=y.shape)
        value, is_interior = _balanced(y, times)
        for start in 0, 40, 2020:
            fit = ex.mle(model, table | {"x": np.tile(times + start, 20), "y": y.ravel()})
            close(fit.log_likelihood, value, 0, 1e-4)
            assert fit.status == (ex.Status.OK if is_interior else ex.Status.AT_BOUNDARY)
