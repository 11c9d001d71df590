"""Any function that JAX can differentiate once fits and samples."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from jax.scipy import stats
from scipy import optimize
from support import close, reals

import estimax as ex

T = np.linspace(0, 4, 12)
DECAY = {"t": T, "y": np.random.default_rng(0).normal(5 * np.exp(-0.8 * T), 0.1)}
DIFFERENCED = "finite differences of the gradient"


@jax.custom_vjp
def backwards(x):
    return jnp.exp(x)


backwards.defvjp(lambda x: (backwards(x),) * 2, lambda value, g: (g * value,))


def on_host(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


called_back = jax.custom_jvp(on_host)
called_back.defjvp(lambda x, dx: (on_host(x[0]), on_host(x[0]) * dx[0]))


def by_closure(p, d):
    @jax.custom_vjp
    def curve(rate):
        return jnp.exp(-rate * d.t)

    def forward(rate):  # JAX could differentiate this again, and would get zero
        value = jax.lax.stop_gradient(jnp.exp(-rate * d.t))
        return value, value

    curve.defvjp(forward, lambda value, g: (-jnp.sum(g * value * d.t),))
    return p.height * curve(p.rate)


def by_diffrax(p, d):
    term, save = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.SaveAt(ts=d.t)
    control = diffrax.PIDController(rtol=1e-9, atol=1e-9)
    return diffrax.diffeqsolve(
        term,
        diffrax.Tsit5(),
        0.0,
        4.0,
        0.1,
        p.height,
        p.rate,
        saveat=save,
        stepsize_controller=control,
    ).ys


CURVES = {
    "custom_vjp": lambda p, d: p.height * backwards(-p.rate * d.t),
    "closure": by_closure,
    "callback": lambda p, d: p.height * called_back(-p.rate * d.t),
    "odeint": lambda p, d: odeint(lambda y, t, rate: -rate * y, p.height, d.t, p.rate),
    "diffrax": by_diffrax,
}
MODELS = {
    name: ex.Model(
        lambda p, d, curve=curve: dist.Normal(curve(p, d), 0.1),
        {"height": ex.Real(init=4.0), "rate": ex.Positive()},
        observed="y",
    )
    for name, curve in CURVES.items()
}


def exact_decay(y=DECAY["y"]):
    """The estimate by SciPy, and its covariance from the Hessian in closed form."""
    (h, r), _ = optimize.curve_fit(lambda t, h, r: h * np.exp(-r * t), T, y, xtol=1e-14, ftol=1e-14)
    e = np.exp(-r * T)
    slopes, miss = np.array([e, -h * T * e]), y - h * e
    bend = np.array([[0 * e, -T * e], [-T * e, h * T**2 * e]]) @ miss
    return [h, r], 0.01 * np.linalg.inv(slopes @ slopes.T - bend)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_function_with_only_a_first_derivative_fits(name):
    fit, (estimate, cov) = ex.mle(MODELS[name], DECAY), exact_decay()
    close(fit.optimum.estimate, estimate, 1e-6)
    close(fit.cov, cov, 1e-4)
    assert DIFFERENCED in fit.message


@pytest.mark.slow
@pytest.mark.parametrize("name", ["custom_vjp", "odeint"])
def test_it_samples(name):
    # The likelihood levels off as the rate grows, so that needs a proper prior.
    model = MODELS[name].replace(priors={"rate": dist.HalfNormal(1000)})
    posterior, (estimate, cov) = ex.sample(model, DECAY, draws=400), exact_decay()
    errors = np.sqrt(np.diag(cov))
    close((np.array([*posterior.mean.values()]) - estimate) / errors, 0, atol=0.2)
    close([*posterior.sd.values()], errors, 0.15)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["custom_vjp", "callback"])
def test_it_fits_in_a_batch_and_in_single_precision(name):
    ys = np.stack([DECAY["y"], 2 * DECAY["y"]])
    fits = ex.mle(MODELS[name], {"t": T, "y": ys}, batch="y")
    close(fits.optimum.estimate, [exact_decay(y)[0] for y in ys])
    close(ex.mle(MODELS[name], DECAY, dtype="float32").optimum.estimate, exact_decay()[0], 1e-5)


@pytest.mark.slow
def test_the_verbs_after_a_fit_agree_with_the_ordinary_function():
    ordinary = MODELS["custom_vjp"].replace(
        log_density=lambda p, d: dist.Normal(p.height * jnp.exp(-p.rate * d.t), 0.1)
    )

    def answers(model):
        fit = ex.mle(model, DECAY)
        return (
            ex.interval(fit, "rate"),
            ex.robust(fit).cov,
            ex.fisher_information(fit).matrix,
            ex.fisher_information(fit, kind="observed").matrix,
            ex.predict(fit, {"t": [0.5, 9.0]}).stderr,
            ex.derive(fit, lambda p: backwards(p.rate)).stderr,
        )

    for found, expected in zip(answers(MODELS["custom_vjp"]), answers(ordinary), strict=True):
        close(found, expected, 1e-4)


@pytest.mark.parametrize("unit", [1e-9, 1e9])
def test_differences_do_not_depend_on_units(unit):
    model = ex.Model(lambda p, y: y * p.b / unit - backwards(p.b / unit), reals("b"))
    fit = ex.mle(model, [2.0, 5, 3])
    close([fit.params.b, fit.stderr.b], unit * np.array([np.log(10 / 3), 10**-0.5]), 1e-5)


def anomaly(mean, eccentricity):
    """Kepler's equation, by Newton's method."""

    def miss(E):
        return E - eccentricity * jnp.sin(E) - mean

    def step(now):
        return now[0] - miss(now[0]) / (1 - eccentricity * jnp.cos(now[0])), miss(now[0])

    return jax.lax.while_loop(lambda now: jnp.max(abs(now[1])) > 1e-12, step, (mean, 1 + 0 * mean))[
        0
    ]


@pytest.mark.slow
def test_a_while_loop_fits_and_samples():
    def solved(t, e, phase):
        return optimize.newton(lambda E: E - e * np.sin(E) - t - phase, t + phase, tol=1e-13)

    data = {"t": T, "y": np.random.default_rng(0).normal(solved(T, 0.3, 0.2), 0.02)}
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, anomaly(d.t + p.v[1], p.v[0]), 0.02),
        {"v": ex.Interval(-0.9, 0.9, shape=2)},
    )
    peer, cov = optimize.curve_fit(solved, T, data["y"], [0.1, 0.1], [0.02] * 12, True, ftol=1e-14)
    fit, posterior = ex.mle(model, data), ex.sample(model, data)
    close(fit.params.v, peer)
    close(fit.stderr.v, np.sqrt(np.diag(cov)), 0.02)  # the peer leaves out the residuals' part
    assert DIFFERENCED not in fit.message
    close(posterior.mean.v, peer, 0, 0.15 * fit.stderr.v.min())
    close(posterior.sd.v, fit.stderr.v, 0.08)


def test_constant_keys():
    keys = jax.random.split(jax.random.key(0), 3)
    model = ex.Model(lambda p, y: -((y - p.m - jax.random.normal(keys[0], (4,))) ** 2), reals("m"))
    close(ex.mle(model, np.arange(4.0)).params.m, 1.5 - jax.random.normal(keys[0], (4,)).mean())


def test_a_function_with_no_derivative_is_refused_by_name():
    model = ex.Model(lambda p, y: y * p.b - on_host(p.b), reals("b"))
    with pytest.raises(ex.ModelError, match="custom_jvp"):
        ex.mle(model, [1.0, 2.0])
    close(ex.mle(model, [1.0, 2.0], fixed={"b": 0}).log_likelihood, -2)


@pytest.mark.filterwarnings("ignore::estimax.FitWarning")
def test_a_differenced_kink_is_not_taken_for_a_peak():
    size = jax.custom_vjp(jnp.abs)
    size.defvjp(lambda x: (jnp.abs(x), jnp.sign(x)), lambda sign, g: (sign * g,))
    model = ex.Model(lambda p, y: -size(y - p.m), reals("m"))
    for seed in range(20, 32):
        assert not ex.mle(model, np.random.default_rng(seed).normal(size=2001)).ok


def test_the_slope_of_a_function_that_is_zero_at_the_estimate():
    fit = ex.mle(ex.Model(lambda p, y: dist.Normal(p.m, 1), reals("m"), observed=True), [0.3, 1.2])
    here = float(fit.params.m)
    close(ex.derive(fit, lambda p: backwards(p.m) - np.exp(here)).stderr, np.exp(here) / np.sqrt(2))
