"""Data as people hold it, turned into arrays of numbers one column at a time."""

import re
from collections.abc import Hashable, Mapping
from contextlib import suppress
from typing import NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np

from estimax.data import levels
from estimax.data.arrays import where_needed
from estimax.data.distinct import distinct
from estimax.data.index import in_one_order
from estimax.data.levels import InOrder, Labels
from estimax.errors import DataError, listed
from estimax.types import Data, Numbers, Sliceable

ARRAY = "<array>"  # the name of data that is one bare array
SEPARATOR = "\x1f"  # between the keys of nested mappings


class Column(NamedTuple):
    """`values` has NaN for gaps, and may be of any numeric type or slice lazily."""

    values: Sliceable
    labels: Labels | None = None
    text: bool = False  # whether it was plain text, rather than numbers or declared categories
    parts: Mapping[str, Labels | None] | None = None  # of a table read as a matrix, by heading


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
            for key, value in in_one_order(data).items()
            for name, column in split(value).items()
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


def holder(raw: Data) -> Data:
    """The user's own object that a column comes from."""
    raw = raw.table if isinstance(raw, _InTable) else raw
    return raw.to_native() if is_table(raw) else raw


def read(name: str, raw: Data) -> Column:
    if isinstance(raw, Column):
        return raw
    if is_table(raw):
        parts = {str(key): _InTable(raw, key) for key in raw.columns}
        return side_by_side({key: as_quantity(key, read(key, parts[key])) for key in parts})
    if isinstance(raw, np.ma.MaskedArray):
        column = read(name, raw.data)
        return column._replace(values=np.where(np.ma.getmaskarray(raw), np.nan, column.values))
    if isinstance(raw, np.ndarray | jax.Array):
        return _from_array(name, raw)
    if (series := _as_series(raw)) is not None:
        return _from_series(name, series)
    is_array = isinstance(getattr(raw, "dtype", None), np.dtype) and getattr(raw, "shape", None)
    return _from_array(name, raw if is_array else _as_array(name, raw))


def side_by_side(parts: Mapping[str, Column]) -> Column:
    values = np.column_stack([part.values for part in parts.values()])
    return Column(values, parts={heading: part.labels for heading, part in parts.items()})


def as_quantity(name: str, column: Column) -> Column:
    """For arithmetic, in which declared categories that are words count as their codes."""
    has_commas = any(re.fullmatch(r"[-+]?[\d. ]+,\d+", str(each)) for each in column.labels or ())
    is_coded = levels.are_words(column.labels) and not (column.text or has_commas)
    return column if is_coded else as_numbers(name, column)


def as_numbers(name: str, column: Column) -> Column:
    """Categories that are numbers, as those numbers."""
    if column.labels is None:
        return column
    if levels.are_words(column.labels):
        raise refuse_text(name, column)
    gaps = np.isnan(column.values)
    numbers = np.array([*map(levels.number, column.labels), np.nan], float)
    return Column(numbers[np.where(gaps, -1, column.values).astype(int)])


def groups(name: str, raw: Data, drop: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """The distinct values of a column in order, and each row's position among them. Unlike `read`,
    it keeps identifiers exact, however large they are or whatever number they spell.

    With `drop`, a row that has no label gets the position -1.
    """
    series, places, labels = _as_series(raw), None, None
    if isinstance(raw, Column) or (series is not None and _is_categorical(series)):
        column = read(name, raw)
        (values, places), labels = distinct(np.asarray(column.values)), column.labels
    else:
        with suppress(TypeError):  # lists, which cannot be hashed
            values, places = distinct(_as_labels(raw) if series is None else series)
    if places is None or places.ndim != 1:
        raise DataError(f"To group by {describe(name)}, it must have one value for each row.")
    if values.dtype.kind in "OUT":
        values, labels, *_ = _coded_text(name, values)
    if (gaps := values != values).any() and not drop:
        where = f"{describe(name)}, {rows_named(np.flatnonzero(gaps[places]))}"
        raise DataError(f"There are missing labels in {where}. Fill them in, or drop those rows.")
    ranks = np.full(len(values), -1)
    keys, ranks[~gaps] = np.unique(values[~gaps], return_inverse=True)
    return keys if labels is None else np.fromiter(labels, object)[keys.astype(int)], ranks[places]


def refuse_text(name: str, column: Column) -> DataError:
    assert column.labels is not None
    wordy = [i for i, label in enumerate(column.labels) if levels.number(label) is None]
    found = np.isin(column.values, wordy)
    rows = np.flatnonzero(np.atleast_1d(found).reshape(len(np.atleast_1d(found)), -1).any(axis=1))
    first = column.labels[int(np.asarray(column.values)[found].flat[0])]
    remedy = (
        "Convert it first: for a comma in numbers, read the file with decimal=',' or thousands=','."
        if 2 * sum(bool(re.search(r"\d", str(each))) for each in column.labels) > len(column.labels)
        else "Compare labels, as in data.arm == 'treated', or index with them, as in "
        f"p.effect[data.arm]. To count as ranks they need an order. {levels.ORDER_ADVICE}."
    )
    return DataError(
        f"There is text where the model needs numbers: {describe(name)} has {first!r} "
        f"({rows_named(rows)}). {remedy}"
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
        found = np.asarray(raw)
        return np.array(raw, object) if found.dtype.kind == "U" else found  # to keep any NaN a gap
    except ValueError:
        advice = "For data sets of different lengths, pass a list of them with batch=True."
        raise DataError(f"The rows of {describe(name)} differ in length. {advice}") from None


def _as_labels(raw: Data) -> np.ndarray:
    """NumPy would turn a list's gaps into the word "nan", or its large integers into floats."""
    if isinstance(raw, np.ma.MaskedArray):
        return np.array(raw.tolist(), object)
    found = np.asarray(raw)
    return np.array(raw, object) if isinstance(raw, list) and found.dtype.kind in "Uf" else found


def _as_series(raw: Data) -> nw.Series | None:
    if isinstance(raw, _InTable):
        series = raw.table.get_column(raw.name)
    else:
        if (pandas := nw.dependencies.get_pandas()) and isinstance(
            raw, pandas.api.extensions.ExtensionArray | pandas.Index
        ):
            raw = pandas.Series(raw)
        if (arrow := nw.dependencies.get_pyarrow()) and isinstance(raw, arrow.Array):
            raw = arrow.chunked_array([raw])
        series = nw.from_native(raw, series_only=True, pass_through=True)
    if not isinstance(series, nw.Series):
        return None
    # pandas has no accessor for the categories of an Arrow dictionary, so ask Arrow itself.
    if _is_categorical(series) and hasattr(
        getattr(series.to_native(), "dtype", 0), "pyarrow_dtype"
    ):
        return _as_series(series.to_arrow())
    return series


def _is_categorical(series: nw.Series) -> bool:
    return series.dtype in (nw.Categorical, nw.Enum)


def _from_series(name: str, series: nw.Series) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype == nw.Boolean:
        plain = series.to_numpy()
        return Column(plain if plain.dtype.kind in "biuf" else series.cast(nw.Float64).to_numpy())
    if dtype.is_temporal():
        raise _not_numbers(name, dtype)
    if not _is_categorical(series):  # lists of one length make a matrix
        objects = series if dtype == nw.String else np.array(series.to_list(), object)
        return _from_objects(name, objects)
    values, places = distinct(series)
    # Polars pools the labels of all its plain categoricals, so only those present count there.
    is_pooled = dtype == nw.Categorical and series.implementation.is_polars()
    declared = values.tolist() if is_pooled else series.cat.get_categories().to_list()
    declared = [label for label in declared if not levels.is_gap(label)]
    is_ordered = not is_pooled and nw.is_ordered_categorical(series)
    labels = InOrder(declared) if is_ordered else levels.in_sorted_order(declared)
    codes = {label: code for code, label in enumerate(labels)}
    return _for_rows(Column(_looked_up(values, codes), labels), places)


def _from_array(name: str, array: Sliceable) -> Column:
    if array.dtype.kind in "biuf" or jax.dtypes.issubdtype(array.dtype, np.floating):
        return Column(where_needed(array))
    if array.dtype.kind not in "OUST":
        raise _not_numbers(name, array.dtype)
    return _from_objects(name, np.asarray(array, object))


def _from_objects(name: str, objects: np.ndarray | nw.Series) -> Column:
    try:
        values, places = distinct(objects)
    except TypeError:
        raise _not_numbers(name, "lists or other objects") from None
    numbers = {value: levels.number(value) for value in _present(values)}
    if None not in numbers.values():
        is_text = any(isinstance(value, str) for value in numbers)
        return _for_rows(Column(_looked_up(values, numbers), text=is_text), places)
    if strange := [v for v in numbers if numbers[v] is None and not isinstance(v, str | bytes)]:
        raise _not_numbers(name, type(strange[0]).__name__)
    return _for_rows(_coded_text(name, values), places)


def _for_rows(column: Column, places: np.ndarray) -> Column:
    return column._replace(values=np.asarray(column.values[places]))


def _present(values: np.ndarray) -> set[Hashable]:
    return {value for value in values.tolist() if not levels.is_gap(value)}


def _coded_text(name: str, values: np.ndarray) -> Column:
    tidied = {label: levels.tidy(label) for label in _present(values)}
    labels = levels.in_sorted_order(set(tidied.values()))
    levels.refuse_look_alikes(describe(name), labels)
    codes = {label: code for code, label in enumerate(labels)}
    return Column(_looked_up(values, {raw: codes[tidied[raw]] for raw in tidied}), labels, True)


def _looked_up(array: np.ndarray, table: Mapping[Hashable, float | None]) -> np.ndarray:
    return np.array([table.get(value, np.nan) for value in array.tolist()], float)


def _not_numbers(name: str, found: object) -> DataError:
    return DataError(
        f"The model needs numbers, but {describe(name)} holds {found}. Convert it first; for "
        "dates, take the days since a reference date."
    )
