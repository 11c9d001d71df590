"""Small samples from models whose true parameters are known, each with its own simulator."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import stats

import estimax as ex
from estimax import families


class Case(NamedTuple):
    name: str
    model: ex.Model
    truth: dict[str, float]
    draw: Callable  # from a generator and a number of data sets to their outcomes
    x: np.ndarray | None = None

    def fits(self, count, seed=0):
        y = self.draw(np.random.default_rng(seed), count)
        if self.x is None:
            return ex.mle(self.model, y, batch=True)
        return ex.mle(self.model, {"x": self.x, "y": y}, batch="y")


def kinds(real="", positive=""):
    return {n: ex.Real() for n in real.split()} | {n: ex.Positive() for n in positive.split()}


STEPS = np.linspace(-1, 1, 8)
DOSES = 0.25 * 2.0 ** np.arange(7)


def line(rng, count):
    return 1 + 2 * STEPS + 0.5 * rng.normal(size=(count, 8))


def saturation(rng, count):
    return 3 * DOSES / (2 + DOSES) + 0.1 * rng.normal(size=(count, 7))


def gumbel(p, y):
    z = (y - p.loc) / p.scale
    return -z - jnp.exp(-z) - jnp.log(p.scale)


def inverse_gaussian(p, y):
    return jnp.log(p.shape) / 2 - p.shape * (y - p.mean) ** 2 / (2 * p.mean**2 * y)


CASES = [
    Case(
        "Line, n = 8",
        ex.Model(lambda p, d: dist.Normal(p.a + p.b * d.x, p.s), kinds("a b", "s"), observed="y"),
        {"a": 1, "b": 2, "s": 0.5},
        line,
        STEPS,
    ),
    Case(
        "Saturation curve, n = 7",
        ex.Model(
            lambda p, d: dist.Normal(p.top * d.x / (p.half + d.x), p.s),
            kinds(positive="top half s"),
            observed="y",
        ),
        {"top": 3, "half": 2, "s": 0.1},
        saturation,
        DOSES,
    ),
    Case(
        "Gumbel, n = 6",
        ex.Model(lambda p, y: dist.Gumbel(p.loc, p.scale), kinds("loc", "scale"), observed=True),
        {"loc": 1, "scale": 2},
        lambda rng, count: rng.gumbel(1, 2, (count, 6)),
    ),
    Case(
        "Gamma, n = 8",
        families.gamma(),
        {"shape": 2, "scale": 2},
        lambda rng, count: rng.gamma(2, 2, (count, 8)),
    ),
    Case(
        "Weibull, n = 8",
        families.weibull(),
        {"shape": 1.5, "scale": 3},
        lambda rng, count: 3 * rng.weibull(1.5, (count, 8)),
    ),
    Case(
        "Poisson regression, n = 8",
        ex.Model(lambda p, d: dist.Poisson(jnp.exp(p.a + p.b * d.x)), kinds("a b"), observed="y"),
        {"a": 1, "b": 0.7},
        lambda rng, count: rng.poisson(np.exp(1 + 0.7 * STEPS), (count, 8)),
        STEPS,
    ),
    Case(
        "Bare inverse Gaussian, n = 10",
        ex.Model(inverse_gaussian, kinds(positive="mean shape")),
        {"mean": 2, "shape": 5},
        lambda rng, count: rng.wald(2, 5, (count, 10)),
    ),
    Case(
        "Bare Gumbel, n = 6",
        ex.Model(gumbel, kinds("loc", "scale")),
        {"loc": 1, "scale": 2},
        lambda rng, count: rng.gumbel(1, 2, (count, 6)),
    ),
    Case(
        "Bare line, n = 8",
        ex.Model(lambda p, d: stats.norm.logpdf(d.y, p.a + p.b * d.x, p.s), kinds("a b", "s")),
        {"a": 1, "b": 2, "s": 0.5},
        line,
        STEPS,
    ),
    Case(
        "Bare saturation curve, n = 7",
        ex.Model(
            lambda p, d: -(((d.y - p.top * d.x / (p.half + d.x)) / p.s) ** 2) / 2 - jnp.log(p.s),
            kinds(positive="top half s"),
        ),
        {"top": 3, "half": 2, "s": 0.1},
        saturation,
        DOSES,
    ),
]

# These were written after the method was fixed.
HOURS = np.linspace(0.5, 8, 9)
TENS = np.linspace(0, 1, 10)


def log_logistic(p, d):
    z = p.k * (jnp.log(d.y) - p.a - p.b * d.x)
    return jnp.log(p.k / d.y) + z - 2 * jnp.logaddexp(0, z)


def shares(p, d):
    mean = 1 / (1 + jnp.exp(-p.a - p.b * d.x))
    return dist.Beta(p.precision * mean, p.precision * (1 - mean))


def drawn_shares(rng, count):
    mean = 1 / (1 + np.exp(1 - 1.5 * TENS))
    return rng.beta(12 * mean, 12 * (1 - mean), (count, 10))


CASES += [
    Case(
        "Decay to a floor, with gamma noise, n = 9 *",
        ex.Model(
            lambda p, d: dist.Gamma(p.k, p.k / (p.floor + p.top * jnp.exp(-p.rate * d.x))),
            kinds(positive="floor top rate k"),
            observed="y",
        ),
        {"floor": 1, "top": 6, "rate": 0.7, "k": 150},
        lambda rng, count: (1 + 6 * np.exp(-0.7 * HOURS)) * rng.gamma(150, 1 / 150, (count, 9)),
        HOURS,
    ),
    Case(
        "Beta regression, n = 10 *",
        ex.Model(shares, kinds("a b", "precision"), observed="y"),
        {"a": -1, "b": 1.5, "precision": 12},
        drawn_shares,
        TENS,
    ),
    Case(
        "Bare log-logistic regression, n = 10 *",
        ex.Model(log_logistic, kinds("a b", "k")),
        {"a": 1, "b": -0.5, "k": 3},
        lambda rng, count: np.exp(1 - 0.5 * TENS + rng.logistic(size=(count, 10)) / 3),
        TENS,
    ),
]
