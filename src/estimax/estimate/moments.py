"""Sample moments, and the parameters that reproduce them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.data import columns, pairing
from estimax.data.columns import ARRAY, rows_named
from estimax.environment import lenient
from estimax.errors import DataError, ModelError, check_choice, check_count, warn
from estimax.estimate.engine import Settings, maximise, raise_for_data
from estimax.information.bound import Spread
from estimax.information.quantity import quantity
from estimax.model.batches import make_task
from estimax.model.model import Model
from estimax.model.namespace import Namespace, Values
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.task import Request, Task
from estimax.parallel.kernels import kernel_for
from estimax.results.table import Cells, Table, Tabular
from estimax.simulate import simulation
from estimax.simulate.quadrature import HEAVY_TAIL, LEAK, far, integrate
from estimax.types import Data

_STEP = 1e-5  # of the central differences, near the cube root of double precision
_MATCHED = 1e-6  # the largest miss of a standardised moment that counts as a solution
_WORST_CONDITION = 1e7  # beyond it, the moments do not determine the parameters


@dataclass(frozen=True, eq=False, repr=False)
class Moments(Tabular):
    """Numbers for one column of data, and arrays for several.

    Attributes:
        n: The number of rows.
        names: Of the columns.
        mean: The sample mean.
        variance: With divisor n: the normal MLE, whose expectation is (n - 1) / n of the truth.
        unbiased_variance: With divisor n - 1.
        covariance: The matrix with divisor n.
        unbiased_covariance: The matrix with divisor n - 1.
        stderr: The standard error of each of those five, by name. It does not assume normality.
    """

    n: int
    names: list[str]
    mean: np.ndarray | float
    variance: np.ndarray | float
    unbiased_variance: np.ndarray | float
    covariance: np.ndarray
    unbiased_covariance: np.ndarray
    stderr: Namespace

    def table(self) -> Table:
        found: dict[str, Cells] = {"column": self.names}
        for name in ("mean", "variance", "unbiased_variance"):
            found[name] = np.atleast_1d(getattr(self, name))
            found[f"{name}_stderr"] = np.atleast_1d(self.stderr[name])
        return Table(f"Moments of {self.n:,} observations", found)


@dataclass(frozen=True, eq=False, repr=False)
class MomentFit(Spread):
    """A method-of-moments estimate: `params`, with `stderr` and `cov` by the delta method."""

    @property
    def params(self) -> Namespace:
        return self.value

    @property
    def ok(self) -> bool:
        """Whether the model matches the sample's moments; `message` says why not."""
        return not self.message


@lenient
def moments(
    model: Model | Data,
    data: Data = None,
    *,
    orders: Sequence[int] | None = None,
    init: Values | None = None,
    fixed: Values | None = None,
    missing: str = "raise",
) -> Any:
    """`moments(data)` describes a sample; `moments(model, data)` is the method of moments.

    Args:
        model: The data, as a vector, a matrix of rows or a table. Or a model of one-dimensional
            observations, with `observed=` or `support=`.
        data: The data, after a model.
        orders: Which moments about the sample mean to match, one for each free dimension; by
            default the lowest. A symmetric distribution needs even ones, such as `(1, 2, 4)`.
        init: Starting values, as for `ex.mle`.
        fixed: Values to hold.
        missing: `"drop"` omits rows with missing values instead of raising.

    Returns:
        `Moments` for data alone, and a `MomentFit` with a model.

    Example:
        >>> found = ex.moments([1e9 + 1, 1e9 + 2, 1e9 + 6])
        >>> print(f"{found.variance:.4f} {found.unbiased_variance:.4f}")
        4.6667 7.0000
    """
    check_choice("missing", missing, ("raise", "drop"))
    if isinstance(model, Model) != (data is not None):
        raise ModelError("Call ex.moments(data), or ex.moments(model, data).")
    if isinstance(model, Model):
        request = Request(init=init, fixed=fixed, missing=missing)
        return _match(make_task(model, data, request), orders)
    if not (orders is init is fixed is None):
        raise ModelError("orders=, init= and fixed= are for ex.moments(model, data).")
    return _describe(model, missing)


def _describe(data: Data, missing: str) -> Moments:
    raws = columns.split(data)
    raws = {name: raw for name, raw in raws.items() if not columns.is_table(raw)}
    found = [each.values for each in pairing.read_all(raws, dict.fromkeys(raws, float)).values()]
    if len({a.shape[:1] for a in found}) != 1 or not all(len(a.shape) in (1, 2) for a in found):
        raise DataError("Moments need a vector, a matrix of rows, or columns of one length.")
    # A row for each column, since NumPy is slow along a short last axis.
    x = np.array([row for values in found for row in np.atleast_2d(np.transpose(values))], float)
    x = x[:, ~np.isnan(x).any(axis=0)] if missing == "drop" else x
    if len(bad := np.flatnonzero(~np.isfinite(x).all(axis=0))):
        raise DataError(
            f'There are missing or infinite values in {rows_named(bad)}. Pass missing="drop" '
            "to omit missing ones."
        )
    if (n := x.shape[1]) < 2:
        raise DataError("A variance needs at least two observations.")
    # A second pass removes the rounding of the first, which matters if the spread is tiny.
    x -= (rough := x.mean(axis=1))[:, None]
    x -= (rest := x.mean(axis=1))[:, None]
    unit = np.maximum(x.max(axis=1), -x.min(axis=1))
    unit[unit == 0] = 1
    x /= unit[:, None]
    cov, units = x @ x.T / n, np.outer(unit, unit)
    fourth = np.square(x, out=x) @ x.T / n
    # The exact variance of the unbiased covariance, at the sample's own moments.
    spread = (fourth - cov**2) / n + (np.outer(*[np.diag(cov)] * 2) + cov**2) / (n * (n - 1))
    cov, error, shrink = cov * units, np.sqrt(np.maximum(spread, 0)) * units, (n - 1) / n
    one: int | slice = 0 if ARRAY in raws and len(found[0].shape) == 1 else slice(None)

    def five(mean: np.ndarray, unbiased: np.ndarray) -> dict[str, Any]:
        own = np.diag(unbiased)[one]
        found = {"mean": mean[one], "variance": own * shrink, "unbiased_variance": own}
        return found | {"covariance": unbiased * shrink, "unbiased_covariance": unbiased}

    names = list(raws if len(raws) == len(x) and ARRAY not in raws else map(str, range(len(x))))
    errors = Namespace(five(np.sqrt(np.diag(cov) / (n - 1)), error))
    return Moments(n, names, stderr=errors, **five(rough + rest, cov / shrink))


def _model_moments(
    objective: Objective, inputs: Inputs, x: Array, scaling: Array, orders: Array
) -> tuple[Array, Array]:
    """The model's moments (NaN for one that does not exist), and the declared parameters."""
    p = objective.at(x, inputs)
    if (rule := simulation.rule(objective, p, inputs)) is None:
        raise ModelError(
            "The method of moments needs one-dimensional observations, with observed= or support=."
        )

    def powers(y: Array, mass: Array) -> tuple[Array, ...]:
        z = ((y - scaling[0]) / scaling[1])[..., None] ** orders
        return mass[..., None], mass[..., None] * z, far(mass)[..., None] * jnp.abs(z)

    mass, total, tail = integrate(rule, simulation.elementwise(objective, p, inputs), powers)
    missed = (jnp.abs(mass - 1) > LEAK) & (objective.model.observed is not None)
    found = jnp.where(missed | (tail > HEAVY_TAIL * (mass + jnp.abs(total))), np.nan, total / mass)
    declared = objective.space.declared(x, inputs[GIVEN])
    return jnp.mean(found.reshape(-1, len(orders)), axis=0), declared


def _match(task: Task, orders: Sequence[int] | None) -> MomentFit:
    from scipy import optimize

    objective, size = task.objective, task.objective.space.size
    simulation.require_simulation(objective, "The method of moments")
    powers = np.array([check_count("orders", k) for k in orders or range(1, size + 1)])
    if len(set(powers)) != size or len(powers) != size or not size:
        raise ModelError(f"orders must be {size} different ones: one for each free dimension.")
    y = np.ravel(task.inputs()[simulation.response(objective)])
    start = maximise(task, Settings()).optimum
    raise_for_data(task, start)
    scaling = np.array([y.mean(), y.std() or 1.0])
    z = (y - scaling[0]) / scaling[1]
    sample = np.array([math.prod([z] * (k - 1), start=z) for k in powers])  # `**` is far slower
    target = sample.mean(axis=1)
    if len(objective.shapes) > 1:
        raise ModelError("The method of moments is for observations without covariates.")
    one = objective.with_rows(1)
    inputs = task.inputs() | {simulation.response(objective): y[:1]}
    kernel = kernel_for(one, _model_moments)
    # Slopes are by differences, in units of the MLE's errors, because automatic differentiation
    # would miss the effect of a support that moves with a parameter.
    errors = np.sqrt(len(y) * np.diag(start.cov))[objective.space.independent()]
    logarithmic = objective.space.ends.logarithmic
    unit = np.where(logarithmic, 1, np.where(errors > 0, errors, scaling[1]))

    @cache
    def at(*u: float) -> tuple[np.ndarray, np.ndarray]:
        return jax.device_get(kernel(inputs, start.x + unit * u, scaling, powers))

    def miss(u: np.ndarray) -> np.ndarray:
        return at(*u)[0] - target

    # Under a heavy tail the moments may not exist at the MLE, but do further along.
    tries = [np.zeros(size), *(step * axis for step in (1, 2, -1) for axis in np.diag(logarithmic))]
    u = next((each for each in tries if np.isfinite(miss(each)).all()), None)
    if u is None:
        raise ModelError("The model's moments of these orders do not exist near the MLE.")
    u = optimize.least_squares(miss, 1.0 * u, xtol=1e-10, ftol=1e-10, gtol=1e-12).x
    steps = _STEP * np.eye(size)
    slopes, jacobian = (
        np.column_stack([at(*u + h)[part] - at(*u - h)[part] for h in steps]) / (2 * _STEP)
        for part in (0, 1)
    )
    message, cov = "", np.full([task.model.entries.size] * 2, np.nan)
    matched = np.max(np.abs(miss(u))) < _MATCHED
    if matched and np.isfinite(slopes).all() and np.linalg.cond(slopes) < _WORST_CONDITION:
        sample -= target[:, None]
        influence = np.linalg.solve(slopes.T, jacobian.T).T @ sample
        cov = influence @ influence.T / len(y) ** 2
    else:
        message = (
            f"No unique parameters have the sample's moments of orders {powers.tolist()}; these "
            "come closest. Choose other orders=, or use ex.mle."
        )
        warn(message)
    shape = quantity(None, task.model.entries).shape
    title = f"Method of moments on {len(y):,} observations"
    return MomentFit(at(*u)[1], cov, shape, title, message)
