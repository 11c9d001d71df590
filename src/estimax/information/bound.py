"""The Cramér-Rao bound: the least covariance that an unbiased estimator can have."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import is_traced, lenient
from estimax.errors import listed, warn
from estimax.information.design import Fixed
from estimax.information.fisher import TITLES, Information, measure, median, subject
from estimax.information.quantity import Formula, Of, Quantity, Shape, quantity
from estimax.model.model import Model
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Fit, array_module, batch_frame
from estimax.results.table import Cells, Table, Tabular, digits_for
from estimax.simulate.seeds import Seed
from estimax.solve.linalg import eliminate
from estimax.types import Data, Numbers

if TYPE_CHECKING:
    from pandas import DataFrame

_SINGULAR = 1e-13  # a pivot this small, beside a unit diagonal, is rounding
_ALIGNED = 1e-12  # the squared cosine above which a quantity changes along a flat direction


@dataclass(frozen=True, eq=False, repr=False)
class Spread(Tabular):
    """Values with a covariance. For a batch, each array has a leading axis."""

    values: Numbers
    cov: Numbers
    shape: Shape = field(metadata={"static": True})
    title: str = field(metadata={"static": True})
    message: str = field(metadata={"static": True})
    groups: Mapping[str, np.ndarray] | None = field(  # of a `by=` batch
        default=None, kw_only=True, metadata={"static": True}
    )

    @property
    def names(self) -> list[str]:
        """Flat labels, in the order of `cov`."""
        return self.shape.names

    @property
    def value(self) -> Any:
        """An array for one name or function, and otherwise a mapping by name."""
        return self.shape.restore(self.values)

    @property
    def errors(self) -> Numbers:
        """`stderr` as one flat array, in the order of `names`."""
        xp = array_module(self.cov)
        variances = xp.diagonal(self.cov, axis1=-2, axis2=-1)
        known = variances <= 0  # masked twice, since sqrt has no derivative at zero
        return xp.where(known, 0, xp.sqrt(xp.where(known, 1, variances)))

    @property
    def stderr(self) -> Any:
        """In the form of `value`: zero if fixed, and NaN where none exists."""
        return self.shape.restore(self.errors)

    def to_frame(self) -> DataFrame:
        """A pandas data frame with a row for each quantity, or for each member of a batch."""
        if np.ndim(self.values) == 1:
            return super().to_frame()
        errors = zip(self.names, np.asarray(self.errors).T, strict=True)
        values = dict(zip(self.names, np.asarray(self.values).T, strict=True))
        return batch_frame(self.groups or {}, values, {f"{n}_stderr": e for n, e in errors})

    def table(self) -> Table:
        values, errors, notes = np.asarray(self.values), np.asarray(self.errors), [self.message]
        if values.ndim > 1:
            notes.append(f"Medians over {len(values):,} members.")
            values, errors = median(values), median(errors)
        columns: dict[str, Cells] = {"quantity": self.names, "value": values, "stderr": errors}
        return Table(self.title, columns, notes, digits_for(values, errors))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Bound(Spread):
    """The Cramér-Rao bound as `cov` and `stderr`, with `names` and `value`.

    Attributes:
        ok: Whether the bound exists for every quantity; `message` says why not.
        information: What it is the inverse of.
    """

    ok: np.bool | Numbers
    information: Information


@lenient
def cramer_rao(
    model: Model | Fit,
    params: Mapping[str, Data] | Fit | None = None,
    data: Data = None,
    *,
    n: int | None = None,
    fixed: Fixed = None,
    of: Of = None,
    kind: str = "expected",
    seed: Seed = 0,
    draws: int | None = None,
) -> Bound:
    """The least covariance of any unbiased estimator: `J inv(I) J.T`, for a Jacobian `J`.

    Parameters that are not `fixed` are estimated too, and widen the bound. `jax.vmap` and
    `jax.grad` accept this call, with respect to the parameters or to the design in `data`.
    A bound that does not exist is NaN, and a `FitWarning` says why.

    Args:
        model: A model; or a fit, single or batched. See `fisher_information` for this and for
            the other arguments.
        of: A name, a list of names or a function of `p`. By default, every parameter.

    Example:
        >>> line = ex.Model(lambda p, d: dist.Normal(p.slope * d.x, 2.0), {"slope": ex.Real()},
        ...                 observed="y")
        >>> print(f"{ex.cramer_rao(line, {'slope': 1.0}, {'x': [3.0, 4.0]}).stderr.slope:.3f}")
        0.400
    """
    task, n, reason = subject(model, params, data, n, fixed, kind)
    wanted = quantity(of, task.model.entries)
    found = bound(task, measure(task, n, reason, kind, seed, draws), wanted)
    if not is_traced() and not np.all(found.ok):
        warn(found.message)
    return found


def bound(task: Task, information: Information, wanted: Quantity) -> Bound:
    values, cov = map_members(
        task, _inverse, (information.matrix,), (wanted.formula,), purpose=for_one_pass(task)
    )
    values, cov = values[..., wanted.places], cov[..., wanted.places[:, None], wanted.places]
    xp = array_module(cov)
    exists = xp.isfinite(xp.diagonal(cov, axis1=-2, axis2=-1))
    ok, message = xp.all(exists, axis=-1) & information.ok, information.message
    if not is_traced() and not message and not ok.all():
        names = listed(np.array(wanted.shape.names)[~np.atleast_2d(exists).all(axis=0)])
        message = (
            f"There is no Cramér-Rao bound for {names}: the information is singular or not "
            "positive here. Change the design, hold a parameter with fixed=, or, for the "
            "observed information, take it at a maximum."
        )
    if information.method == "Monte Carlo" and not is_traced() and ok.all():
        diagonals = (np.diagonal(a, 0, -2, -1) for a in (information.error, information.matrix))
        worst = np.max(np.divide(*diagonals))
        message = f"The information has Monte Carlo errors up to {worst:.1%}."
    groups = task.groups or None
    title = f"The Cramér-Rao bound, from the {TITLES[information.kind]}"
    return Bound(values, cov, wanted.shape, title, message, ok[()], information, groups=groups)


def _inverse(
    objective: Objective, inputs: Inputs, matrix: Array, formula: Formula
) -> tuple[Array, Array]:
    """A quantity has a bound if it does not change along any direction without information."""
    space, given = objective.space, inputs[GIVEN]

    def wanted(values: Array) -> Array:
        return formula(space.entries.join(space.complete(values, given), jnp))

    diagonal = jnp.abs(jnp.diag(matrix))
    unit = jax.lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))
    jacobian = jax.jacfwd(wanted)(given[np.flatnonzero(space.independent())]) * unit
    axes, pivots = eliminate(unit[:, None] * matrix * unit, 0.0, jnp.full(len(unit), _SINGULAR))
    along, flat = jacobian @ axes, jnp.abs(pivots) <= _SINGULAR
    lengths = jnp.sum(jacobian**2, axis=1)[:, None] * jnp.sum(axes**2, axis=0)
    free = jnp.any(flat & (along**2 > _ALIGNED * lengths), axis=1) | ~jnp.all(pivots >= -_SINGULAR)
    cov = (along * jnp.where(flat, 0, 1 / jnp.where(flat, 1, pivots))) @ along.T
    return formula(given), cov * jnp.where(free[:, None] | free, np.nan, 1)
