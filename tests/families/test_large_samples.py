"""Large samples, and samples that have no maximum."""

import numpy as np
import pytest
from scipy import stats
from support import close, flagged

import estimax as ex
from estimax import families as fam

RNG = np.random.default_rng(0)
Y = RNG.laplace(3, 2, 20_001)
ROWS = RNG.normal(size=(9000, 3)) @ RNG.normal(size=(3, 3)) * [1e-3, 1, 1e3] + [0, 1e5, -7]


@pytest.mark.slow
@pytest.mark.parametrize("y", [Y, np.sort(Y)[::-1], Y.round().astype(int)])
def test_laplace(y):
    before = y.copy()
    fit = flagged(ex.Status.NOT_SMOOTH, fam.laplace(), y)
    exact = stats.laplace.fit(y)
    close(fit.optimum.estimate, exact)
    close([fit.log_likelihood, fit.n_obs], [stats.laplace.logpdf(y, *exact).sum(), len(y)], 1e-10)
    assert np.array_equal(y, before)


def test_a_fixed_location_needs_every_row():
    close(ex.mle(fam.laplace(), Y, fixed={"loc": 1.0}).params.scale, np.abs(Y - 1).mean())


@pytest.mark.slow
def test_multivariate_normal():
    fit, n = ex.mle(fam.multivariate_normal(3), ROWS), len(ROWS)
    cov = np.cov(ROWS.T, bias=True)
    close(fit.params.mean, ROWS.mean(axis=0), 1e-8)
    close(fit.params.cov, cov, 1e-8)
    close(fit.stderr.mean, np.sqrt(np.diag(cov) / n))
    close(fit.stderr.cov, np.sqrt((cov**2 + np.outer(np.diag(cov), np.diag(cov))) / n))
    close(fit.log_likelihood, -n / 2 * np.linalg.slogdet(2 * np.pi * np.e * cov)[1], 1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("n", [3, 100, 9000])
@pytest.mark.parametrize("mix", [[1, 1], [0, 0], [0, -0.3]])
def test_collinear_columns(n, mix):
    two = np.random.default_rng(n).normal(size=(n, 2))
    rows = np.column_stack([two, 0.1 + two @ mix])
    flagged(ex.Status.NO_FINITE_OPTIMUM, fam.multivariate_normal(3), rows)


def test_a_mean_that_dwarfs_the_spread():
    rows = ROWS + [0, 1e11, 0]
    cov = np.cov((rows - rows[0]).T, bias=True)
    exact = -len(rows) / 2 * np.linalg.slogdet(2 * np.pi * np.e * cov)[1]
    close(ex.mle(fam.multivariate_normal(3), rows).log_likelihood, exact, 0, 1e-4)


@pytest.mark.parametrize(("model", "y"), [(fam.laplace(), Y), (fam.multivariate_normal(3), ROWS)])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_bad_rows_are_named(model, y, bad):
    y = y.copy()
    y[77] = bad
    with pytest.raises(ex.DataError, match="row 77"):
        ex.mle(model, y)
