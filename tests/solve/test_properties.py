"""What must not change an answer or a verdict, and how often intervals are right."""

import numpy as np
import pytest
from jax.scipy import stats
from scipy import stats as st
from scipy.special import expit
from support import GAMMA, LINE, NORMAL, bernoulli, close, poisson, reals

import estimax as ex
from estimax import Status

pytestmark = pytest.mark.filterwarnings("ignore::estimax.FitWarning")

REGRESSION = ex.Model(
    lambda p, d: stats.norm.logpdf(d.y, p.a + p.b * d.x, p.s) + d.constant,
    {"a": ex.Real(), "b": ex.Positive(), "s": ex.Positive()},
)


def varied(rng):
    """Sound data, data whose slope is on its bound, and data that fit exactly."""
    x, noise = rng.normal(size=(2, 25))
    yield Status.OK, x, 3 * x + noise
    yield Status.AT_BOUNDARY, x, noise - 3 * x
    yield Status.NO_FINITE_OPTIMUM, x, 1 + 2 * x


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_units_order_constants_and_batching_change_nothing(seed):
    rng = np.random.default_rng(seed)
    for status, x, y in varied(rng):
        unit, across = 10 ** rng.uniform(-10, 10, 2)
        shift, constant, order = (
            10 ** rng.uniform(0, 6),
            10 ** rng.uniform(0, 9),
            rng.permutation(25),
        )
        changes = [
            ({}, [1, 1, 1], 0),
            ({"y": unit * y, "x": across * x}, [unit, unit / across, unit], 0),
            ({"y": y + shift}, [1, 1, 1], shift),
            ({"y": y[order], "x": x[order]}, [1, 1, 1], 0),
            ({"constant": constant}, [1, 1, 1], 0),
        ]
        datasets = [{"x": x, "y": y, "constant": 0.0} | change for change, _, _ in changes]
        alone = [ex.mle(REGRESSION, data) for data in datasets]
        together = ex.mle(REGRESSION, datasets, batch=True)
        for fit, (_, units, offset) in zip([*alone, *together], 2 * changes, strict=True):
            assert fit.status == status
            if status != Status.NO_FINITE_OPTIMUM:
                found = (np.array(list(fit.params.values())) - [offset, 0, 0]) / units
                close(found, list(alone[0].params.values()), atol=1e-6)
                close(fit.errors / units, alone[0].errors)


COUNT, N = 10_000, 400
X = np.linspace(-2, 2, N)
ORDINARY = {
    "normal": (NORMAL, [1, 2], lambda rng: rng.normal(1, 2, (COUNT, N))),
    "gamma": (GAMMA, [3, 2], lambda rng: rng.gamma(3, 2, (COUNT, N))),
    "line": (LINE, [1, -2, 3], lambda rng: rng.normal(1 - 2 * X, 3, (COUNT, N))),
    "logistic": (
        ex.Model(lambda p, d: bernoulli(d.y, p.a + p.b * d.x), reals("a", "b")),
        [-0.5, 1],
        lambda rng: rng.random((COUNT, N)) < expit(X - 0.5),
    ),
    "poisson": (
        ex.Model(lambda p, d: poisson(d.y, p.a + p.b * d.x), reals("a", "b")),
        [1, 0.5],
        lambda rng: rng.poisson(np.exp(1 + 0.5 * X), (COUNT, N)),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ORDINARY)
def test_few_false_alarms_and_honest_intervals(name):
    model, truth, simulate = ORDINARY[name]
    y = simulate(np.random.default_rng(0))
    fits = (
        ex.mle(model, y, batch=True)
        if name in ("normal", "gamma")
        else ex.mle(model, {"x": X, "y": y}, batch="y")
    )
    assert np.mean(~fits.ok) < 0.001
    covered = np.abs(fits.optimum.estimate - truth) < st.norm.ppf(0.975) * fits.errors
    # Three binomial errors, and 0.005 for Wald intervals being right only to order 1/n.
    close(covered.mean(axis=0), 0.95, 0, atol=3 * np.sqrt(0.95 * 0.05 / COUNT) + 0.005)
