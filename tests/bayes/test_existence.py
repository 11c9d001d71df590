"""A number that does not exist is not reported."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from support import close, reals

import estimax as ex

Y = np.random.default_rng(0).lognormal(3, 0.5, 30)


def located(prior):
    return ex.Model(
        lambda p, y: dist.Normal(p.m, 5), reals("m"), priors={"m": prior}, observed=True
    )


MODEL = located(dist.Normal(0, 30))


def test_bayes_factors_need_the_same_data():
    def every_way(y):
        posterior = ex.laplace(MODEL, y)
        grid = ex.grid_posterior(MODEL, y, {"m": np.linspace(-10, 40, 200)})
        exact = ex.conjugate("normal", y[:10], prior=dist.Normal(0, 30), scale=5).update(y[10:])
        return [ex.evidence(posterior, method="laplace"), grid, exact, posterior]

    own, logged = every_way(Y), every_way(np.log(Y))
    for one in own:
        for other in logged:
            with pytest.raises(ex.DataError, match="different data"):
                ex.bayes_factors({"y": one, "log y": other})
    same = ex.bayes_factors({"a": own[0], "b": every_way(Y[::-1])[2]})
    close(same.log_bayes_factor["b"], 0, atol=1e-6)


def test_an_outcome_under_another_name_is_compared_too():
    named = MODEL.replace(observed="log_y")
    with pytest.raises(ex.DataError, match="observed values differ"):
        ex.bayes_factors(
            {"y": ex.laplace(MODEL, Y), "log": ex.laplace(named, {"log_y": np.log(Y)})}
        )


@pytest.mark.parametrize(
    "prior", [dist.Normal(0, 1).mask(False), dist.Normal(0, 1).mask(False).expand([])]
)
def test_a_masked_prior_has_no_evidence(prior):
    with pytest.raises(ex.ModelError, match="'m' has an improper prior"):
        ex.evidence(ex.laplace(located(prior), Y), method="laplace")
    grid = ex.grid_posterior(located(prior), Y, {"m": [20, 25]})
    with pytest.raises(ex.ModelError, match="no evidence for flat"):
        ex.bayes_factors({"flat": grid, "proper": ex.grid_posterior(MODEL, Y, {"m": [20, 25]})})


@pytest.mark.slow
def test_a_likelihood_that_levels_off_has_no_posterior():
    y, model = np.random.default_rng(0).standard_t(2, 300), ex.families.student_t()
    for verb in (ex.sample, ex.laplace):
        with pytest.warns(ex.FitWarning, match="one end of df, so the posterior is improper"):
            assert not verb(model, y).ok
    assert ex.sample(model.replace(priors={"df": dist.Gamma(2, 0.1)}), y).ok


@pytest.mark.slow
def test_clipped_probabilities_do_not_make_a_posterior_improper():
    x = np.linspace(-2, 2, 40)
    y = np.random.default_rng(0).random(40) < jax.nn.sigmoid(x)
    model = ex.Model(
        lambda p, d: dist.Bernoulli(jax.nn.sigmoid(p.a + p.b * d.x)), reals("a", "b"), observed="y"
    )
    assert ex.sample(model, {"x": x, "y": y}).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "priors"),
    [(ex.Interval(-np.pi, np.pi), None), (ex.Real(), {"mu": dist.VonMises(0.0, 0.01)})],
)
def test_an_angle_at_its_seam(kind, priors):
    angles = np.array([2.9, 3.05, -3.1, -2.95, 3.12, 2.7, -2.8, -3, 2.95, -2.6])
    model = ex.Model(
        lambda p, y: dist.VonMises(p.mu, 20.0), {"mu": kind}, priors=priors, observed=True
    )
    with pytest.warns(ex.FitWarning, match="other end of the range of mu"):
        assert not ex.sample(model, angles).ok
    assert ex.sample(model, angles % (2 * np.pi) - np.pi).ok


def test_a_subsampled_plate_takes_every_row():
    def function(y):
        m = numpyro.sample("m", dist.Normal(0, 10))
        with numpyro.plate("rows", len(y), subsample_size=5) as rows:
            numpyro.sample("y", dist.Normal(m, 1), obs=y[rows])

    data = {"y": np.arange(20.0)}
    fit = ex.mle(ex.from_numpyro(function, data), data)
    close([fit.params.m, fit.stderr.m, fit.n_obs], [9.5, 20**-0.5, 20])


@pytest.mark.parametrize("sites", [1, 2])
def test_masked_rows_are_no_observations(sites):
    def function(y, seen):
        m = numpyro.sample("m", dist.Normal(0, 10))
        with numpyro.plate("rows", len(y)), numpyro.handlers.mask(mask=seen):
            for site in range(sites):
                numpyro.sample(f"y{site}", dist.Normal(m, 1), obs=y)

    data = {"y": np.arange(10.0), "seen": np.arange(10) < 6}
    fit = ex.mle(ex.from_numpyro(function, data), data)
    close([fit.params.m, fit.n_obs, ex.robust(fit).stderr.m], [2.5, 6, np.sqrt(17.5 / 30)])
