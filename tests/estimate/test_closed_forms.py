import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
import statsmodels.api as sm
from jax.scipy import special, stats
from scipy import stats as st
from support import NORMAL, bernoulli, close, compilations, poisson

import estimax as ex

Y = np.random.default_rng(0).normal(3, 2, 40)
EXACT = 1e-8


def test_bernoulli():
    model = ex.Model(lambda p, y: dist.Bernoulli(p.q), {"q": ex.Interval(0, 1)}, observed=True)
    fit = ex.mle(model, [1, 1, 0, 1, 1, 1, 0, 1, 1, 0])
    close([fit.params.q, fit.cov[0, 0]], [0.7, 0.7 * 0.3 / 10], EXACT)
    expected = 7 * np.log(0.7) + 3 * np.log(0.3)
    close(
        [fit.log_likelihood, fit.aic, fit.bic],
        [expected, 2 - 2 * expected, np.log(10) - 2 * expected],
        EXACT,
    )


def test_multivariate_gaussian():
    y = np.random.default_rng(1).normal(size=(50, 3)) @ [[1, 0.5, 0], [0, 20, 3], [0, 0, 0.1]] + 5
    model = ex.Model(
        lambda p, y: dist.MultivariateNormal(p.mean, p.cov),
        {"mean": ex.Real(shape=3), "cov": ex.Covariance(3)},
        observed=True,
    )
    fit, cov = ex.mle(model, y), np.cov(y.T, bias=True)
    close(fit.params.mean, y.mean(axis=0), EXACT)
    close(fit.params.cov, cov, EXACT)
    close(fit.cov[:3, :3], cov / 50, EXACT)
    close(fit.stderr.cov**2, (cov**2 + np.outer(np.diag(cov), np.diag(cov))) / 50, EXACT)
    close(fit.aic, 2 * 9 - 2 * st.multivariate_normal.logpdf(y, y.mean(axis=0), cov).sum(), EXACT)


def test_map_is_the_conjugate_posterior():
    model = NORMAL.replace(priors={"mu": dist.Normal(1, 0.5)})
    fit, variance = ex.map_estimate(model, Y, fixed={"s": 2}), 1 / (4 + 40 / 4)
    close([fit.params.mu, fit.cov[0, 0]], [variance * (4 + Y.sum() / 4), variance], EXACT)
    close(fit.log_likelihood, st.norm.logpdf(Y, fit.params.mu, 2).sum(), EXACT)
    assert (fit.params.s, fit.stderr.s, fit.cov_kind) == (2, 0, "posterior")
    close(ex.mle(model, Y).params.mu, Y.mean(), EXACT)


@pytest.mark.parametrize(
    ("kind", "to_sigma"), [(ex.Positive, lambda v: v), (ex.Positive, jnp.sqrt), (ex.Real, jnp.exp)]
)
def test_invariance(kind, to_sigma):
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.mu, to_sigma(p.v)), {"mu": ex.Real(), "v": kind()}
    )
    fit = ex.mle(model, Y)
    close([fit.params.mu, to_sigma(fit.params.v)], [Y.mean(), Y.std()], EXACT)
    close(fit.stderr.v * jax.grad(to_sigma)(fit.params.v), Y.std() / np.sqrt(80), EXACT)


def test_stack_of_simplexes():
    chain = np.random.default_rng(2).integers(3, size=200)
    model = ex.Model(lambda p, y: jnp.log(p.step[y[:-1], y[1:]]), {"step": ex.Simplex(3, shape=3)})
    counts = np.zeros((3, 3))
    np.add.at(counts, (chain[:-1], chain[1:]), 1)
    totals = counts.sum(axis=1, keepdims=True)
    fit, shares = ex.mle(model, chain), counts / totals
    close([fit.params.step, fit.stderr.step**2], [shares, shares * (1 - shares) / totals], EXACT)
    assert fit.n_obs == 199


def test_ordered_and_correlation():
    rng = np.random.default_rng(3)
    y = rng.multivariate_normal([1, 4], [[1, 0.6], [0.6, 1]], 80)
    model = ex.Model(
        lambda p, y: stats.multivariate_normal.logpdf(y, p.mu, p.r * jnp.outer(p.s, p.s)),
        {"mu": ex.Ordered(2, low=0), "s": ex.Positive(shape=2), "r": ex.Correlation(2)},
    )
    fit, r = ex.mle(model, y), np.corrcoef(y.T)
    close(fit.params.mu, y.mean(axis=0), EXACT)
    close(fit.params.r, r, EXACT)
    close(fit.stderr.r, (1 - r**2) / np.sqrt(80), EXACT, atol=1e-12)


def negative_binomial(p, d):
    r, log_mean = 1 / p.alpha, d.X @ p.beta
    ways = special.gammaln(d.y + r) - special.gammaln(r) - special.gammaln(d.y + 1)
    return ways + r * jnp.log(r) + d.y * log_mean - (r + d.y) * jnp.log(r + jnp.exp(log_mean))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "peer", "density", "others"),
    [
        ("spector", sm.Logit, lambda p, d: bernoulli(d.y, d.X @ p.beta), {}),
        ("randhie", sm.Poisson, lambda p, d: poisson(d.y, d.X @ p.beta), {}),
        ("randhie", sm.NegativeBinomial, negative_binomial, {"alpha": ex.Positive()}),
    ],
)
def test_matches_statsmodels(name, peer, density, others):
    data = getattr(sm.datasets, name).load()
    design = sm.add_constant(data.exog)
    expected = peer(data.endog, design).fit(method="newton", tol=1e-12, maxiter=100, disp=0)
    model = ex.Model(density, {"beta": ex.Real(shape=design.shape[1]), **others})
    fit = ex.mle(model, {"X": design, "y": data.endog})
    close(np.hstack(list(fit.params.values())), expected.params)
    close([*fit.errors, fit.log_likelihood], [*expected.bse, expected.llf])


@pytest.mark.slow
@pytest.mark.parametrize("model", [ex.families.multivariate_normal(3), ex.families.bernoulli()])
def test_a_start_at_the_optimum_needs_no_second_solver(model):
    model = model.replace()  # with nothing compiled
    y = np.random.default_rng(0).normal(size=(300, 100, 3))
    y = y if "cov" in vars(model.params) else y[..., 0] > 0
    with compilations() as seen:
        assert ex.mle(model, y, batch=True).ok.all()
    assert len(seen) <= 2  # the quick solver, and its guard
