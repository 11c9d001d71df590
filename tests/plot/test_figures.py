import sys

import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats as st
from support import LINE, NORMAL, close

import estimax as ex

matplotlib.use("Agg")
Y = np.random.default_rng(0).normal(3, 2, 60)


def line(ax, label):
    return next(each for each in ax.lines if each.get_label().startswith(label)).get_data()


def test_density():
    grid, density = line(ex.plot.fit(ex.mle(NORMAL, Y)), "fit")
    close(density, st.norm.pdf(grid, Y.mean(), Y.std()))


def test_curve_and_residuals():
    x = np.linspace(0, 5, 60)
    fit, coefficients = ex.mle(LINE, {"x": x, "y": Y + x}), np.polyfit(x, Y + x, 1)
    for options in ({}, {"curve": lambda p, x: p.a + p.b * x}):
        ax = ex.plot.fit(fit, **options)
        grid, mean = line(ax, "fit")
        close(mean, np.polyval(coefficients, grid))
        close(ax.child_axes[0].lines[1].get_ydata(), Y + x - np.polyval(coefficients, x), atol=1e-8)


def test_profile_and_contour():
    fit = ex.mle(NORMAL, Y)
    mu, drop = line(ex.plot.profile(fit, "mu"), "profile")
    close(drop, 30 * np.log1p((mu - Y.mean()) ** 2 / Y.var()), atol=1e-4)
    mu, s = line(ex.plot.contour(fit, ["mu", "s"], levels=[0.9]), "profile")
    drops = fit.log_likelihood - st.norm.logpdf(Y[:, None], mu, s).sum(axis=0)
    close(drops, st.chi2.ppf(0.9, 2) / 2, 1e-3)


@pytest.mark.slow
def test_prior_likelihood_and_posterior():
    model = NORMAL.replace(priors={"mu": dist.Normal(1, 0.5)})
    ax = ex.plot.bayes(ex.sample(model, Y, fixed={"s": 2}), "mu")
    grid, prior = line(ax, "prior")
    close(prior, st.norm.pdf(grid, 1, 0.5))
    close([line(ax, "MLE")[0][0], line(ax, "MAP")[0][0]], [Y.mean(), (4 + Y.sum() / 4) / 19])


@pytest.mark.slow
def test_study():
    study = ex.study(NORMAL, {"mu": 0, "s": 2}, n=[10, 60], replications=200)
    close(line(ex.plot.study(study, "mu"), "Cram")[1], [0.4, 4 / 60])
    grid, normal = line(ex.plot.sampling_distribution(study, "mu", n=10), "normal")
    close(normal, st.norm.pdf(grid, 0, 0.4**0.5))


@pytest.mark.filterwarnings("ignore::estimax.FitWarning")
def test_batch():
    ax = ex.plot.batch(ex.mle(NORMAL, np.stack([Y, Y + 1, Y * np.nan]), batch=True))
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["OK: 2", "BAD_DATA: 1 (not drawn)"]


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"estimax\[plot\]"):
        ex.plot.fit(ex.mle(NORMAL, Y))


def test_a_formula_is_drawn_against_its_covariate():
    x = np.linspace(0, 5, 60)
    table = {"dose": x, "other": Y[::-1], "y": Y + x**2}
    ax = ex.plot.fit(ex.mle(ex.families.linear_regression("y ~ dose + I(dose**2)", table), table))
    grid, mean = line(ax, "fit")
    close(mean, np.polyval(np.polyfit(x, table["y"], 2), grid))
    ax = ex.plot.fit(ex.mle(ex.families.linear_regression(["dose", "other"]), table))
    assert ax.child_axes[0].get_xlabel() == "fitted mean"


def test_a_point_mass_is_no_density():
    fit = ex.mle(ex.families.censored(ex.families.normal(), high=4), np.minimum(Y, 4))
    close(line(ex.plot.fit(fit), "its fitted")[1], st.norm.sf(4, *fit.optimum.estimate))


def test_extended_and_binned_fits():
    model, (counts, edges) = ex.families.extended(ex.families.normal()), np.histogram(Y, 8)
    for fit in (ex.mle(model, Y), ex.mle(ex.families.binned(model, edges), counts)):
        ax = ex.plot.fit(fit)
        grid, density = line(ax, "fit")
        close(density, st.norm.pdf(grid, fit.params.loc, fit.params.scale))
        assert np.abs(ax.child_axes[0].lines[1].get_ydata()).max() < 3
