import pickle

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from arviz_stats.base import array_stats
from jax.scipy import stats
from scipy import signal
from scipy import stats as st
from support import close, compilations

import estimax as ex
from estimax.results.diagnostics import convergence
from estimax.results.pareto import psis

MEAN = ex.Model(
    lambda p, y: dist.Normal(p.mu, 2.0),
    {"mu": ex.Real()},
    priors={"mu": dist.Normal(1, 3)},
    observed=True,
)
Y = np.random.default_rng(0).normal(4, 2, 50)
SCHOOLS = {"y": [28, 8, -3, 7, -1, 1, 18, 12], "sigma": [15, 10, 16, 11, 9, 11, 10, 18]}


def exact(y):
    variance = 1 / (1 / 9 + y.shape[-1] / 4)
    return variance * (1 / 9 + y.sum(axis=-1) / 4), np.sqrt(variance)


def matches(draws, mean, sd):
    """Within four Monte Carlo errors, in the mean and in the variance."""
    for values, expected in ((draws, mean), ((draws - mean) ** 2, sd**2)):
        error = values.std() / np.sqrt(array_stats.ess(values, 0, 1, method="mean"))
        assert abs(values.mean() - expected) < 4 * error


def untrusted(cause, verb, *args, **options):
    with pytest.warns(ex.FitWarning, match=cause) as caught:
        posterior = verb(*args, **options)
    assert len(caught) == 1
    assert not np.all(posterior.ok)
    return posterior


@pytest.mark.slow
def test_gaussian_mean_is_conjugate():
    posterior = ex.sample(MEAN, Y, seed=0)
    assert posterior.ok
    assert posterior.draws.mu.shape == (4, 1000)
    matches(posterior.draws.mu, *exact(Y))
    assert "rhat" in str(posterior)
    assert list(posterior.to_frame().index) == ["mu"]


def test_seeds_and_compiled_code_are_reused():
    first = ex.sample(MEAN, Y, seed=1)
    ex.mle(MEAN, Y)
    key = jax.random.key(1)
    with compilations() as seen:
        assert np.array_equal(ex.sample(MEAN, Y, seed=key).samples, first.samples)
        assert not np.array_equal(ex.sample(MEAN, Y, seed=2).samples, first.samples)
        for shift in range(3):
            ex.mle(MEAN, Y + shift)
            ex.sample(MEAN, Y + shift, draws=1200, chains=3)
    assert not seen


@pytest.mark.slow
def test_posterior_against_a_bound():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y, p.mu), {"mu": ex.Positive()})
    posterior = ex.sample(model, [-0.9, 0.4, -0.6, 0.1, -0.5, 0.3])
    matches(posterior.draws.mu, 0.26282955, 0.21218243)


def test_sampling_keeps_the_jacobian():
    model = ex.Model(lambda p, y: dist.Binomial(10, p.q), {"q": ex.Interval(0, 1)}, observed=True)
    matches(ex.sample(model, [2]).draws.q, 0.25, 0.12009612)


def test_simplex_and_fixed_values():
    model = ex.Model(
        lambda p, y: p.power * jnp.log(p.q[y]), {"q": ex.Simplex(3), "power": ex.Positive()}
    )
    posterior = ex.sample(model, [0, 0, 2], fixed={"power": 2})
    assert np.all(posterior.draws.power == 2)
    expected = st.dirichlet([5, 1, 3])
    for k in range(3):
        matches(posterior.draws.q[..., k], expected.mean()[k], np.sqrt(expected.var()[k]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::estimax.FitWarning")  # the hard edge counts as divergent
@pytest.mark.parametrize("init", [{"theta": 200}, None])
def test_sampler_starts_inside_the_support(init):
    model = ex.Model(lambda p, y: dist.Uniform(0, p.theta), {"theta": ex.Positive()}, observed=True)
    draws = ex.sample(model, [131, 118, 176, 124, 149], init=init, draws=4000).draws.theta
    below = 1.0 * (draws < 209.30045)
    size = array_stats.ess(below, 0, 1, method="mean")
    assert size > 400
    assert abs(below.mean() - 0.5) < 4 * 0.5 / np.sqrt(size)


@pytest.mark.slow
def test_a_funnel_is_flagged_unless_it_is_standardised():
    model = ex.Model(
        lambda p, d: stats.norm.logpdf(d.y, p.theta, d.sigma),
        {"theta": ex.Real(shape=8), "mu": ex.Real(), "tau": ex.Positive()},
        priors={
            "theta": lambda p: dist.Normal(p.mu, p.tau),
            "mu": dist.Normal(0, 5),
            "tau": dist.HalfCauchy(5),
        },
    )
    assert ex.sample(model, SCHOOLS).ok
    pair = model.replace(params={**model.params, "theta": ex.Real(shape=2)})  # too few for effects
    untrusted("DIVERGENCES|RHAT|ESS", ex.sample, pair, {n: SCHOOLS[n][:2] for n in SCHOOLS})
    untrusted("NO_MODE", ex.laplace, model, SCHOOLS)


@pytest.mark.slow
def test_hierarchy_of_two_thousand_with_no_mode():
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(y, p.theta),
        {"theta": ex.Real(shape=2000), "tau": ex.Positive()},
        priors={"theta": lambda p: dist.Normal(0, p.tau)},
    )
    y = np.random.default_rng(1).normal(0, 3, 2000)
    posterior = ex.sample(model, y)
    tau = np.linspace(2, 4, 4001)
    weights = np.exp(
        (logs := st.norm.logpdf(y[:, None], 0, np.hypot(1, tau)).sum(axis=0)) - logs.max()
    )
    mean = np.average(tau, weights=weights)
    matches(posterior.draws.tau, mean, np.sqrt(np.average((tau - mean) ** 2, weights=weights)))


@pytest.mark.slow
def test_improper_posterior_drifts():
    model = ex.Model(lambda p, y: y * jax.nn.log_sigmoid(p.b), {"b": ex.Real()})
    assert "in b" in untrusted("DRIFT", ex.sample, model, [1, 1, 1]).message


def test_missed_mode():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y, p.root**2), {"root": ex.Real(init=1)})
    untrusted("MISSED_MODE", ex.sample, model, Y + 20)


def test_too_few_draws():
    untrusted("ESS.*mu", ex.sample, MEAN, Y, draws=40)


@pytest.mark.slow
def test_bad_data():
    with pytest.raises(ex.DataError, match="row 3"):
        ex.sample(MEAN, np.where(np.arange(50) == 3, np.nan, Y))
    data = np.stack([Y, Y * np.nan, Y + 5])
    posteriors = untrusted("1 BAD_DATA", ex.sample, MEAN, data, batch=True)
    assert list(posteriors.ok) == [True, False, True]
    assert np.isnan(posteriors[1].samples).all()
    matches(posteriors[2].draws.mu, *exact(Y + 5))
    assert len(posteriors.to_frame()) == 3


@pytest.mark.slow
def test_ragged_batch():
    data = [Y[:7], Y[:30]]
    for posterior, y in zip(ex.sample(MEAN, data, batch=True), data, strict=True):
        matches(posterior.draws.mu, *exact(y))
        assert posterior.pointwise().shape == (4, 1000, len(y))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::estimax.FitWarning")  # short chains are meant here
def test_simulation_based_calibration():
    model = ex.Model(
        lambda p, y: dist.Normal(p.mu, p.s),
        {"mu": ex.Real(), "s": ex.Positive()},
        priors={"mu": dist.Normal(0, 2), "s": dist.LogNormal(0, 0.5)},
        observed=True,
    )
    rng = np.random.default_rng(2)
    truth = np.c_[rng.normal(0, 2, 600), rng.lognormal(0, 0.5, 600)]
    data = rng.normal(truth[:, :1], truth[:, 1:], (600, 4))
    thinned = ex.sample(model, data, batch=True, chains=1, draws=190).samples[:, 0, ::10]
    for ranks in np.sum(thinned < truth[:, None], axis=1).T:
        assert st.chisquare(np.bincount(ranks, minlength=20)).pvalue > 0.005


def test_arviz_and_pickle():
    posterior = ex.sample(MEAN, Y)
    found = posterior.to_arviz()
    close(arviz.ess(found)["mu"], posterior.ess.mu, 1e-3)
    assert found.sample_stats["diverging"].shape == (4, 1000)
    expected = st.norm.logpdf(Y, posterior.draws.mu[..., None], 2)
    close(found.log_likelihood["y"], expected)
    copy = pickle.loads(pickle.dumps(posterior))
    close(copy.pointwise(model=MEAN, data=Y), expected)


def test_diagnostics_match_arviz():
    noise = np.random.default_rng(3).normal(size=(4, 4, 501))
    draws = np.stack(
        [
            noise[0],
            signal.lfilter([1], [1, -0.9], noise[1]),
            noise[2] * [[5], [1], [1], [1]],
            np.round(noise[3], 1),
        ]
    )
    rhat, bulk, tail = convergence(draws)
    close(rhat, array_stats.rhat(draws), 1e-6)
    close(bulk, array_stats.ess(draws), 0.01)
    close(tail[:3], array_stats.ess(draws[:3], method="tail", prob=(0.05, 0.95)), 0.05)


@pytest.mark.slow
def test_approximations_of_a_correlated_gaussian():
    model = ex.Model(lambda p, d: stats.norm.logpdf(d.y, d.X @ p.b), {"b": ex.Real(shape=2)})
    design = np.c_[np.ones(50), np.linspace(3, 5, 50)]
    data, precision = {"X": design, "y": Y}, design.T @ design
    mean, sd = np.linalg.solve(precision, design.T @ Y), np.sqrt(np.diag(np.linalg.inv(precision)))
    for posterior in (ex.laplace(model, data), ex.variational(model, data)):
        assert posterior.pareto_k < 0.7
        close((posterior.mean.b - mean) / sd, 0, atol=0.08)
        close(posterior.sd.b, sd, 0.05)
    narrow = untrusted("PARETO_K", ex.variational, model, data, method="mean-field")
    close(narrow.sd.b, np.diag(precision) ** -0.5, 0.05)


def test_approximate_batch():
    data = np.stack([Y, Y - 9])
    for verb in (ex.laplace, ex.variational):
        close(verb(MEAN, data, batch=True).mean.mu, exact(data)[0], atol=0.03)


def test_a_prior_whose_support_moves_with_another_parameter():
    model = ex.Model(
        lambda p, y: 0 * y * p.inner,
        {"inner": ex.Real(), "outer": ex.Real()},
        priors={"inner": lambda p: dist.Uniform(0, p.outer), "outer": dist.Uniform(0, 10)},
    )
    draws = ex.sample(model, [0.0]).draws
    matches(draws.outer, 5, 10 / np.sqrt(12))
    matches(draws.inner / draws.outer, 0.5, 1 / np.sqrt(12))


HURDLE = ex.Model(
    lambda p, y: jnp.where(y > 0, -((jnp.log(y) - p.m) ** 2) / 2, 0), {"m": ex.Real()}
)


@pytest.mark.slow
@pytest.mark.parametrize("verb", [ex.sample, ex.laplace, ex.variational])
def test_a_logarithm_in_an_unused_branch(verb):
    posterior = verb(HURDLE, np.array([0, 0, 1.0, 2.0, 4.0, 8.0]))
    close([posterior.mean.m, posterior.sd.m], [1.5 * np.log(2), 0.5], 0.06)


@pytest.mark.parametrize("draws", [100, 226, 1000, 4000])
def test_pareto_smoothing_matches_arviz(draws):
    rng = np.random.default_rng(0)
    ratios = np.vstack(
        [
            rng.normal(size=(3, draws)) * [[0.01], [1], [8]],
            rng.exponential(size=(2, draws)) * [[0.7], [-1]],
            rng.normal(size=draws // 2).repeat(2),
        ]
    )
    (weights, shapes), (expected, known) = psis(ratios), array_stats.psislw(-ratios)
    close(shapes, known, 1e-8)
    close(np.sort(weights), np.sort(expected), 1e-8)


def test_pareto_smoothing_at_its_extremes():
    ratios = np.zeros((2, 400))
    ratios[1, 0] = 1e4
    weights, shapes = psis(ratios)
    close(np.exp(weights[0]), 1 / 400)
    assert shapes.tolist() == [0, np.inf]
