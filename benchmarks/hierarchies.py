"""Smallest bulk ESS a second on hierarchies that are written centred, beside nutpie.

Usage: python benchmarks/hierarchies.py FOLDER [MODEL ...], where FOLDER holds posteriordb's
`posterior_database`. Both draw 4 chains of 1,000, and neither's compiling is counted.
"""

import logging
import sys
import warnings

import latent_models as models
import numpy as np
import numpyro.distributions as dist
import nutpie
import posteriors
import pymc as pm
from harness import geometric_mean, heading, row, seconds
from sampling import least_ess

import estimax as ex


def mixed(name, outcome):
    model, table = models.BUILDERS[name]()
    effects, made = list(model.prior.parts), model.prepare(table)
    priors = {"intercept": dist.Normal(0, 5), "beta": dist.Normal(0, 5)}
    priors |= {f"{each}_scale": dist.HalfNormal(2) for each in effects}
    matrix = next(made[key] for key in made if key.startswith("~"))
    with pm.Model() as peer:
        total = pm.Normal("intercept", 0, 5) + matrix @ pm.Normal(
            "beta", 0, 5, shape=matrix.shape[1]
        )
        for each in effects:
            codes = made[f"codes of {each}"].values.astype(int)
            spread = pm.HalfNormal(f"{each}_scale", 2)
            total += pm.Normal(f"{each}_effect", 0, spread, shape=len(set(codes)))[codes]
        outcome(total, table)
    return model.replace(priors=priors), table, peer


def grouseticks():
    return mixed("grouseticks", lambda x, d: pm.Poisson("y", pm.math.exp(x), observed=d.TICKS))


def verbal_aggression():
    return mixed("VerbAgg", lambda x, d: pm.Bernoulli("y", logit_p=x, observed=1 * (d.r2 == "Y")))


def volatility():
    priors = {"mu": dist.Normal(0, 5), "phi": dist.Uniform(-1, 1), "s": dist.HalfNormal(1)}
    model, y = models.volatility(1000, priors=priors)
    with pm.Model() as peer:
        mu, phi, s = pm.Normal("mu", 0, 5), pm.Uniform("phi", -1, 1), pm.HalfNormal("s", 1)
        first = pm.Normal.dist(0, s / pm.math.sqrt(1 - phi**2))
        h = pm.AR("h", [phi], s, init_dist=first, shape=len(y))
        pm.Normal("y", 0, pm.math.exp((mu + h) / 2), observed=y)
    return model, y, peer


def eight_schools():
    model, data = models.eight_schools()
    with pm.Model() as peer:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", theta, data["sigma"], observed=data["y"])
    return model, data, peer


def main(folder, *names):
    heading(
        "ESS a second",
        *("Posterior", "First call, seconds", "estimax", "ok", "nutpie", "Its ESS", "×"),
    )
    ratios, cases = [], (eight_schools, grouseticks, volatility, verbal_aggression)
    for build in (each for each in cases if each.__name__ in names or not names):
        model, data, peer = build()
        first = seconds(lambda m=model, d=data: ex.sample(m, d))[0]
        time, found = seconds(lambda m=model, d=data: ex.sample(m, d, seed=1))
        ours, compiled = float(np.nanmin(found.checks.ess)) / time, nutpie.compile_pymc_model(peer)

        def by_nutpie(compiled=compiled, peer=peer):
            drawn = nutpie.sample(compiled, chains=4, draws=1000, seed=1, progress_bar=False)
            return float(
                least_ess({rv.name: drawn.posterior[rv.name].values for rv in peer.free_RVs})
            )

        nutpie.sample(compiled, chains=1, draws=10, tune=10, progress_bar=False)
        time, ess = seconds(by_nutpie)
        ratios.append(ours * time / ess)
        row(build.__name__, first, ours, "yes" if found.ok else "no", ess / time, ess, ratios[-1])
    row("Geometric mean", *[""] * 5, geometric_mean(ratios))
    draws = ex.sample(*models.eight_schools()).draws
    centred = {**draws, "z": (draws.theta - draws.mu[..., None]) / draws.tau[..., None]}
    gap = posteriors.worst_discrepancy(folder, "eight_schools-eight_schools_noncentered", centred)
    print(f"\nEight schools is within {gap:.2f} Monte Carlo errors of posteriordb's draws.")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    main(*sys.argv[1:])
