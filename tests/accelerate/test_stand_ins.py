from functools import partial

import jax
import numpy as np
import pytest
from jax.scipy import special
from scipy import special as sp
from scipy import stats
from support import close

import estimax as ex
from estimax.accelerate import faster
from estimax.accelerate.stand_ins import STAND_INS
from estimax.model import gamma
from estimax.model.special import with_derivatives

X = np.r_[
    np.geomspace(1e-30, 1e30, 997), np.linspace(0.01, 20, 999), 1 + np.geomspace(1e-15, 0.1, 50)
]


def test_gamma_functions_are_accurate():
    close(jax.jit(gamma.digamma)(X), sp.digamma(X), 1e-14, 3e-15)
    close(jax.jit(gamma.trigamma)(X), sp.polygamma(1, X), 1e-14)


def test_negative_arguments_are_reflected():
    x = -np.r_[np.geomspace(1e-9, 0.99, 50), 1.5, 2.999, 7.3, 7.7, 123.456]
    slope = jax.grad(STAND_INS["lgamma"])
    close(jax.vmap(jax.grad(slope))(x), sp.zeta(2, x), 1e-12)
    close(jax.vmap(slope)(x), sp.digamma(x), 1e-12, 1e-14)
    close(STAND_INS["lgamma"](x), sp.gammaln(x), 1e-13, 1e-14)


def test_the_third_derivative_of_log_gamma():
    x = np.array([0.01, 1, 2.5, 8, 30])
    close(jax.vmap(jax.grad(jax.hessian(STAND_INS["lgamma"])))(x), sp.polygamma(2, x), 1e-12)


def test_fast_powers_are_accurate():
    x, y = np.meshgrid([-2.5, -1, 0, 1e-9, 0.3, 1, 7, 1e9, np.inf], [-3, -2, -0.5, 0, 1, 2, 2.5])
    value, slope = jax.jvp(lambda x: STAND_INS["pow"](x, y), (x,), (np.ones_like(x),))
    with np.errstate(all="ignore"):
        close(value, x**y, 1e-13)
        close(slope, y * x ** (y - 1), 1e-13)


@pytest.mark.parametrize(
    "function",
    [
        special.gammaln,
        special.digamma,
        jax.nn.softplus,
        lambda x: x**x,
        lambda x: special.betaln(x, 2),
    ],
)
def test_each_stand_in_is_put_in_place_unless_plain(function, monkeypatch):
    def program(function):
        return str(jax.make_jaxpr(jax.grad(function))(2.0))

    monkeypatch.delenv("ESTIMAX_PLAIN", raising=False)
    assert program(faster(function)) != program(function)
    with ex.plain():
        assert faster(function) is function


@pytest.mark.parametrize("looped", [False, True])
def test_data_that_lie_on_a_threshold_stay_there(looped):
    def row(p, y, k):
        return -((y - p.a - p.b * (10.0**k >= 1000)) ** 2)

    def terms(p, d):
        return jax.lax.map(lambda yk: row(p, *yk), (d.y, d.k)) if looped else row(p, d.y, d.k)

    k = np.tile(np.arange(6.0), 20)
    model = ex.Model(terms, {"a": ex.Real(), "b": ex.Real()})
    close(ex.mle(model, {"k": k, "y": 1 + 2.0 * (k >= 3)}).optimum.estimate, [1, 2])


def test_a_product_of_flags():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = ex.Model(lambda p, X: -((p.a - ((X[:, 0] > 0) @ (X > 0)).sum()) ** 2), {"a": ex.Real()})
    close(ex.mle(model, X).params.a, 3)


def test_incomplete_beta_in_its_shape():
    function = with_derivatives(lambda a: special.betainc(a, 1.0, 0.3))
    close(jax.jit(jax.hessian(function))(2.5), 0.3**2.5 * np.log(0.3) ** 2, 1e-8)


def test_the_stand_in_for_betaln_is_accurate():
    a, b = np.meshgrid([1e-9, 0.5, 3, 7.9, 8, 40, 1e4], [-2.25, 1e-3, 0.5, 8, 1e3, 1e15])
    betaln = STAND_INS["_betaln"]
    close(betaln(a, b), sp.betaln(a, b), 1e-11, 1e-14)
    close(jax.grad(betaln)(1e9, 0.5), -0.5e-9 - 0.125e-18, 1e-6)  # from the asymptotic series
    close(jax.grad(betaln)(9.0, 9.0), sp.digamma(9) - sp.digamma(18), 1e-13)


def test_jaxs_gumbel_density_can_be_fitted():
    y, kinds = np.random.default_rng(0).gumbel(2, 3, 50), {"loc": ex.Real(), "s": ex.Positive()}
    model = ex.Model(lambda p, y: jax.scipy.stats.gumbel_r.logpdf(y, p.loc, p.s), kinds)
    close(ex.mle(model, y).optimum.estimate, stats.gumbel_r.fit(y))


def test_logaddexp_keeps_its_derivatives_in_the_tails():
    x = np.array([-700, -40, -1, 0, 1e-9, 2, 40, 700])
    derivative = partial(STAND_INS["logaddexp"], 0.0)
    up, down = sp.expit(x), sp.expit(-x)
    for exact in (np.logaddexp(x, 0), up, up * down, -up * down * np.tanh(x / 2)):
        close(jax.vmap(derivative)(x), exact, 1e-6 if exact[0] > 0 > exact[-1] else 1e-13)
        derivative = jax.grad(derivative)
    both = jax.hessian(lambda v: STAND_INS["logaddexp"](*v))
    close(both(np.array([1.0, 3.0])), sp.expit(2) * sp.expit(-2) * np.array([[1, -1], [-1, 1]]))
