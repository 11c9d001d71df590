"""The building blocks, against SciPy, iminuit and closed forms."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from iminuit import Minuit, cost
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_hess3
from support import NORMAL, close

import estimax as ex
from estimax import families as fam

LOW, HIGH = 1.0, 5.0
EDGES = np.linspace(LOW, HIGH, 41)
PEAK = fam.extended(
    {
        "signal": fam.truncated(fam.normal(), LOW, HIGH),
        "background": fam.truncated(fam.exponential(), LOW, HIGH),
    }
)
PEAK_START = {"signal_loc": 3.1, "signal_scale": 0.3}


def simplex_search(function, start):
    options = {"xatol": 1e-10, "fatol": 1e-13, "maxiter": 5000}
    return optimize.minimize(lambda x: -function(*x), start, method="Nelder-Mead", options=options)


def test_marked_censoring_matches_scipy():
    rng = np.random.default_rng(0)
    time, kind = 3 * rng.weibull(1.5, 200), rng.choice(4, 200, p=[0.5, 0.1, 0.2, 0.2])
    data = {"t": time, "early": kind == 1, "alive": kind == 2, "end": time + (kind == 3)}
    model = fam.censored(fam.weibull(observed="t"), left="early", right="alive", until="end")
    fit = ex.mle(model, data)

    def total(shape, scale):
        d = stats.weibull_min(shape, 0, scale)
        logs = [d.logpdf(time), d.logcdf(time), d.logsf(time), np.log(d.sf(time) - d.sf(time + 1))]
        return np.choose(kind, logs).sum()

    peer = simplex_search(total, [1.0, 1.0])
    close([*fit.optimum.estimate, fit.log_likelihood], [*peer.x, -peer.fun])
    with pytest.raises(ex.DataError, match="cannot occur"):
        ex.mle(model, data | {"alive": 2 * data["alive"]})


@pytest.mark.slow
def test_a_tobit_model_simulates_and_recovers_its_truth():
    model = fam.censored(fam.linear_regression(["x"]), low=0)
    truth = {"intercept": 0.2, "beta": [1.0], "scale": 1.5}
    data = ex.simulate(model, truth, {"x": np.linspace(-2, 2, 2000)}, seed=0)
    fit, x, y = ex.mle(model, data), data["x"], data["y"]

    def total(a, b, s):
        d = stats.norm(a + b * x, s)
        return np.where(y == 0, d.logcdf(0), d.logpdf(y)).sum()

    close(fit.optimum.estimate, simplex_search(total, [0.1, 1, 1]).x, 1e-5)
    assert np.all(np.abs(fit.optimum.estimate - [0.2, 1, 1.5]) < 3 * fit.errors)
    a, _, s = fit.optimum.estimate
    close(ex.predict(fit, {"x": [0.0]}).mean, a * stats.norm.cdf(a / s) + s * stats.norm.pdf(a / s))


def test_truncation_is_accurate_far_into_a_tail():
    model, peer = fam.truncated(fam.normal(), 40, 41), stats.truncnorm(40, 41)
    standard, y = {"loc": 0.0, "scale": 1.0}, np.array([40.0, 40.1])
    close(model.log_likelihood(standard, y), peer.logpdf(y).sum(), 1e-10)
    assert stats.kstest(ex.simulate(model, standard, n=2000), peer.cdf).pvalue > 0.01


def test_a_hurdle_model_is_a_zero_inflated_truncated_one():
    y = np.r_[np.zeros(30), np.ones(25), np.full(20, 2), np.full(15, 4)]
    fit = ex.mle(fam.zero_inflated(fam.truncated(fam.poisson(), low=1)), y)
    rate = optimize.brentq(lambda r: r / -np.expm1(-r) - y[y > 0].mean(), 0.1, 10)
    close([fit.params.zero, fit.params.rate], [1 / 3, rate])
    drawn = ex.simulate(fit, n=20_000)
    close([np.mean(drawn == 0), drawn.mean()], [1 / 3, y.mean()], 0.03)


def test_a_continuous_family_can_have_exact_zeros():
    positive = stats.gamma(0.7, 0, 2).rvs(150, random_state=0)
    fit = ex.mle(fam.zero_inflated(fam.gamma()), np.r_[positive, np.zeros(50)])
    close(fit.optimum.estimate, [*stats.gamma.fit(positive, floc=0)[::2], 0.25])
    close(ex.predict(fit, n=1).mean, positive.sum() / 200)


def test_a_shape_is_normalised_even_with_a_root_at_its_end():
    def argus(p, x):
        return jnp.log(x) + jnp.log1p(-(x**2)) / 2 - p.chi**2 * (1 - x**2) / 2

    model = fam.normalized(argus, {"chi": ex.Positive()}, 0, 1)
    y = ex.simulate(model, {"chi": 2.0}, n=1000)
    assert stats.kstest(y, stats.argus(2.0).cdf).pvalue > 0.01
    fit = ex.mle(model, y)
    peer = simplex_search(lambda chi: stats.argus(chi).logpdf(y).sum(), [1.0])
    close([fit.params.chi, fit.log_likelihood], [*peer.x, -peer.fun])


def test_a_peak_too_narrow_for_the_panels_gives_nan_and_not_a_wrong_number():
    def at(panels):
        model = fam.normalized(
            lambda p, x: -(((x - 0.3) / p.s) ** 2) / 2, {"s": ex.Positive()}, 0, 1, panels=panels
        )
        return model.log_likelihood({"s": 5e-4}, [0.3])

    assert np.isnan(at(64))
    close(at(1024), stats.norm(0, 5e-4).logpdf(0))


def test_components_may_differ_in_support():
    rng = np.random.default_rng(0)
    y = np.r_[rng.normal(-1, 1, 200), rng.gamma(8, 1, 300)]
    model = fam.mixture({"noise": fam.normal(), "pulse": fam.gamma()})
    fit = ex.mle(model, y, init={"noise_loc": 0, "pulse_shape": 5})

    def total(w, loc, width, shape, scale):
        parts = w * stats.norm.pdf(y, loc, width), (1 - w) * stats.gamma.pdf(y, shape, 0, scale)
        return np.log(sum(parts)).sum()

    close(fit.optimum.estimate[[0, 2, 3, 4, 5]], simplex_search(total, [0.4, -1, 1, 8, 1]).x, 1e-5)
    with pytest.raises(ex.ModelError, match="all discrete or all continuous"):
        ex.mle(fam.mixture({"a": fam.normal(), "b": fam.poisson()}), y)


@pytest.fixture(scope="module")
def events():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(3, 0.2, 60), rng.exponential(2, 600)]
    return x[(x > LOW) & (x < HIGH)]


def scaled(method, x, signal, background, loc, width, scale):
    total = 0
    for size, d in ((signal, stats.norm(loc, width)), (background, stats.expon(0, scale))):
        total += size * getattr(d, method)(x) / (d.cdf(HIGH) - d.cdf(LOW))
    return total


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unbinned", "binned"])
def test_signal_and_background_match_iminuit(events, kind):
    if kind == "binned":
        model, data = fam.binned(PEAK, EDGES), np.histogram(events, EDGES)[0]
        loss = cost.ExtendedBinnedNLL(data, EDGES, lambda x, *p: scaled("cdf", x, *p))
    else:
        model, data = PEAK, events
        loss = cost.ExtendedUnbinnedNLL(data, lambda x, *p: (p[0] + p[1], scaled("pdf", x, *p)))
    fit = ex.mle(model, data, init=PEAK_START)
    peer = Minuit(loss, 50, 300, 3.1, 0.3, 2, name=fit.names)
    peer.limits = [(1, 200), (100, 600), (2, 4), (0.05, 1), (0.5, 10)]
    peer.tol, peer.strategy = 1e-4, 2
    peer.migrad().minos()
    assert np.all(np.abs(fit.optimum.estimate - peer.values) < 1e-3 * fit.errors)
    curvature = approx_hess3(fit.optimum.estimate, lambda x: loss(*x) / 2)
    close(fit.errors, np.sqrt(np.diag(np.linalg.inv(curvature))), 1e-4)
    for name in fit.names:
        minos = peer.merrors[name]
        interval = ex.interval(fit, name, level=stats.chi2(1).cdf(1), method="profile")
        close(np.subtract(interval, fit.params[name]), [minos.lower, minos.upper], 2e-3)


@pytest.mark.slow
def test_a_histogram_without_yields_is_multinomial():
    edges = np.array([-np.inf, -1, 0, 0.5, 2, np.inf])
    counts, model = np.array([14, 30, 21, 35, 0]), fam.binned(fam.normal(), edges)
    fit = ex.mle(model, counts)

    def total(loc, scale):
        return stats.multinomial(100, np.diff(stats.norm.cdf(edges, loc, scale))).logpmf(counts)

    peer = simplex_search(total, [0.1, 1.0])
    close([*fit.optimum.estimate, fit.log_likelihood], [*peer.x, -peer.fun])
    assert ex.simulate(fit).sum() == 100
    with pytest.raises(ex.DataError, match="counts in the 5 bins"):
        ex.mle(model, np.ones(9))


@pytest.mark.slow
def test_a_joint_fit_shares_only_what_is_named():
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    data = {"a": rng.normal(1, 2, 30), "b": {"x": x, "y": 3 * x + rng.normal(0, 2, 40)}}
    models = {"a": fam.normal(), "b": fam.linear_regression("y ~ x", data["b"])}
    assert list(ex.joint(models).params) == ["a_loc", "a_scale", "b_intercept", "b_beta", "b_scale"]

    fit = ex.mle(ex.joint(models, shared=["scale"]), data)
    line, squares = np.polyfit(x, data["b"]["y"], 1, full=True)[:2]
    pooled = np.sqrt((30 * data["a"].var() + squares[0]) / 70)
    close(fit.optimum.estimate, [pooled, data["a"].mean(), *line[::-1]])
    close(fit.stderr.scale, pooled / np.sqrt(140))
    assert fit.n_obs == 70
    again = ex.mle(fit.model, ex.simulate(fit))
    assert np.all(np.abs(again.optimum.estimate - fit.optimum.estimate) < 4 * fit.errors)
    assert again.params.b_intercept != fit.params.b_intercept


def test_priors_follow_their_parameters_into_a_joint_model():
    tied = NORMAL.replace(priors={"mu": lambda p: dist.Normal(0, p.s)})
    model = ex.joint({"a": tied, "b": NORMAL}, shared=["s"])
    close(model.log_prior({"s": 2.0, "a_mu": 1.0, "b_mu": 9.0}), stats.norm(0, 2).logpdf(1))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ex.joint({"a": NORMAL, "b": fam.normal()}, shared=["mu"]), "Only one"),
        (lambda: ex.joint({"a": NORMAL, "b": NORMAL}, shared=["m"]), "no parameter 'm'"),
        (
            lambda: ex.joint(
                {"a": fam.gamma(), "b": fam.generalized_extreme_value()}, shared=["shape"]
            ),
            "differently",
        ),
        (lambda: ex.mle(ex.joint({"a": NORMAL, "b": NORMAL}), {"a": [1.0]}), "each of: a, b"),
        (lambda: fam.truncated(NORMAL, 2, 1), "below high"),
        (lambda: fam.truncated(PEAK, 0, 1), "returns a distribution"),
        (lambda: fam.censored(NORMAL, right=3.0), "name columns"),
        (lambda: ex.mle(fam.censored(NORMAL, right="dead"), [1.0]), "Pass a table"),
        (lambda: fam.binned(NORMAL, [0, 2, 1]), "increasing"),
    ],
)
def test_mistakes_are_explained(build, message):
    with pytest.raises(ValueError, match=message):
        build()
