"""What all the figures share."""

from typing import Any, NamedTuple

from estimax.errors import optional

MAIN, SECOND, THIRD, DATA = "C0", "C1", "C2", "0.35"
POINTS = 256  # of a curve


class Residuals(NamedTuple):
    places: Any
    misses: Any
    xlabel: str
    ylabel: str


def axes(ax: Any) -> Any:
    return (
        optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        if ax is None
        else ax
    )


def literal(text: Any) -> str:
    """A user's name as matplotlib must be given it, so that it is not read as mathematics."""
    return str(text).replace("$", r"\$")


def band(ax: Any, grid: Any, value: Any, low: Any, high: Any, level: float) -> None:
    ax.plot(grid, value, color=MAIN, label="fit")
    ax.fill_between(grid, low, high, color=MAIN, alpha=0.25, lw=0, label=f"{level:.0%} band")


def finished(ax: Any, xlabel: Any, ylabel: Any) -> Any:
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize="small")
    return ax
