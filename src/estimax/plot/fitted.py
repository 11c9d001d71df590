"""A fit over its data, and the overview of a batch."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from jax.typing import ArrayLike

from estimax.environment import lenient
from estimax.errors import ModelError, check_level, listed, unknown
from estimax.model.namespace import Namespace
from estimax.model.objective import objective_for
from estimax.plot.canvas import DATA, MAIN, POINTS, Residuals, axes, band, finished, literal
from estimax.plot.density import draw_density
from estimax.results.fit import Fit
from estimax.simulate.simulation import predictor
from estimax.solve.status import Status
from estimax.uncertainty.derived import derive
from estimax.uncertainty.prediction import predict
from estimax.uncertainty.widening import table_multiple

type Curve = Callable[[Namespace, np.ndarray], ArrayLike]

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@lenient
def fit(
    fit: Fit,
    *,
    x: str | None = None,
    y: str | None = None,
    curve: Curve | None = None,
    level: float = 0.95,
    residuals: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """The data with the fitted density or curve, its pointwise band, and residuals below.

    One column of data is drawn as a histogram under the density. With covariates, the response
    is drawn against `x` under the fitted mean.

    Args:
        fit: One fit.
        x: The column along the horizontal axis. By default the one covariate or, if there are
            several, the fitted mean.
        y: The response, if the model has no `observed=`.
        curve: `curve(p, x)`, the mean to draw, if the model has no `observed=`.
        level: Of the band.
        residuals: Whether to add the lower panel.
        ax: Matplotlib axes; by default those of a new figure.
    """
    check_level(level)
    if not isinstance(fit, Fit) or fit.batched:
        raise ModelError("ex.plot.fit draws one Fit. Pick one with fits[i], or use ex.plot.batch.")
    ax = axes(ax)
    if len(fit.task().objective.rows) == 1:
        places, misses, xlabel, ylabel = draw_density(fit, level, ax)
    else:
        places, misses, xlabel, ylabel = _draw_curve(fit, x, y, curve, level, ax)
    finished(ax, "" if residuals else xlabel, ylabel)
    if residuals:
        below = ax.inset_axes((0, -0.36, 1, 0.3), sharex=ax)
        below.axhline(0, color=MAIN, lw=1)
        below.plot(places, misses, ".", color=DATA, ms=4)
        below.set(xlabel=literal(xlabel), ylabel="residual")
        below.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelbottom=False)
    return ax


def _draw_curve(
    fit: Fit, x: str | None, y: str | None, curve: Curve | None, level: float, ax: Axes
) -> Residuals:
    task = fit.task()
    y, table = y or fit.model.outcome, task.table()
    if not y or not (curve or fit.model.outcome):
        raise ModelError('Without observed=, say what to draw: y="column", curve=lambda p, x: ...')
    plain = [name for name, column in table.items() if np.ndim(column.values) == 1]
    covariates = _covariates(fit, plain, y)
    x = covariates[0] if x is None and len(covariates) == 1 and covariates[0] in plain else x
    if not covariates:
        raise ModelError("Censored rows have no place in a histogram. Draw ex.derive of the CDF.")
    if curve and x is None:
        raise ModelError(f"Say which column the curve is of, with x=: {listed(covariates)}.")
    for name in (x, y):
        if name is not None and name not in plain:
            raise unknown("one-dimensional column", name, plain)

    if curve and x is not None:
        places = np.asarray(table[x].values, float)
        grid = np.linspace(places.min(), places.max(), POINTS)
        found, fitted = derive(fit, lambda p: curve(p, grid)), np.asarray(curve(fit.params, places))
        half = table_multiple(fit, level) * found.stderr
        band(ax, grid, found.value, found.value - half, found.value + half, level)
    else:
        own = predict(fit, level=level)
        fitted = own.mean
        places = fitted if x is None else np.asarray(table[x].values, float)
        if x is not None and covariates == [x] and table[x].labels is None:
            grid = np.linspace(places.min(), places.max(), POINTS)
            others = {n: table[n] for n in task.objective.shapes if n not in task.objective.rows}
            shown = predict(fit, others | {x: grid}, level=level)
            band(ax, grid, shown.mean, *shown.mean_interval, level)
        else:  # there is no one curve, so the fitted values are joined instead
            order, (low, high) = np.argsort(places), own.mean_interval
            band(ax, places[order], fitted[order], low[order], high[order], level)
    values = np.asarray(table[y].values, float)
    ax.plot(places, values, "o", color=DATA, ms=4, alpha=0.7, label="data", zorder=1)
    return Residuals(places, values - fitted, x or "fitted mean", y)


def _covariates(fit: Fit, plain: list[str], y: str) -> list[str]:
    """The users' columns behind the mean. A formula's matrix has the formula as its name."""
    objective = objective_for(predictor(fit.model), fit.task().objective.signature)
    read = [name for name in objective.rows if name != y and name not in objective.unused]
    words = {word for name in read if name.startswith("~") for word in re.findall(r"[\w.]+", name)}
    return [n for n in read if not n.startswith("~")] + [n for n in plain if n in words - {*read}]


def batch(fits: Fit, of: str | None = None, *, ax: Axes | None = None) -> Axes:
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
    ax, status = axes(ax), np.asarray(fits.status)
    values = np.asarray(fits.optimum.estimate)[:, fits.names.index(of)]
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
