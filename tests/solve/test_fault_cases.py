"""Small inputs of the kinds on which fitters go wrong."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.scipy import special, stats
from scipy.special import expit
from support import LOG_RATE, NORMAL, bernoulli, close, flagged, poisson, reals

import estimax as ex
from estimax import Status

COUNTS = {"y": [2, 4, 3, 3, 6, 8, 7, 7], "g": [0, 0, 0, 0, 1, 1, 1, 1]}
FIVE = np.array([-1.5, -0.4, 0.3, 1.1, 2.5])


@pytest.mark.slow
def test_optimum_on_a_bound():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y, p.mu), {"mu": ex.Positive()})
    fit = flagged(Status.AT_BOUNDARY, model, [-0.9, 0.4, -0.6, 0.1, -0.5, 0.3])
    assert fit.params.mu == 0
    assert np.isnan(fit.stderr.mu)
    assert "mu" in fit.message


@pytest.mark.slow
def test_bound_where_the_formula_cancels():
    def density(p, y):
        r = 1 / p.alpha
        ways = special.gammaln(y + r) - special.gammaln(r) - special.gammaln(y + 1)
        return ways + r * jnp.log(r / (r + p.mu)) + y * jnp.log(p.mu / (r + p.mu))

    model = ex.Model(density, {"mu": ex.Positive(), "alpha": ex.Positive()})
    fit = flagged(Status.AT_BOUNDARY, model, [3, 4, 3, 5, 4, 4, 3, 4, 5, 5])
    assert fit.params.alpha == 0
    close([fit.params.mu, fit.stderr.mu], [4, 0.63245553])
    close(fit.log_likelihood, -16.998195, 5e-8)


@pytest.mark.slow
def test_quasi_separation():
    model = ex.Model(lambda p, d: bernoulli(d.y, p.b0 + p.b1 * d.x), reals("b0", "b1"))
    data = {"x": [0, 0, 0, 0, 0, 1, 1, 1], "y": [0, 0, 0, 1, 1, 1, 1, 1]}
    fit = flagged(Status.NO_FINITE_OPTIMUM, model, data)
    assert "b1" in fit.message
    assert "b0" not in fit.message
    close(fit.params.b0, -0.40546511)


@pytest.mark.slow
def test_unbounded_density():
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.t) + stats.norm.logpdf(p.t, p.mu, p.tau),
        {"t": ex.Real(shape=5), "mu": ex.Real(), "tau": ex.Positive()},
    )
    assert "tau" in flagged(Status.NO_FINITE_OPTIMUM, model, FIVE).message


def test_unbounded_density_with_the_latent_values_integrated_out():
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.mu, jnp.sqrt(1 + p.tau**2)),
        {"mu": ex.Real(), "tau": ex.Positive()},
    )
    fit = ex.mle(model, FIVE)
    close([*fit.params.values(), *fit.errors], [0.4, 0.91214034, 0.60530984, 0.63513172])


@pytest.mark.slow
def test_not_identified():
    model = ex.Model(
        lambda p, d: poisson(d.y, p.b0 + p.b1 * d.g + p.b2 * d.g), reals("b0", "b1", "b2")
    )
    fit = flagged(Status.NOT_IDENTIFIED, model, COUNTS)
    assert "b1, b2" in fit.message
    assert "b0" not in fit.message
    assert np.isnan([fit.stderr.b1, fit.stderr.b2]).all()
    close([fit.params.b0, fit.stderr.b0], [1.0986123, 0.28867513])


@pytest.mark.slow
def test_badly_scaled_but_identified():
    model = ex.Model(lambda p, d: poisson(d.y, p.b0 + p.b1 * (20000 + 10 * d.g)), reals("b0", "b1"))
    fit = ex.mle(model, COUNTS)
    close([*fit.params.values(), *fit.errors], [-1693.4971, 0.084729786, 690.30710, 0.034503278])


def test_saddle():
    def density(p, y):
        return jnp.logaddexp(stats.norm.logpdf(y, p.m1), stats.norm.logpdf(y, p.m2)) - np.log(2)

    model = ex.Model(density, reals("m1", "m2"))
    fit = ex.mle(model, [-2.6, -2, -1.4, 1.4, 2, 2.6], init={"m1": 0.5, "m2": 0.5})
    close(sorted(fit.params.values()), [-1.9960148, 1.9960148])
    close([*fit.errors, fit.log_likelihood], [0.58225259, 0.58225259, -10.384353])


@pytest.mark.slow
@pytest.mark.parametrize("start", [5, 1])
def test_support_depends_on_the_parameter(start):
    model = ex.Model(lambda p, y: dist.Uniform(0, p.theta), {"theta": ex.Positive()}, observed=True)
    fit = flagged(Status.NOT_SMOOTH, model, [0.9, 3.7, 2.2, 1.4, 3.1], init={"theta": start})
    close(fit.params.theta, 3.7, 1e-8)
    assert np.isnan(fit.stderr.theta)


@pytest.mark.parametrize("verb", [ex.mle, ex.map_estimate])
def test_the_mode_has_no_jacobian(verb):
    model = ex.Model(
        lambda p, y: dist.Binomial(10, p.p),
        {"p": ex.Interval(0, 1)},
        priors={"p": dist.Uniform()},
        observed=True,
    )
    fit = verb(model, [2])
    close([fit.params.p, fit.stderr.p], [0.2, 0.12649111])


@pytest.mark.parametrize("init", [{"mu": 40, "s": 10}, {"mu": 50, "s": 7}])
def test_errors_do_not_depend_on_the_path(init):
    fit = ex.mle(NORMAL, [48, 55, 61, 39, 52, 45], init=init)
    close([*fit.params.values(), *fit.errors], [50, 7.0710678, 2.8867513, 2.0412415], 1e-7)


@pytest.mark.parametrize(
    ("option", "error", "kind"),
    [("frequency_weights", 0.1135, "observed"), ("sampling_weights", 0.20023954, "sandwich")],
)
def test_which_weights(option, error, kind):
    model = ex.Model(lambda p, d: -d.t / p.tau - jnp.log(p.tau), {"tau": ex.Positive()})
    data = {"t": [0.5, 1.2, 0.3, 2.4, 0.9, 1.7], "w": [10, 20, 10, 5, 30, 25]}
    for weights in ("w", data["w"]):
        fit = ex.mle(model, data, **{option: weights})
        close([fit.params.tau, fit.stderr.tau], [1.135, error], 1e-7)
        assert fit.cov_kind == kind


def test_nan_at_a_trial_step():
    def density(p, d):
        e = jnp.exp(p.b[0] + p.b[1] * d.x)
        return d.y * jnp.log(e / (1 + e)) + (1 - d.y) * jnp.log(1 - e / (1 + e))

    rng = np.random.default_rng(14)
    x = rng.normal(size=1000)
    data = {"x": x, "y": rng.random(1000) < expit(0.5 + 0.5 * x)}
    model = ex.Model(density, {"b": ex.Real(shape=2)})
    for start in (0, 5):
        fit = ex.mle(model, data, init={"b": start})
        close([fit.params.b, fit.stderr.b], [[0.55975585, 0.47348768], [0.067569016, 0.071225294]])


def test_wrong_derivative_at_one_point():
    model = ex.Model(lambda p, y: dist.Bernoulli(logits=p.b).log_prob(y), reals("b"))
    fit = ex.mle(model, [0, 1, 0, 1])
    close([fit.params.b, fit.stderr.b], [0, 1], atol=1e-8)


@pytest.mark.slow
def test_infinity_from_underflow():
    y, start = [10.02, 10.05, 10.11, 10.16, 10.21, 10.03], {"m": ex.Real(init=10)}
    stable = ex.Model(lambda p, y: stats.norm.logpdf(y, p.m) - stats.norm.logsf(10, p.m), start)
    fit = ex.mle(stable, y)
    close([fit.params.m, fit.stderr.m], [-0.15322232, 4.2615205], 1e-5)

    naive = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.m) - jnp.log(1 - stats.norm.cdf(10, p.m)), start
    )
    assert np.isfinite(flagged(Status.NOT_CONVERGED, naive, y).log_likelihood)


def test_no_second_derivative():
    def density(p, d):
        event = stats.gamma.logpdf(d.t, p.shape, scale=1 / p.rate)
        return jnp.where(d.censored, jnp.log(special.gammaincc(p.shape, p.rate * d.t)), event)

    model = ex.Model(density, {"shape": ex.Positive(), "rate": ex.Positive()})
    fit = ex.mle(model, {"t": [0.8, 1.5, 2.1, 2.9, 3.6, 4, 4], "censored": [0] * 5 + [1] * 2})
    close([*fit.params.values(), *fit.errors], [2.5859402, 0.80848282, 1.5583446, 0.58680779])
    assert "finite differences" in fit.message


@pytest.mark.slow
def test_finite_value_with_a_nan_derivative():
    def density(p, d):
        u = (d.x / p.K) ** p.h
        return stats.norm.logpdf(d.y, u / (1 + u), 0.05)

    model = ex.Model(density, {"K": ex.Positive(), "h": ex.Positive()})
    fit = ex.mle(model, {"x": [0, 0.5, 1, 2, 4, 8], "y": [0.02, 0.17, 0.35, 0.52, 0.69, 0.86]})
    close([*fit.params.values(), *fit.errors], [1.8460586, 1.1486215, 0.18291850, 0.14236042])


def test_missing_values():
    y = [1.2, np.nan, 0.7, 2.1, 1.6, np.nan]
    with pytest.raises(ex.DataError, match="rows 1, 5"):
        ex.mle(NORMAL, y)
    fit = ex.mle(NORMAL, y, missing="drop")
    assert fit.n_obs == 4
    assert "Dropped 2 rows" in fit.message
    close([*fit.params.values(), *fit.errors], [1.4, 0.51478151, 0.25739075, 0.18200275])


def test_small_integer_types():
    model = ex.Model(lambda p, y: poisson(y, jnp.log(p.rate)), {"rate": ex.Positive(init=200)})
    fit = ex.mle(model, np.array([250, 255, 241, 255, 248], np.uint8))
    close([fit.params.rate, fit.stderr.rate, fit.log_likelihood], [249.8, 7.0682388, -18.668409])


def test_index_out_of_range():
    model = ex.Model(lambda p, d: stats.norm.logpdf(d.y, p.m[d.g]), {"m": ex.Real(shape=3)})
    y, g = [1, 1.2, 2, 2.2, 3, 3.2], np.array([1, 1, 2, 2, 3, 3])
    with pytest.raises(ex.DataError, match=r"index 3 .* length 3.*'g', rows 4, 5"):
        ex.mle(model, {"y": y, "g": g})
    close(ex.mle(model, {"y": y, "g": g - 1}).params.m, [1.1, 2.1, 3.1])


@pytest.mark.parametrize("reduce", [lambda terms: terms, jnp.sum])
def test_column_vector_broadcasts(reduce):
    model = ex.Model(lambda p, d: reduce(stats.norm.logpdf(d.y, p.a * d.x, 0.2)), reals("a"))
    x, y = np.arange(1, 6), np.array([2.1, 3.9, 6.2, 7.8, 10.1])
    with pytest.raises(ex.DataError, match="25 terms for 5 observations"):
        ex.mle(model, {"x": x, "y": y[:, None]})
    fit = ex.mle(model, {"x": x, "y": y})
    close([fit.params.a, fit.stderr.a], [2.0036364, 0.026967994])


def test_bad_members_of_a_batch():
    y = np.array([[2, 4, 3, 3], [0, 0, 0, 0], [6, 8, 7, 7], [2, np.nan, 3, 3]])
    with pytest.warns(ex.FitWarning, match="2 of 4.*1 NO_FINITE_OPTIMUM, 1 BAD_DATA") as caught:
        fits = ex.mle(LOG_RATE, y, batch=True)
    assert len(caught) == 1
    assert list(fits.status) == [Status.OK, Status.NO_FINITE_OPTIMUM, Status.OK, Status.BAD_DATA]
    close(fits.params.b[::2], [1.0986123, 1.9459101])
    close(fits.stderr.b, [0.28867513, np.nan, 0.18898224, np.nan])


def test_zero_times_log_zero():
    def density(p, d):
        q = special.expit(p.a + p.b * d.x)
        return d.y * jnp.log(q) + (1 - d.y) * jnp.log(1 - q)

    rng = np.random.default_rng(1)
    x = rng.lognormal(0, 1.6, 300)
    data = {"x": x, "y": 1.0 * (rng.random(300) < expit(1.5 * x - 1))}
    expected = sm.Logit(data["y"], sm.add_constant(x)).fit(disp=0)
    fit = ex.mle(ex.Model(density, reals("a", "b")), data)
    close([*fit.params.values(), *fit.errors], [*expected.params, *expected.bse])


@pytest.mark.slow
def test_a_component_that_never_reached_the_data():
    def density(p, y):
        return jnp.log(p.w * stats.norm.pdf(y, p.a, p.s) + (1 - p.w) * stats.norm.pdf(y, p.b, p.s))

    rng = np.random.default_rng(3)
    y = np.r_[rng.normal(160, 3, 60), rng.normal(190, 3, 40)]
    fit = ex.mle(
        ex.Model(density, {"w": ex.Interval(0, 1), **reals("a", "b"), "s": ex.Positive()}), y
    )
    close(sorted([fit.params.a, fit.params.b]), [y[:60].mean(), y[60:].mean()])


def test_tied_ordered_values():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y, p.m), {"m": ex.Ordered(4)})
    fit = flagged(Status.AT_BOUNDARY, model, [1, 3, 2, 5])
    close([fit.params.m, fit.stderr.m], [[1, 2.5, 2.5, 5], [1, np.nan, np.nan, 1]])
    assert "of m[1], m[2]," in fit.message
