"""Data as people hold it, turned into arrays of numbers one column at a time."""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

from estimax.data.distinct import distinct
from estimax.errors import DataError, listed, unknown
from estimax.types import Data, Numbers, Sliceable

ARRAY = "<array>"  # the name of data that is one bare array
SEPARATOR = "\x1f"  # between the keys of nested mappings

type Labels = tuple[Hashable, ...]
"""What the codes 0, 1, ... of a categorical column stand for."""


class Column(NamedTuple):
    """`values` has NaN for gaps, and may be of any numeric type or slice lazily."""

    values: Sliceable
    labels: Labels | None = None
    text: bool = False  # whether the labels were plain text rather than declared categories


class Reordered(tuple[Hashable, ...]):
    """Sorted labels, of a column whose categories were `declared` to have another order."""

    declared: Labels


def refuse_reordered(name: str, labels: Labels | None) -> None:
    """Where the order of the codes may matter, refuse one that contradicts the declared order."""
    if isinstance(labels, Reordered):
        raise DataError(
            f"The categories of {describe(name)} are ordered as {listed(labels.declared)}, but "
            f"codes follow the sorted labels: {listed(labels)}. Pass the codes that you mean, as "
            "from .cat.codes in pandas or .to_physical() in Polars."
        )


def describe(name: str) -> str:
    return "the data" if name == ARRAY else f"column {name.replace(SEPARATOR, '.')!r}"


def rows_named(rows: np.ndarray) -> str:
    rest = f" and {len(rows) - 6} more" if len(rows) > 6 else ""
    return f"row{'s' * (len(rows) > 1)} {listed(rows[:6])}{rest}"


def split(data: Data) -> dict[str, Data]:
    """The columns of `data` by name, still unread. A whole table is also under `ARRAY`."""
    if isinstance(data, np.ndarray | jax.Array):
        names = getattr(data.dtype, "names", None)
        return {name: data[name] for name in names} if names else {ARRAY: data}
    if isinstance(data, Column | _InTable):
        return {ARRAY: data}
    if isinstance(data, Mapping):
        return {
            str(key) if name == ARRAY else f"{key}{SEPARATOR}{name}": column
            for key in data
            for name, column in split(data[key]).items()
        }
    try:
        table = nw.from_native(data, pass_through=True)
    except nw.exceptions.DuplicateError as error:
        raise DataError(f"Rename the repeated columns. {error}") from None
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if isinstance(table, nw.DataFrame):
        return {ARRAY: table} | {str(name): _InTable(table, name) for name in table.columns}
    return {ARRAY: data}


class _InTable(NamedTuple):
    table: nw.DataFrame
    name: str


def is_table(raw: object) -> bool:
    return isinstance(raw, nw.DataFrame)


def length(raw: Data) -> int | None:
    """The rows of a column that has any, without reading it."""
    raw = raw.table if isinstance(raw, _InTable) else raw.values if isinstance(raw, Column) else raw
    has_rows = hasattr(raw, "__len__") and getattr(raw, "shape", None) != ()
    return len(raw) if has_rows and not isinstance(raw, str) else None


def read(name: str, raw: Data) -> Column:
    if isinstance(raw, Column):
        return raw
    if is_table(raw):
        parts = {str(key): _from_series(str(key), raw.get_column(key)) for key in raw.columns}
        for key, part in parts.items():
            if part.text:
                raise refuse_text(key, part)
        return Column(np.column_stack([part.values for part in parts.values()]))
    if isinstance(raw, np.ma.MaskedArray):
        column = read(name, raw.data)
        return column._replace(values=np.where(np.ma.getmaskarray(raw), np.nan, column.values))
    if isinstance(raw, jax.Array):
        return _from_array(name, raw)
    if not isinstance(raw, np.ndarray):
        if isinstance(raw, _InTable):
            return _from_series(name, raw.table.get_column(raw.name))
        series = nw.from_native(raw, series_only=True, pass_through=True)
        if isinstance(series, nw.Series):
            return _from_series(name, series)
        if not (isinstance(getattr(raw, "dtype", None), np.dtype) and getattr(raw, "shape", None)):
            raw = _as_array(name, raw)
    return _from_array(name, raw)


def read_all(
    raws: Mapping[str, Data], types: Mapping[str, type], labels: Mapping[str, Labels] | None = None
) -> dict[str, Column]:
    """The columns named in `types`. Text is accepted only where the model needs an index."""
    for name in types:
        if name not in raws:
            raise unknown("column", name, raws)
    found = {name: read(name, raws[name]) for name in types}
    if sum(type(raws[name]) is not np.ndarray for name in types) > 1:  # arrays have no index
        check_aligned({name: raws[name] for name in types})
    for name, column in found.items():
        if column.labels is not None and types[name] is not int:
            column = found[name] = _as_quantity(name, column)
        if labels and name in labels:
            found[name] = recode(name, column, labels[name])
    return found


def _as_quantity(name: str, column: Column) -> Column:
    """A labelled column that the model does arithmetic on. Categories that are numbers count as
    those numbers, and declared categories that are words as their codes."""
    labels = column.labels or ()
    numbers = [number for label in labels if (number := _number(label)) is not None]
    if len(numbers) == len(labels):
        gaps = np.isnan(column.values)
        codes = np.where(gaps, 0, column.values).astype(int)
        return Column(np.where(gaps, np.nan, np.take(numbers, codes)))
    if column.text or any(re.fullmatch(r"[-+]?[\d. ]+,\d+", str(label)) for label in labels):
        raise refuse_text(name, column)
    refuse_reordered(name, labels)
    return column


def check_aligned(raws: Mapping[str, Data]) -> None:
    """Series with the same index in different orders could be paired by position or by label."""
    held = {name: raw.table if isinstance(raw, _InTable) else raw for name, raw in raws.items()}
    natives: dict[str, Data] = {n: r.to_native() if is_table(r) else r for n, r in held.items()}
    is_pandas = nw.dependencies.is_pandas_series, nw.dependencies.is_pandas_dataframe
    series = {n: raw for n, raw in natives.items() if any(test(raw) for test in is_pandas)}
    for name, other in zip(series, list(series)[1:], strict=False):
        a, b = series[name].index, series[other].index
        if len(a) == len(b) and not a.equals(b) and a.isin(b).all():
            raise DataError(
                f"The index of {describe(name)} is in a different order from that of "
                f"{describe(other)}. Put them in one data frame to pair rows by label, or pass "
                ".to_numpy() to pair them by position."
            )


def recode(name: str, column: Column, labels: Sequence[Hashable]) -> Column:
    """`column` as codes for `labels`, which come from other data."""
    if column.labels == tuple(labels):
        return column._replace(labels=tuple(labels))
    values = np.asarray(column.values, float)
    gaps = np.isnan(values)
    present, codes = distinct(values[~gaps] if column.labels is None else values[~gaps].astype(int))
    own = present.tolist() if column.labels is None else [column.labels[int(i)] for i in present]
    position = {label: i for i, label in enumerate(labels)}
    if new := [label for label in own if label not in position]:
        known = f"The fit knows {listed(map(repr, labels))}"
        raise DataError(f"There are new labels in {describe(name)}: {listed(new)}. {known}.")
    values = np.full(values.shape, np.nan)
    values[~gaps] = np.array([position[label] for label in own], float)[codes]
    return Column(values, tuple(labels), column.text)


def groups(name: str, raw: Data, drop: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a column in sorted order, and each row's position among them.

    With `drop`, a row that has no label gets the position -1.
    """
    if isinstance(raw, _InTable):
        raw = raw.table.get_column(raw.name)
    elif nw.dependencies.is_into_series(raw):
        raw = nw.from_native(raw, series_only=True)
    places = labels = None
    with suppress(TypeError):  # lists, which cannot be hashed
        values, places = distinct(raw if isinstance(raw, nw.Series) else np.asarray(raw))
    if places is None or places.ndim != 1:
        raise DataError(f"To group by {describe(name)}, it must have one value for each row.")
    if values.dtype == object:
        values, labels, _ = _coded(values, _present(values), text=True)
    if (gaps := values != values).any() and not drop:
        where = f"{describe(name)}, {rows_named(np.flatnonzero(gaps[places]))}"
        raise DataError(f"There are missing labels in {where}. Fill them in, or drop those rows.")
    ranks = np.full(len(values), -1)
    keys, ranks[~gaps] = np.unique(values[~gaps], return_inverse=True)
    return keys if labels is None else np.array(labels, object), ranks[places]


def refuse_text(name: str, column: Column) -> DataError:
    assert column.labels is not None
    wordy = [i for i, label in enumerate(column.labels) if _number(label) is None]
    found = np.isin(column.values, wordy)
    rows = np.flatnonzero(np.atleast_1d(found).reshape(len(np.atleast_1d(found)), -1).any(axis=1))
    first = column.labels[int(np.asarray(column.values)[found].flat[0])]
    return DataError(
        f"There is text where the model needs numbers: {describe(name)} has {first!r} "
        f"({rows_named(rows)}). Convert it first: for a decimal comma, read the file with "
        "decimal=','. Labels can be used as an index, as in p.effect[data.group]."
    )


def native(raws: Mapping[str, Data]) -> dict[str, Data]:
    """The columns as the user holds them."""
    if isinstance(table := raws.get(ARRAY), nw.DataFrame):
        return {str(name): table.get_column(name).to_native() for name in table.columns}
    return dict(raws)


def _as_array(name: str, raw: Data) -> Numbers:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (raw if isinstance(raw, list) else ())):
        return jax.numpy.asarray(raw)
    try:
        return np.asarray(raw)
    except ValueError:
        advice = "For data sets of different lengths, pass a list of them with batch=True."
        raise DataError(f"The rows of {describe(name)} differ in length. {advice}") from None


def _from_series(name: str, series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        plain = series.to_numpy()
        return Column(plain if plain.dtype.kind in "biuf" else series.cast(nw.Float64).to_numpy())
    if dtype.is_temporal():
        raise _not_numbers(name, dtype)
    if dtype not in (nw.Categorical, nw.Enum):  # lists of one length make a matrix
        objects = series if dtype == nw.String else np.array(series.to_list(), object)
        return _from_objects(name, objects)
    values, places = distinct(series)
    # Polars pools the labels of all its plain categoricals, so only those present count there.
    pooled = dtype == nw.Categorical and series.implementation.is_polars()
    declared = set(values) - {None} if pooled else series.cat.get_categories().to_list()
    column = _for_rows(_coded(values, set(declared), text=False), places)
    if pooled or not nw.is_ordered_categorical(series) or column.labels == tuple(declared):
        return column
    labels = Reordered(column.labels or ())
    labels.declared = tuple(declared)
    return column._replace(labels=labels)


def _from_array(name: str, array: Sliceable) -> Column:
    if array.dtype.kind in "biuf" or jax.dtypes.issubdtype(array.dtype, np.floating):
        return Column(array)
    if array.dtype.kind not in "OUST":
        raise _not_numbers(name, array.dtype)
    return _from_objects(name, np.asarray(array, object))


def _from_objects(name: str, objects: np.ndarray | nw.Series) -> Column:
    try:
        values, places = distinct(objects)
    except TypeError:
        raise _not_numbers(name, "lists or other objects") from None
    numbers = {value: _number(value) for value in _present(values)}
    if None not in numbers.values():
        return _for_rows(Column(_looked_up(values, numbers)), places)
    if strange := [v for v in numbers if numbers[v] is None and not isinstance(v, str | bytes)]:
        raise _not_numbers(name, type(strange[0]).__name__)
    return _for_rows(_coded(values, set(numbers), text=True), places)


def _for_rows(column: Column, places: np.ndarray) -> Column:
    return column._replace(values=np.asarray(column.values[places]))


def _present(values: np.ndarray) -> set[Hashable]:
    return {value for value in values.tolist() if not _is_gap(value)}


def in_order(labels: set[Any]) -> Labels:
    """Sorted, with any words last, since they cannot be compared with numbers."""
    words = [label for label in labels if isinstance(label, str)]
    return *sorted(labels.difference(words)), *sorted(words)


def _coded(array: np.ndarray, labels: set[Hashable], text: bool) -> Column:
    """Text that differs only in surrounding spaces, or in how an accent is encoded, is alike."""
    tidy = {
        label: unicodedata.normalize("NFC", label.strip())
        if text and isinstance(label, str)
        else label
        for label in labels
    }
    ordered = in_order(set(tidy.values()))
    codes = {label: i for i, label in enumerate(ordered)}
    return Column(_looked_up(array, {label: codes[tidy[label]] for label in labels}), ordered, text)


def _looked_up(array: np.ndarray, table: Mapping[Hashable, float | None]) -> np.ndarray:
    return np.array([table.get(value, np.nan) for value in array.tolist()], float)


def _is_gap(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or value != value


def _number(value: Data) -> float | None:
    try:
        return float(value)
    except TypeError, ValueError:
        return None


def _not_numbers(name: str, found: object) -> DataError:
    return DataError(
        f"The model needs numbers, but {describe(name)} holds {found}. Convert it first; for "
        "dates, take the days since a reference date."
    )
