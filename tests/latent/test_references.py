"""Fits beside those of lme4 2.0, glmmTMB 1.1.14 and TMB 1.9.23."""

import numpy as np
import numpyro.distributions as dist
import pytest
from latent_models import BUILDERS, series
from support import NORMAL, close, flagged

import estimax as ex
from estimax import families

pytestmark = pytest.mark.slow

# The log-likelihood, and then estimates, with their errors where those are known.
REFERENCES = {
    "sleepstudy": (
        -875.96967,
        {
            "intercept": (251.405, 6.632),
            "beta[Days]": (10.4673, 1.5022),
            "Subject_scale[intercept]": 23.780,
            "Subject_scale[Days]": 5.7168,
            "Subject_correlation": 0.0813,
            "scale": 25.592,
        },
    ),
    "Penicillin": (
        -166.09417,
        {
            "intercept": (22.9722, 0.7446),
            "plate_scale": 0.84557,
            "sample_scale": 1.77065,
            "scale": 0.549932,
        },
    ),
    "grouseticks": (
        -890.2713,
        {
            "intercept": (0.37278, 0.19637),
            "BROOD_scale": 0.75003,
            "INDEX_scale": 0.54151,
            "LOCATION_scale": 0.52872,
        },
    ),
    "VerbAgg": (
        -4075.700,
        {"beta[Anger]": (0.05741, 0.01679), "id_scale": 1.340, "item_scale": 0.4953},
    ),
    "ohio": (-797.64876, {"intercept": (-3.1014, 0.2190), "id_scale": 2.1648}),
    "volatility": (
        -3438.13441,
        {"mu": (-0.39159, 0.19665), "phi": (0.988129, 0.004295), "s": (0.124207, 0.017788)},
    ),
}


def matches(fit, log_likelihood, estimates):
    close(fit.log_likelihood, log_likelihood, 0, 0.01)
    for label, known in estimates.items():
        place, (value, *error) = fit.names.index(label), np.atleast_1d(known)
        close(fit.optimum.estimate[place], value, 0, 0.01 * fit.errors[place])
        close([fit.errors[place]] * len(error), error, 0.03)


@pytest.mark.parametrize("name", REFERENCES)
def test_reference(name):
    matches(fit := ex.mle(*BUILDERS[name]()), *REFERENCES[name])
    method = {"sleepstudy": "exactly", "Penicillin": "exactly", "ohio": "quadrature"}
    assert fit.ok and method.get(name, "Laplace") in fit.message
    if name == "volatility":
        states = families.random_effects(fit)
        close([states.modes.h[0], states.total_stderr.h[0]], [0.31989, 0.42749], 1e-3)
    if name == "sleepstudy":
        table = families.random_effects(fit).to_frame()
        own = table.loc[["Subject[308,intercept]", "Subject[308,Days]"], ["mode", "stderr"]]
        close(own, [[2.8158, 11.873], [9.0755, 2.2711]], 1e-4)


def test_restricted_likelihood():
    model, table = BUILDERS["sleepstudy"]()
    spreads = {"Subject_scale[intercept]": 24.741, "Subject_scale[Days]": 5.9221}
    errors = {"intercept": (251.405, 6.8246), "beta[Days]": (10.4673, 1.5458)}
    fit = ex.mle(model, table, reml=True)
    matches(fit, -871.81414, spreads | errors | {"Subject_correlation": 0.0656})
    with pytest.raises(ex.ModelError, match="same coefficients"):
        ex.lr_test(fit, ex.mle(families.linear_regression("Reaction ~ Days", table), table))


def test_one_node_is_laplace():
    model, table = BUILDERS["ohio"]()
    matches(ex.mle(ex.marginalize(model, "id", nodes=1), table), -794.93955, {"id_scale": 2.3432})


PAIRS = {"y": [0, 0] * 170 + [0, 1] * 18 + [1, 1] * 12, "g": np.repeat(np.arange(200), 2)}


def test_binary_pairs_need_quadrature():
    fit = ex.mle(families.logistic_regression([], PAIRS, groups="g"), PAIRS)
    matches(fit, -117.2088, {"intercept": -5.0386, "effect_scale": 3.5994})


def test_where_quadrature_is_impossible_the_same_error_is_flagged():
    table = PAIRS | {"h": np.arange(400) % 7}
    model = families.logistic_regression("y ~ 1 + (1|g) + (1|h)", table)
    fit = flagged(ex.Status.APPROXIMATE, model, table, fixed={"h_scale": 0.1})
    assert "g_scale" in fit.message and fit.params.g_scale > 8 and fit.stderr.g_scale > 0
    flagged(ex.Status.APPROXIMATE, model, table, fixed={"h_scale": 0.1}, method="lbfgs")


def test_a_kinked_prior_is_named():
    model = ex.Model(
        lambda p, y: dist.Normal(p.u[:, None], p.s),
        {"u": ex.Real(shape=40), "s": ex.Positive(), "b": ex.Positive()},
        priors={"u": lambda p: dist.Laplace(0, p.b)},
        observed=True,
    )
    with pytest.raises(ex.ModelError, match="effects 'u' has a kink"):
        ex.marginalize(model, "u")


def test_effects_with_no_mode_are_named():
    model, y = series(20)
    endless = model.replace(log_density=lambda p, y: (p.h * y).sum() - p.s)
    with pytest.raises(ValueError, match="no mode"):
        ex.mle(ex.marginalize(endless, "h"), y)


def test_the_error_is_flagged_inside_another_model_and_in_a_posterior():
    table = {"y": [0, 0] * 165 + [0, 1] * 75 + [1, 1] * 60, "g": np.arange(600) // 2}
    rough = ex.marginalize(
        ex.Model(
            lambda p, d: dist.Bernoulli(logits=p.a + p.u[d.g] + 1e-3 * p.v),
            {"a": ex.Real(), "s": ex.Positive(), "u": ex.Real(shape=300), "v": ex.Real()},
            priors={
                "u": lambda p: dist.Normal(0, p.s),
                "v": dist.Normal(),
                "s": dist.HalfNormal(5),
            },
            observed="y",
        ),
        ["u", "v"],
    )
    both = ex.joint({"pairs": rough, "other": NORMAL})
    flagged(ex.Status.APPROXIMATE, both, {"pairs": table, "other": np.array([1.0, 2, 4])})
    with pytest.warns(ex.FitWarning, match="APPROXIMATE"):
        assert not ex.laplace(rough, table).ok


def in_groups(mean, prior, **kinds):
    kinds |= {"s": ex.Positive(), "u": ex.Real(shape=100)}
    model = ex.Model(
        lambda p, y: dist.Normal(mean(p)[:, None], p.s), kinds, priors={"u": prior}, observed=True
    )
    return ex.marginalize(model, "u")


NOISE = np.random.default_rng(0).normal(size=(100, 2))
SIDES = np.where(np.arange(100) % 2, 1.0, -1.0)[:, None]


def test_a_second_mode_of_the_effects_is_flagged():
    def two_classes(p):
        return dist.MixtureSameFamily(
            dist.Categorical(np.ones(2) / 2), dist.Normal(p.a * np.array([-1, 1]), 0.1)
        )

    with pytest.warns(ex.FitWarning):
        assert not ex.mle(in_groups(lambda p: p.u, two_classes, a=ex.Positive()), SIDES + NOISE).ok


def test_a_jump_in_the_effects_is_not_ok():
    stepped = in_groups(lambda p: p.mu + 2.0 * (p.u > 0), dist.Normal(), mu=ex.Real())
    with pytest.warns(ex.FitWarning):
        assert not ex.mle(stepped, 1 + SIDES + NOISE).ok


def test_a_kink_in_the_likelihood_is_named():
    table = {"y": (SIDES + NOISE).ravel(), "g": np.arange(200) % 20}
    with pytest.raises(ex.ModelError, match="on a kink"):
        ex.mle(families.regression(families.laplace(), "y ~ (1|g)", table), table)
