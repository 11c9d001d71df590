"""What all the figures share."""

from typing import TYPE_CHECKING, NamedTuple

from estimax.errors import optional
from estimax.types import Numbers

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAIN, SECOND, THIRD, DATA = "C0", "C1", "C2", "0.35"
POINTS = 256  # of a curve


class Residuals(NamedTuple):
    places: Numbers
    misses: Numbers
    xlabel: str
    ylabel: str


def axes(ax: Axes | None) -> Axes:
    if ax is None:
        return optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
    return ax


def literal(text: object) -> str:
    """A user's name as matplotlib must be given it, so that it is not read as mathematics."""
    return str(text).replace("$", r"\$")


def band(
    ax: Axes, grid: Numbers, value: Numbers, low: Numbers, high: Numbers, level: float
) -> None:
    ax.plot(grid, value, color=MAIN, label="fit")
    ax.fill_between(grid, low, high, color=MAIN, alpha=0.25, lw=0, label=f"{level:.0%} band")


def finished(ax: Axes, xlabel: str, ylabel: str) -> Axes:
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize="small")
    return ax
