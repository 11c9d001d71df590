"""The solver for functions whose Hessian is dear."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from support import close

from estimax.solve import secant
from estimax.solve.newton import CONVERGED

Y = np.array([4.1, 5.3, 3.8, 6.0, 4.9, 5.1])


def maximise(function, x, logarithmic):
    def evaluate(x, _):
        return *jax.value_and_grad(function)(x), None

    run = jax.jit(
        lambda state, budget: secant.climb(evaluate, state, np.array(logarithmic), budget)
    )
    return secant.maximise(run, x, None)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_it_measures_the_curvature_in_any_units(unit):
    def normal(x):
        return norm.logpdf(unit * Y, x[0], jnp.exp(x[1])).sum()

    x, here, outcome = maximise(normal, np.r_[0, np.log(unit)], [False, True])
    assert outcome == CONVERGED
    close([x[0] / unit, np.exp(x[1]) / unit], [Y.mean(), Y.std()], 1e-4)
    close(np.diag(here.curvature), [6 / np.var(unit * Y), 12], 1e-5)


def test_an_asymptote_is_no_maximum():
    assert maximise(lambda x: jax.nn.log_sigmoid(x[0]), np.zeros(1), [False])[2] != CONVERGED
