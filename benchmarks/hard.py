"""How estimax and other fitters fare on hard problems: right, flagged, or silently wrong.

Each peer gets the same log-density and start, exact derivatives, and the same change of
variables to an unconstrained scale. It has flagged a problem if it reports failure, raises,
warns, or gives a standard error that is not finite. A sound problem is right if the estimate is
within a twentieth of its error and the errors are within 5%. An unsound one can only be flagged;
for estimax, the status must also be the right one.
"""

import warnings
from collections import Counter

import hard_problems
import iminuit
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from harness import heading, row
from scipy import optimize
from statsmodels.base.model import GenericLikelihoodModel

import estimax as ex
from estimax.model.batches import make_task
from estimax.model.objective import GIVEN
from estimax.model.task import Request


def by_iminuit(loss, gradient, hessian, x):
    fit = iminuit.Minuit(loss, x, grad=gradient)
    fit.errordef = 0.5
    fit.migrad().hesse()
    return np.array(fit.values), np.array(fit.covariance), fit.valid and fit.accurate


def by_scipy(loss, gradient, hessian, x):
    found = optimize.minimize(loss, x, jac=gradient)
    return found.x, np.linalg.inv(hessian(found.x)), found.success


def by_optimistix(loss, gradient, hessian, x):
    found = optimistix.minimise(
        lambda x, _: loss(x), optimistix.BFGS(1e-8, 1e-8), jnp.asarray(x), throw=False
    )
    return (
        found.value,
        np.linalg.inv(hessian(found.value)),
        found.result == optimistix.RESULTS.successful,
    )


def by_statsmodels(loss, gradient, hessian, x):
    class Generic(GenericLikelihoodModel):
        def loglike(self, x):
            return -float(loss(x))

        def score(self, x):
            return -np.array(gradient(x))

        def hessian(self, x):
            return -np.array(hessian(x))

    # The data are inside `loss`. These stand in only for its bookkeeping of degrees of freedom.
    found = Generic(np.zeros(len(x) + 1), np.eye(len(x) + 1, len(x))).fit(x, disp=0)
    return found.params, found.cov_params(), found.mle_retvals["converged"]


PEERS = {
    "iminuit": by_iminuit,
    "SciPy BFGS": by_scipy,
    "statsmodels": by_statsmodels,
    "Optimistix BFGS": by_optimistix,
}


def peer_outcomes(problem):
    task = make_task(problem.model, problem.data, Request(init=problem.init))
    objective, inputs = task.objective, task.inputs()

    def loss(x):
        return -objective(x, inputs)

    def declared(x):
        return objective.space.declared(x, inputs[GIVEN])

    functions = [jax.jit(f) for f in (loss, jax.grad(loss), jax.hessian(loss))]
    for name, peer in PEERS.items():
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                warnings.filterwarnings("ignore", "df_")  # statsmodels' bookkeeping
                x, cov, success = peer(*functions, np.array(objective.start(inputs)))
            jacobian = np.asarray(jax.jacfwd(declared)(x))
            errors = np.sqrt(np.diag(jacobian @ cov @ jacobian.T))
        except np.linalg.LinAlgError, ValueError, RuntimeError, TypeError:
            yield name, "flagged"
            continue
        warned = any(issubclass(each.category, UserWarning) for each in caught)
        if warned or not success or not np.isfinite(errors).all():
            yield name, "flagged"
        else:
            right = hard_problems.is_right(
                problem, declared(x), errors, -functions[0](x), loose=True
            )
            yield name, "right" if right and problem.status == ex.Status.OK else "wrong"


def own_outcome(problem):
    fit = ex.mle(problem.model, problem.data, init=problem.init)
    if fit.status in (ex.Status.OK, ex.Status.AT_BOUNDARY, ex.Status.NOT_SMOOTH):
        right = hard_problems.is_right(
            problem, fit.optimum.estimate, fit.errors, fit.log_likelihood
        )
        if not right or fit.status != problem.status:
            return "wrong"
    return "right" if fit.ok else "flagged"


def main():
    warnings.simplefilter("ignore")
    tally, problems = Counter(), hard_problems.problems(seed=2027)
    for problem in problems:
        sound = problem.status == ex.Status.OK
        for name, outcome in [("estimax", own_outcome(problem)), *peer_outcomes(problem)]:
            tally[name, sound, outcome] += 1
    sound = sum(problem.status == ex.Status.OK for problem in problems)
    heading(
        f"{sound} sound and {len(problems) - sound} unsound problems",
        "Fitter",
        "Sound: right",
        "Sound: flagged",
        "Unsound: flagged",
        "Silently wrong",
    )
    for name in ("estimax", *PEERS):
        wrong = tally[name, True, "wrong"] + tally[name, False, "wrong"]
        row(
            name,
            tally[name, True, "right"],
            tally[name, True, "flagged"],
            tally[name, False, "flagged"],
            wrong,
        )


if __name__ == "__main__":
    main()
