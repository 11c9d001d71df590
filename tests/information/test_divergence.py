import jax
import numpy as np
import numpyro.distributions as dist
import pytest
import scipy.special
import scipy.stats
from support import GAMMA, LINE, NORMAL, close

import estimax as ex


def test_kl_is_zero_only_between_equal_distributions():
    shifts = np.linspace(-1, 1, 5)
    found = ex.kl_divergence(dist.Normal(0.0, 2.0), dist.Normal(shifts, 2.0))
    close(found.value, shifts**2 / 8)
    assert found.method == "closed form"
    found = ex.kl_divergence(dist.Cauchy(0.0, 1.0), dist.Cauchy(shifts, 1.0))
    close(found.value, np.log1p(shifts**2 / 4), 1e-8, 1e-12)
    assert found.method == "quadrature"
    rates = 3 + shifts
    found = ex.kl_divergence(dist.Poisson(3.0), dist.Poisson(rates))
    close(found.value, 3 * np.log(3 / rates) + rates - 3, 1e-8, 1e-12)


def test_kl_is_infinite_without_support_or_convergence():
    assert ex.kl_divergence(dist.Normal(0.0, 1.0), dist.Exponential(1.0)).value == np.inf
    assert ex.kl_divergence(dist.Cauchy(0.0, 1.0), dist.Normal(0.0, 1.0)).value == np.inf
    with pytest.raises(ex.ModelError, match="both discrete or both continuous"):
        ex.kl_divergence(dist.Poisson(1.0), dist.Normal(0.0, 1.0))


def test_kl_between_models_averages_over_the_design():
    data = {"x": np.arange(4.0), "y": np.array([0.1, 0.8, 2.3, 2.9])}
    fit = ex.mle(LINE, data)
    flatter = dict(fit.params) | {"b": fit.params.b - 0.2}
    expected = np.mean((0.2 * data["x"]) ** 2) / (2 * fit.params.s**2)
    close(ex.kl_divergence(fit, (LINE, flatter)).value, expected)


def test_monte_carlo_kl_states_its_error():
    model = ex.Model(
        lambda p, y: jax.scipy.stats.norm.logpdf(y, p.mu),
        {"mu": ex.Real()},
        simulate=lambda key, p, y: p.mu + jax.random.normal(key, y.shape),
    )
    found = ex.kl_divergence((model, {"mu": 0.0}), (NORMAL, {"mu": 1.0, "s": 1.0}))
    close(found.error, 1 / np.sqrt(100_000), 0.05)
    assert abs(found.value - 0.5) < 4 * found.error


def test_under_a_wrong_model_the_mle_tends_to_the_kl_minimiser():
    truth = dist.LogNormal(0.0, 0.5)
    # The nearest gamma has the same E[Y] and E[log Y].
    a = scipy.optimize.brentq(lambda a: np.log(a) - scipy.special.digamma(a) - 0.125, 1, 10)
    nearest = np.array([a, np.exp(0.125) / a])

    def kl(values):
        return ex.kl_divergence(truth, (GAMMA, {"a": values[0], "scale": values[1]})).value

    assert all(
        kl(nearest * (1 + step)) > kl(nearest) > 0 for step in 0.01 * np.r_[np.eye(2), -np.eye(2)]
    )
    y = np.random.default_rng(0).lognormal(0, 0.5, 40_000)
    small, large = (ex.robust(ex.mle(GAMMA, y[:n])) for n in (50, len(y)))
    assert np.all(np.abs(large.optimum.estimate - nearest) < 3 * large.errors)
    excess = [ex.kl_divergence(truth, fit).value - kl(nearest) for fit in (small, large)]
    assert 0 < excess[1] < min(excess[0], 2e-4)
