"""Centred hierarchies sample at default settings, and exactly."""

import numpy as np
import numpyro.distributions as dist
import pytest
from latent_models import eight_schools, volatility
from scipy import special, stats
from support import LINE, close

import estimax as ex
from estimax import families
from estimax.bayes.hierarchy import _effects_of
from estimax.model.batches import make_task
from estimax.model.task import Request


def effects_of(model, data, **options):
    return _effects_of(make_task(model, data, Request("posterior", **options)).objective)


def test_effects_are_found_from_the_priors():
    model, data = eight_schools()
    assert effects_of(model, data) == ("theta",)
    assert effects_of(model, data, fixed={"mu": 0, "tau": 1}) == ()
    assert effects_of(*volatility(30)) == ("h",)
    assert effects_of(LINE, {"x": [1.0, 2, 3], "y": [1.0, 2, 4]}) == ()


@pytest.mark.slow
def test_eight_schools_beside_a_grid():
    model, data = eight_schools()
    mu, tau = np.meshgrid(np.linspace(-15, 25, 200), np.arange(0.025, 60, 0.05))
    y, sigma = np.array(data["y"]), np.array(data["sigma"])
    logs = stats.norm.logpdf(y, mu[..., None], np.hypot(sigma, tau[..., None])).sum(axis=-1)
    mass = special.softmax(logs + stats.norm.logpdf(mu, 0, 5) + stats.cauchy.logpdf(tau, 0, 5))
    first = mu + (y[0] - mu) * tau**2 / (tau**2 + sigma[0] ** 2)
    exact = [np.sum(mass * each) for each in (mu, tau, first, tau < 1)]

    stacked = {name: np.tile(values, (4, 1)) for name, values in data.items()}
    for found in ex.sample(model, data, draws=4000), ex.sample(model, stacked, batch=True):
        draws = found.draws
        assert np.all(found.ok)
        close([draws.mu.mean(), draws.tau.mean(), draws.theta[..., 0].mean()], exact[:3], 0, 0.15)
        close(np.mean(draws.tau < 1), exact[3], 0, 0.015)


@pytest.mark.slow
def test_the_draws_are_exact_where_laplace_is_far_off():
    """Binary pairs, whose spread has its Laplace mode at over twice the true one."""
    counts = np.array([68, 7, 5])
    table = {
        "y": np.repeat([[0, 0], [0, 1], [1, 1]], counts, axis=0).ravel(),
        "g": np.arange(160) // 2,
    }
    priors = {"intercept": dist.Normal(0, 5), "effect_scale": dist.HalfNormal(3)}
    model = families.logistic_regression([], table, groups="g").replace(priors=priors)
    a, s = np.meshgrid(np.linspace(-18, 0, 150), np.arange(0.05, 14, 0.1))
    nodes, weights = special.roots_hermitenorm(150)
    chance = special.expit(a[..., None] + s[..., None] * nodes)
    logs = sum(
        n * np.log(chance**k * (1 - chance) ** (2 - k) @ weights) for k, n in enumerate(counts)
    )
    mass = special.softmax(logs + stats.norm.logpdf(a, 0, 5) + stats.norm.logpdf(s, 0, 3))
    found = ex.sample(model, table)
    assert found.ok
    close(
        [found.mean.intercept, found.mean.effect_scale],
        [np.sum(mass * a), np.sum(mass * s)],
        0,
        0.15,
    )


@pytest.mark.slow
def test_effects_with_two_modes_are_still_noticed():
    model = ex.Model(
        lambda p, y: dist.Normal(p.u**2, 0.3),
        {"u": ex.Real(shape=6), "s": ex.Positive()},
        priors={"u": lambda p: dist.Normal(0.2, p.s), "s": dist.HalfNormal(3)},
        observed=True,
    )
    with pytest.warns(ex.FitWarning):
        assert not ex.sample(model, [4.0, 3.5, 5, 4.2, 3, 6]).ok
