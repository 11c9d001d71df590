"""Every verb's first and repeat call, on a small and a large table; and memory growth.

Run `python benchmarks/verbs.py`, or name some parts: verbs, memory.
"""

import gc
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import psutil
import statsmodels.api as sm
from harness import heading, row, seconds
from numpyro import infer
from scipy import stats

import estimax as ex

SIZES = (100, 20_000)
TRUTH = {"a": 1.0, "b": -0.5}
WIDE = dist.Normal(0, 5)
GRID = {"a": np.linspace(0.5, 1.5, 30), "b": np.linspace(-1, 0, 30)}


def build():
    return ex.Model(
        lambda p, d: dist.Poisson(jnp.exp(p.a + p.b * d.x)),
        {"a": ex.Real(), "b": ex.Real()},
        priors={"a": WIDE, "b": WIDE},
        observed="y",
    )


def table(n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": rng.poisson(np.exp(1 - x / 2)), "group": np.arange(n) // 25})


def in_numpyro(x, y):
    a, b = numpyro.sample("a", WIDE), numpyro.sample("b", WIDE)
    numpyro.sample("y", dist.Poisson(jnp.exp(a + b * x)), obs=y)


def calls(model, frame):
    """The name of each verb, its call, and a peer's if there is one."""
    x, y, key = frame.x.to_numpy(), frame.y.to_numpy(), jax.random.key(0)
    wide, rng, kept = sm.add_constant(x), np.random.default_rng(0), {}
    group = frame.group.to_numpy()

    def poisson(rows=slice(None), **options):
        return sm.Poisson(y[rows], wide[rows]).fit(disp=False, **options)

    def svi(kind):
        guide = kind(in_numpyro)
        fitter = infer.SVI(in_numpyro, guide, numpyro.optim.Adam(0.02), infer.Trace_ELBO())
        params = fitter.run(key, 2000, x, y, progress_bar=False).params
        return guide.sample_posterior(key, params, sample_shape=(4000,))

    def nuts():
        mcmc = infer.MCMC(
            infer.NUTS(in_numpyro),
            num_warmup=1000,
            num_samples=1000,
            num_chains=4,
            progress_bar=False,
        )
        mcmc.run(key, x, y)
        return mcmc.get_samples()

    def keep(name, result):
        kept[name] = result

    yield "mle, arrays", lambda: keep("fit", ex.mle(model, {"x": x, "y": y})), poisson
    yield (
        "mle, data frame",
        lambda: ex.mle(model, frame),
        lambda: sm.Poisson(frame.y, sm.add_constant(frame[["x"]])).fit(disp=False),
    )
    fit, peer = kept["fit"], poisson()
    yield (
        "mle, by groups of 25",
        lambda: ex.mle(model, {"x": x, "y": y, "group": group}, by="group"),
        lambda: [poisson(slice(i, i + 25)) for i in range(0, len(y), 25)],
    )
    yield "map_estimate", lambda: ex.map_estimate(model, frame), None
    yield "fisher_information", lambda: ex.fisher_information(model, TRUTH, frame), None
    yield "cramer_rao", lambda: ex.cramer_rao(model, TRUTH, frame), None
    yield "kl_divergence", lambda: ex.kl_divergence(fit, (model, TRUTH)), None
    yield "moments", lambda: ex.moments(x), lambda: stats.describe(x)
    yield "interval, all profiles", lambda: ex.interval(fit, method="profile"), None
    yield "profile", lambda: ex.profile(fit, "b"), None
    yield "contour", lambda: ex.contour(fit, ["a", "b"]), None
    yield "derive", lambda: ex.derive(fit, lambda p: p.a / p.b), None
    yield "robust", lambda: ex.robust(fit), lambda: poisson(cov_type="HC0")
    yield (
        "predict",
        lambda: ex.predict(fit).mean_interval,
        lambda: peer.get_prediction().conf_int(),
    )
    yield "simulate", lambda: ex.simulate(fit), lambda: peer.get_distribution().rvs()
    yield (
        "bootstrap, 200",
        lambda: ex.bootstrap(fit, replications=200),
        lambda: [poisson(rng.integers(len(y), size=len(y))) for _ in range(200)],
    )
    yield (
        "study, 200",
        lambda: ex.study(model, TRUTH, data=frame, replications=200),
        lambda: [sm.Poisson(rng.poisson(np.exp(1 - x / 2)), wide).fit(disp=0) for _ in range(200)],
    )
    yield (
        "lr_test",
        lambda: ex.lr_test(fit, {"b": 0}),
        lambda: stats.chi2.sf(2 * (peer.llf - sm.Poisson(y, wide[:, :1]).fit(disp=False).llf), 1),
    )
    yield "wald_test", lambda: ex.wald_test(fit, {"b": 0}), lambda: peer.wald_test([[0, 1]])
    null = ex.mle(model, frame, fixed={"b": 0})
    yield "score_test", lambda: ex.score_test(null), None
    yield "compare", lambda: ex.compare(fit, null), None
    yield "conjugate", lambda: ex.conjugate("poisson", y, prior=dist.Gamma(1, 1)), None
    yield "grid_posterior, 900", lambda: ex.grid_posterior(model, frame, GRID), None
    yield (
        "laplace",
        lambda: ex.laplace(model, frame),
        lambda: svi(infer.autoguide.AutoLaplaceApproximation),
    )
    yield (
        "variational",
        lambda: ex.variational(model, frame),
        lambda: svi(infer.autoguide.AutoMultivariateNormal),
    )
    yield "sample", lambda: keep("posterior", ex.sample(model, frame)), nuts
    yield "evidence", lambda: ex.evidence(kept["posterior"]), None


def first_and_repeat(call):
    first = seconds(call)[0]
    again = seconds(call)[0]
    return first, 1e3 * min([again, *(seconds(call)[0] for _ in range(9 * (again < 0.2)))])


def verbs():
    times = "first, s", "repeat, ms", "peer, ms"
    columns = (f"n = {n:,}: {name}" if name == times[0] else name for n in SIZES for name in times)
    heading("Each verb, on a Poisson regression", "Verb", *columns)
    for cases in zip(*(calls(build(), table(n)) for n in SIZES), strict=True):
        cells = []
        for _, ours, peer in cases:
            cells += [*first_and_repeat(ours), first_and_repeat(peer)[1] if peer else ""]
        row(cases[0][0], *cells)


def growth(step, count):
    """Megabytes gained over `count` steps, after a fifth as many to settle."""
    sizes = []
    for steps in (count // 5, count):
        for i in range(steps):
            step(i)
        gc.collect()
        sizes.append(psutil.Process().memory_info().rss / 1e6)
    return sizes[1] - sizes[0]


def memory():
    heading("Memory", "Loop", "MB gained")
    model, data = build(), table(100)
    row("10,000 fits", growth(lambda _: ex.mle(model, data), 10_000))
    row("200 new models", growth(lambda _: ex.mle(build(), data), 200))


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the peers are talkative
    for part in sys.argv[1:] or ("verbs", "memory"):
        globals()[part]()
