"""What all the figures share."""

from typing import Any

from estimax.errors import optional

MAIN, SECOND, THIRD, DATA = "C0", "C1", "C2", "0.35"


def axes(ax: Any) -> Any:
    return (
        optional("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]
        if ax is None
        else ax
    )


def literal(text: Any) -> str:
    """A user's name as matplotlib must be given it, so that it is not read as mathematics."""
    return str(text).replace("$", r"\$")


def finished(ax: Any, xlabel: Any, ylabel: Any) -> Any:
    ax.set(xlabel=literal(xlabel), ylabel=literal(ylabel))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize="small")
    return ax
