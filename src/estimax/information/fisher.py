"""The Fisher information: how much data say about the parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import jax
import numpy as np

from estimax.environment import is_traced, lenient
from estimax.errors import (
    DataError,
    ModelError,
    check_choice,
    check_count,
    check_dense,
    listed,
    warn,
)
from estimax.information import kernels
from estimax.information.design import Fixed, check_values, design, rows_are_alike
from estimax.information.kernels import Measured, MonteCarlo
from estimax.information.synthetic import on_data
from estimax.model.independence import require_terms
from estimax.model.model import Model, check_model
from estimax.model.objective import Objective
from estimax.model.space import assign
from estimax.model.task import Task
from estimax.parallel.members import for_one_pass, map_members
from estimax.parallel.rows import Blocks, are_many
from estimax.results.fit import Fit, array_module
from estimax.results.table import Table, Tabular
from estimax.simulate import simulation
from estimax.simulate.quadrature import LEAK
from estimax.simulate.seeds import Seed, as_key
from estimax.solve.status import Reason, Status, is_cliff, status_of
from estimax.types import Data, Numbers

_INSTEAD = 'Or use kind="observed" with data.'
_EXACT = {"observed": kernels.observed, "score": kernels.outer_product}
_EXACT |= {"closed form": kernels.closed_form, "sum": kernels.quadrature}
_EXACT |= {"quadrature": kernels.quadrature}
_NODES = 400  # about how many times as much a row costs by a sum or an integral
TITLES = {
    "expected": "expected information",
    "observed": "observed information",
    "score": "outer product of scores",
}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Information(Tabular):
    """A Fisher information matrix. For a batch of fits, each array has a leading axis.

    Attributes:
        matrix: The total over the observations, on the declared scale.
        error: The Monte Carlo error of each element; zero for any other method.
        ok: Whether the model is regular here, so that the information means something.
        labels: See `names`.
        kind: `"expected"`, `"observed"` or `"score"`.
        method: `"closed form"`, `"sum"`, `"quadrature"`, `"Monte Carlo"` or `"derivatives"`.
        message: What is wrong, if anything.
    """

    matrix: Numbers
    error: Numbers
    ok: np.bool | Numbers
    labels: tuple[str, ...] = field(metadata={"static": True})
    kind: str = field(metadata={"static": True})
    method: str = field(metadata={"static": True})
    message: str = field(metadata={"static": True})

    @property
    def names(self) -> list[str]:
        """The matrix's rows: entries that are neither fixed nor determined by the others."""
        return list(self.labels)

    def table(self) -> Table:
        matrix, notes = np.asarray(self.matrix), [self.message]
        if matrix.ndim > 2:
            notes.append(f"The median over {len(matrix):,} fits.")
            matrix = median(matrix)
        if self.method == "Monte Carlo":
            notes.append(f"The largest Monte Carlo error is {np.max(self.error):.2g}.")
        columns = {"": self.names} | dict(zip(self.labels, matrix.T, strict=True))
        return Table(f"The {TITLES[self.kind]}, by {self.method}", columns, notes)


def median(values: np.ndarray) -> np.ndarray:
    """Over the members of a batch that have a value."""
    return np.ma.median(np.ma.masked_where(np.isnan(values), values), axis=0).filled(np.nan)


@lenient
def fisher_information(
    model: Model | Fit,
    params: Mapping[str, Data] | Fit | None = None,
    data: Data = None,
    *,
    n: int | None = None,
    fixed: Fixed = None,
    kind: str = "expected",
    seed: Seed = 0,
    draws: int | None = None,
) -> Information:
    """The Fisher information at any parameter values, totalled over the observations.

    `jax.jit`, `jax.vmap` and `jax.grad` accept this call. Where the model is not regular, the
    matrix is NaN and a `FitWarning` says why.

    Args:
        model: A model; or a fit, single or batched, which supplies all three first arguments.
        params: The values at which to take it.
        data: The data. The expected information reads only their covariates, so the observed
            column may be left out, and a model without covariates needs no data at all.
        n: The number of observations; by default those of `data`, or one. With `data`, their
            information is scaled to this many rows.
        fixed: Parameters that are known, as names or as a mapping to their values.
        kind: `"expected"` is the variance of the score over data from the model. `"observed"`
            is minus the Hessian. `"score"` is the sum of the outer products of each term's score.
        seed: For the Monte Carlo method, which is used where there is no exact one.
        draws: How many data sets that method simulates.

    Example:
        >>> coin = ex.Model(lambda p, y: dist.Bernoulli(p.theta), {"theta": ex.Interval(0, 1)},
        ...                 observed=True)
        >>> print(ex.fisher_information(coin, {"theta": 0.2}, n=10).matrix.round(6))
        [[62.5]]
    """
    found = measure(*subject(model, params, data, n, fixed, kind), kind, seed, draws)
    if not is_traced() and not np.all(found.ok):
        warn(found.message)
    return found


def subject(
    model: Model | Fit,
    params: Mapping[str, Data] | Fit | None,
    data: Data,
    n: int | None,
    fixed: Fixed,
    kind: str,
) -> tuple[Task, int | None, Numbers | None]:
    """The task, the number of rows to scale to, and the verdict of the fit if there is one."""
    check_choice("kind", kind, TITLES)
    n = None if n is None else check_count("n", n)
    if isinstance(model, Fit):
        if params is not None:
            raise ModelError("A fit supplies its own parameters. For others, pass fit.model.")
        return held(on_data(model, None, data), model, fixed), n, model.optimum.reason
    if isinstance(params, Fit):
        check_model(model)
        return held(on_data(params, model, data), params, fixed), n, params.optimum.reason
    if params is None:
        raise ModelError("Give the parameter values as the second argument, or pass a fit.")
    if data is None and kind == "expected" and isinstance(model, Model):
        if not simulation.can_simulate(model):
            raise simulation.refusal(model, "The expected information", _INSTEAD)
        if n is None or not rows_are_alike(model):
            return design(model, params, None, n, fixed)[0], None, None
    task, seen = design(model, params, data, 1 if data is None else None, fixed)
    if kind != "expected" and not seen:
        raise DataError(f'kind="{kind}" needs data with observed values. Use kind="expected".')
    unread = kind == "expected" and simulation.route(task.objective) == "distribution"
    check_values(task, [simulation.response(task.objective)] if unread else [])
    return task, n, None


def held(task: Task, fit: Fit, fixed: Fixed) -> Task:
    """A fit's likelihood, with more of its parameters fixed."""
    given, known, entries = fit.optimum.estimate, fit.metadata.is_fixed.copy(), fit.metadata.entries
    if isinstance(fixed, Mapping):
        values, held = assign(task.objective.space.kinds, entries, {"fixed": fixed}, task.count)
        given = array_module(given).where(held, values, given)
    for label in [fixed] if isinstance(fixed, str) else fixed or ():
        known[entries.locate(label)[1]] = True
    return task.changed(given, target="likelihood", fixed=known.tobytes())


def measure(
    task: Task,
    n: int | None,
    reason: Numbers | None,
    kind: str,
    seed: Seed = 0,
    draws: int | None = None,
) -> Information:
    """The information and the verdict on it, without a warning."""
    objective = task.objective
    labels = tuple(np.array(task.model.entries.labels)[objective.space.independent()].tolist())
    if not labels:
        raise ModelError("Every parameter is fixed, so there is nothing to be informed about.")
    check_dense(len(labels))
    method = kind
    if kind == "score":
        require_terms(objective, 'kind="score"')
    if kind == "expected":
        route = simulation.require_simulation(objective, "The expected information", _INSTEAD)
        method = objective.cached("method", lambda: kernels.best_method(objective))
    if method in _EXACT:
        found = _exactly(task, method)
        if kind == "expected" and route == "distribution" and not is_traced():
            # A NumPyro distribution is normalised, so it is the nodes that missed some of it.
            method = "Monte Carlo" if np.any(np.abs(found.mass - 1) > LEAK) else method
    if method == "Monte Carlo":
        found = _monte_carlo(task, as_key(seed), draws)

    xp = array_module(found.matrix)
    scale = 1.0 if n is None else n / _observations(task)
    unfit = False if reason is None else _has_no_information(reason, kind)
    void = xp.any(found.irregular, axis=-1) | unfit
    matrix = xp.where(void[..., None, None], np.nan, found.matrix * scale)
    ok = xp.all(xp.isfinite(matrix), axis=(-1, -2)) & (xp.abs(found.mass - 1) <= LEAK)
    message = "" if is_traced() else _explain(found, ok, unfit, labels)
    method = method if kind == "expected" else "derivatives"
    return Information(matrix, found.error * scale, ok[()], labels, kind, method, message)


def _exactly(task: Task, method: str) -> Measured:
    kernel = _EXACT[method]
    by_nodes = kernel is kernels.quadrature
    cost = _NODES if by_nodes else 1
    has_rows = task.model.observed is not None or not by_nodes  # with support=, rows are alike
    if has_rows and are_many(task, cost):
        blocks = Blocks(task.objective, task.arrays, cost)
        matrix, irregular, leaks = blocks.total(kernels.OfBlock(kernel))
        return Measured(matrix, np.zeros_like(matrix), 1 + leaks, irregular > 0)
    purpose = for_one_pass(task) if method == "closed form" else "often"
    return Measured(*map_members(task, kernel, purpose=purpose))


def score(task: Task) -> Numbers:
    """The slope of the log-likelihood, in the entries that the information is about."""
    if are_many(task):
        return Blocks(task.objective, task.arrays).total(kernels.score)
    return map_members(task, kernels.score)


def _observations(task: Task) -> int | Numbers:
    """The number of observations, shaped to divide matrices."""
    if not task.objective.signature.weights and len(task.parts) == 1:
        return task.objective.n_terms
    return map_members(task, Objective.n_obs)[..., None, None]


def _has_no_information(reason: Numbers, kind: str) -> Numbers:
    """A kink has an expected information, but no Hessian."""
    kinked = (reason == Reason.KINK) & (kind == "observed")
    return (status_of(reason) > Status.NOT_SMOOTH) | is_cliff(reason) | kinked


def _monte_carlo(task: Task, key: jax.Array, draws: int | None) -> Measured:
    objective = task.objective
    independent = kernels.has_independent_draws(objective)
    # Each independent row counts as a draw of its own, so fewer terms reach the same error.
    terms, most = (4e5, 1e5) if independent else (1e7, 2e4)
    usual = np.clip(terms / objective.n_terms, 200, most)
    draws = int(usual) if draws is None else check_count("draws", draws, 10)
    return Measured(*map_members(task, MonteCarlo(draws, independent), common=(key,), most=1))


def _explain(found: Measured, ok: Numbers, unfit: bool | Numbers, labels: tuple[str, ...]) -> str:
    if np.all(ok):
        return ""
    first = np.flatnonzero(~np.atleast_1d(ok))[0]
    mass = np.atleast_1d(found.mass)[first]
    irregular = listed(np.array(labels)[np.atleast_2d(found.irregular)[first]])
    if abs(mass - 1) > LEAK:
        effect = f"That changes with {irregular}" if irregular else "It was rescaled"
        cause = f"The density integrates to {mass:.6g}, not to one. {effect}. Check its "
        cause += "normalising constant and its support."
    elif irregular:
        cause = (
            f"The support moves with {irregular}, or the data are not drawn from a normalised "
            "form of this density: the mean score is not zero. There is no Fisher information "
            "and no Cramér-Rao bound. Use ex.study to see how an estimator behaves."
        )
    elif np.broadcast_to(unfit, np.shape(np.atleast_1d(ok)))[first]:
        cause = (
            "The fit is not at a smooth maximum, so there is no Fisher information and no "
            "Cramér-Rao bound. Its message says why."
        )
    else:
        cause = (
            "The log-density or a derivative of it is not finite at these values. Check that "
            "they, and the data, are possible under the model."
        )
    count = f"{np.sum(~ok):,} of {np.size(ok):,} members are not ok. In the first: "
    return count * (np.ndim(ok) > 0) + cause
