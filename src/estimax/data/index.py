"""Rows that pandas has labelled pair by those labels, as they do in pandas itself."""

from collections.abc import Iterable, Mapping, Sequence

import narwhals.stable.v2 as nw

from estimax.errors import DataError, listed
from estimax.types import Data

_BY_POSITION = "or pass .to_numpy() to pair them by position"


def index_of(values: Data) -> Data:
    """None, unless they are pandas' own."""
    tests = nw.dependencies.is_pandas_series, nw.dependencies.is_pandas_dataframe
    is_pandas = hasattr(values, "loc") and any(test(values) for test in tests)
    return values.index if is_pandas else None


def in_one_order(data: Mapping[str, Data]) -> dict[str, Data]:
    """Series and frames that hold the same rows in different orders, in that of the sorted one."""
    found = {name: data[name] for name in data}
    indexes = {name: index for name in found if (index := index_of(found[name])) is not None}
    leaders: dict[str, Data] = {}
    for name in sorted(indexes, key=lambda name: not indexes[name].is_monotonic_increasing):
        index = indexes[name]
        leader = next((each for each in leaders if _same_rows(index, leaders[each])), name)
        order: Data = leaders.setdefault(leader, index)
        if index.equals(order):
            continue
        unlabelled = (found[other] for other in found if other not in indexes)
        has_strays = any(_length(values) == len(index) for values in unlabelled)
        if has_strays or not (order.is_monotonic_increasing and order.is_unique):
            raise DataError(
                f"The index of {name!r} is in a different order from that of {leader!r}, and it "
                f"is not clear which order is meant. Put them in one data frame, {_BY_POSITION}."
            )
        found[name] = found[name].reindex(order)
    return found


def for_rows(subject: str, values: Data, holders: Iterable[Data]) -> Data:
    """Weights, clusters or the like, for the rows of the data in `holders` and in their order."""
    if (own := index_of(values)) is None:
        return values
    indexes = [index for each in holders if (index := index_of(each)) is not None]
    rows = max(indexes, key=lambda index: (len(index) == len(own), len(index)), default=own)
    if own.equals(rows):
        return values
    shared = rows.isin(own) if rows.nlevels == own.nlevels else rows[:0].isna()
    if shared.size and shared.all() and own.is_unique and (rows.is_unique or len(rows) != len(own)):
        return values.reindex(rows)
    # An index that only counts the rows, and does not cover the data's, labels nothing.
    if not shared.any() or (own.equals(_counting(own)) and not shared.all()):
        return values
    raise DataError(
        f"The index of {subject} is in a different order from the data's, and has repeated or "
        f"missing labels. Make it a column of the data, {_BY_POSITION}."
    )


def by_level(subject: str, values: Data, levels: Sequence[str]) -> Data:
    """A Series of values for a parameter whose entries have names, in the order of those."""
    if not levels or (own := index_of(values)) is None or own.equals(_counting(own)):
        return values
    if sorted(names := list(map(str, own))) != sorted(levels):
        raise DataError(
            f"{subject} is labelled {listed(names)}, but its entries are {listed(levels)}. Label "
            f"it alike, {_BY_POSITION}."
        )
    return values.iloc[list(map(names.index, levels))]


def _same_rows(one: Data, other: Data) -> bool:
    if (len(one), one.nlevels) != (len(other), other.nlevels):
        return False
    return one.equals(other) or (one.isin(other).all() and other.isin(one).all())


def _length(values: Data) -> int | None:
    shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
    return shape[0] if shape else None


def _counting(like: Data) -> Data:
    return nw.dependencies.get_pandas().RangeIndex(len(like))
