import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats as st
from support import LINE, NORMAL, close, flagged

import estimax as ex

Y = np.array([1.0, 2.5, 4.0])


def test_pure_methods():
    model = NORMAL.replace(priors={"mu": lambda p: dist.Normal(0, p.s), "s": dist.Normal(1, 2)})
    p = {"mu": 1.5, "s": 2.0}
    likelihood = st.norm.logpdf(Y, 1.5, 2).sum()
    prior = st.norm.logpdf(1.5, 0, 2) + st.truncnorm.logpdf(2, -0.5, np.inf, 1, 2)
    close([model.log_likelihood(p, Y), model.log_prior(p)], [likelihood, prior], 1e-12)
    close(jax.jit(model.log_joint)(p, Y), likelihood + prior, 1e-12)
    with pytest.raises(AttributeError, match="immutable"):
        model.priors = None


@pytest.mark.slow
def test_a_prior_narrows_the_range():
    model = NORMAL.replace(priors={"mu": dist.Uniform(-1, 2)})
    assert flagged(ex.Status.AT_BOUNDARY, model, Y, verb=ex.map_estimate).params.mu == 2


def test_awkward_names():
    model = ex.Model(
        lambda p, d: (
            -((d.values - p.shape) ** 2)
            - (d["lambda"] - p.values) ** 2
            - (d.items - p["lambda"]) ** 2
        ),
        {"shape": ex.Real(), "values": ex.Real(), "lambda": ex.Real()},
    )
    fit = ex.mle(model, {"values": Y, "lambda": 2 * Y, "items": 3 * Y})
    close([fit.params.shape, fit.params.values, fit.params["lambda"]], [2.5, 5, 7.5])


def test_names_are_escaped_in_html():
    model = ex.Model(lambda p, y: -((y - p["<b>"]) ** 2), {"<b>": ex.Real()})
    html = ex.mle(model, Y)._repr_html_()
    assert "&lt;b&gt;" in html
    assert "<b>" not in html


def test_printed_table():
    lines = str(ex.mle(NORMAL, [48, 55, 61, 39, 52, 45])).splitlines()
    assert lines[0] == "Maximum likelihood fit to 6 observations"
    assert lines[4].split() == ["mu", "50.000", "2.8868", "41.871", "58.129"]  # Student's interval


@pytest.mark.parametrize(
    ("density", "message"),
    [
        (lambda p, y: -np.log(p.a) * y, "NumPy.*jnp.log"),
        (lambda p, y: y * p.a if p.a > 0 else -y, "`if`.*jnp.where"),
        (lambda p, y: y * math.log(p.a), "math.*jnp.log"),
        (lambda p, y: y[y > p.a], "mask.*jnp.where"),
        (lambda p, y: y * p.aa, "no parameter 'aa'. Did you mean 'a'"),
        (lambda p, y: dist.Normal(p.a + 0 * y), "observed="),
        (lambda p, y: y * jnp.ones(2) * p.a, r"shape \(3,\)"),
        (lambda p, y: None, "must return"),
    ],
)
def test_faulty_log_densities(density, message):
    with pytest.raises(ex.ModelError, match=message):
        ex.mle(ex.Model(density, {"a": ex.Real()}), Y)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"init": {"sigma": 1}}, "no parameter 'sigma'.*mu, s"),
        ({"init": {"s": -1}}, r"init\['s'\] is -1.*from 0"),
        ({"fixed": {"mu": [1, 2]}}, r"shape \(2,\).*shape \(\)"),
        ({"init": [1, 2]}, "map names to values"),
        ({"method": "adam"}, "'newton', 'lbfgs'"),
        ({"batch_size": 2}, "optax"),
        ({"starts": 0}, "at least 1"),
        ({"missing": "skip"}, "'drop'"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ex.ModelError, match=message):
        ex.mle(NORMAL, Y, **options)


def test_wrong_declarations():
    with pytest.raises(ex.ModelError, match="outside its range"):
        ex.Simplex(2, init=[0.5, 0.6])
    with pytest.raises(ex.ModelError, match="give it a kind"):
        ex.Model(lambda p, y: y, {"a": 1.0})
    with pytest.raises(ex.ModelError, match="no parameter 'sigma'"):
        NORMAL.replace(priors={"sigma": dist.HalfNormal()})
    with pytest.raises(ex.DataError, match=r"no column 'x'.*X, y"):
        ex.mle(LINE, {"X": Y, "y": Y})
    with pytest.raises(TypeError, match="iterations"):
        ex.mle(NORMAL, Y, iterations=3)
