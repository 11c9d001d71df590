"""A formula's columns. formulaic builds them, from data that estimax has read."""

import ast
import pickle
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING

import numpy as np
from xxhash import xxh3_64_digest

from estimax.data import columns, pairing
from estimax.data.columns import Column
from estimax.data.levels import Labels
from estimax.data.pairing import Codings
from estimax.errors import DataError, ModelError, listed, optional, unknown
from estimax.structure.statistics import depends_on_other_rows
from estimax.types import Data

if TYPE_CHECKING:
    from formulaic import ModelMatrix, ModelSpec, SimpleFormula
    from pandas import Categorical, DataFrame

_SAMPLE = 200  # rows, on which an expression shows whether it has a value for each


@dataclass(frozen=True)
class Terms:
    """One side of a formula, with what it learnt from its table: levels, centres and knots.

    Equal ones build equal matrices, so that their models can share compiled code.
    """

    text: str
    names: tuple[str, ...]
    columns: tuple[str, ...]
    state: bytes
    spec: ModelSpec = field(compare=False)
    labels: Codings = field(compare=False)
    statistics: Mapping[str, object] = field(compare=False)  # that the formula spells out itself
    table: bytes | None  # a checksum of the table, if a term has no meaning for other rows

    def declaration(self) -> bytes:
        """What a snapshot should follow."""
        return self.state

    def can_read(self, raws: Mapping[str, Data]) -> bool:
        return set(self.columns) <= set(raws)

    def matrix(self, raws: Mapping[str, Data]) -> np.ndarray:
        """With NaN in each row that has a gap; formulaic would code a gap as a level."""
        found = {name: _as_learnt(name, raws, name in self.labels) for name in self.columns}
        complete = _complete(found)
        frame = _frame(found, complete, self.labels)
        if self.table is not None and self.table != _checksum(frame):
            raise DataError(
                f"A term of {self.text!r} depends on the other rows, as a rank or a group's mean "
                "does, so it has no value for other data. Compute it as a column of each table."
            )
        values = np.asarray(_apply(self.spec, frame, self.statistics, raws), float)
        if complete.all():
            return np.ascontiguousarray(values)
        matrix = np.full((len(complete), values.shape[1]), np.nan)
        matrix[complete] = values
        return matrix


def parse(text: str, available: Iterable[str]) -> tuple[SimpleFormula | None, SimpleFormula]:
    """Its two sides. A dot stands for the `available` columns but the response, sorted."""
    formulaic = optional("formulaic", "formula")
    try:
        context = {"__formulaic_variables_available__": sorted(available)}
        formula = formulaic.Formula(text, _context=context)
    except formulaic.errors.FormulaicError as error:
        raise ModelError(f"The formula {text!r} cannot be read: {error}") from None
    left, right = getattr(formula, "lhs", None), getattr(formula, "rhs", formula)
    if not isinstance(right, formulaic.SimpleFormula):
        raise ModelError(
            f"The formula {text!r} has several parts. Give another parameter's predictors by its "
            'name, as in zero="x", and a random term in brackets, as in + (1|group).'
        )
    if left is not None and len(left) != 1:
        raise ModelError(f"The formula {text!r} must have one response to the left of ~.")
    return left, right


def learn(formula: SimpleFormula, raws: Mapping[str, Data]) -> Terms:
    text, factors = str(formula), {factor.expr for term in formula for factor in term.factors}
    found = {name: _first_read(name, raws, text) for name in _columns(formula, raws)}
    for name in factors & set(found):
        _refuse_spoilt_numbers(name, found[name], raws[name])
    frame = _frame(found, _complete(found), {})
    labels = {n: tuple(frame[n].cat.categories) for n in found if found[n].labels is not None}

    held, statistics, spellings = _holding_statistics(formula, frame)
    spec = _apply(held, frame, statistics, raws).model_spec
    names = tuple(map(str, spec.column_names))
    for new, old in spellings.items():
        names = tuple(name.replace(new, old) for name in names)
    state = pickle.dumps((text, spec.transform_state, spec.encoder_state, statistics, labels))
    is_tied = not factors <= {"1", *found} and _reads_other_rows(spec, frame, statistics)
    return Terms(
        text,
        names,
        _columns(held, raws),
        state,
        spec,
        labels,
        statistics,
        _checksum(frame[list(_columns(held, raws))]) if is_tied else None,
    )


def labels_in(found: Column) -> Labels:
    """The labels that occur in a column, which may be plain numbers. An order is kept."""
    values = np.asarray(found.values, float)
    values = values[~np.isnan(values)]
    if found.labels is None:
        return tuple(int(v) if v % 1 == 0 else v for v in np.unique(values).tolist())
    return tuple(compress(found.labels, np.bincount(values.astype(int))))


def raw_column(name: str, raws: Mapping[str, Data]) -> Data:
    if name not in raws:
        raise unknown("column", name, raws)
    return raws[name]


def _columns(formula: SimpleFormula, raws: Mapping[str, Data]) -> tuple[str, ...]:
    """Those that it reads. formulaic's own list misses some that stand inside expressions."""
    found = set()
    for factor in (factor for term in formula for factor in term.factors):
        if factor.eval_method.value == "lookup":
            raw_column(factor.expr, raws)
            found.add(factor.expr)
        elif factor.eval_method.value == "python":
            aliases: dict[str, str] = {}
            nodes = list(ast.walk(_syntax(factor.expr, aliases)))
            called = {node.func for node in nodes if isinstance(node, ast.Call)}
            names = (node.id for node in nodes if isinstance(node, ast.Name) and node not in called)
            found |= {aliases.get(name, name) for name in names}
            found |= set(re.findall(r"""\bQ\(['"](.+?)['"]\)""", factor.expr))
    return tuple(sorted(found & set(raws)))


def _syntax(expression: str, aliases: dict[str, str]) -> ast.Expression:
    """Names in backticks become identifiers, which are added to `aliases`."""
    sanitized = optional("formulaic.utils.code", "formula").sanitize_variable_names
    return ast.parse(sanitized(expression, {}, aliases), mode="eval")


def _first_read(name: str, raws: Mapping[str, Data], text: str) -> Column:
    """Digits stay levels if they have leading zeros, or are in `C()` and would merge as numbers."""
    found = columns.read(name, raws[name])
    is_marked = bool(re.search(rf"\bC\(`?{re.escape(name)}`?[,)]", text))
    if found.labels is not None or not (found.text or is_marked):
        return found
    exact = pairing.by_value(name, raws[name])
    has_zeros = any(re.fullmatch(r"0\d+", str(label)) for label in exact.labels or ())
    return exact if has_zeros or (is_marked and _merges(exact, found)) else found


def _merges(exact: Column, numbers: Column) -> bool:
    return len(exact.labels or ()) > len(labels_in(numbers))


def _as_learnt(name: str, raws: Mapping[str, Data], has_levels: bool) -> Column:
    raw = raw_column(name, raws)
    if has_levels:
        return pairing.by_value(name, raw)
    return columns.as_numbers(name, columns.read(name, raw))


def _refuse_spoilt_numbers(name: str, found: Column, raw: Data) -> None:
    """One stray word, or a comma in each number, would give every value a level of its own."""
    if found.text and found.labels is None and _merges(pairing.by_value(name, raw), found):
        raise DataError(
            f"The text in {columns.describe(name)} spells one number in several ways, as 1.1 and "
            f"1.10 do. If its values are levels, write C({name}). If not, convert it to numbers."
        )
    labels = found.labels if found.text and found.labels else ()
    numbers = [each for each in labels if re.fullmatch(r"[-+−]?\d[\d.,\s]*", str(each))]
    if 2 * len(numbers) > len(labels):
        advice = f"If its values are levels, write C({name})."
        raise DataError(f"{columns.refuse_text(name, found)} {advice}")


def _holding_statistics(
    formula: SimpleFormula, frame: DataFrame
) -> tuple[SimpleFormula, dict[str, object], dict[str, str]]:
    """The formula with each `x.mean()` or the like replaced by a name; the values of those names;
    and how each changed factor was spelt. formulaic remembers only its own transforms."""
    formulaic = optional("formulaic", "formula")
    transforms = optional("formulaic.transforms", "formula").TRANSFORMS
    statistics: dict[str, object] = {}
    aliases: dict[str, str] = {}
    few = np.arange(min(len(frame), _SAMPLE))
    once, twice = (frame.iloc[rows].reset_index(drop=True) for rows in (few, np.tile(few, 2)))

    def value(node: ast.expr, table: DataFrame) -> Data:
        named = {name: table[name] for name in table}
        space = {
            **transforms,
            "Q": named.get,
            **named,
            **{a: named.get(aliases[a]) for a in aliases},
        }
        with warnings.catch_warnings(action="ignore"):
            return eval(ast.unparse(node), space)

    def is_statistic(node: ast.expr) -> bool:
        """It reads a column, and its shape stays the same when the rows are doubled."""
        names = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        if not names.isdisjoint({*frame, *aliases, "Q"}):
            with suppress(Exception):  # formulaic reports it, if the whole term fails
                small, large = value(node, once), value(node, twice)
                is_plain = isinstance(small, int | float | list | tuple) or hasattr(small, "dtype")
                return is_plain and np.shape(small) == np.shape(large)
        return False

    class Holder(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            if isinstance(node, ast.expr) and is_statistic(node):
                statistics[name := f"_statistic{len(statistics)}_"] = value(node, frame)
                return ast.Name(name)
            return self.generic_visit(node)

    factors = {factor.expr: factor for term in formula for factor in term.factors}
    for old, factor in factors.items():
        if factor.eval_method.value == "python":
            count, tree = len(statistics), _syntax(old, aliases)
            new = ast.unparse(Holder().visit(tree))
            for alias, name in aliases.items():
                new = re.sub(rf"\b{alias}\b", lambda _, name=name: f"`{name}`", new)  # type: ignore[misc]
            if len(statistics) > count:
                factors[old] = type(factor)(new, eval_method="python")
    terms = [type(term)([factors[factor.expr] for factor in term.factors]) for term in formula]
    spellings = {factor.expr: old for old, factor in factors.items()}
    return formulaic.SimpleFormula(terms, _ordering="none"), statistics, spellings


def _reads_other_rows(spec: ModelSpec, frame: DataFrame, statistics: Mapping[str, object]) -> bool:
    def matrix(rows: np.ndarray) -> np.ndarray:
        some = frame.iloc[rows].reset_index(drop=True)
        return np.asarray(_apply(spec, some, statistics, {}), float)

    return depends_on_other_rows(matrix, len(frame))


def _checksum(frame: DataFrame) -> bytes:
    """Of the rows, in any order."""
    pandas = optional("pandas", "formula")
    return xxh3_64_digest(np.sort(pandas.util.hash_pandas_object(frame, index=False)).data)


def _apply(
    formula: SimpleFormula | ModelSpec,
    frame: DataFrame,
    statistics: Mapping[str, object],
    raws: Mapping[str, Data],
) -> ModelMatrix:
    errors = optional("formulaic", "formula").errors
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", errors.DataMismatchWarning)
            return formula.get_model_matrix(
                frame, context=dict(statistics), na_action="ignore", output="numpy"
            )
    except errors.DataMismatchWarning as error:
        raise DataError(
            f"The formula was built without some of these levels. {str(error).split('. ')[0]}. "
            "Leave those rows out, or build the model from a table that has every level."
        ) from None
    except errors.FormulaicError as error:
        raise DataError(
            f"The formula failed: {error} The columns are {listed(map(repr, raws), 20)}."
        ) from None


def _complete(found: Mapping[str, Column]) -> np.ndarray:
    """Which rows have a value in each column."""
    shapes = {each.values.shape for each in found.values()}
    if len(shapes) > 1 or any(len(shape) != 1 for shape in shapes):
        sizes = listed(f"{name!r} has shape {each.values.shape}" for name, each in found.items())
        raise DataError(f"A formula needs flat columns of one length, but {sizes}.")
    complete = np.ones(shapes.pop() if shapes else 1, bool)
    for each in found.values():
        complete &= ~np.isnan(each.values[:])
    return complete


def _frame(found: Mapping[str, Column], kept: np.ndarray, learnt: Codings) -> DataFrame:
    """Those rows as a pandas frame. Its categories are those `learnt`, or else those that occur."""
    pandas = optional("pandas", "formula")
    if not kept.any():
        empty = [name for name, each in found.items() if np.isnan(each.values[:]).all()]
        cause = f"{listed(empty)} has none at all" if empty else "each has a gap"
        raise DataError(f"No row has a value in each of the columns {listed(found)}: {cause}.")

    def series(name: str, each: Column) -> np.ndarray | Categorical:
        values = np.asarray(each.values) if kept.all() else np.asarray(each.values)[kept]
        if each.labels is None:
            return values
        own = Column(np.nan_to_num(values), each.labels)
        labels = learnt.get(name) or labels_in(own)
        codes = pairing.recode(name, own, labels).values.astype(int)
        return pandas.Categorical.from_codes(codes, labels)

    table = {name: series(name, each) for name, each in found.items()}
    return pandas.DataFrame(table, index=range(kept.sum()), copy=False)
