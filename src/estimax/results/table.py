"""One description of a table, rendered for a terminal, a notebook or pandas."""

import html
import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from estimax.errors import optional
from estimax.types import Numbers

if TYPE_CHECKING:
    from pandas import DataFrame

type Cells = Sequence[object] | Numbers

_MOST_ROWS = 40  # that are printed


@dataclass(frozen=True)
class Table:
    """`columns` maps headings to values. The first column labels the rows."""

    title: str
    columns: Mapping[str, Cells]
    notes: Sequence[str] = ()
    digits: Sequence[int] | None = None  # significant digits for each row; five by default

    def text(self) -> str:
        rows = self._cells()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                [row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]
            ).rstrip()
            for row in rows
        ]
        rule = "-" * (sum(widths) + 2 * len(widths) - 2)
        notes = [textwrap.fill(note, max(len(rule), 88)) for note in self.notes if note]
        return "\n".join([self.title, rule, lines[0], rule, *lines[1:], rule, *notes])

    def html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        head, *body = self._cells()
        return (
            f"<table><caption>{html.escape(self.title)}</caption><thead>{row(head, 'th')}</thead>"
            f"<tbody>{''.join(row(cells, 'td') for cells in body)}</tbody></table>"
            + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes if note)
        )

    def _cells(self) -> list[list[str]]:
        count = len(next(iter(self.columns.values())))
        rows = [list(self.columns)]
        for i in range(min(count, _MOST_ROWS)):
            digits = 5 if self.digits is None else self.digits[i]
            rows.append([_cell(values[i], digits) for values in self.columns.values()])
        if count > _MOST_ROWS:
            rows.append([f"({count - _MOST_ROWS} more)"] + [""] * (len(self.columns) - 1))
        return rows


def _cell(value: object, digits: int) -> str:
    if isinstance(value, float | np.floating):
        return "-" if math.isnan(value) else f"{value:#.{digits}g}".rstrip(".")
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(value))


def digits_for(values: ArrayLike, errors: ArrayLike, least: int = 5) -> list[int]:
    """Enough significant digits to show each value to a hundredth of its error."""
    with np.errstate(all="ignore"):
        needed = np.ceil(np.log10(np.abs(np.asarray(values) / np.asarray(errors)))) + 2
    return np.clip(np.where(np.isfinite(needed), needed, 0), least, 15).astype(int).tolist()


def frame(columns: Mapping[str, Cells], index: Sequence[str] | int = 1) -> DataFrame:
    """A pandas data frame, indexed by the named columns or by the first `index` of them."""
    table = optional("pandas", "frames").DataFrame(dict(columns))
    keys = list(columns)[:index] if isinstance(index, int) else list(index)
    return table.set_index(keys) if keys else table


class Tabular:
    """Gives a result that has a `table` its printed forms."""

    def table(self) -> Table:
        raise NotImplementedError

    def to_frame(self) -> DataFrame:
        """The printed table as a pandas data frame, at full precision."""
        return frame(self.table().columns)

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()
