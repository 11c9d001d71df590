"""Names the column and rows at fault, once a kernel has found that the data cannot be used."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from estimax.data.columns import ARRAY, SEPARATOR, describe, rows_named
from estimax.environment import suspended
from estimax.errors import DataError, ModelError, listed
from estimax.model.breaches import breaches
from estimax.model.objective import WEIGHTS, Inputs, Objective, loaded
from estimax.model.repair import repaired
from estimax.model.task import Task
from estimax.solve.surface import scatter
from estimax.types import Numbers


def _rows(flags: ArrayLike) -> np.ndarray:
    flags = np.atleast_1d(flags)
    return np.flatnonzero(flags.reshape(len(flags), -1).any(axis=1))


def bad_values(task: Task, inputs: Inputs | None = None) -> DataError:
    """For one data set, or for other `inputs` in the place of its own."""
    objective, numbering = task.objective, task.kept
    inputs = {name: np.asarray(values, float) for name, values in (inputs or task.arrays).items()}

    def named(name: str, flags: ArrayLike) -> str:
        rows = _rows(flags)
        per_row = name in objective.rows or name == WEIGHTS
        return rows_named(numbering[rows] if per_row and numbering is not None else rows)

    for name, flags in objective.faults(inputs).items():
        values, fault = inputs[name], np.asarray(flags)
        if not fault.any():
            continue
        if name == WEIGHTS:
            return DataError(f"Weights must be finite and not negative: see {named(name, fault)}.")
        if np.isnan(values).any():
            source, gaps = _origin(task, name, values, np.isnan)
            where = f"{describe(source)}, {named(name, gaps)}"
            return DataError(
                f'There are missing values in {where}. Pass missing="drop" to omit them.'
            )
        first = f"{values[fault].flat[0]:g}"
        if np.isinf(values[fault]).any():
            source, infinite = _origin(task, name, values, np.isinf)
            where = f"{describe(source)} has {first} in {named(name, infinite)}"
            return DataError(f"There are infinite values: {where}. Correct or remove them.")
        where = f"{describe(name)} has {first} in {named(name, fault)}"
        return DataError(
            f"The model needs an index or a flag, but {where}. Give whole numbers from 0, and NaN "
            "for a missing one."
        )

    errors = objective.index_errors(objective.start(inputs), inputs)
    found = next(filter(None, (error.get() for error in errors)), "")
    match = re.search(r"index (-?\d+) is out of bounds for axis \d+ with size (\d+)", found)
    if match is None:
        return DataError(f"An index is out of range: {found}")
    index, length = int(match[1]), int(match[2])
    for name, own in task.labels.items():
        if name in inputs and len(own) > length and (inputs[name] == index).any():
            return DataError(
                f"The model uses index {index} on an axis of length {length}, because "
                f"{describe(name)} has {len(own)} labels: {listed(map(repr, own))}. "
                "Correct any misspelt label, or lengthen the parameter."
            )
    places = [
        f"{describe(name)}, {named(name, inputs[name] == index)}"
        for name, kind in objective.signature.layout
        if kind is int and (inputs[name] == index).any()
    ]
    return DataError(
        f"The model uses index {index} on an axis of length {length}"
        f"{' (see ' + listed(places) + ')' if places else ''}. Indices count from 0: subtract 1 "
        "from codes that start at 1, make the column categorical, or lengthen the parameter."
    )


def _origin(task: Task, name: str, values: np.ndarray, test: np.ufunc) -> tuple[str, np.ndarray]:
    """The user's own column behind the faults in one that was made from it, as by a formula."""
    faults = test(values)
    for other, column in task.table().items():
        is_named = re.search(rf"(?<![\w.]){re.escape(other)}(?!\w)", name)
        is_part = name == ARRAY or other.startswith(name + SEPARATOR)
        if other != name and (is_named or is_part) and column.values.shape == faults.shape[:1]:
            own = test(np.asarray(column.values, float))
            if own.any() and np.isin(_rows(own), _rows(faults)).all():
                return other, own
    return name, faults


def _ever_finite(objective: Objective, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    def visit(seen: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        p = objective.at(x, inputs)
        finite = jnp.isfinite(repaired(objective.weighted_terms)(p, inputs))
        return seen | finite, jnp.all(finite)

    start = objective.start(inputs)
    points = jnp.vstack([start, scatter(start, objective.space.ends)])
    return jax.lax.scan(visit, jnp.zeros(objective.term_shape[:1], bool), points)


def ever_finite(objective: Objective, inputs: Inputs) -> tuple[np.ndarray, np.ndarray]:
    """Which terms are finite at some start, near or far; and at which starts all of them are."""
    kernel = objective.cached(_ever_finite, lambda: jax.jit(partial(_ever_finite, objective)))
    return jax.device_get(kernel(loaded(inputs)))


def show_nan(objective: Objective, inputs: Inputs, x: jax.Array) -> None:
    """If the caller has turned on `jax_debug_nans`, let it stop at their own line."""
    if suspended().get(jax.debug_nans):
        with objective.viewing(inputs) as view:
            objective.model.terms(objective.at(x, inputs), view)


def _has_integrand(objective: Objective, inputs: Inputs) -> bool:
    """Whether what is integrated has a density at the start, so that the data are not at fault."""
    start = objective.at(objective.start(inputs), inputs)
    return bool(jax.jit(objective.outline)(start, objective.data(inputs)) > -np.inf)


def impossible(task: Task) -> ValueError:
    """Blame rows only if no start gives them a finite density."""
    objective, numbering = task.objective, task.kept
    inputs = {name: np.asarray(values, float) for name, values in task.arrays.items()}
    show_nan(objective, inputs, objective.start(inputs))
    if task.model.integral and _has_integrand(objective, inputs):
        return ModelError(
            "The effects have no mode at the start, or have it on a kink, such as jnp.abs or "
            "jnp.maximum makes. They need a density that is smooth and falls away on all sides. If "
            "they have one, pass another init=. If not, use ex.sample on the model with them."
        )
    seen, whole = ever_finite(objective, inputs)
    broken = breaches(objective, inputs, objective.start(inputs))
    rules = f" At the start a rule is broken: {listed(sorted(broken))}." if broken else ""
    if seen.all():
        part = "prior" if whole.any() else "log-density"
        return ModelError(
            f"The {part} is not finite at the start, nor at {len(whole) - 1} other points that "
            "were tried. Pass init= with values at which it is, and check any fixed= values."
            + rules
        )
    for name in objective.limits:
        if (infinite := np.isinf(inputs[name])).any():
            rows = _rows(infinite)
            where = (
                f"{describe(name)}, {rows_named(rows if numbering is None else numbering[rows])}"
            )
            rules += f" There are infinite values in {where}."
    if not objective.term_shape:
        return DataError(
            "The log-density is not finite at any start that was tried, so an observation may be "
            "impossible under the model. Return one term for each row to see which, or pass init=."
            + rules
        )
    rows = _rows(~seen) + objective.n_rows - objective.n_terms
    values = listed(
        f"{describe(name)} has {np.array2string(inputs[name][rows[0]], threshold=6)}"
        for name in objective.rows
    )
    return DataError(
        f"Under this model, {rows_named(rows if numbering is None else numbering[rows])} cannot "
        f"occur: the log-density there is not finite at any start that was tried. In the first, "
        f"{values}. Correct the data, or use a model whose support includes it.{rules}"
    )


def undifferentiable_rows(objective: Objective, inputs: Inputs, x: Numbers) -> np.ndarray:
    def terms(x: jax.Array) -> jax.Array:
        return objective.weighted_terms(objective.at(x, inputs), inputs)

    return _rows(~np.isfinite(jax.jvp(terms, (x,), (np.ones_like(x),))[1]))
