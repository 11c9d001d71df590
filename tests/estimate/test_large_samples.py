"""Large samples keep their digits, wherever their values lie."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats
from scipy import stats as st
from support import GAMMA, NORMAL, close

import estimax as ex

RNG = np.random.default_rng(0)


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
    close(fit.optimum.estimate, [shape, scale], 1e-9)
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
