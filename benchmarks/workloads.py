"""Batch workloads. Every fitter gets the same log-density, start and data."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import special, stats
from scipy.special import expit

import estimax as ex

ROW, COLUMN = (axis.ravel() * 1.0 for axis in np.mgrid[:7, :7])


class Workload(NamedTuple):
    name: str
    model: ex.Model
    simulate: Callable  # (rng, count) -> data with a leading axis, or a list if ragged
    cost: Callable | None  # minus the log-likelihood as a loop, for Numba
    count: int = 16_384


def spot_mean(p, exp=jnp.exp):
    squared = (COLUMN - p["x"]) ** 2 + (ROW - p["y"]) ** 2
    return p["height"] * exp(-squared / (2 * p["width"] ** 2)) + p["background"]


def spot(p, counts):
    mean = spot_mean(p)
    return counts * jnp.log(mean) - mean - special.gammaln(counts + 1)


def spot_data(rng, count):
    ranges = {
        "height": (50, 150),
        "x": (2.5, 3.5),
        "y": (2.5, 3.5),
        "width": (1, 1.4),
        "background": (5, 15),
    }
    truth = {name: rng.uniform(*ends, (count, 1)) for name, ends in ranges.items()}
    return rng.poisson(spot_mean(truth, np.exp)) * 1.0


def spot_cost(v, counts):
    total = 0.0
    for i in range(49):
        squared = (COLUMN[i] - v[1]) ** 2 + (ROW[i] - v[2]) ** 2
        mean = v[0] * math.exp(-squared / (2 * v[3] ** 2)) + v[4]
        total += mean - counts[i] * math.log(mean)
    return total


def gamma(p, y):
    return (p.a - 1) * jnp.log(y) - y / p.scale - special.gammaln(p.a) - p.a * jnp.log(p.scale)


def gamma_cost(v, y):
    total = len(y) * (math.lgamma(v[0]) + v[0] * math.log(v[1]))
    for value in y:
        total += value / v[1] - (v[0] - 1) * math.log(value)
    return total


def student_cost(v, y):
    constant = (
        math.lgamma(v[0] / 2) - math.lgamma((v[0] + 1) / 2) + math.log(v[2] * math.sqrt(v[0]))
    )
    total = len(y) * constant
    for value in y:
        total += (v[0] + 1) / 2 * math.log1p(((value - v[1]) / v[2]) ** 2 / v[0])
    return total


def logistic(p, d):
    eta = d["X"] @ p.beta
    return d["y"] * eta - jnp.logaddexp(0, eta)


def logistic_data(rng, count, n=500, size=8):
    design = rng.normal(size=(count, n, size))
    return {
        "X": design,
        "y": 1.0 * (rng.random((count, n)) < expit(design @ np.linspace(-1, 1, size))),
    }


def local_level(p, y):
    """A Kalman filter for a random walk seen through noise."""

    def update(state, value):
        level, variance = state[0], state[1] + p.walk**2
        total = variance + p.noise**2
        error = value - level
        term = -0.5 * (jnp.log(2 * np.pi * total) + error**2 / total)
        return (level + variance / total * error, variance * p.noise**2 / total), term

    return jax.lax.scan(update, (y[0], p.noise**2), y[1:])[1]


def local_level_cost(v, y):
    level, variance, cost = y[0], v[1] ** 2, 0.0
    for value in y[1:]:
        variance += v[0] ** 2
        total, error = variance + v[1] ** 2, value - level
        cost += 0.5 * (math.log(total) + error**2 / total)
        level, variance = level + variance / total * error, variance * v[1] ** 2 / total
    return cost


def weibull(p, y):
    z = p.k * (jnp.log(y) - jnp.log(p.scale))
    return jnp.log(p.k) - jnp.log(y) + z - jnp.exp(z)


def weibull_cost(v, y):
    total, log_scale = -len(y) * math.log(v[0]), math.log(v[1])
    for value in y:
        z = v[0] * (math.log(value) - log_scale)
        total += math.exp(z) - z
    return total


def positives(*names):
    return {name: ex.Positive(init=1.0) for name in names}


SPOT = Workload(
    "7×7 spot, 5 parameters",
    ex.Model(
        spot,
        {
            "height": ex.Positive(init=80),
            "x": ex.Real(init=3),
            "y": ex.Real(init=3),
            "width": ex.Positive(init=1.3),
            "background": ex.Positive(init=8),
        },
    ),
    spot_data,
    spot_cost,
)
GAMMA = Workload(
    "Gamma, n = 200",
    ex.Model(gamma, positives("a", "scale")),
    lambda rng, count: rng.gamma(3, 2, (count, 200)),
    gamma_cost,
)
STUDENT = Workload(
    "Student t, n = 200",
    ex.Model(
        lambda p, y: stats.t.logpdf(y, p.df, p.loc, p.scale),
        {"df": ex.Positive(init=5), "loc": ex.Real(init=0), "scale": ex.Positive(init=1)},
    ),
    lambda rng, count: 1 + 2 * rng.standard_t(4, (count, 200)),
    student_cost,
)
LOGISTIC = Workload(
    "Logistic, 500 × 8",
    ex.Model(logistic, {"beta": ex.Real(init=np.zeros(8))}),
    logistic_data,
    None,
    4096,
)
KALMAN = Workload(
    "Kalman filter (`lax.scan`), n = 200",
    ex.Model(local_level, positives("walk", "noise")),
    lambda rng, count: (
        np.cumsum(rng.normal(0, 0.7, (count, 200)), 1) + rng.normal(0, 2, (count, 200))
    ),
    local_level_cost,
)
RAGGED = Workload(
    "Weibull, ragged, n = 20 to 500",
    ex.Model(weibull, positives("k", "scale")),
    lambda rng, count: [
        3 * rng.weibull(1.5, n)
        for n in np.geomspace(20, 500, count).astype(int)[rng.permutation(count)]
    ],
    weibull_cost,
)
WORKLOADS = [SPOT, GAMMA, STUDENT, LOGISTIC, KALMAN, RAGGED]
