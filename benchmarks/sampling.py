"""Smallest bulk ESS a second on nine posteriors, beside NumPyro and nutpie; and a batch.

Usage: python benchmarks/sampling.py FOLDER, where FOLDER holds posteriordb's
`posterior_database`. All draw 4 chains of 1,000. Times include finding the mode, warm-up, and
R-hat and ESS. First calls run in a fresh process and include compilation, but not imports.
"""

import logging
import subprocess
import sys
import warnings

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import posteriors
from arviz_stats.base import array_stats
from harness import geometric_mean, heading, row, seconds
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS

import estimax as ex


def least_ess(draws):
    """ArviZ's R-hat and bulk ESS, which is how a peer's user gets diagnostics."""
    flat = np.concatenate([np.reshape(v, (4, 1000, -1)) for v in draws.values()], axis=2)
    array_stats.rhat(flat, chain_axis=0, draw_axis=1)
    return array_stats.ess(flat, chain_axis=0, draw_axis=1).min()


def as_numpyro(model):
    def support(kind):
        if isinstance(kind, ex.Simplex):
            return constraints.simplex
        if isinstance(kind, ex.Ordered):
            return (
                constraints.ordered_vector if kind.low < 0 else constraints.positive_ordered_vector
            )
        return (
            constraints.real
            if kind.low < 0
            else constraints.positive
            if kind.high > 1
            else constraints.unit_interval
        )

    def function(data):
        p = {
            name: numpyro.sample(name, dist.ImproperUniform(support(kind), kind.stack, kind.event))
            for name, kind in model.params.items()
        }
        numpyro.factor("density", model.log_joint(p, data))

    return function


def by_numpyro(function, data, seed=0):
    sampler = MCMC(
        NUTS(function), num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False
    )
    sampler.run(jax.random.key(seed), data)
    return least_ess(sampler.get_samples(group_by_chain=True))


def by_estimax(case, seed=0):
    return np.nanmin(ex.sample(case.model, case.data, seed=seed).checks.ess)


def rate(sample, seeds):
    times, sizes = zip(*(seconds(lambda seed=seed: sample(seed)) for seed in seeds), strict=True)
    return float(np.median(np.array(sizes) / times))


def first_call(folder, name, sampler):
    case = posteriors.load(folder, name)
    if sampler == "estimax":
        return rate(lambda seed: by_estimax(case), [0])
    return rate(lambda seed: by_numpyro(as_numpyro(case.model), case.data), [0])


def nutpie_rate(folder, name, case):
    import nutpie
    import pymc_posteriors

    model = pymc_posteriors.build(name, case.data, posteriors.raw_data(folder, name))
    compiled, names = nutpie.compile_pymc_model(model), [rv.name for rv in model.free_RVs]

    def sample(seed, low_rank):
        options = {"low_rank_modified_mass_matrix": low_rank, "progress_bar": False}
        found = nutpie.sample(compiled, chains=4, draws=1000, seed=seed, **options)
        return least_ess({key: found.posterior[key].values for key in names})

    nutpie.sample(compiled, chains=1, draws=10, tune=10, progress_bar=False)
    best = max((False, True), key=lambda low_rank: rate(lambda seed: sample(seed, low_rank), [0]))
    return rate(lambda seed: sample(seed, best), [1, 2, 3])


def batch():
    model = ex.Model(
        lambda p, y: dist.Normal(p.mu, p.s),
        {"mu": ex.Real(), "s": ex.Positive()},
        priors={"mu": dist.Normal(0, 10), "s": dist.HalfNormal(5)},
        observed=True,
    )
    data = np.random.default_rng(0).normal(3, 2, (1000, 30))
    ours = seconds(lambda: ex.sample(model, data, batch=True))[0]
    theirs = (
        seconds(lambda: [by_numpyro(as_numpyro(model), y) for y in data[:3]])[0] / 3 * len(data)
    )
    heading("1,000 posteriors, seconds", "estimax, first call", "NumPyro loop, from 3", "×")
    row(ours, theirs, theirs / ours)


def main(folder):
    heading(
        "ESS a second",
        "Posterior",
        "First call",
        "NumPyro",
        "×",
        "Repeat call",
        "nutpie",
        "×",
        "ok",
        "Worst gap",
    )
    cold, warm = [], []
    for name in posteriors.BUILDERS:
        first = [
            float(subprocess.check_output([sys.executable, __file__, folder, name, s]))
            for s in ("estimax", "numpyro")
        ]
        case = posteriors.load(folder, name)
        posterior = ex.sample(case.model, case.data)
        repeat = (
            rate(lambda seed, case=case: by_estimax(case, seed), [1, 2, 3]),
            nutpie_rate(folder, name, case),
        )
        cold.append(first[0] / first[1])
        warm.append(repeat[0] / repeat[1])
        gap = float(posteriors.worst_discrepancy(folder, name, posterior.draws))
        row(
            name.split("-")[1],
            *first,
            cold[-1],
            *repeat,
            warm[-1],
            "yes" if posterior.ok else "no",
            gap,
        )
    row("Geometric mean", "", "", geometric_mean(cold), "", "", geometric_mean(warm), "", "")
    batch()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if len(sys.argv) > 2:
        print(first_call(*sys.argv[1:]))
    else:
        main(sys.argv[1])
