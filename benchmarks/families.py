"""Families beside SciPy and statsmodels, and EM beside scikit-learn.

Run `python benchmarks/families.py`, or name some parts: families, regressions, em, mixtures.
"""

import sys
import warnings
from functools import partial

import numpy as np
import statsmodels.api as sm
from harness import heading, race, row, seconds
from scipy import optimize, stats
from sklearn.mixture import GaussianMixture

import estimax as ex
from estimax import families as fam
from estimax.families.expectation import stepper
from estimax.model.batches import make_task
from estimax.model.task import Request

SIZES = (100, 10**6)
SLOW = 1.0  # seconds; a peer that takes longer is timed once


def compare(name, n, how, ours, peer, score):
    """`score` is the log-likelihood of what the peer returns."""
    first, fit = seconds(ours)
    theirs, found = seconds(peer)
    if theirs < SLOW and first < 10 * SLOW:
        (mine, theirs), _ = race(ours, peer, repeats=30 if n < 1000 else 2)
    else:
        mine = seconds(ours)[0]
    gain = f"{fit.log_likelihood - score(found):.1e}"
    row(name, f"{n:,}", how, 1e3 * first, 1e3 * mine, 1e3 * theirs, theirs / mine, gain)


def table(title, peer):
    times = "First fit, ms", "Repeat fit, ms", f"{peer}, ms", "Speed-up"
    heading(title, "Model", "n", "Peer's method", *times, "Log-likelihood gained")


def continuous(family, **fixed):
    """The fit, and how to make a distribution of its result, which is not timed."""
    return partial(family.fit, **fixed), family


def counts(family, bounds, guess):
    """SciPy's only fit for counts. A local search replaces its far slower global one."""

    def local(function, bounds, integrality, x0):
        return optimize.minimize(function, x0, bounds=bounds)

    return lambda y: stats.fit(family, y, bounds, guess=guess, optimizer=local).params, family


def negative_binomial(y):
    log_mean, alpha = sm.NegativeBinomial(y, np.ones(len(y))).fit(disp=False).params
    return 1 / alpha, 1 / (1 + alpha * np.exp(log_mean))


def shares(y):
    return np.bincount(y) / len(y)


def classes(*chances):
    return stats.rv_discrete(values=(range(len(chances)), chances))


CLOSED, SEARCH, SUMS = "closed form", "iterates", "iterates on two sums"
PLANE = stats.multivariate_normal([0, 1, 2], np.eye(3) + 0.5)
FAMILIES = [
    ("bernoulli", (), stats.bernoulli(0.3), SEARCH, counts(stats.bernoulli, [(0.01, 0.99)], [0.5])),
    (
        "binomial",
        (12,),
        stats.binom(12, 0.3),
        SEARCH,
        counts(stats.binom, [(12, 12), (0.01, 0.99)], [12, 0.5]),
    ),
    ("categorical", (3,), classes(0.25, 0.5, 0.25), CLOSED, (shares, classes)),
    ("poisson", (), stats.poisson(3.5), SEARCH, counts(stats.poisson, [(0.01, 99)], [3])),
    ("negative_binomial", (), stats.nbinom(2, 0.25), SEARCH, (negative_binomial, stats.nbinom)),
    ("normal", (), stats.norm(3, 2), CLOSED, continuous(stats.norm)),
    ("multivariate_normal", (3,), PLANE, CLOSED, continuous(stats.multivariate_normal)),
    ("student_t", (), stats.t(3, 3, 2), SEARCH, continuous(stats.t)),
    ("laplace", (), stats.laplace(3, 2), CLOSED, continuous(stats.laplace)),
    ("exponential", (), stats.expon(0, 2), CLOSED, continuous(stats.expon, floc=0)),
    ("gamma", (), stats.gamma(2.5, 0, 3), SUMS, continuous(stats.gamma, floc=0)),
    ("beta", (), stats.beta(2, 5), SUMS, continuous(stats.beta, floc=0, fscale=1)),
    ("log_normal", (), stats.lognorm(0.5, 0, 3), CLOSED, continuous(stats.lognorm, floc=0)),
    ("weibull", (), stats.weibull_min(1.7, 0, 4), SEARCH, continuous(stats.weibull_min, floc=0)),
    (
        "generalized_extreme_value",
        (),
        stats.genextreme(-0.15, 3, 2),
        SEARCH,
        continuous(stats.genextreme),
    ),
]


def one_family(name, arguments, truth, how, peer, n):
    model, y = getattr(fam, name)(*arguments), truth.rvs(size=n, random_state=0)

    fit, frozen = peer

    def score(params):
        found = frozen(*params)
        return (found.logpmf if y.dtype.kind == "i" else found.logpdf)(y).sum()

    compare(name, n, how, lambda: ex.mle(model, y), lambda: fit(y), score)


def families():
    table("Families", "SciPy")
    for case in FAMILIES:
        for n in SIZES:
            one_family(*case, n)


def one_regression(name, n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 5))
    eta, wide = 0.5 + x @ np.linspace(-0.4, 0.4, 5), sm.add_constant(x)
    draw, peer = {
        "linear": (lambda: eta + rng.normal(size=n), sm.OLS),
        "logistic": (lambda: 1 * (eta + rng.logistic(size=n) > 0), sm.Logit),
        "multinomial": (
            lambda: (np.outer(eta, [0, 1, -1]) + rng.gumbel(size=(n, 3))).argmax(axis=1),
            sm.MNLogit,
        ),
        "poisson": (lambda: rng.poisson(np.exp(eta)), sm.Poisson),
        "negative_binomial": (
            lambda: rng.poisson(np.exp(eta) * rng.gamma(2, 0.5, n)),
            sm.NegativeBinomial,
        ),
    }[name]
    y, options = draw(), {"classes": 3} if name == "multinomial" else {}
    model = getattr(fam, f"{name}_regression")(5, **options)
    compare(
        name,
        n,
        CLOSED if name == "linear" else SEARCH,
        lambda: ex.mle(model, {"X": x, "y": y}),
        lambda: peer(y, wide).fit(**{} if name == "linear" else {"disp": False}),
        lambda found: found.llf,
    )


def regressions():
    table("Regressions on five predictors", "statsmodels")
    for name in ("linear", "logistic", "multinomial", "poisson", "negative_binomial"):
        for n in SIZES:
            one_regression(name, n)


def em(n=10**6, d=5, k=8, steps=4):
    """Both start from the same values. Differences between two run lengths leave set-up out."""
    rng = np.random.default_rng(0)
    centres = 3 * rng.normal(size=(k, d))
    y = centres[rng.integers(k, size=n)] + rng.normal(size=(n, d))
    start = {
        "weights": np.full(k, 1 / k),
        "mean": centres + 0.5,
        "cov": np.tile(np.eye(d), (k, 1, 1)),
    }
    model = fam.mixture(fam.multivariate_normal(d), k)
    method = stepper(make_task(model, y, Request()))

    def ours(count):
        estimate = model.entries.join(start)
        for _ in range(count):
            value, estimate, _ = method.step(estimate)
        return value / n

    def theirs(count):
        weights, means, precisions = start.values()
        peer = GaussianMixture(
            k, max_iter=count, tol=0, reg_covar=0, init_params="random_from_data"
        )
        peer.set_params(weights_init=weights, means_init=means, precisions_init=precisions)
        return peer.fit(y).lower_bound_

    heading(
        f"EM, {n:,} × {d} with {k} components", "Program", "One step, ms", "Mean log-likelihood"
    )
    ours(1)
    for name, run in (("estimax", ours), ("scikit-learn", theirs)):
        short, (long, value) = (
            seconds(lambda run=run: run(1))[0],
            seconds(lambda run=run: run(1 + steps)),
        )
        row(name, 1e3 * (long - short) / steps, f"{value:.10f}")


def mixtures():
    """Both make ten starts, and stop at the same gain."""
    heading(
        "A whole mixture fit, seconds",
        "Data",
        "First",
        "Repeat",
        "scikit-learn",
        "Speed-up",
        "Log-likelihood gained",
    )
    for n, d, k in ((300, 2, 2), (20_000, 2, 3), (100_000, 5, 8)):
        rng = np.random.default_rng(0)
        y = 3 * rng.normal(size=(k, d))[rng.integers(k, size=n)] + rng.normal(size=(n, d))
        ours = partial(ex.em, fam.mixture(fam.multivariate_normal(d), k), y)
        peer = GaussianMixture(k, n_init=10, tol=1e-7, max_iter=300, random_state=0)
        (first, fit), (repeat, _), (theirs, _) = map(seconds, (ours, ours, partial(peer.fit, y)))
        gain = f"{fit.log_likelihood - n * peer.score(y):.1e}"
        row(f"{n:,} × {d}, {k} components", first, repeat, theirs, theirs / repeat, gain)


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # the Laplace fit lies on a kink, and the peers are talkative
    for part in sys.argv[1:] or ("families", "regressions", "em", "mixtures"):
        globals()[part]()
