"""Everyday tasks on one mixed table, each beside the call that people would otherwise make.

Run `python benchmarks/tasks.py`, or name some parts: fits, errors, predictions, draws, slow.
"""

import sys
import warnings
from functools import partial

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from harness import heading, race, row, seconds
from scipy import optimize, stats
from sklearn.linear_model import LogisticRegression
from statsmodels.stats import sandwich_covariance

import estimax as ex
from estimax import families as fam

SMALL, MEDIUM, LARGE = 300, 5000, 250_000
LOGISTIC = fam.logistic_regression(["x", "z"], observed="event")
POISSON = fam.poisson_regression(["x", "z"], observed="count")
DECAY = ex.Model(
    lambda p, d: dist.Normal(p.a * jnp.exp(-p.k * d.z) + p.c, p.s),
    {name: ex.Real(init=1.0) for name in "akc"} | {"s": ex.Positive()},
    observed="decay",
)


def table(n):
    """The frame, and its numeric predictors with a constant."""
    rng = np.random.default_rng(2)
    x, z = rng.normal(size=n), rng.uniform(0, 4, n)
    arm, site = rng.integers(5, size=n), rng.integers(n // 20, size=n)
    eta, life, end = 0.3 + x / 2 - z / 5 + arm / 7, 3 * rng.weibull(1.5, n), rng.uniform(0, 8, n)
    columns = {
        "x": x,
        "z": z,
        "arm": np.array(list("abcde"))[arm],
        "site": np.char.add("s", site.astype(str)),
        "y": eta + rng.normal(size=n) + rng.normal(size=n // 20)[site],
        "event": 1 * (eta + rng.logistic(size=n) > 0),
        "count": rng.poisson(np.exp(eta)),
        "sparse": rng.poisson(np.exp(eta)) * (rng.random(n) > 0.3),
        "cost": rng.gamma(3, np.exp(eta) / 3),
        "time": np.minimum(life, end),
        "censored": 1 * (life > end),
        "decay": 4 * np.exp(-0.7 * z) + 1 + rng.normal(0, 0.2, n),
    }
    return pd.DataFrame(columns), np.column_stack([np.ones(n), x, z])


def fits(frame, wide):
    formula, gamma = "event ~ x + z + arm", sm.families.Gamma(sm.families.links.Log())
    z, decay = frame[["z", "decay"]].to_numpy().T.copy()
    yield (
        "Logistic, from a formula",
        lambda: ex.mle(fam.logistic_regression(formula, frame), frame),
        lambda: smf.logit(formula, frame).fit(disp=False).bse,
    )
    yield (
        "Linear",
        partial(ex.mle, fam.linear_regression(["x", "z"]), frame),
        lambda: sm.OLS(frame.y, sm.add_constant(frame[["x", "z"]])).fit().bse,
    )
    yield (
        "Gamma regression",
        partial(ex.mle, fam.regression(fam.gamma(), ["x", "z"], observed="cost"), frame),
        lambda: sm.GLM(frame.cost, wide, gamma).fit().bse,
    )
    inflated = fam.regression(fam.zero_inflated(fam.poisson()), ["x", "z"], observed="sparse")
    yield (
        "Zero-inflated Poisson",
        partial(ex.mle, inflated, frame),
        lambda: sm.ZeroInflatedPoisson(frame["sparse"], wide).fit(disp=False).bse,
    )
    lives = stats.CensoredData.right_censored(frame.time, frame.censored)
    yield (
        "Censored Weibull",
        partial(ex.mle, fam.censored(fam.weibull(observed="time"), right="censored"), frame),
        partial(stats.weibull_min.fit, lives, floc=0),
    )
    yield (
        "Decay curve",
        partial(ex.mle, DECAY, {"z": z, "decay": decay}),
        partial(optimize.curve_fit, lambda z, a, k, c: a * np.exp(-k * z) + c, z, decay),
    )
    cost = frame.cost.to_numpy()
    yield (
        "Gamma by moments",
        partial(ex.moments, fam.gamma(), cost),
        partial(stats.gamma.fit, cost, floc=0, method="MM"),
    )


def errors(frame, wide):
    fit, event = ex.mle(LOGISTIC, frame), frame.event.to_numpy()
    peer = sm.Logit(event, wide).fit(disp=False)
    yield (
        "Clustered errors, by text",
        partial(ex.robust, fit, cluster="site"),
        lambda: sandwich_covariance.cov_cluster(peer, frame.site.factorize()[0]),
    )
    yield (
        "Newey-West errors",
        partial(ex.robust, fit, lags=8),
        partial(sandwich_covariance.cov_hac, peer, 8),
    )
    yield (
        "Observed information",
        partial(ex.fisher_information, fit, kind="observed"),
        partial(peer.model.hessian, peer.params),
    )
    null = sm.GLM(event, wide[:, :2], sm.families.Binomial()).fit()
    yield (
        "Score test",
        partial(ex.score_test, ex.mle(LOGISTIC, frame, fixed={"beta[z]": 0})),
        partial(null.score_test, exog_extra=wide[:, 2:]),
    )
    numbers = frame[["x", "y", "z"]]
    yield "Moments of three columns", partial(ex.moments, numbers), partial(stats.describe, numbers)


def predictions(frame, wide):
    fit, new = ex.mle(POISSON, frame), frame[["x", "z", "arm", "site"]]
    peer = sm.Poisson(frame["count"].to_numpy(), wide).fit(disp=False)

    def rows():
        return sm.add_constant(new[["x", "z"]])

    yield "Predicted means", lambda: ex.predict(fit, new).mean, lambda: peer.predict(rows())
    yield (
        "Their intervals",
        lambda: ex.predict(fit, new).mean_interval,
        lambda: peer.get_prediction(rows()).conf_int(),
    )
    yield (
        "Intervals for new counts",
        lambda: ex.predict(fit, new).interval,
        lambda: peer.get_distribution(rows()).ppf([[0.025], [0.975]]),
    )


def draws(frame, _):
    cut = fam.truncated(fam.normal(), 0.0, 3.0)
    for name, model, params, peer in [
        ("normal", fam.normal(), {"loc": 1, "scale": 2}, stats.norm(1, 2)),
        ("gamma", fam.gamma(), {"shape": 2.5, "scale": 2}, stats.gamma(2.5, 0, 2)),
        ("beta", fam.beta(), {"a": 2.5, "b": 2}, stats.beta(2.5, 2)),
        ("binomial", fam.binomial(30), {"probability": 0.3}, stats.binom(30, 0.3)),
        ("Poisson", fam.poisson(), {"rate": 400}, stats.poisson(400)),
        ("truncated normal", cut, {"loc": 1, "scale": 1}, stats.truncnorm(-1, 2, 1)),
    ]:
        ours = partial(ex.simulate, model, params, n=len(frame))
        yield f"Draws, {name}", ours, partial(peer.rvs, len(frame))


def slow(frame, wide):
    mixed = ex.marginalize(fam.linear_regression("y ~ x + z", frame, groups="site"), "effect")
    yield (
        "Random intercepts",
        partial(ex.mle, mixed, frame),
        lambda: smf.mixedlm("y ~ x + z", frame, groups=frame.site).fit(reml=False).bse,
    )
    yield (
        "Median regression",
        partial(ex.mle, fam.regression(fam.laplace(), ["x", "z"]), frame),
        lambda: sm.QuantReg(frame.y, wide).fit(),
    )
    noise, event = np.random.default_rng(0).normal(size=(len(frame), 38)), frame.event.to_numpy()
    many = np.hstack([wide[:, 1:], noise])
    ridge = fam.logistic_regression(40).replace(priors={"beta": dist.Normal(0, 1)})
    yield (
        "Ridge logistic, 40 predictors",
        partial(ex.map_estimate, ridge, {"X": many, "y": event}),
        partial(LogisticRegression(tol=1e-8).fit, many, event),
    )
    gamma, rng = ex.mle(fam.gamma(), frame.cost), np.random.default_rng(0)
    yield (
        "Parametric bootstrap, 500 gammas",
        partial(ex.bootstrap, gamma, kind="parametric", replications=500),
        lambda: [stats.gamma.fit(rng.gamma(2, 1, len(frame)), floc=0) for _ in range(500)],
    )
    posteriors = [ex.sample(POISSON, frame), ex.sample(POISSON, frame, fixed={"beta[z]": 0})]
    converted = [each.to_arviz() for each in posteriors]
    yield (
        "Leave-one-out, two models",
        partial(ex.compare, *posteriors),
        lambda: [arviz.loo(each) for each in converted],
    )


def timed(ours, peer):
    first, theirs = seconds(ours)[0], seconds(peer)[0]
    (mine, theirs), _ = race(ours, peer, repeats=15 if theirs < 0.05 else 2)
    return first, 1e3 * mine, 1e3 * theirs, theirs / mine


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the median lies on a kink, and the peers are talkative
    times = "First, s", "Repeat, ms", "Peer, ms", "×"
    heading("Everyday tasks", "Task", f"n = {SMALL}: first, s", *times[1:], "Larger n", *times)
    for part in sys.argv[1:] or ("fits", "errors", "predictions", "draws", "slow"):
        sizes = SMALL, MEDIUM if part == "slow" else LARGE
        for small, large in zip(*(globals()[part](*table(n)) for n in sizes), strict=True):
            row(small[0], *timed(*small[1:]), f"{sizes[1]:,}", *timed(*large[1:]))
