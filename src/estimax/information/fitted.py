"""A result's model on other rows, with the column statistics that it had in the fit.

A model that centres by `x.mean()` must go on subtracting the fitted rows' mean. So the fitted
columns join the inputs, the model's program runs on them, and its statistics take the place of
those in the program for the new rows.
"""

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from estimax.environment import is_traced
from estimax.errors import ModelError
from estimax.model.model import Model
from estimax.model.objective import Inputs, Objective, objective_for
from estimax.model.task import Task
from estimax.results.context import Source
from estimax.structure.program import Program, Step, has_custom_derivative
from estimax.structure.rows import distinctive_length
from estimax.structure.statistics import depends_on_other_rows, statistics
from estimax.types import Data, Numbers

FITTED = "<fitted>"  # before the name of a fitted column

type Arrays = Mapping[str, Array | jax.ShapeDtypeStruct]


def with_fitted_statistics(task: Task, source: Source, point: Numbers) -> Task:
    """`task` holds new rows for the model of the result that `source` belongs to.

    `point` is any of its parameter values.
    """
    objective = task.objective
    wanted = objective.rows if source.origin is None else source.origin.rows
    # The tables of a joint model have no length in common.
    rows = tuple(
        n for n, shape in objective.shapes.items() if shape and (n in wanted or not wanted)
    )
    trial = (source, point) if source.has_data and not is_traced() else None
    key = "holding", rows, trial is None
    model = objective.cached(key, lambda: _holding(objective, rows, trial))
    if model is None:
        return task
    if not source.has_data:
        raise ModelError(
            "The model uses a statistic of a whole column, such as its mean, and this result no "
            "longer holds the data that gave it. Fit again."
        )
    own, signature = source.fetch().inputs(), objective.signature
    # With a leading axis, they cannot be mistaken for rows.
    fitted = {FITTED + name: own[name][None] for name in rows}
    signature = signature._replace(
        layout=(*signature.layout, *((FITTED + n, k) for n, k in signature.layout if n in rows)),
        shapes=(*signature.shapes, *(values.shape for values in fitted.values())),
    )
    model.refresh()
    part = task.parts[0]._replace(
        objective=objective_for(model, signature), shared=task.arrays | fitted
    )
    return replace(task, parts=(part,))


class _Holding(Model):
    """Its functions are not the user's own, so the caller's strict settings do not apply."""


def _holding(
    objective: Objective, rows: tuple[str, ...], trial: tuple[Source, Numbers] | None
) -> Model | None:
    """None if there is nothing to hold. `trial` has the data and a point at which to try it."""
    model = objective.model
    if model.stochastic or not rows:
        return None
    p = model.entries.abstract()
    log_density = _Held(objective, model.log_density, rows, p)
    simulate = model.simulate and _Held(objective, model.simulate, rows, jax.random.key(0), p)
    is_doubtful = model.observed is not None and log_density.is_doubtful
    if is_doubtful and trial and log_density.reads_other_rows(*trial):
        raise ModelError(
            "The model gives each row a value that depends on which other rows there are, as a "
            "rank or an orthogonal basis does, so it has none for new rows. Compute that "
            "beforehand, as a column of each table."
        )
    if not (log_density.holds or (simulate and simulate.holds)):
        return None
    kinds = {name: copy.copy(kind) for name, kind in vars(model.params).items()}
    for kind in kinds.values():
        kind.init = None
    found = _Holding(
        lambda p, view: log_density(p, view),
        kinds,
        observed=model.observed and model.outcome,
        simulate=simulate,
        support=model.support,
        independent=False,
    )
    vars(found)["inner"] = model.inner
    return found


class _Held:
    """`function(*leading, data)`, for data that hold the fitted columns too."""

    def __init__(
        self,
        objective: Objective,
        function: Callable[..., Data],
        rows: tuple[str, ...],
        *leading: object,
    ):
        self._objective, self._model = objective, objective.model
        self._function, self._rows, self._names = function, rows, tuple(objective.shapes)
        types = dict(objective.signature.layout)
        shapes = {name: shape[name in rows :] for name, shape in objective.shapes.items()}
        self._sizes = {
            n for s in (*shapes.values(), *dict(self._model.entries.shapes).values()) for n in s
        }

        def trace(count: int) -> Program:
            whole = shapes | {name: (count, *shapes[name]) for name in rows}
            arrays = {name: jax.ShapeDtypeStruct(whole[name], types[name]) for name in whole}
            return self._program(leading, arrays)

        # In a bare log-density the number of rows belongs to the rows scored, as in N / len(x).
        known = self._statistics = statistics(trace, self._sizes, self._model.observed is not None)
        self.holds = bool(known and known.held)
        self.is_doubtful = not (known and (known.is_rowwise or known.is_grouped))

    def declaration(self) -> object:
        """What a snapshot should follow."""
        return self._model

    def __call__(self, *args: Data) -> Data:
        *leading, view = args
        new = {name: view[name] for name in self._names}
        found = self._evaluate(leading, new)
        if (known := self._statistics) is None or not known.held:
            return found
        fitted = new | {name: view[FITTED + name][0] for name in self._rows}
        before, now = self._program(leading, fitted), self._program(leading, new)
        if known.is_rowwise and not known.suits(now):  # JAX leaves out some steps for a single row
            count = len(new[self._rows[0]])
            turns = np.arange(distinctive_length(self._sizes, max(count, 37))) % count
            new |= {name: new[name][turns] for name in self._rows}
            now = self._program(leading, new)
        if not (known.suits(before) and known.suits(now)):
            raise ModelError(
                "The model uses a statistic of a whole column, such as its mean, which cannot be "
                "held at its fitted value for this number of rows. Compute it from the data "
                "beforehand, as a column or a constant."
            )
        values: dict[int, Array] = {}

        def record(step: Step, operands: list[Array]) -> list[Array]:
            results = step.bind(operands)
            values.update(zip(step.outputs, results, strict=True))
            return results

        def substitute(step: Step, operands: list[Array]) -> list[Array]:
            pairs = zip(step.outputs, step.bind(operands), strict=True)
            return [values[i] if i in known.held else own for i, own in pairs]

        before.run(self._arguments(leading, fitted), record)
        constants = {i: value for i, value in before.constants.items() if i in known.held}
        results = iter(now.run(self._arguments(leading, new), substitute, constants))
        return _mapped(lambda like: next(results)[tuple(map(slice, like.shape))], found)

    def reads_other_rows(self, source: Source, point: Numbers) -> bool:
        """Whether a distribution still does with its statistics held, and is no series."""
        own, types = source.fetch().inputs(), dict(self._objective.signature.layout)
        p = self._model.entries.split(np.asarray(point))

        @jax.jit
        def means(own: Inputs, rows: Array) -> Array:
            arrays = {name: own[name].astype(types[name]) for name in self._names}
            arrays |= {FITTED + name: arrays[name][None] for name in self._rows}
            arrays |= {name: arrays[name][rows] for name in self._rows}
            found = self(jax.tree.map(jnp.asarray, p), arrays)
            leaves = [a for a in jax.tree.leaves(found) if np.shape(a)[:1] == rows.shape]
            each = [
                jnp.reshape(a, (len(rows), -1)) for a in leaves if not found.event_dim or a.ndim < 2
            ]
            return jnp.hstack([jnp.zeros((len(rows), 1)), *each])

        count = len(own[self._rows[0]])
        try:
            return depends_on_other_rows(lambda some: np.asarray(means(own, some)), count)
        except TypeError, ValueError, IndexError:  # the model is tied to certain lengths
            return False

    def _arguments(self, leading: object, arrays: Arrays) -> tuple[object, Arrays, Arrays]:
        others = {name: values for name, values in arrays.items() if name not in self._rows}
        return leading, {name: arrays[name] for name in self._rows}, others

    def _program(self, leading: object, arrays: Arrays) -> Program:
        return Program(
            self._arrays_of, *self._arguments(leading, arrays), whole=has_custom_derivative
        )

    def _arrays_of(self, leading: list[object], rows: Inputs, others: Inputs) -> list[Array]:
        found: list[Array] = []
        _mapped(found.append, self._evaluate(leading, rows | others))
        return found

    def _evaluate(self, leading: list[object], arrays: Inputs) -> Data:
        with self._objective.viewing(arrays) as view:
            return self._function(*leading, view)


def _mapped(function: Callable[[Array], object], tree: Data) -> Data:
    """Over its arrays. A distribution is copied whole, since as a tree it may lose attributes."""

    def visit(leaf: Data) -> Data:
        if isinstance(leaf, Distribution):
            vars(leaf := copy.copy(leaf)).update(_mapped(function, vars(leaf)))
        return function(leaf) if isinstance(leaf, Array) else leaf

    return jax.tree.map(visit, tree, is_leaf=lambda each: isinstance(each, Distribution))
