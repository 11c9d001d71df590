import hard_problems
import pytest

import estimax as ex


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::estimax.FitWarning")
@pytest.mark.parametrize("problem", hard_problems.problems(), ids=lambda problem: problem.name)
def test_right_and_rightly_named(problem):
    fit = ex.mle(problem.model, problem.data, init=problem.init)
    assert fit.status == problem.status, fit.message
    assert hard_problems.is_right(problem, fit.optimum.estimate, fit.errors, fit.log_likelihood)
