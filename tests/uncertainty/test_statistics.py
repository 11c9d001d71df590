"""A prediction uses the column statistics of the fitted data."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from support import close, compilations, reals

import estimax as ex
from estimax import families

X, Y = np.arange(1.0, 9), np.array([3.1, 4.9, 7.2, 8.8, 11.1, 13, 14.8, 17.1])
DATA, NEW = {"x": X, "y": Y}, {"x": [6.0, 7.0]}
EXPECTED = [12.985714, 14.976190]


def normal(mean):
    return ex.Model(lambda p, d: dist.Normal(mean(p, d.x), 1), reals("a", "b"), observed="y")


CENTRED = normal(lambda p, x: p.a + p.b * (x - x.mean()))
LINES = {
    "scaled": lambda p, x: p.a + p.b * (x - jnp.median(x)) / x.std(),
    "range": lambda p, x: p.a + p.b * (x - x[0]) / jnp.ptp(x),
    "length": lambda p, x: p.a + p.b * (len(x) * x - x.sum()) / len(x),
    "root of length": lambda p, x: p.a + p.b * x / jnp.sqrt(len(x)),
    "predictor": lambda p, x: p.a + p.b * x - jnp.mean(p.b * x),
}


@pytest.mark.parametrize("line", LINES)
def test_in_a_model_of_ones_own(line):
    fit = ex.mle(normal(LINES[line]), DATA)
    close(ex.predict(fit, NEW).mean, EXPECTED)
    close(ex.predict(fit, {"x": [7.0]}).mean, EXPECTED[1:])


def test_in_every_part_of_a_prediction():
    fit = ex.mle(CENTRED, DATA)
    new = ex.predict(fit, NEW | {"y": [13.0, 14.0]})
    close(new.mean, EXPECTED)
    close(new.stderr, np.sqrt(1 / 8 + np.array([1.5, 2.5]) ** 2 / 42))
    close(new.log_density, stats.norm.logpdf(np.array([13.0, 14.0]), np.array(EXPECTED)))
    close(new.interval.high, EXPECTED + 1.959964 * np.hypot(1, new.stderr))
    close(ex.predict(fit, n=3).mean, ex.predict(fit).mean[:3])
    drawn = ex.simulate(fit, data=NEW, replications=4000)
    assert set(drawn) == {"x", "y"}
    close(drawn["y"].mean(axis=0), EXPECTED, atol=0.06)
    bound = ex.cramer_rao(fit, data=NEW | {"y": [13.0, 14.0]})
    close(bound.stderr.a, np.sqrt(1 / 2 + 2**2 / 0.5))
    with pytest.raises(ex.ModelError, match="no longer holds the data"):
        ex.predict(pickle.loads(pickle.dumps(fit)), NEW, model=CENTRED)


def test_another_fit_compiles_nothing():
    close(ex.predict(ex.mle(CENTRED, DATA), NEW).mean, EXPECTED)
    with compilations() as seen:
        found = ex.predict(ex.mle(CENTRED, {"x": X + 1, "y": Y}), {"x": [7.0, 8.0]}).mean
    close(found, EXPECTED)
    assert not seen


def test_knots_at_quantiles():
    def spline(p, x):
        return p.a + p.b * jax.nn.softplus(x - jnp.quantile(x, 0.3))

    fit = ex.mle(normal(spline), DATA)
    close(ex.predict(fit, NEW).mean, ex.predict(fit).mean[5:7])


@pytest.mark.parametrize("total", [jnp.asarray, jnp.sum])
def test_scoring_with_a_bare_log_density(total):
    model = ex.Model(
        lambda p, d: total(stats.norm.logpdf(d.y, p.a + p.b * (d.x - d.x.mean()))), reals("a", "b")
    )
    found = ex.predict(ex.mle(model, DATA), NEW | {"y": EXPECTED}).log_density
    close(found.sum(), -np.log(2 * np.pi))


def test_a_series_keeps_its_own_first_value():
    def lagged(p, x):
        return p.a + p.b * (jnp.concatenate([x[:1], x[:-1]]) - x.mean())

    fit = ex.mle(normal(lagged), DATA)
    expected = fit.params.a + fit.params.b * (np.array([20, 20, 30]) - 4.5)
    close(ex.predict(fit, {"x": [20.0, 30, 40]}).mean, expected)


@pytest.mark.parametrize(
    ("mean", "message"),
    [
        (lambda p, x: p.a * jax.nn.softmax(p.b * x), "divides by a total"),
        (lambda p, x: p.a + p.b * (x - sum(x) / len(x)), "other rows"),
        (lambda p, x: p.a + p.b * stats.rankdata(x), "other rows"),
        (lambda p, x: p.a + p.b * jnp.linalg.qr(jnp.stack([x**0, x], 1))[0][:, 1], "other rows"),
        (
            lambda p, x: p.a + jax.lax.cond(p.a < 99, lambda: p.b * (x - x.mean()), lambda: x),
            "loop",
        ),
    ],
)
def test_what_cannot_be_held_is_refused(mean, message):
    fit = ex.mle(normal(mean), DATA, init={"a": 80, "b": 0.2})
    with pytest.raises(ex.ModelError, match=message):
        ex.predict(fit, NEW)


@pytest.mark.parametrize(
    "term",
    [
        "I(x - x.mean())",
        "I((x - np.median(x)) / x.std())",
        "center(x / max(x))",
        "{`x` - `x`.min()}",
    ],
)
def test_in_a_formula(term):
    fit = ex.mle(families.linear_regression(f"y ~ {term}", DATA), DATA)
    close(ex.predict(fit, NEW).mean, EXPECTED)
    assert "statistic" not in "".join(fit.names)


def test_a_statistic_of_some_rows_needs_no_column_later():
    table = DATA | {"g": list("aabbbbbb")}
    fit = ex.mle(families.linear_regression("y ~ I(x - x[g == 'a'].mean())", table), table)
    close(ex.predict(fit, NEW).mean, EXPECTED)


def test_each_part_of_a_joint_model():
    fit = ex.mle(ex.joint({"u": CENTRED, "v": CENTRED}), {"u": DATA, "v": DATA})
    new = {"u": NEW | {"y": [0, 0]}, "v": {"x": [6.0, 7, 7], "y": [0, 0, 0]}}
    close(ex.simulate(fit, data=new, replications=4000)["u"]["y"].mean(axis=0), EXPECTED, atol=0.06)


def test_a_trend_counts_the_new_rows():
    fit = ex.mle(normal(lambda p, x: p.a + p.b * jnp.arange(len(x)) + 0 * x), DATA)
    close(ex.predict(fit, NEW).mean, ex.predict(fit).mean[:2])


def test_knots_in_a_formula():
    formula = "y ~ bs(x, knots=np.quantile(x, [0.4, 0.7]), degree=1)"
    fit = ex.mle(families.linear_regression(formula, DATA), DATA)
    close(ex.predict(fit, NEW).mean, ex.predict(fit).mean[5:7])


def test_a_rank_has_no_value_for_other_rows():
    fit = ex.mle(families.linear_regression("y ~ x.rank()", DATA), DATA)
    with pytest.raises(ex.DataError, match="depends on the other rows"):
        ex.predict(fit, NEW)


@pytest.mark.slow
def test_with_a_posterior():
    new = ex.predict(ex.sample(CENTRED, DATA), NEW)
    close(new.mean, EXPECTED, atol=0.05)


@pytest.mark.slow
def test_in_the_responsibilities_of_a_mixture():
    x = np.tile(X, 4)
    data = {"x": x, "y": np.repeat([2, -1], 16) * x + np.random.default_rng(0).normal(size=32)}
    fit = ex.em(families.mixture(CENTRED.replace(independent=True), 2), data, starts=3)
    some = {name: values[:2] for name, values in data.items()}
    close(fit.responsibilities(some), fit.responsibilities()[:2])


def test_in_data_that_are_one_matrix():
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d[:, 1], p.a + p.b * (d[:, 0] - d[:, 0].mean())),
        reals("a", "b"),
    )
    found = ex.predict(ex.mle(model, np.c_[X, Y]), np.c_[NEW["x"], EXPECTED]).log_density
    close(found, -np.log(2 * np.pi) / 2)
