"""Batch workloads that were written after the tuning, and have had no part in it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats
from workloads import Workload

import estimax as ex

DOSE = np.repeat(np.linspace(-3, 3, 12), 3)
EXPOSURE = np.linspace(-1, 1, 150)


def response(p, exp=jnp.exp):
    return p["bottom"] + p["rise"] / (1 + exp(p["slope"] * (p["middle"] - DOSE)))


def response_data(rng, count):
    ranges = {"bottom": (0, 1), "rise": (4, 6), "slope": (1.2, 2), "middle": (-0.7, 0.7)}
    truth = {name: rng.uniform(*ends, (count, 1)) for name, ends in ranges.items()}
    return rng.normal(response(truth, np.exp), 0.3)


def inflated(p, y):
    log_rate = p.a + p.b * EXPOSURE
    counted = (
        jax.nn.log_sigmoid(-p.zero) + y * log_rate - jnp.exp(log_rate) - special.gammaln(y + 1)
    )
    return jnp.where(y == 0, jnp.logaddexp(jax.nn.log_sigmoid(p.zero), counted), counted)


def inflated_data(rng, count):
    shape = count, len(EXPOSURE)
    return rng.poisson(np.exp(1.2 + 0.5 * EXPOSURE), shape) * (rng.random(shape) > 0.3) * 1.0


def moving_average(p, y):
    """An MA(1) series, given that the shock before it was zero."""

    def step(shock, value):
        shock = value - p.mean - p.theta * shock
        return shock, shock

    return stats.norm.logpdf(jax.lax.scan(step, 0.0, y)[1], 0, p.scale)


def moving_average_data(rng, count):
    shocks = rng.normal(0, 1.5, (count, 121))
    return 0.5 + shocks[:, 1:] + 0.4 * shocks[:, :-1]


def kinds(positive, **starts):
    return {n: (ex.Positive if n in positive else ex.Real)(init=v) for n, v in starts.items()}


UNTUNED = [
    Workload(
        "Dose response, n = 36, 5 parameters",
        ex.Model(
            lambda p, y: stats.norm.logpdf(y, response(p), p.noise),
            kinds(["rise", "slope", "noise"], bottom=0, rise=4, slope=1, middle=0, noise=1),
        ),
        response_data,
        None,
    ),
    Workload(
        "Zero-inflated Poisson, n = 150",
        ex.Model(inflated, kinds([], a=1, b=0, zero=0)),
        inflated_data,
        None,
    ),
    Workload(
        "MA(1) by `lax.scan`, n = 120",
        ex.Model(moving_average, kinds(["scale"], mean=0, theta=0, scale=1)),
        moving_average_data,
        None,
    ),
]
