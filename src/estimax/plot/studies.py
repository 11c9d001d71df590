"""What a simulation study found."""

from typing import TYPE_CHECKING

import numpy as np

from estimax.errors import unknown
from estimax.plot.canvas import DATA, MAIN, SECOND, axes, finished, literal
from estimax.studies.simulation_study import Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _position[T](noun: str, asked: T | None, known: list[T], default: int = 0) -> int:
    if asked is not None and asked not in known:
        raise unknown(noun, asked, known)
    return default if asked is None else known.index(asked)


def study(study: Study, of: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Each estimator's variance and squared bias against n, with the Cramér-Rao bound.

    A bias within two Monte Carlo errors of zero is drawn hollow.
    """
    ax, which = axes(ax), _position("quantity", of, study.names)
    ax.plot(study.n, study.bound[:, which], color="k", lw=1, marker="_", label="Cramér-Rao bound")
    for row, name in enumerate(study.estimators):
        variance, bias = study.variance[row, :, which], study.bias[row, :, which]
        if np.isfinite(variance).any():
            colour, real = f"C{row}", np.abs(bias) > 2 * study.errors.bias[row, :, which]
            label = literal(name)
            ax.plot(study.n, variance, "o-", color=colour, ms=4, label=f"variance of {label}")
            ax.plot(study.n, bias**2, "s:", color=colour, ms=4, mfc="w", label=f"bias² of {label}")
            ax.plot(study.n[real], bias[real] ** 2, "s", color=colour, ms=4)
    ax.set(xscale="log", yscale="log")
    return finished(ax, "n", f"squared error in {study.names[which]}")


def sampling_distribution(
    study: Study,
    of: str | None = None,
    *,
    estimator: str | None = None,
    n: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """One estimator's values at one n (by default the largest), against the normal limit: centred
    on the truth, with the Cramér-Rao bound as its variance."""
    ax, which = axes(ax), _position("quantity", of, study.names)
    row = _position("estimator", estimator, study.estimators)
    size = _position("n", n, study.n.tolist(), int(study.n.argmax()))
    truth, variance = study.truth[which], study.bound[size, which]
    values = study.estimates[row, size, :, which]
    values = values[np.isfinite(values)]
    label = f"n = {study.n[size]}, {literal(study.estimators[row])}"
    edges = ax.hist(values, 50, density=True, color=MAIN, alpha=0.4, label=label)[1]
    if variance > 0:
        reach = 3.5 * np.sqrt(variance)
        grid = np.linspace(min(edges[0], truth - reach), max(edges[-1], truth + reach), 300)
        normal = np.exp(-((grid - truth) ** 2) / (2 * variance)) / np.sqrt(2 * np.pi * variance)
        ax.plot(grid, normal, color=SECOND, label="normal limit")
    ax.axvline(truth, color=DATA, ls="--", lw=1, label="truth")
    return finished(ax, study.names[which], "density")
