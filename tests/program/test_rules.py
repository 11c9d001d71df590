from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import special
from scipy import special as sp
from scipy import stats
from support import close

import estimax as ex
from estimax.execute.compile import compiled
from estimax.execute.fuse import fused
from estimax.program.derivatives import expand
from estimax.program.flat import rewrite
from estimax.program.hoist import Hoisted
from estimax.program.rules import FAST, QUICK_TO_COMPILE
from estimax.program.special import DIFFERENCED, STAND_INS

X = np.r_[
    np.geomspace(1e-30, 1e30, 997), np.linspace(0.01, 20, 999), 1 + np.geomspace(1e-15, 0.1, 50)
]


@pytest.mark.parametrize(
    ("function", "exact", "x", "atol"),
    [
        (jnp.log, np.log, np.r_[X, 1e300, 1e-300, 0, -1, np.inf, np.nan], 0),
        (jnp.log1p, np.log1p, np.r_[X, -X[X < 1], 0, -1, -2, np.inf], 0),
        (special.gammaln, sp.gammaln, np.r_[X, 0, -1, -40, np.inf], 1e-14),
        (special.digamma, sp.digamma, X, 3e-15),
        (jax.vmap(jax.grad(special.digamma)), lambda x: sp.polygamma(1, x), X, 0),
    ],
)
def test_fast_functions_are_accurate(function, exact, x, atol):
    with np.errstate(all="ignore"):
        close(jax.jit(rewrite(function, FAST))(x), exact(x), 1e-14, atol)


def test_fast_powers_are_accurate():
    x, y = np.meshgrid([-2.5, -1, 0, 1e-9, 0.3, 1, 7, 1e9, np.inf], [-3, -2, -0.5, 0, 1, 2, 2.5])
    with np.errstate(all="ignore"):
        close(jax.jit(rewrite(jnp.power, FAST))(x, y), x**y, 1e-13)


def test_like_sums_share_a_loop_unless_one_needs_another():
    def moments(y):
        mean = jnp.sum(y) / len(y)
        return mean, jnp.sum(y**2), jnp.sum((y - mean) ** 2), jnp.sum((y - mean) ** 3)

    y, run = np.arange(20.0) ** 2, rewrite(moments, {})
    close(
        compiled(run, "latency")(y),
        [y.mean(), *(np.sum(z) for z in (y**2, (y - 123.5) ** 2, (y - 123.5) ** 3))],
    )
    assert str(jax.make_jaxpr(partial(fused, run))(y)).count(" reduce[") == 2
    assert " reduce[" not in str(jax.make_jaxpr(partial(fused, lambda y: run(jnp.sort(y))))(y))


def test_negative_arguments_are_reflected():
    x = -np.r_[np.geomspace(1e-9, 0.99, 50), 1.5, 2.999, 7.3, 7.7, 123.456]
    trigamma = jax.vmap(jax.grad(special.digamma))
    close(rewrite(trigamma, QUICK_TO_COMPILE)(x), sp.zeta(2, x), 1e-12)
    close(rewrite(special.digamma, FAST)(x), sp.digamma(x), 1e-12, 1e-14)
    close(rewrite(special.gammaln, FAST)(x), sp.gammaln(x), 1e-13, 1e-14)


@pytest.mark.parametrize("looped", [False, True])
def test_data_that_lie_on_a_threshold_stay_there(looped):
    def row(p, y, k):
        return -((y - p.a - p.b * (10.0**k >= 1000)) ** 2)

    def terms(p, d):
        return jax.lax.map(lambda yk: row(p, *yk), (d.y, d.k)) if looped else row(p, d.y, d.k)

    k = np.tile(np.arange(6.0), 20)
    model = ex.Model(terms, {"a": ex.Real(), "b": ex.Real()})
    close(ex.mle(model, {"k": k, "y": 1 + 2.0 * (k >= 3)}).report.estimate, [1, 2])


def test_a_product_of_flags():
    X = np.random.default_rng(0).normal(size=(200, 3))
    model = ex.Model(lambda p, X: -((p.a - ((X[:, 0] > 0) @ (X > 0)).sum()) ** 2), {"a": ex.Real()})
    close(ex.mle(model, X).params.a, 3)


def test_incomplete_beta_in_its_shape():
    function = rewrite(lambda a: special.betainc(a, 1.0, 0.3), DIFFERENCED, differentiable=True)
    close(jax.jit(jax.hessian(function))(2.5), 0.3**2.5 * np.log(0.3) ** 2, 1e-8)


def test_work_on_the_data_is_hoisted():
    x, y = np.float64(2), np.array([1.0, 3.0])
    hoisted = Hoisted(lambda x, own, shared: jnp.sum(x * jnp.log(own)) + shared, x, y, x, {})
    stored = hoisted.store_own(y, x)
    close(stored, [np.log(y)])
    close(hoisted(x, stored, hoisted.store_shared(x)), 2 * np.log(3) + 2)


def test_the_stand_in_for_betaln_is_accurate():
    a, b = np.meshgrid([1e-9, 0.5, 3, 7.9, 8, 40, 1e4], [-2.25, 1e-3, 0.5, 8, 1e3, 1e15])
    betaln = STAND_INS["_betaln()"]
    close(betaln(a, b), sp.betaln(a, b), 1e-11, 1e-14)
    close(jax.grad(betaln)(1e9, 0.5), -0.5e-9 - 0.125e-18, 1e-6)  # from the asymptotic series
    close(jax.grad(betaln)(9.0, 9.0), sp.digamma(9) - sp.digamma(18), 1e-13)


def test_jaxs_gumbel_density_can_be_fitted():
    y, kinds = np.random.default_rng(0).gumbel(2, 3, 50), {"loc": ex.Real(), "s": ex.Positive()}
    model = ex.Model(lambda p, y: jax.scipy.stats.gumbel_r.logpdf(y, p.loc, p.s), kinds)
    close(ex.mle(model, y).report.estimate, stats.gumbel_r.fit(y))


def test_a_design_matrix_is_not_multiplied_by_an_identity():
    design, x = np.random.default_rng(0).normal(size=(30, 3)), np.arange(5) / 5

    def total(x, design):
        return jnp.sum(jnp.exp(x[0] + design @ x[1:4]) * x[4])

    def products(function):
        return str(jax.make_jaxpr(function)(x, design)).count("dot_general")

    plain, fast = (rewrite(lambda x, d: expand(lambda x: total(x, d), x), r) for r in ({}, FAST))
    close(jax.jit(fast)(x, design).curvature, -jax.jit(jax.hessian(total))(x, design), 1e-12)
    assert products(fast) < products(plain)


def test_logaddexp_keeps_its_derivatives_in_the_tails():
    x = np.array([-700, -40, -1, 0, 1e-9, 2, 40, 700])
    derivative = rewrite(jax.nn.softplus, STAND_INS, differentiable=True)
    up, down = sp.expit(x), sp.expit(-x)
    for exact in (np.logaddexp(x, 0), up, up * down, -up * down * np.tanh(x / 2)):
        close(jax.vmap(derivative)(x), exact, 1e-6 if exact[0] > 0 > exact[-1] else 1e-13)
        derivative = jax.grad(derivative)
    both = jax.hessian(rewrite(lambda v: jnp.logaddexp(*v), STAND_INS, differentiable=True))
    close(both(np.array([1.0, 3.0])), sp.expit(2) * sp.expit(-2) * np.array([[1, -1], [-1, 1]]))


def test_a_check_for_infinity_is_no_threshold():
    def terms(p, y):
        return jnp.where((jnp.log(y) != np.inf) & (y > 0), p * jnp.log(y), 0)

    assert " log " not in str(jax.make_jaxpr(rewrite(terms, FAST))(1.0, X))
    assert " log " in str(jax.make_jaxpr(rewrite(lambda p, y: p * (jnp.log(y) > 2), FAST))(1.0, X))
