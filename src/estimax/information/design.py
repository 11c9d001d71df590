"""A model at given parameter values, bound to data whose observed values need not exist yet."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from estimax.data import columns
from estimax.data.columns import ARRAY
from estimax.data.layout import Layout, discover
from estimax.data.pairing import Codings, codings_of, narrowed
from estimax.environment import is_traced
from estimax.errors import DataError, ModelError, check_count, listed
from estimax.model import diagnose
from estimax.model.breaches import breaches
from estimax.model.labels import require_every_level
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective, loaded
from estimax.model.task import Part, Request, Task, bind, read_arrays, unshaped, with_sound_labels
from estimax.parallel.kernels import kernel_for
from estimax.parallel.members import for_one_pass
from estimax.simulate import simulation
from estimax.simulate.simulation import observed_column
from estimax.types import Data

type Fixed = Mapping[str, Data] | Sequence[str] | str | None

_STAND_IN = 2.0  # for values not yet observed: it passes for an index, but not for a boolean
_ABSENT = object()  # marks an observed column that was made up only for `Model.prepare`


def design(
    model: Model,
    params: Mapping[str, Data] | None,
    data: Data,
    n: int | None = None,
    fixed: Fixed = None,
    labels: Codings | None = None,
) -> tuple[Task, bool]:
    """A task whose given values are `params`, and whether `data` held the observed values.

    Without `data` it has `n` rows. With both, the rows of `data` are repeated up to `n`.
    """
    check_model(model)
    model.refresh()
    n = None if n is None else check_count("n", n)
    raws = {} if data is None else narrowed(_prepared(model, data), labels)
    name = observed_column(model)
    seen = data is not None and (model.outcome is None or name in raws)
    seen = seen and not (model.outcome is not None and raws[name] is _ABSENT)
    if not seen:
        raws.pop(name, None)
        if name == ARRAY and raws:
            raise DataError("With observed=True, the data must be one array.")
        raws[name] = np.full(_shape(model, raws, n), _STAND_IN)
    try:
        layout = model.layout(raws, lambda _: False)
    except (AttributeError, TypeError, IndexError) as error:
        if data is not None:
            raise
        raise ModelError(
            "This model does not read one plain column, so n= cannot describe its data. Pass "
            "data= of the right shape; the values that are simulated do not matter."
        ) from error
    request = _request(model, params, fixed)

    def read(labels: Codings | None) -> Task:
        stand_in = {} if seen else {name: columns.Column(raws[name])}
        known = labels and {column: labels[column] for column in labels if column not in stand_in}
        found = read_arrays(raws | stand_in, layout, None, known)
        labels = {**codings_of(found), **(labels or {})}
        signature, given = unshaped(model, layout, labels, request, None)
        if params is not None and isinstance(given, np.ndarray) and np.isnan(given).any():
            absent = listed(np.array(model.entries.labels)[np.isnan(given)])
            raise ModelError(f"A value is missing for {absent}. Give one for every parameter.")
        arrays = {name: column.values for name, column in found.items()} | {GIVEN: given}
        part = Part(bind(model, signature, arrays, request), {}, arrays, np.zeros(1, int))
        return Task(request, (part,), None, labels, data=data)

    task = with_sound_labels(read, labels)
    if labels is None:
        require_every_level(model, task.objective.signature.form, task.labels)
    return (task if data is None or n is None else resized(task, n)), seen


def resized(task: Task, n: int) -> Task:
    """The same design with `n` rows, taken in turn."""
    return _of_rows(task, np.arange(check_count("n", n)) % task.objective.n_rows)


def unfolded(task: Task, n: int | None) -> Task:
    """The design that frequency weights stand for, or `n` of its rows taken in turn."""
    weights = np.asarray(task.arrays[WEIGHTS], float)
    if np.any(weights % 1) or task.objective.n_terms != task.objective.n_rows:
        raise DataError(
            "A value is drawn each time that a row occurred, so each row needs a whole number as "
            "its frequency weight. To draw one for each row, pass the rows as data=."
        )
    total = int(weights.sum())
    turns = np.arange(total if n is None else check_count("n", n)) % total
    return _of_rows(task, np.searchsorted(np.cumsum(weights), turns, side="right"))


def _of_rows(task: Task, rows: np.ndarray) -> Task:
    objective, arrays = task.objective, task.inputs()
    arrays |= {name: arrays[name][rows] for name in (*objective.rows, WEIGHTS) if name in arrays}
    part = Part(objective.with_rows(len(rows)), {}, arrays, np.zeros(1, int))
    kept = rows if task.kept is None else task.kept[rows]
    return Task(task.request, (part,), None, task.labels, kept=kept, data=task.data)


def check_values(task: Task, ignore: Sequence[str] = ()) -> None:
    """Refuse gaps and indices out of range, which would otherwise be clamped without a word."""
    if is_traced() or task.count is not None:
        return
    objective = task.objective
    indexed = any(kind is not float for _, kind in objective.signature.layout)
    read = (task.arrays[name] for name in objective.shapes if name not in ignore)
    if not indexed and all(np.isfinite(values).all() for values in read):
        return
    inputs = task.inputs() | {name: np.zeros(objective.shapes[name]) for name in ignore}
    if not kernel_for(objective, _usable, for_one_pass(task))(loaded(inputs)):
        raise diagnose.bad_values(task, inputs)


def require_valid(task: Task, points: np.ndarray) -> None:
    """Refuse to draw from a distribution whose arguments are out of range at any of the points."""
    objective = task.objective
    if is_traced() or not objective.kinked or simulation.route(objective) != "distribution":
        return
    inputs = task.inputs()
    for point in points[np.asarray(kernel_for(objective, _are_invalid, "once")(inputs, points))][
        :1
    ]:
        inputs |= {GIVEN: point}
        rules = breaches(objective, inputs, objective.start(inputs))
        raise ModelError(
            "For some of these rows the model has no distribution to draw from"
            f"{': ' if rules else ''}{listed(sorted(rules))}. Leave those rows out."
        )


def _are_invalid(objective: Objective, inputs: Inputs, points: jax.Array) -> jax.Array:
    def at(point: jax.Array) -> jax.Array:
        arguments = jax.tree.leaves(
            objective.evaluate(objective.space.entries.split(point), inputs)
        )
        return jnp.any(jnp.array([jnp.any(jnp.isnan(each)) for each in arguments]))

    return objective.map(at, points)


def _usable(objective: Objective, inputs: Inputs) -> jax.Array:
    return objective.usable(objective.start(inputs), inputs)


def _prepared(model: Model, data: Data) -> dict[str, Data]:
    try:
        return columns.split(model.prepare(data))
    except KeyError, ValueError:
        raws, name = columns.split(data), observed_column(model)
        if name in raws or name == ARRAY:
            raise
        # Preparing may need the observed column, even though nothing after it does.
        with suppress(KeyError, ValueError):
            given = columns.native(raws)
            rows = max(len(each) for each in given.values() if np.ndim(each))
            filled = model.prepare(given | {name: np.zeros(rows)})
            return columns.split(filled) | {name: _ABSENT}
        raise


def rows_are_alike(model: Model) -> bool:
    """Whether, without covariates, one row stands for all. It does not if a trend counts them."""
    if model.observed is None or model.simulate is not None:
        return model.simulate is None
    model.refresh()
    return _shapes(model, {}, 1) == _shapes(model, {}, 2)


def _shapes(model: Model, raws: Mapping[str, Data], rows: int) -> tuple[tuple[int, ...], ...]:
    """The distribution's batch and event shapes, given this many observed values."""
    name, seen = observed_column(model), []

    def trace(view: Data) -> None:
        p = Namespace({name: jnp.ones(shape) for name, shape in model.entries.shapes})
        if name != ARRAY:
            view[name]  # a layout needs at least one column that is read
        with model.running():
            if not isinstance(found := model.log_density(p, view), dist.Distribution):
                model.terms(p, view)  # which says what is wrong
        seen.append((found.batch_shape, found.event_shape))

    def traced() -> Layout:
        return discover(trace, {**raws, name: np.full(rows, _STAND_IN)}, lambda _: False)

    read = (column for column, _ in model.cached(("reads", *raws), traced) if column != name)
    sizes = tuple(columns.read(column, raws[column]).values.shape for column in read)

    def shapes() -> tuple[tuple[int, ...], ...]:
        if not seen:
            traced()
        return seen[-1]

    return model.cached(("shapes", rows, *raws, sizes), shapes)


def _shape(model: Model, raws: Mapping[str, Data], n: int | None) -> tuple[int, ...]:
    """The shape of the observed values: the distribution's, with rows added if it has none."""
    lengths = [size for name in raws if name != ARRAY and (size := columns.length(raws[name]))]
    rows = max(lengths, key=lengths.count) if lengths else n or 1
    if model.observed is None:
        return (rows,)
    batch, event = _shapes(model, raws, rows)
    if lengths:
        has_rows = bool(batch) and batch[0] in lengths
    else:
        has_rows = bool(batch) and (n is None or _shapes(model, raws, rows + 1)[0] != batch)
    return batch + event if has_rows else (rows, *batch, *event)


def _request(model: Model, params: Mapping[str, Data] | None, fixed: Fixed) -> Request:
    if params is not None and not isinstance(params, Mapping):
        example = f"{{{next(iter(model.params))!r}: 1.0}}"
        raise ModelError(f"The parameters must map names to values, such as {example}.")
    if fixed is not None and not isinstance(fixed, Mapping):
        flat = unshaped(model, (), {}, Request(init=params), None)[1]
        labels = [fixed] if isinstance(fixed, str) else fixed
        fixed = {label: flat[model.entries.locate(label)[1]] for label in labels}
    return Request(init=params, fixed=fixed)
