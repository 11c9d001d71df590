"""Rows that pandas has labelled pair by those labels, as they do in pandas itself."""

from collections.abc import Iterable, Mapping, Sequence

import narwhals.stable.v2 as nw

from estimax.data.levels import Labels, meaning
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
        for other, theirs in leaders.items():
            if (
                _is_alike(index, theirs)
                and not _same_rows(index, theirs)
                and index.isin(theirs).any()
            ):
                raise DataError(
                    f"The indexes of {name!r} and {other!r} have only some labels in common. Put "
                    f"them in one data frame to pair rows by label, {_BY_POSITION}."
                )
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
    if not shared.any():  # then only their positions can be meant
        return values
    raise DataError(
        f"The index of {subject} is not the data's, and has repeated or missing labels. "
        f"Make it a column of the data, {_BY_POSITION}."
    )


def by_level(subject: str, values: Data, levels: Sequence[str], codings: Iterable[Labels]) -> Data:
    """A Series of values for a parameter, in the order of its entries.

    Those have the names in `levels`; or else the labels of whichever of the `codings` it has.
    """
    if (own := index_of(values)) is None or (levels and list(own) == list(range(len(own)))):
        return values
    names = [meaning(label) for label in own]
    place = {name: i for i, name in enumerate(names)}
    for labels in [levels] if levels else (*codings, range(len(own))):
        if len(labels) == len(names) and set(wanted := list(map(meaning, labels))) == set(names):
            return values.iloc[[place[name] for name in wanted]]
    if levels:
        raise DataError(
            f"{subject} is labelled {listed(names)}, but its entries are {listed(levels)}. Label "
            f"it alike, {_BY_POSITION}."
        )
    return values


def _is_alike(one: Data, other: Data) -> bool:
    return (len(one), one.nlevels) == (len(other), other.nlevels)


def _same_rows(one: Data, other: Data) -> bool:
    if not _is_alike(one, other):
        return False
    return one.equals(other) or (one.isin(other).all() and other.isin(one).all())


def _length(values: Data) -> int | None:
    shape = (len(values),) if isinstance(values, list | tuple) else getattr(values, "shape", ())
    return shape[0] if shape else None
