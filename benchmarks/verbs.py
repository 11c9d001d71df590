"""Every verb's first and repeat call, on a small and a large table; and memory growth."""

import gc
import warnings

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import psutil
from harness import heading, row, seconds

import estimax as ex

TRUTH = {"a": 1.0, "b": -0.5, "s": 0.7}


def build():
    return ex.Model(
        lambda p, d: dist.LogNormal(p.a + p.b * d.x, p.s),
        {"a": ex.Real(), "b": ex.Real(), "s": ex.Positive()},
        priors={"a": dist.Normal(0, 5), "b": dist.Normal(0, 5), "s": dist.HalfNormal(2)},
        observed="y",
    )


def table(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": rng.lognormal(1 - 0.5 * x, 0.7), "group": np.arange(n) // 25})


def calls(model, frame):
    arrays, kept = {name: frame[name].to_numpy() for name in ("x", "y")}, {}
    yield "mle, arrays", lambda: kept.update(fit=ex.mle(model, arrays))
    yield "mle, data frame", lambda: kept.update(null=ex.mle(model, frame))
    fit = kept["fit"]
    yield "mle, by groups of 25", lambda: [ex.mle(model, frame, by="group")]
    yield "map_estimate", lambda: [ex.map_estimate(model, frame)]
    yield "fisher_information", lambda: ex.fisher_information(model, TRUTH, frame)
    yield "cramer_rao", lambda: ex.cramer_rao(model, TRUTH, frame)
    yield "interval, all profiles", lambda: ex.interval(fit)
    yield "derive", lambda: ex.derive(fit, ratio)
    yield "robust", lambda: [ex.robust(fit)]
    yield "predict", lambda: ex.predict(fit).mean
    yield "simulate", lambda: ex.simulate(fit)
    yield "bootstrap, 200", lambda: ex.bootstrap(fit, replications=200)
    yield "laplace", lambda: kept.update(approximate=ex.laplace(model, frame))
    yield "variational", lambda: [ex.variational(model, frame)]
    yield "sample", lambda: kept.update(posterior=ex.sample(model, frame))
    yield "evidence", lambda: ex.evidence(kept["posterior"])


def ratio(p):
    return p.a / p.b


def growth(step, count):
    """Megabytes gained over `count` steps, after a fifth as many to settle."""
    sizes = []
    for steps in (count // 5, count):
        for i in range(steps):
            step(i)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes[1] - sizes[0]


def main():
    heading(
        "Each verb, log-normal regression",
        "Verb",
        "n = 100: first, s",
        "repeat, ms",
        "n = 50,000: first, s",
        "repeat, ms",
    )
    for small, large in zip(calls(build(), table(100)), calls(build(), table(50_000)), strict=True):
        times = []
        for _, call in (small, large):
            first = seconds(call)[0]
            times += [first, 1e3 * min(seconds(call)[0] for _ in range(1 if first > 3 else 3))]
        row(small[0], *times)


def memory():
    heading("Memory", "Loop", "MB gained")
    model, data = build(), table(100)
    row("10,000 fits", growth(lambda _: ex.mle(model, data), 10_000))
    row("200 new models", growth(lambda _: ex.mle(build(), data), 200))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ex.FitWarning)
    main()
    memory()
