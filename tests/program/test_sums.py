import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy import special, stats
from scipy import stats as st
from support import GAMMA, NORMAL, close

import estimax as ex
from estimax.program.sums import InseparableError, separate

RNG = np.random.default_rng(0)
DATA = {"y": RNG.gamma(2, 3, 40), "k": RNG.poisson(1, 40) * 1.0, "x": RNG.normal(size=40)}
P = np.array([1.7, 0.6])

SEPARABLE = {
    "normal": lambda p, d: stats.norm.logpdf(d["y"], *p),
    "gamma": lambda p, d: stats.gamma.logpdf(d["y"], p[0], scale=p[1]),
    "impossible rows": lambda p, d: stats.gamma.logpdf(d["x"], p[0], scale=p[1]),
    "log-normal": lambda p, d: dist.LogNormal(*p).log_prob(d["y"]),
    "exposure": lambda p, d: special.xlogy(d["k"], p[0] * d["k"] * d["y"]) - p[0] * d["y"],
    "signs": lambda p, d: jnp.log(-p[0] * d["x"]),
    "masked": lambda p, d: d["k"] * jnp.where(d["x"] > 0, (d["y"] - p[0]) ** 2, p[1]),
    "groups": lambda p, d: jnp.where(d["x"] > 0, p[0] * d["y"], jnp.where(d["k"] > 1, p[1], 3.0)),
    "either": lambda p, d: jnp.where(p[0] > 1, (d["y"] - p[0]) * (p[1] * d["y"] + 2), d["x"]),
}
INSEPARABLE = {
    "Student": lambda p, d: stats.t.logpdf(d["y"], 3, *p),
    "line": lambda p, d: (d["y"] - p[0] * d["x"]) ** 2,
    "threshold": lambda p, d: jnp.where(d["y"] > p[0], p[1], 0.0),
    "log of a sum": lambda p, d: jnp.log(jnp.where(d["x"] > 0, p[0] + d["y"], p[1])),
    "running total": lambda p, d: jnp.cumsum(p[0] * d["y"]),
    "centred": lambda p, d: p[0] * d["y"] - jnp.sum(p[1] * d["y"]),
}


@pytest.mark.parametrize("terms", SEPARABLE.values(), ids=SEPARABLE)
def test_the_parts_add_up_to_the_terms(terms):
    def rebuilt(p):
        found = separate(terms, p, DATA, np.ones(40))
        return jax.vmap(found.total, 1)(jnp.stack(found.features))

    close(jax.jit(rebuilt)(P), jax.jit(terms)(P, DATA), 1e-12, 1e-12)


@pytest.mark.parametrize("terms", INSEPARABLE.values(), ids=INSEPARABLE)
def test_other_terms_are_left_alone(terms):
    with pytest.raises(InseparableError):
        jax.eval_shape(lambda: separate(terms, P, DATA, np.ones(40)))


def test_a_huge_mean_costs_no_digits():
    y = np.r_[1e30, RNG.normal(1e9, 1, 200_000)]
    fit = ex.mle(NORMAL, y, frequency_weights=np.arange(len(y)) > 0)
    close(fit.params.mu, y[1:].mean(), 1e-15)
    close(fit.params.s, y[1:].std(), 1e-10)
    # The curvature is from before the last step, which the rounding of mu leaves at 1e-4 errors.
    close(fit.stderr.mu, y[1:].std() / np.sqrt(200_000))


@pytest.mark.parametrize("layout", [np.asarray, lambda y: np.repeat(y, 2)[::2], lambda y: y[3:]])
def test_many_rows_wherever_they_lie_in_memory(layout):
    y = layout(np.random.default_rng(1).gamma(2, 3, 400_003))
    shape, _, scale = st.gamma.fit(y, floc=0)
    fit = ex.mle(GAMMA, y)
    close(fit.report.estimate, [shape, scale], 1e-9)
    close(fit.log_likelihood, st.gamma.logpdf(y, shape, 0, scale).sum(), 1e-12)


@pytest.mark.parametrize("shape", [(120_000,), (20, 400)])
def test_rows_that_are_masked_out_do_not_move_the_centre(shape):
    def terms(p, y):
        return jnp.where(y > -999, stats.norm.logpdf(y, p.m, 0.01), 0)

    y = np.full(shape, -999_999.0)
    y[..., 7:19] = np.random.default_rng(2).normal(1e6, 0.01, y[..., 7:19].shape)
    fit = ex.mle(ex.Model(terms, {"m": ex.Real(init=1e6)}), y, batch=y.ndim > 1)
    seen = y[..., 7:19]
    expected = st.norm.logpdf(seen, seen.mean(axis=-1, keepdims=True), 0.01).sum(axis=-1)
    close(fit.log_likelihood, expected)
