"""The solver for functions whose Hessian is dear."""

import numpy as np
import pytest
from support import close

from estimax.solve import secant
from estimax.solve.newton import CONVERGED

Y = np.array([4.1, 5.3, 3.8, 6.0, 4.9, 5.1])


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e9])
def test_it_measures_the_curvature_in_any_units(unit):
    def normal(points):
        z = (unit * Y - points[:, :1]) / np.exp(points[:, 1:])
        slopes = np.c_[np.sum(z, 1) / np.exp(points[:, 1]), np.sum(z**2 - 1, 1)]
        return np.sum(-(z**2) / 2 - points[:, 1:], 1), slopes

    x, here, outcome = secant.maximise(normal, np.r_[0, np.log(unit)], np.array([False, True]))
    assert outcome == CONVERGED
    close([x[0] / unit, np.exp(x[1]) / unit], [Y.mean(), Y.std()], 1e-4)
    close(np.diag(here.curvature), [6 / np.var(unit * Y), 12], 1e-5)


def test_an_asymptote_is_no_maximum():
    def separated(points):
        return -np.logaddexp(0, -points[:, 0]), np.exp(-np.logaddexp(0, points))

    assert secant.maximise(separated, np.zeros(1), np.array([False]))[2] != CONVERGED
