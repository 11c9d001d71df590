"""Rows that are taken in blocks give what closed forms and statsmodels give for the whole."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from support import close

import estimax as ex
from estimax import families as fam

N = 300_007
RNG = np.random.default_rng(0)
X = RNG.normal(size=(N, 2))
DATA = {"X": X, "y": 1 * (0.3 + X @ [1, -0.5] + RNG.logistic(size=N) > 0)}
WIDE = sm.add_constant(X)
LOGISTIC = fam.logistic_regression(2)


@pytest.mark.parametrize("kind", ["expected", "observed", "score"])
def test_information(kind):
    weights = RNG.integers(3, size=N) * (np.arange(N) > 5000)  # whole blocks count for nothing
    fit = ex.mle(LOGISTIC, DATA, frequency_weights=weights)
    chance = 1 / (1 + np.exp(-WIDE @ fit.optimum.estimate))
    shares = (DATA["y"] - chance) ** 2 if kind == "score" else chance * (1 - chance)
    close(ex.fisher_information(fit, kind=kind).matrix, WIDE.T * (weights * shares) @ WIDE, 1e-9)


def test_information_by_sums():
    model = fam.regression(fam.truncated(fam.poisson(), low=1), 2)
    found = ex.fisher_information(model, {"intercept": 0.5, "beta": [0.3, 0.1]}, {"X": X[:700]})
    rate = np.exp(WIDE[:700] @ [0.5, 0.3, 0.1])
    mean = rate / -np.expm1(-rate)
    assert found.method == "sum"
    close(found.matrix, WIDE[:700].T * (mean * (1 + rate - mean)) @ WIDE[:700], 1e-9)


def test_score_test():
    null = ex.mle(LOGISTIC, DATA, fixed={"beta[1]": 0})
    peer = sm.GLM(DATA["y"], WIDE[:, :2], sm.families.Binomial()).fit(tol=1e-13)
    close(ex.score_test(null).statistic, peer.score_test(exog_extra=WIDE[:, 2:])[0])


def test_predictions():
    fit = ex.mle(LOGISTIC, DATA)
    peer = sm.Logit(DATA["y"], WIDE).fit(disp=False, tol=1e-13).get_prediction()
    found = ex.predict(fit, {"X": X})
    close(found.mean, peer.predicted)
    close(np.column_stack(found.mean_interval), peer.conf_int())
    close(found.probabilities[:, 1], peer.predicted)


def test_a_model_that_centres_its_covariate_is_not_split():
    model = ex.Model(
        lambda p, d: dist.Bernoulli(logits=p.b * (d.x - jnp.mean(d.x))),
        {"b": ex.Real()},
        observed="y",
    )
    x = np.linspace(0, 4, N)
    chance = 1 / (1 + np.exp(2 - x))
    close(ex.predict(model, {"x": x}, params={"b": 1.0}).mean, chance)
    found = ex.fisher_information(model, {"b": 1.0}, {"x": x}).matrix
    close(found, [[np.sum(chance * (1 - chance) * (x - 2) ** 2)]])


def test_integers_are_read_as_their_values():
    y = RNG.integers(-(2**40), 2**41, size=2 * N)
    fit = ex.mle(fam.normal(), y)
    close([fit.params.loc, fit.params.scale], [y.mean(), y.std()], 1e-9)


@pytest.mark.parametrize(
    ("made", "declared"),
    [
        (lambda x, xp: x / x.max(), None),
        (lambda x, xp: 1.0 * (xp.arange(len(x)) >= 200_000), None),
        (lambda x, xp: 1.0 * (np.arange(len(x)) >= 200_000), None),
        (lambda x, xp: x * (1 + xp.sum(x[5000:5001])), None),
        (lambda x, xp: x - x.mean(), True),
    ],
)
def test_rows_that_depend_on_others_are_not_split(made, declared):
    model = ex.Model(
        lambda p, d: dist.Normal(p.b * made(d.x, jnp), 1),
        {"b": ex.Real()},
        observed="y",
        independent=declared,
    )
    x = np.repeat([1.0, 2, 4], N // 3)
    close(ex.predict(model, {"x": x}, params={"b": 1.0}).mean, made(x, np), atol=1e-9)
    close(ex.fisher_information(model, {"b": 1.0}, {"x": x}).matrix, np.sum(made(x, np) ** 2))
    if not declared:
        close(ex.mle(model, {"x": x, "y": 3 * made(x, np)}).params.b, 3)


@pytest.mark.parametrize("rows", [4, N])
def test_data_stay_on_a_threshold_that_is_a_parameter(rows):
    model = ex.Model(
        lambda p, d: dist.Normal(p.b * (10.0**d.k >= p.t), 1),
        {"b": ex.Real(), "t": ex.Real()},
        observed="y",
    )
    data, at = {"k": np.resize([2.0, 3, 3, 4], rows)}, {"b": 1.0, "t": 1000.0}
    close(ex.predict(model, data, params=at).mean, data["k"] >= 3)
    close(ex.fisher_information(model, at, data, fixed="t").matrix, np.sum(data["k"] >= 3))


def test_a_design_may_change_its_width():
    model = ex.Model(lambda p, d: dist.Normal(p.b * d.x, 1), {"b": ex.Real()}, observed="y")
    for k in (3, 1, 4):
        close(ex.fisher_information(model, {"b": 1.0}, {"x": np.ones((5, k))}).matrix, 5 * k)
