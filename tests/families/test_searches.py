"""Expected data, fractional counts and constraint terms."""

import re
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pyhf
import pytest
from scipy import stats
from support import close

import estimax as ex
from estimax import families

PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "search-for-a-signal.md"
COUNT = ex.Model(
    lambda p, n: dist.Poisson(p.s + p.b), {"s": ex.Positive(), "b": ex.Positive()}, observed=True
)


@pytest.mark.slow
def test_the_manuals_search_agrees_with_pyhf():
    page = {}
    exec(
        "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE.read_text("utf-8"), re.M | re.S)), page
    )
    signal, background = page["signal"].tolist(), page["background"]
    strength = {"name": "mu", "type": "normfactor", "data": None}
    efficiency = {"name": "alpha", "type": "normsys", "data": {"hi": 1.1, "lo": 1 / 1.1}}
    control = {"name": "gamma", "type": "shapesys", "data": np.sqrt(background / 5).tolist()}
    samples = [
        {"name": "signal", "data": signal, "modifiers": [strength, efficiency]},
        {"name": "background", "data": background.tolist(), "modifiers": [control]},
    ]
    pyhf.set_backend("numpy", pyhf.optimize.scipy_optimizer(tolerance=1e-12))
    model = pyhf.Model(
        {"channels": [{"name": "bins", "samples": samples}]},
        modifier_settings={"normsys": {"interpcode": "code1"}},
    )
    data = page["data"]["main"] + model.config.auxdata

    seen, typical = pyhf.infer.hypotest(0, data, model, test_stat="q0", return_expected=True)
    close([page["discovery"].p_value, page["expected"].p_value], [seen, typical], 1e-4)
    close(pyhf.infer.hypotest(page["observed_limit"], data, model), 0.05, 1e-4)
    for i, mu in enumerate(page["band"]):
        close(pyhf.infer.hypotest(mu, data, model, return_expected_set=True)[1][i], 0.05, 1e-4)


def test_the_median_significance_of_a_count():
    data = ex.simulate(COUNT, {"s": 4.3, "b": 2.4}, n=1, expected=True)
    fit = ex.mle(families.fractional(COUNT), data, fixed={"b": 2.4})
    close(fit.params.s, 4.3)
    statistic = ex.lr_test(fit, {"s": 0}, method="boundary").statistic
    close(statistic, 2 * (6.7 * np.log(1 + 4.3 / 2.4) - 4.3))
    close(ex.fisher_information(fit).matrix, [[1 / 6.7]])


@pytest.mark.slow
def test_fractions_are_refused_unless_asked_for_and_negative_counts_always():
    with pytest.raises(ex.DataError, match="cannot occur"):
        ex.mle(COUNT, [6.7], fixed={"b": 2.4})
    with pytest.raises(ex.DataError, match="cannot occur"):
        ex.mle(families.fractional(COUNT), [-0.5], fixed={"b": 2.4})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "truth", "data"),
    [
        (families.binomial(7), {"probability": 0.3}, np.zeros(2)),
        (
            families.binned(families.normal(), [-3, -1, 0, 1, 3]),
            {"loc": 0.2, "scale": 1.1},
            [5] * 4,
        ),
        (
            families.binned(families.extended(families.normal()), [-3, -1, 0, 1, 3]),
            {"yield": 20.5, "loc": 0.2, "scale": 1.1},
            [5] * 4,
        ),
    ],
)
def test_expected_counts_give_back_the_truth(model, truth, data):
    fit = ex.mle(families.fractional(model), ex.simulate(model, truth, data, expected=True))
    close([fit.params[name] for name in truth], list(truth.values()), 1e-5)
    close(families.fractional(model).log_likelihood(truth, data), model.log_likelihood(truth, data))


def test_a_constraint_is_in_the_likelihood_and_is_simulated():
    model = families.constrained(COUNT, sideband=lambda p: dist.Normal(p.b, 3.0))
    truth, data = {"s": 4.0, "b": 9.0}, {"main": [16], "sideband": [10.0]}
    expected = stats.poisson.logpmf(16, 13) + stats.norm.logpdf(10, 9, 3)
    close(model.log_likelihood(truth, data), expected)
    close(model.log_likelihood(truth, data | {"sideband": 10.0}), expected)
    drawn = ex.simulate(model, truth, data, replications=2000)["sideband"]
    assert stats.kstest(drawn.ravel(), stats.norm(9, 3).cdf).pvalue > 1e-3


def test_refusals():
    with pytest.raises(ex.ModelError, match="function of the parameters"):
        families.constrained(COUNT, b=dist.Normal(10, 3))
    with pytest.raises(ex.ModelError, match="Poisson and binomial"):
        ex.mle(families.fractional(families.negative_binomial()), [1.5, 2.5])
    with pytest.raises(ex.ModelError, match="no mean"):
        ex.simulate(
            families.from_distribution(dist.Cauchy), {"loc": 0, "scale": 1}, n=2, expected=True
        )
    with pytest.raises(ex.ModelError, match="replications"):
        ex.simulate(COUNT, {"s": 1, "b": 1}, n=1, expected=True, replications=3)
