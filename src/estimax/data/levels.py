"""The labels of one column: which values are the same label, and in what order they come."""

import html
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from estimax.errors import DataError, listed

type Labels = tuple[Hashable, ...]
"""What the codes 0, 1, ... of a column stand for."""

_SIGNS = str.maketrans("\u2212\uff0d\uff0b\uff0e", "--+.")  # typeset and full-width ones
# Around the third group: a pair of HTML tags, or Markdown's marks for bold type or code.
_MARKUP = re.compile(r"(?:<(\w+)[^<>]*>|(\*\*|`))([^<*`]+)(?(1)</\1>|\2)")
ORDER_ADVICE = (
    "Declare their order, with pd.Categorical(values, categories=[...], ordered=True) or "
    "pl.Enum([...])"
)


class InOrder(tuple[Hashable, ...]):
    """Labels whose order the user declared. Others are sorted, and their order means nothing."""


def in_sorted_order(labels: Collection[Any]) -> Labels:
    """With any words last, since they cannot be compared with numbers."""
    words = sorted(label for label in labels if isinstance(label, str))
    return *sorted(label for label in labels if not isinstance(label, str)), *words


def is_gap(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or type(value).__name__ == "NAType" or value != value


def number(value: Any) -> float | None:
    """The number that a value is, or spells."""
    if isinstance(value, str) and "_" in value:  # Python would read the label "1_2" as 12
        return None
    try:
        return float(value.translate(_SIGNS) if isinstance(value, str) else value)
    except TypeError, ValueError:
        return None


def are_words(labels: Labels | None) -> bool:
    return any(number(label) is None for label in labels or ())


def tidy(label: Hashable) -> Hashable:
    """Without the differences that cannot be seen: outer spaces, and how an accent is encoded."""
    return unicodedata.normalize("NFC", label.strip()) if isinstance(label, str) else label


def meaning(label: Hashable) -> Hashable:
    """What two data sets must agree on to mean one label: 2, 2.0 and "2" all do."""
    if not isinstance(label, str) or (found := number(label)) is None:
        return tidy(label)
    return int(label) if label.strip().isdecimal() else found


def refuse_look_alikes(subject: str, labels: Iterable[Hashable]) -> None:
    """Such labels may be one level typed in two ways, or two levels, as genotypes are."""
    alike = defaultdict(list)
    for label in labels:
        if isinstance(label, str):
            alike[_outline(label)].append(label)
    if sets := [" and ".join(map(repr, each)) for each in alike.values() if len(each) > 1]:
        raise DataError(
            f"Labels in {subject} differ only in case, spaces, invisible marks, markup, a final "
            f"period or the width of their letters: {listed(sets)}. If they mean the same, spell "
            "them alike. "
            'To keep them apart, make the column categorical, as with .astype("category").'
        )


def _outline(text: str) -> str:
    text = html.unescape(_MARKUP.sub(r"\3", text))
    if not (text.isascii() and text.isprintable()):  # as with a zero-width space, or a colour code
        letters = unicodedata.normalize("NFKC", re.sub(r"\x1b\[[\d;]*m", "", text))
        text = "".join(each for each in letters if unicodedata.category(each) not in ("Cc", "Cf"))
    return "".join(text.casefold().split()).removesuffix(".")
