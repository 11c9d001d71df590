"""The caller's JAX settings hold for the caller's code, and do not trip ours."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import close, reals

import estimax as ex

YS = np.random.default_rng(0).normal(3, 2, (5000, 30))


def normal():
    kinds = {"mu": ex.Real(), "s": ex.Positive()}
    return ex.Model(lambda p, y: dist.Normal(p.mu, p.s), kinds, observed=True)


@pytest.mark.slow
def test_strict_settings_do_not_trip_our_code():
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.numpy_rank_promotion("raise"))
        stack.enter_context(jax.numpy_dtype_promotion("strict"))
        stack.enter_context(jax.default_prng_impl("rbg"))
        stack.enter_context(jax.debug_nans(True))
        model, y = normal(), YS[0]
        fit = ex.mle(model, y)
        close(fit.optimum.estimate, [y.mean(), y.std()])
        close(ex.mle(model, YS, batch=True).params.mu, YS.mean(axis=1))
        close(ex.sample(model, y).mean.mu, y.mean(), atol=0.05)
        close(ex.cramer_rao(fit).stderr.mu, y.std() / np.sqrt(30))
        close(np.mean(ex.interval(fit, "mu")), y.mean())
        close(ex.robust(fit).stderr.mu, y.std(ddof=1) / np.sqrt(30))
        close(ex.predict(fit, n=2).mean, y.mean())
        close(ex.simulate(ex.families.poisson(), {"rate": 4.0}, n=10_000).mean(), 4, 0.03)
        close(jax.jit(jax.grad(lambda y: ex.mle(model, y).params.mu))(y), 1 / 30)


def test_they_hold_for_the_log_density_whatever_came_before():
    model = ex.Model(lambda p, y: -((y - p.m) ** 2), {"m": ex.Real(shape=2)})
    assert ex.mle(model, YS[:4, :2]).ok
    with jax.numpy_rank_promotion("raise"), pytest.raises(ValueError, match="rank_promotion"):
        ex.mle(model, YS[:4, :2])


def test_debug_nans_stops_at_the_callers_own_nan():
    model = ex.Model(lambda p, y: jnp.log(y - 10) - p.m**2, reals("m"))
    with jax.debug_nans(True), pytest.raises(FloatingPointError, match="log"):
        ex.mle(model, [1.0, 2.0])


@pytest.mark.parametrize(
    ("context", "value"),
    [(jax.default_matmul_precision, "float32"), (jax.make_user_context("off"), "on")],
)
def test_workers_see_the_callers_contexts(context, value):
    seen = set()

    def terms(p, y):
        seen.add(context.value)
        return -((y - p.m) ** 2)

    with context(value):
        close(ex.mle(ex.Model(terms, reals("m")), YS, batch=True).params.m, YS.mean(axis=1))
    assert seen == {value}


def test_workers_keep_to_the_callers_device():
    code = """
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 3)
import estimax as ex
seen = set()
def terms(p, y):
    seen.add(jax.default_device.value)
    return -((y - p.m) ** 2)
with jax.default_device(jax.devices("cpu")[1]):
    assert ex.mle(ex.Model(terms, {"m": ex.Real()}), np.ones((9000, 5)), batch=True).ok.all()
assert seen == {jax.devices("cpu")[1]}, seen
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)
