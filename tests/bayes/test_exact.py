"""Evidence, conjugate updates, grids and wrapped models, against closed forms."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy import stats
from scipy import special
from scipy import stats as st
from support import close

import estimax as ex

Y = np.random.default_rng(0).normal(1, 2, 12)
FLIPS, COUNTS, CODES = [1, 0, 0, 1, 1, 1, 1], [2, 0, 5, 3], [0, 2, 2, 1, 2]
COIN = ex.Model(
    lambda p, y: dist.Bernoulli(p.q),
    {"q": ex.Interval(0, 1)},
    priors={"q": dist.Beta(2, 3)},
    observed=True,
)
COIN_EVIDENCE = special.betaln(7, 5) - special.betaln(2, 3)
BOTH = {"loc": 0.5, "weight": 2, "variance": dist.InverseGamma(3, 4)}
CASES = {
    "bernoulli": (COIN, FLIPS, {"prior": dist.Beta(2, 3)}, COIN_EVIDENCE),
    "poisson": (
        ex.Model(
            lambda p, y: dist.Poisson(p.r),
            {"r": ex.Real()},
            priors={"r": dist.Gamma(2, 1)},
            observed=True,
        ),
        COUNTS,
        {"prior": dist.Gamma(2, 1)},
        st.nbinom.logpmf(10, 2, 1 / 5) + st.multinomial.logpmf(COUNTS, 10, [0.25] * 4),
    ),
    "categorical": (
        ex.Model(lambda p, y: dist.Categorical(p.q), {"q": ex.Simplex(3)}, observed=True),
        CODES,
        {"prior": dist.Dirichlet(np.ones(3))},
        np.log(1 / 3 * 1 / 4 * 2 / 5 * 1 / 6 * 3 / 7),
    ),
    "normal mean": (
        ex.Model(
            lambda p, y: dist.Normal(p.m, 2),
            {"m": ex.Real()},
            priors={"m": dist.Normal(0, 3)},
            observed=True,
        ),
        Y,
        {"prior": dist.Normal(0, 3), "scale": 2},
        st.multivariate_normal.logpdf(Y, np.zeros(12), 4 * np.eye(12) + 9),
    ),
    "normal both": (
        ex.Model(
            lambda p, y: dist.Normal(p.m, p.v**0.5),
            {"m": ex.Real(), "v": ex.Positive()},
            priors={
                "m": lambda p: dist.Normal(0.5, (p.v / 2) ** 0.5),
                "v": dist.InverseGamma(3, 4),
            },
            observed=True,
        ),
        Y,
        {"prior": BOTH},
        st.multivariate_t.logpdf(Y, np.full(12, 0.5), 4 / 3 * (np.eye(12) + 0.5), df=6),
    ),
}


def agrees(found, expected):
    assert abs(found.log_evidence - expected) < min(
        3 * found.error + 5e-4, 0.02
    )  # 3 decimals given


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_conjugate_and_bridge_give_the_closed_form(name):
    model, y, options, expected = CASES[name]
    family = name.split()[0]
    whole, before = ex.conjugate(family, y, **options), ex.conjugate(family, y[:-1], **options)
    close([whole.log_evidence, before.update(y[-1:]).log_evidence], expected, 1e-10)
    close(before.predictive.log_prob(np.asarray(y[-1])), expected - before.log_evidence, 1e-6)
    posterior = ex.sample(model, y)
    found = ex.evidence(posterior)
    assert abs(found.log_evidence - expected) < min(3 * found.error, 0.02)
    table = whole.to_frame()
    assert np.all(np.abs(posterior.to_frame()["mean"].values - table["mean"]) < 0.1 * table["sd"])


@pytest.mark.slow
def test_eight_schools():
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, p.mu + p.tau * p.z, d.sigma),
        {"z": ex.Real(shape=8), "mu": ex.Real(), "tau": ex.Positive()},
        priors={"z": dist.Normal(), "mu": dist.Normal(0, 5), "tau": dist.Cauchy(0, 5)},
    )
    data = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "sigma": [15, 10, 16, 11, 9, 11, 10, 18]}
    full, pooled = ex.sample(model, data), ex.sample(model, data, fixed={"tau": 0})
    agrees(ex.evidence(full), -31.311)
    agrees(ex.evidence(pooled), -30.844)
    close(ex.evidence(pooled, method="laplace").log_evidence, -30.844, atol=5e-4)
    table = ex.bayes_factors({"pooled": pooled, "full": full})
    close(table.probability["full"], special.expit(30.844 - 31.311), atol=0.01)


@pytest.mark.parametrize(
    ("priors", "cause"), [(None, "flat"), (lambda p: -(p.m**2), "normalising constant")]
)
def test_evidence_refuses_an_unnormalised_prior(priors, cause):
    posterior = ex.laplace(CASES["normal mean"][0].replace(priors=priors), Y)
    with pytest.raises(ex.ModelError, match=cause):
        ex.evidence(posterior, method="laplace")


def test_conjugate_refuses_what_it_cannot_update():
    with pytest.raises(ex.DataError, match="2 in row 1"):
        ex.conjugate("bernoulli", [0, 2], prior=dist.Beta(1, 1))
    with pytest.raises(ex.ModelError, match="Gamma"):
        ex.conjugate("poisson", [1], prior=dist.Beta(1, 1))


@pytest.mark.parametrize("values", [np.linspace(0, 1, 2001), np.linspace(0.01, 0.9999, 3000) ** 2])
def test_grid(values):
    found = ex.grid_posterior(COIN, FLIPS, {"q": values})
    close(
        [found.mean.q, found.sd.q, found.log_evidence],
        [7 / 12, st.beta.std(7, 5), COIN_EVIDENCE],
        1e-5,
    )


def test_hypotheses():
    found = ex.grid_posterior(COIN, FLIPS, hypotheses=[{"q": 0.5}, {"q": 0.9}], prior=[0.8, 0.2])
    joint = np.array([0.8 * 0.5**7, 0.2 * 0.9**5 * 0.1**2])
    close(
        [*found.probability, found.log_evidence], [*joint / joint.sum(), np.log(joint.sum())], 1e-12
    )


@pytest.mark.slow
def test_wrapped_numpyro_model():
    def regression(x, y, size):
        slope = numpyro.sample("slope", dist.Normal(0, 2))
        with numpyro.plate("rows", size):
            numpyro.sample("y", dist.Normal(slope * x, 1), obs=y)

    x = np.linspace(-1, 2, 12)
    data = {"x": x, "y": Y, "size": 12}
    model, precision = ex.from_numpyro(regression, data), x @ x + 1 / 4
    close(ex.mle(model, data).params.slope, x @ Y / (x @ x), 1e-8)
    fit = ex.map_estimate(model, data)
    close([fit.params.slope, fit.stderr.slope], [x @ Y / precision, precision**-0.5], 1e-8)
    fits = ex.mle(model, {"x": x, "y": np.stack([Y, 2 * Y])}, batch=("y",))
    close(fits.params.slope[1], 2 * x @ Y / (x @ x), 1e-8)
    expected = st.multivariate_normal.logpdf(Y, 0 * x, np.eye(12) + 4 * np.outer(x, x))
    close(ex.evidence(ex.laplace(model, data), method="laplace").log_evidence, expected, 1e-8)
    with pytest.raises(ex.DataError, match="size"):
        ex.mle(model, data | {"size": 5})


def test_wrapped_model_with_constraints_and_two_observed_sites():
    def both(codes, counts):
        shares = numpyro.sample("shares", dist.Dirichlet(np.ones(3)))
        rate = numpyro.sample("rate", dist.Exponential(1))
        numpyro.sample("codes", dist.Categorical(shares), obs=codes)
        numpyro.sample("counts", dist.Poisson(rate), obs=counts)

    data = {"codes": np.array(CODES), "counts": np.array(COUNTS)}
    fit = ex.map_estimate(ex.from_numpyro(both, data), data)
    close([*fit.params.shares, fit.params.rate], [0.2, 0.2, 0.6, 2], 1e-8)
