"""Reads columns so that labels pair by label: levels by value, and a matrix's columns by name.

Fits, predictions and formulas all read through here. `index` does the same for rows.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from estimax.data import columns, levels
from estimax.data.columns import SEPARATOR, Column, describe
from estimax.data.distinct import distinct
from estimax.data.levels import InOrder, Labels
from estimax.errors import DataError, listed, unknown
from estimax.types import Data

type Codings = Mapping[str, Labels]
"""How data were read: for each column of labels, what its codes stand for. A table that was read
as a matrix has its headings here too."""


def read_all(
    raws: Mapping[str, Data], types: Mapping[str, type], known: Codings | None = None
) -> dict[str, Column]:
    """The columns named in `types`, read as the data were that gave `known`, if there were any.

    Text is accepted only where the model needs an index, or compares it with text.
    """
    for name in types:
        if name not in raws:
            raise unknown("column", name, raws)
    return {name: _read(name, raws[name], kind, known) for name, kind in types.items()}


def codings_of(found: Mapping[str, Column]) -> dict[str, Labels]:
    codings = {name: column.labels for name, column in found.items()}
    for name, column in found.items():
        if column.parts is not None:
            codings[_headings_key(name)] = tuple(column.parts)
            codings |= {_part_key(name, part): labels for part, labels in column.parts.items()}
    return {name: labels for name, labels in codings.items() if labels is not None}


def pooled(codings: Iterable[Codings]) -> dict[str, Labels]:
    """Codings under which a code means the same in each of several data sets."""
    seen: dict[str, list[Labels]] = {}
    for each in codings:
        for name, labels in each.items():
            seen.setdefault(name, []).append(labels)
    return {
        name: every[0] if name.endswith(_headings_key("")) else united(name, every)
        for name, every in seen.items()
    }


def united(name: str, every: Iterable[Labels]) -> Labels:
    """All the labels, in any order that was declared for them."""
    every = list(every)
    union = set().union(*every)
    if not (declared := {labels for labels in every if isinstance(labels, InOrder)}):
        ordered = levels.in_sorted_order(union)
        if not any(union == set(labels) for labels in every):
            levels.refuse_look_alikes(describe(name), ordered)
        return ordered
    longest = max(declared, key=len)
    if union - {*longest} or any(
        own != tuple(filter(own.__contains__, longest)) for own in declared
    ):
        orders = "; ".join(listed(map(repr, labels)) for labels in dict.fromkeys(every))
        raise DataError(
            f"The labels of {describe(name)} come in orders that do not agree: {orders}. Declare "
            "the same categories for each."
        )
    return longest


def by_value(name: str, raw: Data) -> Column:
    """Any column as codes for the values that occur in it, be they words or numbers."""
    keys, places = columns.groups(name, raw, drop=True)
    labels = (int(key) if isinstance(key, float) and key % 1 == 0 else key for key in keys.tolist())
    return Column(np.where(places < 0, np.nan, places), tuple(labels))


def recode(name: str, column: Column, labels: Labels) -> Column:
    """`column` as codes for `labels`, which come from other data."""
    if column.labels == labels:
        return column._replace(labels=labels)
    values = np.asarray(column.values)
    gaps = np.isnan(values)
    present, codes = distinct(values[~gaps] if column.labels is None else values[~gaps].astype(int))
    own = present.tolist() if column.labels is None else [column.labels[int(i)] for i in present]
    meanings = list(map(levels.meaning, labels))
    counts = Counter(meanings)
    position = {each: code for code, each in enumerate(meanings) if counts[each] == 1}
    position |= {label: code for code, label in enumerate(labels)}
    places = [position.get(label, position.get(levels.meaning(label))) for label in own]
    if new := [label for label, place in zip(own, places, strict=True) if place is None]:
        known = f"The known levels are {listed(map(repr, labels))}"
        raise DataError(f"There are new labels in {describe(name)}: {listed(new)}. {known}.")
    values = np.full(values.shape, np.nan)
    values[~gaps] = np.array(places, float)[codes]
    return Column(values, labels, column.text)


def narrowed(raws: dict[str, Data], known: Codings | None) -> dict[str, Data]:
    """With each table that was read as a matrix cut down to the columns that it had, in order."""
    for name, table in list(raws.items()):
        headings = (known or {}).get(_headings_key(name))
        if headings is None or not columns.is_table(table):
            continue
        own = {str(heading): heading for heading in table.columns}
        if absent := [heading for heading in headings if heading not in own]:
            raise DataError(
                f"The matrix in {describe(name)} had the columns {listed(headings, 20)}, but this "
                f"table lacks {listed(map(repr, absent))}. Name its columns alike, or pass "
                ".to_numpy() to pair them by position."
            )
        raws = raws | {name: table[:, [table.columns.index(own[str(h)]) for h in headings]]}
    return raws


def _read(name: str, raw: Data, kind: type, known: Codings | None) -> Column:
    if columns.is_table(raw):
        return _matrix(name, raw, known)
    column = columns.read(name, raw)
    if known is not None and name in known:
        return recode(name, column, known[name])
    if known is not None and not isinstance(raw, Column):  # the other data held numbers here
        return columns.as_numbers(name, column)
    return columns.as_quantity(name, column) if kind is float else column


def _matrix(name: str, table: Data, known: Codings | None) -> Column:
    if known is None or _headings_key(name) not in known:
        found = columns.read(name, table)
    else:
        raws = columns.split(narrowed({name: table}, known)[name])
        del raws[columns.ARRAY]
        own = {part: known[key] for part in raws if (key := _part_key(name, part)) in known}
        found = columns.side_by_side(read_all(raws, dict.fromkeys(raws, float), own))
    for heading, labels in (found.parts or {}).items():
        require_order(heading, labels)
    return found


def require_order(name: str, labels: Labels | None) -> None:
    """For a column whose codes count as ranks. With two labels the order only sets a sign."""
    if labels and len(labels) > 2 and not isinstance(labels, InOrder) and levels.are_words(labels):
        raise DataError(
            f"The model ranks the labels of {describe(name)}, but they have no order: "
            f"{listed(map(repr, labels))}. {levels.ORDER_ADVICE}. If they have none, compare them "
            "or use them as an index."
        )


def _headings_key(name: str) -> str:
    return f"{name}{SEPARATOR}<headings>"


def _part_key(name: str, heading: str) -> str:
    return f"{name}{SEPARATOR}<part>{heading}"
