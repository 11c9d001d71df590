"""Models and checks that several test files share. Sharing a model shares its compiled code."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import special, stats

import estimax as ex

NORMAL = ex.Model(
    lambda p, y: dist.Normal(p.mu, p.s), {"mu": ex.Real(), "s": ex.Positive()}, observed=True
)
GAMMA = ex.Model(
    lambda p, y: stats.gamma.logpdf(y, p.a, scale=p.scale),
    {"a": ex.Positive(), "scale": ex.Positive()},
)
LOG_RATE = ex.Model(lambda p, y: poisson(y, p.b), {"b": ex.Real()})
LINE = ex.Model(
    lambda p, d: dist.Normal(p.a + p.b * d.x, p.s),
    {"a": ex.Real(), "b": ex.Real(), "s": ex.Positive()},
    observed="y",
)


def poisson(y, log_rate):
    return y * log_rate - jnp.exp(log_rate) - special.gammaln(y + 1)


def bernoulli(y, logit):
    return y * jax.nn.log_sigmoid(logit) + (1 - y) * jax.nn.log_sigmoid(-logit)


def reals(*names):
    return {name: ex.Real() for name in names}


def close(found, expected, rtol=1e-6, atol=0.0):
    np.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)


def flagged(status, model, data, verb=ex.mle, **options):
    """Fit, expecting this status and exactly one warning."""
    with pytest.warns(ex.FitWarning, match=status.name) as caught:
        fit = verb(model, data, **options)
    assert len(caught) == 1
    assert fit.status == status
    return fit


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
