"""The likelihood beside its quadratic approximation, or beside prior and posterior."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np
import numpyro.distributions as dist

from estimax.environment import lenient
from estimax.errors import ModelError, unknown
from estimax.estimate.engine import Settings, maximise
from estimax.information.quantity import Of
from estimax.model.distributions import unwrapped
from estimax.model.parameters import Interval
from estimax.plot.canvas import DATA, MAIN, SECOND, THIRD, axes, finished
from estimax.results.fit import Fit
from estimax.results.posterior import Posterior
from estimax.solve.status import is_valid
from estimax.uncertainty import profiles
from estimax.uncertainty.derived import derive, two_sided
from estimax.uncertainty.predictive import prior_draws

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@lenient
def profile(fit: Fit, of: Of, *, level: float = 0.95, ax: Axes | None = None) -> Axes:
    """The profile likelihood of a label or a function of `p`, against Wald's parabola.

    The interval of this `level` is where the curve lies below the dotted line.
    """
    ax, height = axes(ax), two_sided(level) ** 2 / 2
    found = profiles.profile(fit, of, level=1 - (1 - level) / 10)
    ax.plot(found.values, found.drop, color=MAIN, label="profile")
    if found.stderr > 0:
        parabola = ((found.values - found.estimate) / found.stderr) ** 2 / 2
        ax.plot(found.values, parabola, "--", color=SECOND, label="quadratic")
    ax.axhline(height, color=DATA, ls=":", lw=1, label=f"{level:.0%}")
    ax.set_ylim(0, 2.2 * height)
    return finished(ax, found.name, "drop in log-likelihood")


@lenient
def contour(
    fit: Fit, of: Of, *, levels: Sequence[float] = (0.68, 0.95), ax: Axes | None = None
) -> Axes:
    """Joint confidence regions of two labels, against Wald's ellipses."""
    ax, angles = axes(ax), np.linspace(0, 2 * np.pi, 200)
    cov = derive(fit, of).cov
    for number, level in enumerate(levels):
        found = profiles.contour(fit, of, level=level)
        names = ("profile: " + ", ".join(f"{each:.0%}" for each in levels), "quadratic")
        labels = (None, None) if number else names
        ax.plot(*np.vstack([found.points, found.points[:1]]).T, color=MAIN, label=labels[0])
        if np.isfinite(np.asarray(cov)).all():
            circle = np.sqrt(-2 * np.log1p(-level)) * np.stack([np.cos(angles), np.sin(angles)])
            ellipse = found.estimate[:, None] + np.linalg.cholesky(cov) @ circle
            ax.plot(*ellipse, "--", color=SECOND, label=labels[1])
    ax.plot(*found.estimate, "+", color="k", label="estimate")
    return finished(ax, *found.names)


@lenient
def bayes(posterior: Posterior, of: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Prior, likelihood and posterior of one label, with the MLE and the MAP marked.

    The likelihood is profiled over any other parameters, and scaled to the posterior's height.
    """
    if not isinstance(posterior, Posterior):
        raise ModelError("ex.plot.bayes draws a Posterior. Make one with ex.sample.")
    posterior.require_one("ex.plot.bayes")
    of = of or posterior.names[0]
    if of not in posterior.names:
        raise unknown("parameter", of, posterior.names)
    ax, place = axes(ax), posterior.names.index(of)
    draws = posterior.samples[..., place].ravel()
    peak = np.max(ax.hist(draws, 50, density=True, color=MAIN, alpha=0.4, label="posterior")[0])
    low, high = np.quantile(draws, [0.001, 0.999])

    for target, name, colour in (("likelihood", "MLE", SECOND), ("joint", "MAP", MAIN)):
        fit = maximise(posterior.task().changed(target=target), Settings())
        if is_valid(fit.optimum.reason):
            ax.axvline(fit.optimum.estimate[place], color=colour, ls="--", lw=1, label=name)
            if target == "likelihood":
                curve = profiles.profile(fit, of, level=0.998, points=81)
                scaled = peak * np.exp(-curve.drop)
                ax.plot(curve.values, scaled, color=colour, label="likelihood")
                low, high = min(low, curve.values[0]), max(high, curve.values[-1])
    _prior(posterior, of, np.linspace(low, high, 300), ax)
    ax.set(xlim=(low, high), ylim=(0, 1.3 * peak))
    return finished(ax, of, "density")


def _prior(posterior: Posterior, of: str, grid: np.ndarray, ax: Axes) -> None:
    """Draw a plain prior exactly, a hierarchical one from draws, and an improper one not at all."""
    prior, entries = posterior.model.prior, posterior.metadata.entries
    name, place = entries.locate(of)
    part, kind = prior.parts.get(name), prior.kinds[name]
    if (
        isinstance(part, dist.Distribution)
        and isinstance(kind, Interval)
        and not unwrapped(part).event_dim
    ):
        points = np.broadcast_to(grid.reshape(-1, *[1] * len(kind.shape)), (len(grid), *kind.shape))
        logs = jax.jit(lambda points: prior.log_prob_of(name, unwrapped(part), points))(points)
        density = np.exp(np.asarray(logs)) * kind.contains(points)
        own = density.reshape(len(grid), -1)[:, place - entries.slices[name].start]
        ax.plot(grid, own, color=THIRD, label="prior")
    elif not any(map(prior.improper, prior.kinds)):
        draws = prior_draws(posterior.model, 40_000, jax.random.key(0))[:, place]
        counts, edges = np.histogram(draws, grid[::10])
        ax.stairs(counts / len(draws) / np.diff(edges), edges, color=THIRD, label="prior")
