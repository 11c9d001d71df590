"""Starts, fixed values, methods, and fits inside JAX transformations."""

import gc
import pickle
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax
import pytest
from jax.scipy import stats
from support import LOG_RATE, NORMAL, close, compilations, flagged

import estimax as ex
from estimax import Status

Y = np.random.default_rng(0).normal(3, 2, 40)
MIXTURE = ex.Model(
    lambda p, y: jax.nn.logsumexp(stats.norm.logpdf(y[:, None], p.mu, p.s) + jnp.log(p.w), axis=1),
    {"mu": ex.Real(init=[0, 1]), "s": ex.Positive(shape=2), "w": ex.Simplex(2)},
)


def linear(size):
    return ex.Model(lambda p, d: stats.norm.logpdf(d.y, d.X @ p.b), {"b": ex.Real(shape=size)})


def test_fixed_by_label():
    design = np.random.default_rng(1).normal(size=(40, 3))
    fit = ex.mle(linear(3), {"X": design, "y": Y}, fixed={"b[1]": 0.5}, init={"b[0]": 9})
    free = design[:, ::2]
    close(fit.params.b[::2], np.linalg.lstsq(free, Y - 0.5 * design[:, 1])[0], 1e-8)
    close(fit.cov[::2, ::2], np.linalg.inv(free.T @ free), 1e-8)
    assert fit.params.b[1] == 0.5
    assert not fit.cov[1].any()
    assert fit.names == ["b[0]", "b[1]", "b[2]"]
    close(fit.aic, 4 - 2 * fit.log_likelihood)


def test_everything_fixed():
    at = {"mu": 1.0, "s": 2.0}
    close(ex.mle(NORMAL, Y, fixed=at).log_likelihood, NORMAL.log_likelihood(at, Y))


@pytest.mark.slow
def test_a_spike_never_wins():
    rng = np.random.default_rng(2)
    y = np.r_[rng.normal(-3, 1, 30), rng.normal(3, 1, 30), 0.0]
    spike = {"mu": [1, 0], "s": [3, 1e-30]}
    collapsed = flagged(Status.NO_FINITE_OPTIMUM, MIXTURE, y, init=spike)
    assert "s[1]" in collapsed.message
    for starts in (30, [spike, {"mu": [-1, 1]}]):
        fit = ex.mle(MIXTURE, y, init=spike if starts == 30 else None, starts=starts)
        assert fit.log_likelihood < MIXTURE.log_likelihood(spike | {"w": [0.98, 0.02]}, y)
        close(np.sort(fit.params.mu), [y[:30].mean(), y[30:60].mean()], atol=0.15)
        close(fit.modes[0].log_likelihood, fit.log_likelihood, 1e-9)


def test_modes_are_listed():
    model = ex.Model(lambda p, y: stats.cauchy.logpdf(y, p.m, 0.1), {"m": ex.Real(init=-10)})
    y = [-10, 0, 0.05, 10]
    assert ex.mle(model, y).params.m < -9
    fit = ex.mle(model, y, starts=40)
    close(sorted(mode.params.m for mode in fit.modes), [-10, 0.025, 10], atol=0.01)
    assert fit.params.m == fit.modes[0].params.m
    close(ex.mle(model, np.array([y, y]), batch=True, starts=10).params.m, fit.params.m)


def test_many_parameters_use_lbfgs_and_defer_the_covariance():
    rng = np.random.default_rng(3)
    design, y = rng.normal(size=(600, 250)) * 10.0 ** rng.integers(-3, 4, 250), rng.normal(size=600)
    fit = ex.mle(linear(250), {"X": design, "y": y})
    assert "when you ask" in str(fit)
    errors = np.linalg.norm(np.linalg.pinv(design), axis=1)
    close((fit.params.b - np.linalg.lstsq(design, y)[0]) / errors, 0, atol=1e-3)
    close(fit.stderr.b, errors)


def test_many_parameters_get_a_verdict():
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.effect + p.level),
        {"effect": ex.Real(shape=1500), "level": ex.Real()},
    )
    flagged(Status.NOT_IDENTIFIED, model, np.random.default_rng(4).normal(size=1500))
    rates = ex.Model(lambda p, y: y * p.b - jnp.exp(p.b), {"b": ex.Real(shape=1500)})
    counts = np.where(np.arange(1500) == 7, 0, 3 + np.arange(1500) % 5)
    assert "b[7]" in flagged(Status.NO_FINITE_OPTIMUM, rates, counts).message


def test_a_dense_hessian_that_cannot_fit_is_refused():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y, p.m), {"m": ex.Real(shape=200_000)})
    y = np.linspace(0, 1, 200_000)
    with pytest.raises(ex.ModelError, match=r"320 GB.*L-BFGS"):
        ex.mle(model, y, method="newton")
    fit = ex.mle(model, y)
    close(fit.params.m, y, atol=1e-6)
    with pytest.raises(ex.ModelError, match="320 GB"):
        _ = fit.cov


@pytest.mark.parametrize(
    "options",
    [
        {"method": "lbfgs"},
        {"method": optax.adam(0.05)},
        {"method": optax.sgd(0.05), "batch_size": 8},
    ],
)
def test_other_methods(options):
    fit = ex.mle(NORMAL, Y, **options)
    close(
        [fit.params.mu, fit.params.s, fit.stderr.mu],
        [Y.mean(), Y.std(), Y.std() / np.sqrt(40)],
        1e-5,
    )


def test_random_bound_is_maximised_by_the_optimiser_alone():
    model = ex.Model(
        lambda p, y, key: -((y + jax.random.normal(key, y.shape) - p.m) ** 2), {"m": ex.Real()}
    )
    method = optax.adam(optax.cosine_decay_schedule(0.1, 2000))
    fit = flagged(Status.NOT_CONVERGED, model, Y, method=method, steps=2000, batch_size=20)
    close(fit.params.m, Y.mean(), atol=0.08)


@pytest.mark.slow
def test_jit_vmap_and_grad():
    counts = np.array([[2.0, 4, 3, 3], [0, 0, 0, 0], [2, np.nan, 3, 3]])
    fits = jax.jit(jax.vmap(lambda y: ex.mle(LOG_RATE, y)))(counts)
    assert list(fits.status) == [Status.OK, Status.NO_FINITE_OPTIMUM, Status.BAD_DATA]
    close([fits.params.b[0], fits.stderr.b[0]], [np.log(3), 12**-0.5], 1e-8)

    def answers(y):
        fit = ex.mle(LOG_RATE, y)
        return jnp.array([fit.params.b, fit.stderr.b])

    slopes = jax.jit(jax.vmap(jax.jacrev(answers)))(counts[:2])
    close(slopes[0], np.outer([1 / 12, -0.5 * 12**-1.5], np.ones(4)), 1e-7)
    assert np.isnan(slopes[1]).all()


def test_grad_reaches_what_the_model_closes_over():
    def shrunk(width):
        model = ex.Model(
            lambda p, y: stats.norm.logpdf(y, p.m),
            {"m": ex.Real()},
            priors={"m": dist.Normal(0, width)},
        )
        return ex.map_estimate(model, Y).params.m

    close(jax.grad(shrunk)(0.5), jax.grad(lambda width: Y.sum() / (40 + width**-2))(0.5), 1e-8)


def test_host_options_raise_when_traced():
    with pytest.raises(ex.ModelError, match="outside jit"):
        jax.jit(lambda y: ex.mle(NORMAL, y, missing="drop"))(Y)


def test_new_data_compile_nothing_and_code_goes_with_its_model():
    model = NORMAL.replace()
    ex.mle(model, Y)
    with compilations() as seen:
        ex.mle(model, list(Y + 1), init={"mu": 2})
        ex.mle(model, (10 * Y).astype(np.int16))
    assert not seen
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_a_pickle_holds_the_numbers():
    fit = ex.mle(NORMAL, Y)
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)
