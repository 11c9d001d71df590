"""The distinct values of a column, so that each label is looked at once, not once a row."""

import narwhals.stable.v2 as nw
import numpy as np


def distinct(values: np.ndarray | nw.Series) -> tuple[np.ndarray, np.ndarray]:
    """Of an array or a narwhals series: each value once, gaps too, and each row's place there."""
    if isinstance(values, nw.Series):
        return _of_series(values)
    if values.dtype != object:
        return _of_sortable(values)
    items = values.ravel().tolist()
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    found = np.fromiter(map(places.__getitem__, items), int, len(items))
    return np.fromiter(places, object, len(places)), found.reshape(values.shape)


def _of_series(series: nw.Series) -> tuple[np.ndarray, np.ndarray]:
    dtype, kind = series.dtype, series.implementation
    # As floats, which is how NumPy holds integers with gaps, large identifiers would merge.
    has_holes = dtype.is_integer() and series.null_count() > 0
    if not has_holes and (dtype.is_numeric() or dtype.is_temporal() or dtype == nw.Boolean):
        return distinct(series.to_numpy())
    labelled = dtype == nw.String or (dtype in (nw.Categorical, nw.Enum) and not kind.is_pyarrow())
    if labelled and kind.is_pandas():  # ten times as fast as going through narwhals
        places, found = series.to_native().factorize(use_na_sentinel=False)
        return np.asarray(found.astype(object)), places
    series = series.cast(nw.String) if dtype == nw.String else series  # Arrow has several kinds
    if not (labelled and (found := series.drop_nulls().unique().to_list())):
        return distinct(np.fromiter(series.to_list(), object, len(series)))
    places = series.replace_strict(found, range(len(found)), return_dtype=nw.Int64)
    gaps = [None] * (series.null_count() > 0)
    return np.array(found + gaps, object), places.fill_null(len(found)).to_numpy()


def _of_sortable(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if values.dtype.kind == "i" and values.size and 0 <= values.min() <= values.max() < values.size:
        present = np.bincount(values.ravel()) > 0  # codes, which need no sorting
        return np.flatnonzero(present).astype(values.dtype), (np.cumsum(present) - 1)[values]
    if values.ndim == 1 and np.all(values[1:] >= values[:-1]):  # sorted, as is usual
        first = np.r_[True, values[1:] != values[:-1]][: len(values)]
        return values[first], np.cumsum(first) - 1
    found, places = np.unique(values, return_inverse=True)
    return found, places.reshape(values.shape)
