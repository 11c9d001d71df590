"""The nine posteriors in PyMC, for nutpie. They take the same prepared data as ours."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt


def _regression(d, beta, sigma):
    pm.Normal("y", pt.dot(d["X"], beta), sigma, observed=d["y"])


def earnings(d, raw):
    _regression(d, pm.Flat("beta", shape=2), pm.HalfFlat("sigma"))


def kidiq(d, raw):
    _regression(d, pm.Flat("beta", shape=4), pm.HalfCauchy("sigma", 2.5))


def kilpisjarvi_mod(d, raw):
    beta = pm.Normal(
        "beta", np.r_[raw["pmualpha"], raw["pmubeta"]], np.r_[raw["psalpha"], raw["psbeta"]]
    )
    _regression(d, beta, pm.HalfFlat("sigma"))


def arK(d, raw):
    _regression(d, pm.Normal("beta", 0, 10, shape=6), pm.HalfCauchy("sigma", 2.5))


def garch(d, raw):
    mu, alpha0, w = pm.Flat("mu"), pm.HalfFlat("alpha0"), pm.Dirichlet("w", np.ones(3))
    first = pt.as_tensor(np.float64(d["sigma1"] ** 2))
    later = pytensor.scan(
        lambda drive, variance, keep: drive + keep * variance,
        sequences=alpha0 + w[0] * (d["y"][:-1] - mu) ** 2,
        outputs_info=first,
        non_sequences=w[1],
    )[0]
    pm.Normal("y", mu, pt.sqrt(pt.concatenate([first[None], later])), observed=d["y"])


def low_dim_gauss_mix(d, raw):
    mu = pm.Normal(
        "mu", 0, 2, shape=2, transform=pm.distributions.transforms.ordered, initval=[0, 1]
    )
    sigma, theta = pm.HalfNormal("sigma", 2, shape=2), pm.Beta("theta", 5, 5)
    first, second = (pm.logp(pm.Normal.dist(mu[k], sigma[k]), d["y"]) for k in range(2))
    pm.Potential("y", pt.logaddexp(pt.log(theta) + first, pt.log1p(-theta) + second).sum())


def hmm_example(d, raw):
    rows = pt.stack([pm.Dirichlet(name, np.ones(2)) for name in ("theta1", "theta2")])
    steps = pm.HalfFlat("steps", shape=2)
    mu = pm.Deterministic("mu", pt.cumsum(steps))
    emissions = -0.5 * (d["y"][:, None] - mu) ** 2
    peaks = pytensor.gradient.disconnected_grad(emissions.max(axis=1))

    def forward(emission, belief, rows):
        joint = belief * emission
        return (joint[0] * rows[0] + joint[1] * rows[1]) / joint.sum(), joint.sum()

    totals = pytensor.scan(
        forward, pt.exp(emissions - peaks[:, None]), [pt.as_tensor(np.full(2, 0.5)), None], rows
    )[0][1]
    pm.Potential("y", pt.sum(pt.log(totals) + peaks) - 0.5 * pt.sum((mu - np.array([3, 10])) ** 2))


def eight_schools(d, raw):
    theta = pm.Normal("mu", 0, 5) + pm.HalfCauchy("tau", 5) * pm.Normal("z", shape=8)
    pm.Normal("y", theta, d["sigma"], observed=d["y"])


def gp_pois_regr(d, raw):
    rho, alpha, x = pm.Gamma("rho", 25, 4), pm.HalfNormal("alpha", 2), d["x"]
    kernel = alpha**2 * pt.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * np.eye(len(x))
    f = pt.linalg.cholesky(kernel) @ pm.Normal("z", shape=len(x))
    pm.Potential("k", pt.sum(d["k"] * f - pt.exp(f)))


def build(name, data, raw):
    with pm.Model() as model:
        globals()[name.split("-")[0]](data, raw)
    return model
