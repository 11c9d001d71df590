"""A fitted density over a histogram of its data."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import numpy as np

from estimax.data import columns
from estimax.errors import ModelError
from estimax.families.counting import Binned
from estimax.model.independence import require_independent, require_terms
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective, objective_for
from estimax.parallel.kernels import kernel_for
from estimax.plot.canvas import DATA, MAIN, POINTS, Residuals, band
from estimax.results.delta import Linearised
from estimax.results.fit import Fit
from estimax.simulate.simulation import predictor
from estimax.solve.derivatives import slopes
from estimax.types import Numbers
from estimax.uncertainty.derived import two_sided

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _log_density(objective: Objective, inputs: Inputs) -> tuple[jax.Array, jax.Array]:
    def terms(values: jax.Array) -> jax.Array:
        return objective.terms(objective.space.entries.split(values), inputs)

    return terms(inputs[GIVEN]), slopes(terms, inputs[GIVEN]).T


def draw_density(fit: Fit, level: float, ax: Axes) -> Residuals:
    """Residuals are those of the bins' counts, in Poisson standard deviations."""
    task, model = fit.task(), fit.model
    inputs, (name,) = task.inputs(), task.objective.rows
    values = np.asarray(inputs[name])
    if values.ndim != 1:
        raise ModelError("A density can be drawn only for one-dimensional observations.")
    weights = inputs.pop(WEIGHTS, np.ones(len(values)))
    single = model.inner if isinstance(model, Binned) else predictor(model)
    assert single is not None
    objective = objective_for(single, task.objective.signature)
    require_terms(objective, "Drawing a density")
    require_independent(objective, "Drawing a density")

    def density(points: np.ndarray) -> tuple[np.ndarray, Numbers]:
        kernel = kernel_for(objective.with_rows(POINTS, weights=None), _log_density, "once")
        found = kernel(inputs | {name: np.resize(points, POINTS)})
        logs, jacobian = (np.asarray(each)[: len(points)] for each in found)
        return np.exp(logs), Linearised(logs, jacobian, fit.cov).errors()

    whole, atoms = False, np.zeros(0)
    if isinstance(model, Binned):
        finite = np.isfinite(model.edges)
        edges, counts = model.edges[finite], values[finite[1:] & finite[:-1]]
    elif whole := bool(np.all(values % 1 == 0) and np.ptp(values) < POINTS):
        edges = np.arange(values.min(), values.max() + 2) - 0.5
        counts = np.histogram(values, edges, weights=weights)[0]
    else:
        atoms = _atoms(values, lambda points: density(points)[0])
        rest = ~np.isin(values, atoms)
        bins = int(np.clip(2 * len(values) ** (1 / 3), 5, 80))
        counts, edges = np.histogram(values[rest], bins, weights=weights[rest])
    grid = edges[1:] - 0.5 if whole else np.linspace(edges[0], edges[-1], POINTS)
    value, error = density(grid)
    running = np.r_[0, np.cumsum((value[1:] + value[:-1]) / 2 * np.diff(grid))]
    chances = value if whole else np.diff(np.interp(edges, grid, running))
    total = counts.sum() / chances.sum() if isinstance(model, Binned) else weights.sum()

    ax.stairs(counts / total / np.diff(edges), edges, fill=True, color="0.85", label="data")
    spread = np.exp(np.minimum(two_sided(level) * error, 30))
    band(ax, grid, value, value / spread, np.minimum(value * spread, 3 * value.max()), level)
    places = (edges[1:] + edges[:-1]) / 2
    if len(atoms):
        masses, ties = density(atoms)[0], weights @ (values[:, None] == atoms)
        ax.plot(atoms, ties / total, "o", color=DATA, label="share of the data at one value")
        ax.plot(atoms, masses, "_", color=MAIN, ms=14, mew=2, label="its fitted chance")
        places, counts, chances = np.r_[places, atoms], np.r_[counts, ties], np.r_[chances, masses]
    misses = (counts - total * chances) / np.sqrt(np.where(chances > 0, total * chances, np.nan))
    return Residuals(places, misses, "value" if name == columns.ARRAY else name, "density")


def _atoms(values: np.ndarray, density: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Point masses: repeated values at which the density is unlike that on either side."""
    distinct, ties = np.unique(values, return_counts=True)
    tied = distinct[np.argsort(-ties)[: min(3, np.sum(ties > 1))]]
    if not len(tied):
        return tied
    around = tied + 1e-9 * np.ptp(values) * np.array([[0], [-1], [1]])
    here, *sides = density(around.ravel()).reshape(3, -1)
    return tied[~np.isclose(sides, here, rtol=1e-3, atol=0).any(axis=0)]
