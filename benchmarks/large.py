"""One large data set, or many parameters, beside the usual tool for each."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numba
import numpy as np
import statsmodels.api as sm
from harness import heading, race, row
from jax.scipy import stats
from peers import minuit
from scipy import optimize
from workloads import logistic, logistic_data

import estimax as ex

N = 1_000_000


def tall_logistic(rng):
    data = {name: values[0] for name, values in logistic_data(rng, 1, N, 20).items()}
    model = ex.Model(logistic, {"beta": ex.Real(shape=20)})

    def peer():
        fit = sm.Logit(data["y"], data["X"]).fit(disp=0)
        return fit.params, fit.bse

    return "Logistic, 10⁶ × 20", "statsmodels", model, data, peer


@numba.njit(parallel=True, fastmath=True)
def peak_cost(v, x):
    share, mean, width, decay = v[0], v[1], v[2], v[3]
    signal, background = share / (width * math.sqrt(2 * math.pi)), (1 - share) / decay
    total = 0.0
    for i in numba.prange(len(x)):
        peak = signal * math.exp(-0.5 * ((x[i] - mean) / width) ** 2)
        total -= math.log(peak + background * math.exp(-x[i] / decay))
    return total


def peak(rng):
    def density(p, x):
        background = jnp.exp(-x / p.decay) / p.decay
        return jnp.log(p.share * stats.norm.pdf(x, p.mean, p.width) + (1 - p.share) * background)

    x = np.where(rng.random(N) < 0.2, rng.normal(5, 0.4, N), rng.exponential(4, N))
    start = [0.3, 4.8, 0.5, 3.0]
    kinds = {
        "share": ex.Interval(0, 1, init=0.3),
        "mean": ex.Real(init=4.8),
        "width": ex.Positive(init=0.5),
        "decay": ex.Positive(init=3),
    }

    def peer():
        fit = minuit(lambda v: peak_cost(v, x), start, [(0, 1), None, (1e-9, None), (1e-9, None)])
        return np.array(fit.values), np.array(fit.errors)

    return (
        "Signal plus background, 10⁶",
        "iminuit + parallel Numba",
        ex.Model(density, kinds),
        x,
        peer,
    )


def ratings(rng, size=2000, games=100_000, **options):
    """Bradley-Terry strengths with a ridge, from very unequal numbers of games."""
    activity = rng.lognormal(0, 1, size)
    first, second = rng.choice(size, (2, games), p=activity / activity.sum())
    skill = rng.normal(size=size)
    data = {
        "first": first,
        "second": second,
        "won": 1.0 * (rng.logistic(size=games) < skill[first] - skill[second]),
    }

    def total(skill, d):
        lead = skill[d["first"]] - skill[d["second"]]
        return jnp.sum(d["won"] * lead - jnp.logaddexp(0, lead)) - skill @ skill / 2

    model = ex.Model(lambda p, d: total(p.skill, d), {"skill": ex.Real(shape=size)})
    loss, on_device = jax.jit(jax.value_and_grad(lambda x, d: -total(x, d))), jax.device_put(data)

    def peer():
        def evaluate(x):
            return jax.device_get(loss(x, on_device))

        return optimize.minimize(
            evaluate, np.zeros(size), jac=True, method="L-BFGS-B", options=options
        ).x, None

    return "2,000 parameters, L-BFGS", f"SciPy L-BFGS-B, {options or 'defaults'}", model, data, peer


def main():
    heading(
        "One large fit, seconds", "Work", "Peer", "estimax", "Peer's", "×", "Largest gap, in errors"
    )
    for build in (tall_logistic, peak, ratings, partial(ratings, ftol=1e-13)):
        name, peer_name, model, data, peer = build(np.random.default_rng(0))
        (ours, theirs), (fit, answer) = race(
            lambda m=model, d=data: [ex.mle(m, d)], peer, repeats=3
        )
        gap = np.max(np.abs(fit[0].optimum.estimate - answer[0]) / fit[0].errors)
        row(name, peer_name, ours, theirs, theirs / ours, float(gap))


if __name__ == "__main__":
    main()
