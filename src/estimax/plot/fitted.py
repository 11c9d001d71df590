"""A fit over its data, and the overview of a batch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from estimax.errors import ModelError, check_level, unknown
from estimax.model import columns
from estimax.model.independence import require_independent, require_terms
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.model.task import Task
from estimax.plot.canvas import DATA, MAIN, axes, finished, literal
from estimax.results.fit import Fit
from estimax.solve.status import Status
from estimax.uncertainty.derived import derive, two_sided
from estimax.uncertainty.prediction import predict

_POINTS = 256


def fit(
    fit: Fit,
    *,
    x: str | None = None,
    y: str | None = None,
    curve: Callable[[Any, Any], Any] | None = None,
    level: float = 0.95,
    residuals: bool = True,
    ax: Any = None,
) -> Any:
    """The data with the fitted density or curve, its pointwise band, and residuals below.

    One column of data is drawn as a histogram under the density. With covariates, the response
    is drawn against `x` under the fitted mean.

    Args:
        fit: One fit.
        x: The column along the horizontal axis, if the model reads several covariates.
        y: The response, if the model has no `observed=`.
        curve: `curve(p, x)`, the mean to draw, if the model has no `observed=`.
        level: Of the band.
        residuals: Whether to add the lower panel.
        ax: Matplotlib axes; by default those of a new figure.
    """
    check_level(level)
    if not isinstance(fit, Fit) or fit.batched:
        raise ModelError("ex.plot.fit draws one Fit. Pick one with fits[i], or use ex.plot.batch.")
    task, ax = fit.task(), axes(ax)
    if len(task.objective.rows) == 1:
        places, misses, xlabel, ylabel = _density(fit, task, level, ax)
    else:
        places, misses, xlabel, ylabel = _curve(fit, task, x, y, curve, level, ax)
    finished(ax, "" if residuals else xlabel, ylabel)
    if residuals:
        below = ax.inset_axes((0, -0.36, 1, 0.3), sharex=ax)
        below.axhline(0, color=MAIN, lw=1)
        below.plot(places, misses, ".", color=DATA, ms=4)
        below.set(xlabel=literal(xlabel), ylabel="residual")
        below.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelbottom=False)
    return ax


def _band(ax: Any, grid: Any, value: Any, low: Any, high: Any, level: float) -> None:
    ax.plot(grid, value, color=MAIN, label="fit")
    ax.fill_between(grid, low, high, color=MAIN, alpha=0.25, lw=0, label=f"{level:.0%} band")


def _log_density(objective: Objective, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    def terms(values: jax.Array) -> jax.Array:
        return objective.terms(objective.space.entries.split(values), inputs)

    return terms(inputs[GIVEN]), jax.jacfwd(terms)(inputs[GIVEN])


def _density(fit: Fit, task: Task, level: float, ax: Any) -> tuple[Any, ...]:
    """Residuals are those of the bins' counts, in Poisson standard deviations."""
    objective, inputs = task.objective, task.inputs()
    (name,) = objective.rows
    values, weights = np.asarray(inputs[name]), inputs.pop(WEIGHTS, None)
    if values.ndim != 1:
        raise ModelError("A density can be drawn only for one-dimensional observations.")
    require_terms(objective, "Drawing a density")
    require_independent(objective, inputs, "Drawing a density")

    def density(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kernel = objective.with_rows(len(points), weights=None).kernel(_log_density, "once")
        logs, slopes = map(np.asarray, kernel(inputs | {name: points}))
        return np.exp(logs), np.sqrt(np.abs(np.sum(slopes @ fit.cov * slopes, axis=1)))

    whole = np.all(values % 1 == 0) and np.ptp(values) < _POINTS
    if whole:
        grid = np.arange(values.min(), values.max() + 1)
        edges = np.append(grid, grid[-1] + 1) - 0.5
    else:
        grid = np.linspace(values.min(), values.max(), _POINTS)
        edges = np.histogram_bin_edges(values, int(np.clip(2 * len(values) ** (1 / 3), 5, 80)))
    value, error = density(grid)
    spread = np.exp(np.minimum(two_sided(level) * error, 30))
    counts = np.histogram(values, edges, weights=weights)[0]
    ax.stairs(counts / counts.sum() / np.diff(edges), edges, fill=True, color="0.85", label="data")
    _band(ax, grid, value, value / spread, np.minimum(value * spread, 3 * value.max()), level)
    running = np.r_[0, np.cumsum((value[1:] + value[:-1]) / 2 * np.diff(grid))]
    expected = counts.sum() * (value if whole else np.diff(np.interp(edges, grid, running)))
    misses = (counts - expected) / np.sqrt(np.where(expected > 0, expected, np.nan))
    label = "value" if name == columns.ARRAY else name
    return (edges[1:] + edges[:-1]) / 2, misses, label, "density"


def _curve(
    fit: Fit, task: Task, x: Any, y: Any, curve: Any, level: float, ax: Any
) -> tuple[Any, ...]:
    y, arrays = y or fit.model.observed, task.objective.data(task.inputs())
    if not y or not (curve or fit.model.observed):
        raise ModelError('Without observed=, say what to draw: y="column", curve=lambda p, x: ...')
    covariates = [name for name in task.objective.rows if name != y]
    x = covariates[0] if x is None and len(covariates) == 1 else x
    for name in (x, y):
        if name not in arrays or arrays[name].ndim != 1:
            raise unknown(
                "one-dimensional column", name, (n for n in arrays if arrays[n].ndim == 1)
            )
    places = np.asarray(arrays[x])
    # With other covariates there is no one curve, so the fitted values are joined instead.
    smooth = curve or (covariates == [x] and x not in task.labels)
    order = np.argsort(places)
    grid = np.linspace(places.min(), places.max(), _POINTS) if smooth else places[order]
    band: tuple[Any, ...]
    if curve:
        found = derive(fit, lambda p: curve(p, grid))
        half = two_sided(level) * found.stderr
        band, fitted = (
            (found.value, found.value - half, found.value + half),
            curve(fit.params, places),
        )
    else:
        own = predict(fit, level=level)
        others = {name: values for name, values in arrays.items() if name != y}
        shown = predict(fit, others | {x: grid}, level=level) if smooth else own
        band = tuple(a if smooth else a[order] for a in (shown.mean, *shown.mean_interval))
        fitted = own.mean
    ax.plot(places, arrays[y], "o", color=DATA, ms=4, alpha=0.7, label="data")
    _band(ax, grid, band[0], band[1], band[2], level)
    return places, np.asarray(arrays[y] - fitted), x, y


def batch(fits: Fit, of: str | None = None, *, ax: Any = None) -> Any:
    """A histogram of one estimate over a batch, with the count of each status in the legend.

    Args:
        fits: A batch.
        of: A label such as `"beta[0]"`; by default the first.
        ax: Matplotlib axes; by default those of a new figure.
    """
    if not isinstance(fits, Fit) or not fits.batched:
        raise ModelError("ex.plot.batch draws a batch of fits. For one, use ex.plot.fit.")
    of = of or fits.names[0]
    if of not in fits.names:
        raise unknown("parameter", of, fits.names)
    ax, values, status = (
        axes(ax),
        np.asarray(fits.report.estimate)[:, fits.names.index(of)],
        np.asarray(fits.status),
    )
    # Points where a climb merely stopped would stretch the axis, and are not estimates.
    shown = np.isfinite(values) & (status <= Status.NOT_SMOOTH)
    edges = np.histogram_bin_edges(values[shown], int(np.clip(np.sqrt(shown.sum()), 5, 60)))
    bottom = np.zeros(len(edges) - 1)
    for kind in map(Status, np.unique(status)):
        chosen = status == kind
        counts = np.histogram(values[chosen & shown], edges)[0]
        label = f"{kind.name}: {chosen.sum():,}" + " (not drawn)" * (kind > Status.NOT_SMOOTH)
        ax.stairs(
            bottom + counts, edges, baseline=bottom, fill=True, color=f"C{kind:d}", label=label
        )
        bottom = bottom + counts
    return finished(ax, of, "fits")
