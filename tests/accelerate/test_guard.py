"""A faulty accelerator costs time, and never the answer."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import special
from scipy import optimize
from scipy import special as sp
from support import close, compilations

import estimax as ex
from estimax.accelerate import compiler, stand_ins

Y = np.random.default_rng(0).gamma(3, size=(40, 50))


def bent(x):
    """Right in value and slope, and wrong in curvature."""
    return jax.lax.lgamma(x) + 0.05 * (x - jax.lax.stop_gradient(x)) ** 2


def broken(x):
    raise NotImplementedError


FAULTS = {
    "value": lambda x: jax.lax.lgamma(x) + 1e-3,
    "slope": lambda x: jax.lax.lgamma(x) + 0.01 * (x - jax.lax.stop_gradient(x)),
    "curvature": bent,
    "nan": lambda x: x * np.nan,
    "error": broken,
}


@pytest.fixture(autouse=True)
def accelerated(monkeypatch):
    monkeypatch.delenv("ESTIMAX_PLAIN", raising=False)


def shape_model():
    def terms(p, y):
        return (p.a - 1) * jnp.log(y) - y - special.gammaln(p.a)

    return ex.Model(terms, {"a": ex.Positive(init=2.0)}, priors={"a": dist.Exponential(1)})


def is_exact(fit, y):
    a = optimize.brentq(lambda a: sp.digamma(a) - np.log(y).mean(), 0.1, 100, xtol=1e-14)
    total = np.sum((a - 1) * np.log(y) - y - sp.gammaln(a))
    expected = a, (len(y) * sp.polygamma(1, a)) ** -0.5, total
    close([fit.params.a, fit.stderr.a, fit.log_likelihood], expected, 1e-7)
    assert fit.ok


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_one_fit(fault, monkeypatch):
    monkeypatch.setitem(stand_ins.STAND_INS, "lgamma", FAULTS[fault])
    is_exact(ex.mle(shape_model(), Y[0]), Y[0])


@pytest.mark.slow
def test_a_batch(monkeypatch):
    monkeypatch.setitem(stand_ins.STAND_INS, "lgamma", bent)
    is_exact(ex.mle(shape_model(), Y, batch=True)[7], Y[7])


def test_many_rows(monkeypatch):
    monkeypatch.setitem(stand_ins.STAND_INS, "lgamma", bent)
    y = np.tile(Y.ravel(), 60)
    is_exact(ex.mle(shape_model(), y), y)


@pytest.mark.slow
def test_under_jit(monkeypatch):
    monkeypatch.setitem(stand_ins.STAND_INS, "lgamma", bent)
    model = shape_model()
    is_exact(jax.jit(lambda y: ex.mle(model, y))(Y[0]), Y[0])


@pytest.mark.slow
def test_profiles_and_posteriors(monkeypatch):
    def skewed(x):  # right near the estimate, so that the fit itself passes
        return jax.lax.lgamma(x) + jnp.maximum(jnp.abs(x - centre) - 0.06, 0) ** 2

    def answers(model):
        return *ex.interval(ex.mle(model, Y[0]), "a"), ex.sample(model, Y[0]).mean.a

    with ex.plain():
        centre, expected = ex.mle(shape_model(), Y[0]).params.a, answers(shape_model())
    monkeypatch.setitem(stand_ins.STAND_INS, "lgamma", skewed)
    found = answers(shape_model())
    close(found[:2], expected[:2])
    close(found[2], expected[2], atol=0.02)
    assert ex.sample(shape_model(), Y[0]).sd.a > 0.2  # the fault would make it 0.13


def test_an_option_that_jax_has_dropped(monkeypatch):
    for purpose in ("once", "often"):
        monkeypatch.setitem(compiler.CPU_OPTIONS, purpose, {"xla_cpu_no_longer_there": True})
    model = shape_model()
    is_exact(ex.mle(model, Y[0]), Y[0])
    with compilations() as seen:
        is_exact(ex.mle(model, Y[1]), Y[1])
    assert not seen


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_plain_path_uses_no_stand_in(by_variable, monkeypatch):
    used, model = [], shape_model()
    monkeypatch.setitem(stand_ins.STAND_INS, "lgamma", lambda x: used.append(x) or bent(x))
    monkeypatch.setenv("ESTIMAX_PLAIN", "1" if by_variable else "0")
    with contextlib.nullcontext() if by_variable else ex.plain():
        is_exact(ex.mle(model, Y[0]), Y[0])
    assert not used


def test_a_sound_accelerator_is_believed():
    model = shape_model()
    with compilations() as seen:
        ex.mle(model, Y[0])
    assert len(seen) == 2  # the fit and its guard
