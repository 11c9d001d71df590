"""A sandwich error that the data cannot show is NaN, with the reason."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from support import LINE, close

import estimax as ex
from estimax import families

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": RNG.normal(size=24), "y": RNG.normal(size=24), "g": np.arange(24) // 4})


def withheld(fit, **options):
    with pytest.warns(ex.FitWarning, match="single row or cluster"):
        return ex.robust(fit, **options)


def test_one_cluster_in_each_arm():
    arm = np.arange(24) // 12
    robust = withheld(ex.mle(LINE, {"x": arm, "y": TABLE.y}), cluster=arm)
    assert np.isnan([robust.stderr.a, robust.stderr.b]).all()


def test_a_level_with_one_row():
    table = TABLE.assign(level=["lone"] + ["a", "b"] * 11 + ["a"])
    model = families.linear_regression("y ~ level + x", table)
    expected = smf.ols("y ~ level + x", table).fit(cov_type="HC0").bse.to_numpy().copy()
    expected[2] = np.nan
    close(withheld(ex.mle(model, table), correction=False).errors[:4], expected)
    with pytest.warns(ex.FitWarning, match="single row or cluster"):
        close(ex.mle(model, table, sampling_weights=np.ones(24)).errors[:4], expected)


def test_a_slope_beside_the_clusters_own_effects():
    fit = ex.mle(families.linear_regression("y ~ C(g) + x", TABLE), TABLE)
    options = {"groups": TABLE.g, "use_correction": False}
    expected = smf.ols("y ~ C(g) + x", TABLE).fit(cov_type="cluster", cov_kwds=options).bse["x"]
    close(withheld(fit, cluster="g", correction=False).errors[:7], [np.nan] * 6 + [expected])


def test_fewer_clusters_than_parameters_still_give_errors():
    assert np.all(ex.robust(ex.mle(LINE, TABLE), cluster=np.arange(24) % 2).errors > 1e-3)


@pytest.mark.parametrize("weighting", ["frequency_weights", "sampling_weights"])
def test_clusters_without_weight_do_not_count(weighting):
    kept = (TABLE.g > 1).to_numpy()
    weighted, subset = ex.mle(LINE, TABLE, **{weighting: 1.0 * kept}), ex.mle(LINE, TABLE[kept])
    robust = ex.robust(weighted, cluster="g")
    close(robust.errors, ex.robust(subset, cluster="g").errors)
    assert "4 clusters" in robust.message


@pytest.mark.slow
def test_nor_can_a_bootstrap_show_it():
    table = TABLE.assign(lone=1.0 * (TABLE.g == 0), rest=1.0 * (TABLE.g > 0))
    fit = ex.mle(families.linear_regression(["lone", "rest"], intercept=False), table)
    with pytest.warns(ex.FitWarning, match="single row or cluster"):
        errors = ex.bootstrap(fit, cluster="g", replications=30).stderr.beta
    assert np.isnan(errors[0]) and errors[1] > 0.01
