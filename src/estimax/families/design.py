"""The predictors of a regression: from a formula, from named columns or from one matrix."""

import pickle
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.data import columns
from estimax.data.columns import ARRAY, Column, Labels
from estimax.errors import DataError, ModelError, check_count, listed, optional, unknown
from estimax.types import Data

if TYPE_CHECKING:
    from formulaic import Formula, ModelMatrix, ModelSpec
    from pandas import Categorical, DataFrame

type Predictors = str | Sequence[str] | int


def raw_columns(data: Data) -> dict[str, Data]:
    """A table's columns by name, still unread."""
    raws = {name: raw for name, raw in columns.split(data).items() if name != ARRAY}
    if not raws:
        raise DataError("This model reads named columns, so pass a table or a mapping of arrays.")
    return raws


def column(name: str, raws: Mapping[str, Data]) -> Column:
    if name not in raws:
        raise unknown("column", name, raws)
    return columns.read(name, raws[name])


def labels_in(found: Column) -> Labels:
    """The labels that occur in a column, which may be plain numbers. An order is kept."""
    values = np.asarray(found.values, float)
    values = values[~np.isnan(values)]
    if found.labels is None:
        return tuple(int(v) if v % 1 == 0 else v for v in np.unique(values).tolist())
    labels = set(compress(found.labels, np.bincount(values.astype(int))))
    return tuple(label for label in _in_order(found.labels) if label in labels)


def _in_order(labels: Labels) -> Labels:
    return labels.declared if isinstance(labels, columns.Reordered) else labels


def coded(name: str, raw: Data, labels: Labels) -> Column:
    """Classes as codes. Numbers stand for themselves if the labels are numbers, else for codes."""
    found = columns.read(name, raw)
    if labels and (found.labels is not None or not isinstance(labels[0], str)):
        found = columns.recode(name, found, labels)
    return found._replace(text=False)


@dataclass(frozen=True)
class Design:
    """Equal designs build equal matrices, so that their models can share compiled code."""

    names: tuple[str, ...]
    intercept: bool
    matrix: str | None = None  # the column that holds all the predictors, if one does
    response: str | None = None
    state: bytes = b""  # what the formula learnt from its table: levels, centres, knots
    spec: ModelSpec | None = field(default=None, compare=False)
    response_spec: ModelSpec | None = field(default=None, compare=False)

    def values(self, data: Data) -> Array:
        if self.matrix is None:
            return jnp.stack([data[name] for name in self.names], axis=-1)
        found = data[self.matrix]
        if found.shape[1:] != (len(self.names),):
            raise DataError(
                f"The column {self.matrix!r} has shape {found.shape}, but the model needs a "
                f"matrix with one row for each observation and {len(self.names)} columns."
            )
        return found

    def added(self, raws: Mapping[str, Data]) -> dict[str, Data]:
        """The columns that the formula makes. Simulated data may hold those and no others."""
        made = {}
        wanted = self.spec is not None and self.names
        if wanted and (self.matrix not in raws or _needs(self.spec, raws) <= set(raws)):
            made[str(self.matrix)] = _evaluate(self.spec, raws)[:, int(self.intercept) :]
        spec = self.response_spec
        if spec is not None and self.response not in raws and _needs(spec, raws) <= set(raws):
            made[str(self.response)] = _evaluate(spec, raws)[:, 0]
        return made


def design_for(predictors: Predictors, data: Data, intercept: bool = True) -> Design:
    if isinstance(predictors, str):
        return _from_formula(predictors, data, intercept)
    if np.ndim(predictors) == 0:
        count = check_count("The number of predictors", predictors)
        return Design(tuple(map(str, range(count))), intercept, "X")
    return Design(tuple(map(str, predictors)), intercept)  # type: ignore[arg-type]


def _from_formula(text: str, data: Data, intercept: bool) -> Design:
    formulaic = optional("formulaic", "formula")
    if data is None:
        raise ModelError(
            "A formula needs a table from which to learn its columns and levels. Pass the data "
            "too, or give the predictors as a list of column names."
        )
    raws = raw_columns(data)
    try:
        formula = formulaic.Formula(text if intercept else f"{text} - 1")
    except formulaic.errors.FormulaicError as error:
        raise ModelError(f"The formula {text!r} cannot be read: {error}") from None
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", formula)
    if not isinstance(right, formulaic.SimpleFormula):
        raise ModelError(
            f"The formula {text!r} has several parts. Give another parameter's predictors by its "
            'name, as in zero="x", and a random intercept as groups="column".'
        )
    spec = _learn(right, raws)
    response, response_spec = None, None
    if left is not None:
        if len(left) != 1:
            raise ModelError(f"The formula {text!r} must have one response to the left of ~.")
        response = str(left[0].factors[0].expr)
        response_spec = None if response in raws else _learn(left, raws)
        if response_spec is not None and len(response_spec.column_names) != 1:
            raise ModelError(f"The response {response!r} makes several columns. Name it plainly.")
    names = tuple(map(str, spec.column_names))
    has_intercept = names[:1] == ("Intercept",)
    learnt = [(each.transform_state, each.encoder_state) for each in (spec, response_spec) if each]
    state = pickle.dumps((text, learnt))
    matrix = f"~ {right}"  # two models that meet in one table must not share a name
    names = names[has_intercept:]
    return Design(names, has_intercept, matrix, response, state, spec, response_spec)


def _learn(formula: Formula, raws: Mapping[str, Data]) -> ModelSpec:
    # Names that are not columns, such as `np` or `Treatment`, are formulaic's to resolve.
    text = str(formula)
    used = {str(name) for name in formula.required_variables} | {n for n in raws if n in text}
    found, complete = _read(used & set(raws), raws)
    for name in {factor.expr for term in formula for factor in term.factors} & set(found):
        _refuse_spoilt_numbers(name, found[name])
    spec = _apply(formula, _frame(found, np.ones_like(complete)), raws).model_spec
    if complete.all():
        return spec
    return _apply(formula, _frame(*_read(_needs(spec, raws), raws)), raws).model_spec


def _refuse_spoilt_numbers(name: str, found: Column) -> None:
    """One stray word, or a comma in each number, would give every value a level of its own."""
    labels = found.labels if found.text and found.labels else ()
    numbers = [each for each in labels if re.fullmatch(r"[-+−]?\d[\d.,\s]*", str(each))]
    if 2 * len(numbers) > len(labels):
        advice = f"If its values are levels, write C({name})."
        raise DataError(f"{columns.refuse_text(name, found)} {advice}")


def _needs(spec: ModelSpec, raws: Mapping[str, Data]) -> set[str]:
    """The columns of a formula. formulaic cuts a name at its first dot, and overlooks `Q("a")`."""
    quoted = set(re.findall(r"""\bQ\(['"](.+?)['"]\)""", str(spec.formula)))
    used = spec.variables_by_source.get("data", ())
    return quoted | {str(each if each in raws else each.root) for each in used}


def _evaluate(spec: ModelSpec, raws: Mapping[str, Data]) -> np.ndarray:
    """The matrix, with NaN in each row that has a gap; formulaic would code a gap as a level."""
    read, complete = _read(_needs(spec, raws), raws)
    found = np.asarray(_apply(spec, _frame(read, complete), raws), float)
    if complete.all():
        return np.ascontiguousarray(found)
    matrix = np.full((len(complete), found.shape[1]), np.nan)
    matrix[complete] = found
    return matrix


def _apply(formula: Formula | ModelSpec, frame: DataFrame, raws: Mapping[str, Data]) -> ModelMatrix:
    errors = optional("formulaic", "formula").errors
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", errors.DataMismatchWarning)
            return formula.get_model_matrix(frame, context={}, na_action="ignore", output="numpy")
    except errors.DataMismatchWarning as error:
        raise DataError(
            f"The formula was built without some of these levels. {str(error).split('. ')[0]}. "
            "Leave those rows out, or build the model from a table that has every level."
        ) from None
    except errors.FormulaicError as error:
        raise DataError(
            f"The formula failed: {error} The columns are {listed(map(repr, raws), 20)}."
        ) from None


def _read(names: Iterable[str], raws: Mapping[str, Data]) -> tuple[dict[str, Column], np.ndarray]:
    """The named columns, and which rows have a value in each."""
    found = {str(name): column(name, raws) for name in sorted(names)}
    shapes = {each.values.shape for each in found.values()}
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        sizes = listed(f"{name!r} has shape {each.values.shape}" for name, each in found.items())
        raise DataError(f"A formula needs flat columns of one length, but {sizes}.")
    complete = np.ones(shapes.pop() if shapes else 1, bool)
    for each in found.values():
        complete &= ~np.isnan(each.values[:])
    return found, complete


def _frame(found: Mapping[str, Column], kept: np.ndarray) -> DataFrame:
    """Those rows as a pandas frame, whose categories are the labels that occur in them."""
    pandas = optional("pandas", "formula")
    if not kept.any():
        raise DataError(f"No row has a value in each of the columns {listed(found)}.")

    def series(each: Column) -> np.ndarray | Categorical:
        values = np.asarray(each.values) if kept.all() else np.asarray(each.values)[kept]
        if each.labels is None:
            return values
        own = Column(np.nan_to_num(values), each.labels)
        labels = labels_in(own)
        codes = columns.recode("", own, labels).values.astype(int)
        return pandas.Categorical.from_codes(codes, labels)

    table = {name: series(each) for name, each in found.items()}
    return pandas.DataFrame(table, index=range(kept.sum()), copy=False)
