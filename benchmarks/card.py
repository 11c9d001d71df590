"""The GPU tests, and then batches, large fits and sampling on this machine's card.

Each row also times estimax on the host's cores alone. It needs the `test` extra and Optimistix.
"""

import argparse
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
from batches import agreement, member, vmapped
from harness import geometric_mean, heading, race, row, seconds
from numpyro.infer import MCMC, NUTS
from peers import Unconstrained
from sampling import as_numpyro, least_ess
from untuned import UNTUNED
from workloads import GAMMA, LOGISTIC, WORKLOADS, logistic, logistic_data

import estimax as ex


def on(platform, function):
    with jax.default_device(platform):
        return function()


def batches(scale):
    heading(
        "Thousands of fits a second",
        *("Workload", "Data on the card", "Data on the host", "Cores alone"),
        *("Optimistix", "× Optimistix", "Agree"),
    )
    ratios = []
    for workload in [*WORKLOADS, *UNTUNED]:
        count, few = workload.count * scale, workload.count * min(scale, 4)
        data = workload.simulate(np.random.default_rng(0), count)
        there = data if isinstance(data, list) else jax.device_put(data)
        fit = partial(ex.mle, workload.model, batch=True)
        times, (fits, _, _, answer) = race(
            partial(fit, there),
            partial(fit, data),
            partial(on, "cpu", partial(fit, member(data, slice(few)))),
            vmapped(Unconstrained(workload.model).optimistix, data, count // 4),
            repeats=2,
        )
        rates = np.array([count, count, few, count]) / times / 1000
        ratios.append(float(rates[0] / rates[-1]))
        row(workload.name, *rates.tolist(), ratios[-1], f"{agreement(fits, answer[0]):.1%}")
    row("Geometric mean", "", "", "", "", geometric_mean(ratios), "")


def large(scale):
    heading(
        "One large fit, milliseconds",
        *("Work", "Data on the card", "Data on the host", "Cores alone"),
        *("Optimistix", "× Optimistix", "Largest gap, in errors"),
    )
    rng, rows = np.random.default_rng(0), 2**17 * scale
    cases = {
        f"Logistic, {rows:,} × 8": (LOGISTIC.model, member(logistic_data(rng, 1, rows), 0)),
        f"Gamma, n = {8 * rows:,}": (GAMMA.model, rng.gamma(3, 2, 8 * rows)),
    }
    for name, (model, data) in cases.items():
        there, fit = jax.device_put(data), partial(ex.mle, model, data)
        times, (found, _, _, answer) = race(
            partial(ex.mle, model, there),
            fit,
            partial(on, "cpu", fit),
            partial(jax.jit(Unconstrained(model).optimistix), (there, None)),
            repeats=2,
        )
        gap = float(np.max(np.abs(found.optimum.estimate - answer[0]) / found.errors))
        row(name, *(1000 * each for each in times), times[-1] / times[0], gap)


def sampling(scale):
    heading(
        "Smallest bulk ESS a second, repeat calls",
        *("Posterior", "Default", "Card alone", "Cores alone", "NumPyro", "× NumPyro", "ok"),
    )
    model = ex.Model(logistic, {"beta": ex.Real(shape=8)}, priors={"beta": dist.Normal(0, 5)})
    chains = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    for rows in (1000, 4096 * scale):
        data = member(logistic_data(np.random.default_rng(0), 1, rows), 0)
        peer = MCMC(
            NUTS(as_numpyro(model)), **chains, chain_method="vectorized", progress_bar=False
        )

        def by_numpyro(peer=peer, data=data):
            peer.run(jax.random.key(0), data)
            return least_ess(peer.get_samples(group_by_chain=True))

        sample = partial(ex.sample, model, data)
        racers = [partial(on, place, sample) for place in (None, jax.default_backend(), "cpu")]
        times, found = race(*racers, repeats=1)
        rates = [float(np.min(each.checks.ess)) / t for each, t in zip(found, times, strict=True)]
        time, ess = seconds(by_numpyro)  # it compiles on every call
        is_ok = "yes" if all(each.ok for each in found) else "no"
        row(
            f"Logistic, {rows:,} × 8",
            *rates,
            float(ess / time),
            rates[0] * time / float(ess),
            is_ok,
        )


def tests(_):
    file = Path(__file__).parent.parent / "tests/estimate/test_cards.py"
    subprocess.run([sys.executable, "-m", "pytest", "-q", "-n0", "-m", "gpu", file], check=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (tests, batches, large, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="all of them by default")
    parser.add_argument("--scale", type=int, default=32, help="32 needs about 30 GB on the card")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ex.FitWarning)
    for name in options.parts or parts:
        parts[name](options.scale)
