"""The result of a test, and the two tests that need only one fit."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from estimax.environment import lenient
from estimax.errors import ModelError, check_choice, listed
from estimax.information.fisher import TITLES, measure, score
from estimax.information.quantity import quantity
from estimax.information.synthetic import one_fit
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Interval, Parameter, Real
from estimax.model.space import assign
from estimax.model.task import Task
from estimax.results.fit import Fit
from estimax.results.table import Cells, Table, Tabular
from estimax.simulate.simulation import route
from estimax.studies.comparison import require_maximum_likelihood
from estimax.types import Data, Numbers
from estimax.uncertainty import profiles
from estimax.uncertainty.derived import linearised, missing_errors

_REFERENCES = {
    "chi2": "the chi-squared distribution",
    "rstar": "the chi-squared distribution, after correcting for the size of the sample",
    "boundary": "an equal mixture of chi-squared distributions, with df and df - 1",
    "simulation": "simulation under the null",
    "hotelling": "Hotelling's T-squared distribution",
}


@dataclass(frozen=True, eq=False, repr=False)
class Test(Tabular):
    """The outcome of a test.

    Attributes:
        name: Of the test.
        statistic: Its value.
        df: How many dimensions the null removes.
        p_value: The chance, under the null, of a statistic at least this large.
        method: Where that comes from: `"rstar"`, `"chi2"`, `"boundary"` or `"simulation"`; or
            `"hotelling"` for a bias-reduced sandwich.
        message: Why that method was chosen, and whether any replicates failed.
        error: The Monte Carlo error of a simulated `p_value`.
        null_statistics: The simulated statistics.
        failed: How many replicates gave none.
    """

    name: str
    statistic: float
    df: int
    p_value: float
    method: str
    message: str = ""
    error: float = 0.0
    null_statistics: np.ndarray | None = None
    failed: int = 0

    def table(self) -> Table:
        columns: dict[str, Cells] = {"test": [self.name], "statistic": [self.statistic]}
        columns |= {"df": [self.df], "p_value": [self.p_value]}
        columns |= {"error": [self.error]} if self.method == "simulation" else {}
        notes = [f"The p-value is from {_REFERENCES[self.method]}.", self.message]
        return Table(f"{self.name} test", columns, notes)


def asymptotic(name: str, statistic: float, df: int, boundary: bool, message: str = "") -> Test:
    p = special.chdtrc(df, statistic)
    if boundary:
        p = (p + (special.chdtrc(df - 1, statistic) if df > 1 else float(statistic <= 0))) / 2
    return Test(name, float(statistic), df, float(p), "boundary" if boundary else "chi2", message)


def on_bounds(task: Task, values: Numbers) -> np.ndarray:
    """For each entry: 1 on its lower bound, -1 on its upper one, and otherwise 0."""
    low, high = task.objective.space.edges
    return 1 * (values == low) - (values == high)


@lenient
def wald_test(fit: Fit, null: Mapping[str, Data] | Callable[[Namespace], object]) -> Test:
    """Test a hypothesis by its distance from the estimate, in standard errors.

    It uses the fit's own covariance, so it is the test for a sandwich fit. The statistic is
    `W = d' inv(V) d`, for `q` distances `d` with the covariance `V`. After `ex.robust`, `V` has `m`
    degrees of freedom, and `W (m - q + 1) / (m q)` is referred to `F(q, m - q + 1)`. For one
    distance that is the t test of the fit's table.

    Args:
        fit: One fit.
        null: Values such as `{"slope": 0}`, or a function of `p` that is zero under the null.

    Example:
        >>> fit = ex.mle(ex.families.poisson(), [3, 5, 4, 4])
        >>> print(f"{ex.wald_test(fit, {'rate': 2}).statistic:.2f}")
        4.00

    References:
        Tipton and Pustejovsky (2015), Journal of Educational and Behavioral Statistics 40, 604.
    """
    if not isinstance(fit, Fit) or not (callable(null) or (isinstance(null, Mapping) and null)):
        raise ModelError('ex.wald_test takes a fit, and values such as {"b": 0} or a function.')
    entries, bounded = one_fit(fit, "ex.wald_test").metadata.entries, 0
    wanted = quantity(null if callable(null) else list(null), entries)
    target: Numbers = np.zeros(())
    if not callable(null):
        # Nothing is held, so any one entry of a simplex or a matrix may be named.
        kinds: dict[str, Parameter] = {name: Real(shape=shape) for name, shape in entries.shapes}
        if fit.source.model is not None:
            kinds |= {n: k for n, k in vars(fit.model.params).items() if isinstance(k, Interval)}
        values = assign(kinds, entries, {"null": null})[0]
        target = values[wanted.places]
        bounded = int(np.count_nonzero(on_bounds(fit.task(), values))) if fit.source.has_data else 0
    local = linearised(fit, wanted)
    if trouble := missing_errors(fit, local.errors(), wanted):
        raise ModelError(f"{trouble} Use ex.lr_test.")
    _check_bounds(bounded)
    statistic, df = _quadratic(local.values - target, local.cov(), wanted.shape.names)
    if fit.leverages is not None:
        slopes = np.eye(entries.size)[wanted.places] if local.jacobian is None else local.jacobian
        if np.isfinite(freedom := fit.leverages.joint_freedom(np.asarray(slopes))):
            return _hotelling(statistic, df, freedom, bounded == 1)
    return asymptotic("Wald", statistic, df, bounded == 1)


def _hotelling(statistic: float, df: int, freedom: float, boundary: bool) -> Test:
    if (left := freedom - df + 1) <= 0:
        raise ModelError(
            f"The sandwich has {freedom:.3g} degrees of freedom here, which is too few to test "
            f"{df} restrictions at once. Test fewer."
        )

    def tail(q: int) -> float:
        rest = freedom - q + 1
        return special.fdtrc(q, rest, statistic * rest / (freedom * q)) if q else statistic <= 0

    p = (tail(df) + tail(df - 1)) / 2 if boundary else tail(df)
    message = (
        f"F = {statistic * left / (freedom * df):.5g} on {df} and {left:.4g} degrees of freedom."
    )
    message += (
        " The null is on a bound, so the p-value is averaged with that for df - 1." * boundary
    )
    return Test("Wald", statistic, df, float(p), "hotelling", message)


@lenient
def score_test(
    fit: Fit,
    of: str | Sequence[str] | None = None,
    *,
    kind: str | None = None,
    model: Model | None = None,
    data: Data = None,
) -> Test:
    """Test fixed values by the slope of the log-likelihood there, without fitting them.

    Args:
        fit: The fit of the null, made with `fixed=`.
        of: Which of its fixed parameters to test; by default all.
        kind: The information to use; `"expected"` if the model can simulate, else `"observed"`.
        model: For a pickled fit.
        data: For a pickled fit.
    """
    profiles.require_likelihood(fit, "A score test")
    require_maximum_likelihood(one_fit(fit, "ex.score_test"), "A score test")
    fixed, entries = fit.metadata.is_fixed, fit.metadata.entries
    tested = np.isin(np.arange(entries.size), quantity(of, entries).places)
    if not (tested & fixed).any() or (of is not None and (tested & ~fixed).any()):
        raise ModelError('A score test is of fixed parameters: fit with fixed={"b": 0} first.')
    if not fit.ok:
        raise ModelError(f"A score test needs a regular null; use ex.lr_test. It is {fit.message}")
    task = fit.task(model, data).changed(fixed=(fixed & ~tested).tobytes())
    kind = kind or ("expected" if route(task.objective) else "observed")
    check_choice("kind", kind, TITLES)
    information = measure(task, None, None, kind)
    if not information.ok:
        raise ModelError(information.message)
    free, slopes = task.objective.space.independent(), score(task)
    statistic, rank = _quadratic(slopes, information.matrix, information.names)
    if rank < len(slopes):
        raise ModelError("A parameter is not identified under the null. Use ex.lr_test.")
    inward = on_bounds(task, fit.optimum.estimate)[free]
    _check_bounds(np.count_nonzero(inward))
    if inward.any():  # a slope that points out of range is no evidence against the null
        direction = np.linalg.solve(information.matrix, inward)
        statistic -= min(float(direction @ slopes), 0) ** 2 / (direction @ inward)
    df = len(slopes) - fit.metadata.dimensions
    return asymptotic("Score", statistic if statistic > 1e-9 else 0.0, df, inward.any())


def _check_bounds(count: int | np.integer) -> None:
    if count > 1:
        raise ModelError("With several parameters on bounds, use ex.lr_test, which simulates.")


def _quadratic(vector: Numbers, matrix: Numbers, names: list[str]) -> tuple[float, int]:
    """`vector @ inv(matrix) @ vector` and the rank: a redundant restriction counts once."""
    sizes = np.sqrt(np.abs(np.diag(matrix)))  # scaled out, so the limits below are for rounding
    sizes = np.where(sizes > 0, sizes, 1)
    spectrum, axes = np.linalg.eigh(matrix / sizes / sizes[:, None])
    along, kept = vector / sizes @ axes, spectrum > 1e-12
    if spectrum[0] < -1e-9 or not kept.any() or np.any(np.abs(along[~kept]) > 1e-5):
        raise ModelError(
            f"The test's matrix for {listed(names)} is singular or not positive: a parameter is "
            "fixed or not identified, or the restrictions conflict. Use ex.lr_test."
        )
    return float(np.sum(along[kept] ** 2 / spectrum[kept])), int(kept.sum())
