"""Nine posteriors from posteriordb (github.com/stan-dev/posteriordb), as estimax models."""

import json
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy import stats

import estimax as ex


class Case(NamedTuple):
    model: ex.Model
    data: dict
    report: Callable = dict  # from the draws to the quantities of the reference


def _json(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(archive.namelist()[0]))


def raw_data(folder, name):
    raw = _json(Path(folder) / "posterior_database/data/data" / f"{name.split('-')[0]}.json.zip")
    return {key: np.asarray(value) for key, value in raw.items()}


def reference(folder, name):
    chains = _json(
        Path(folder) / f"posterior_database/reference_posteriors/draws/draws/{name}.json.zip"
    )
    return {key: np.array([chain[key] for chain in chains]) for key in chains[0]}


def _regression(design, y, **priors):
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d["y"], d["X"] @ p["beta"], p["sigma"]),
        {"beta": ex.Real(shape=design.shape[1]), "sigma": ex.Positive()},
        priors=priors,
    )
    return Case(model, {"X": design * 1.0, "y": y * 1.0})


def earnings(d):
    return _regression(np.c_[np.ones(d["N"]), d["height"]], d["earn"])


def kidiq(d):
    design = np.c_[np.ones(d["N"]), d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"]]
    return _regression(design, d["kid_score"], sigma=dist.HalfCauchy(2.5))


def kilpisjarvi_mod(d):
    prior = dist.Normal(np.r_[d["pmualpha"], d["pmubeta"]], np.r_[d["psalpha"], d["psbeta"]])
    case = _regression(np.c_[np.ones(d["N"]), d["x"]], d["y"], beta=prior)
    return case._replace(
        report=lambda p: {
            "alpha": p["beta"][..., 0],
            "beta": p["beta"][..., 1],
            "sigma": p["sigma"],
        }
    )


def arK(d):
    lags, y = int(d["K"]), d["y"]
    design = np.column_stack(
        [np.ones(len(y) - lags)] + [y[lags - k : -k] for k in range(1, lags + 1)]
    )
    case = _regression(design, y[lags:], beta=dist.Normal(0, 10), sigma=dist.HalfCauchy(2.5))
    return case._replace(
        report=lambda p: {
            "alpha": p["beta"][..., 0],
            "beta": p["beta"][..., 1:],
            "sigma": p["sigma"],
        }
    )


def garch(d):
    def density(p, d):
        def step(variance, error):
            return p["alpha0"] + p["w"][0] * error**2 + p["w"][1] * variance, variance

        errors = d["y"] - p["mu"]
        variances = jax.lax.scan(step, d["sigma1"] ** 2, errors)[1]
        return -0.5 * (jnp.log(2 * np.pi * variances) + errors**2 / variances)

    return Case(
        ex.Model(density, {"mu": ex.Real(), "alpha0": ex.Positive(), "w": ex.Simplex(3)}),
        {"y": d["y"], "sigma1": d["sigma1"] * 1.0},
        lambda p: {
            "mu": p["mu"],
            "alpha0": p["alpha0"],
            "alpha1": p["w"][..., 0],
            "beta1": p["w"][..., 1],
        },
    )


def low_dim_gauss_mix(d):
    def density(p, d):
        first, second = (stats.norm.logpdf(d["y"], p["mu"][k], p["sigma"][k]) for k in range(2))
        return jnp.logaddexp(jnp.log(p["theta"]) + first, jnp.log1p(-p["theta"]) + second)

    model = ex.Model(
        density,
        {"mu": ex.Ordered(2), "sigma": ex.Positive(shape=2), "theta": ex.Interval(0, 1)},
        priors={"mu": dist.Normal(0, 2), "sigma": dist.HalfNormal(2), "theta": dist.Beta(5, 5)},
    )
    return Case(model, {"y": d["y"]})


def hmm_example(d):
    def density(p, d):
        emissions = stats.norm.logpdf(d["y"][:, None], p["mu"])
        peaks = jax.lax.stop_gradient(emissions.max(axis=1))

        def forward(belief, emission):
            joint = belief * emission
            total = joint[0] + joint[1]
            return (joint[0] * p["theta1"] + joint[1] * p["theta2"]) / total, total

        totals = jax.lax.scan(forward, jnp.full(2, 0.5), jnp.exp(emissions - peaks[:, None]))[1]
        return jnp.log(totals) + peaks

    model = ex.Model(
        density,
        {"theta1": ex.Simplex(2), "theta2": ex.Simplex(2), "mu": ex.Ordered(2, low=0)},
        priors={"mu": dist.Normal(np.array([3.0, 10.0]), 1)},
    )
    return Case(model, {"y": d["y"]})


def eight_schools(d):
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d["y"], p["mu"] + p["tau"] * p["z"], d["sigma"]),
        {"z": ex.Real(shape=8), "mu": ex.Real(), "tau": ex.Positive()},
        priors={"z": dist.Normal(), "mu": dist.Normal(0, 5), "tau": dist.HalfCauchy(5)},
    )
    return Case(
        model,
        {"y": d["y"] * 1.0, "sigma": d["sigma"] * 1.0},
        lambda p: {
            "theta": p["mu"][..., None] + p["tau"][..., None] * p["z"],
            "mu": p["mu"],
            "tau": p["tau"],
        },
    )


def gp_pois_regr(d):
    def latent(p, x, xp):
        alpha, rho = p["alpha"][..., None, None], p["rho"][..., None, None]
        kernel = alpha**2 * xp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
        return (xp.linalg.cholesky(kernel) @ p["z"][..., None])[..., 0]

    model = ex.Model(
        lambda p, d: d["k"] * (f := latent(p, d["x"], jnp)) - jnp.exp(f),
        {"rho": ex.Positive(), "alpha": ex.Positive(), "z": ex.Real(shape=len(d["x"]))},
        priors={"rho": dist.Gamma(25, 4), "alpha": dist.HalfNormal(2), "z": dist.Normal()},
    )
    data = {"x": d["x"] * 1.0, "k": d["k"] * 1.0}
    return Case(
        model, data, lambda p: {"rho": p["rho"], "alpha": p["alpha"], "f": latent(p, data["x"], np)}
    )


BUILDERS = {
    "earnings-earn_height": earnings,
    "kidiq-kidscore_interaction": kidiq,
    "kilpisjarvi_mod-kilpisjarvi": kilpisjarvi_mod,
    "arK-arK": arK,
    "garch-garch11": garch,
    "low_dim_gauss_mix-low_dim_gauss_mix": low_dim_gauss_mix,
    "hmm_example-hmm_example": hmm_example,
    "eight_schools-eight_schools_noncentered": eight_schools,
    "gp_pois_regr-gp_pois_regr": gp_pois_regr,
}


def load(folder, name):
    return BUILDERS[name](raw_data(folder, name))


def worst_discrepancy(folder, name, draws):
    """The largest gap in a mean or a variance from the reference, in Monte Carlo errors."""
    from arviz_stats.base import array_stats

    def estimate(values):
        size = array_stats.ess(values, chain_axis=0, draw_axis=1, method="mean")
        return values.mean(), values.var() / size

    found, worst = load(folder, name).report(draws), 0.0
    for label, expected in reference(folder, name).items():
        key, _, index = label.rstrip("]").partition("[")
        ours = np.asarray(found[key][..., int(index) - 1] if index else found[key])
        for moment in (lambda v: v, lambda v: (v - v.mean()) ** 2):
            (a, noise_a), (b, noise_b) = estimate(moment(ours)), estimate(moment(expected))
            worst = max(worst, abs(a - b) / np.sqrt(noise_a + noise_b))
    return worst
