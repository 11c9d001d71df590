"""The likelihood-ratio test's correction for the size of the sample."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Fit
from estimax.uncertainty import modified
from estimax.uncertainty.roots import ANCHOR, Modification, Point, measurer

_SAME = 1e-6  # log-likelihoods this close are those of one distribution


def embedded(fit: Fit, task: Task, null: Fit) -> tuple[np.ndarray, np.ndarray] | None:
    """The null's estimate as a point of the full model, and the entries that it holds there.

    Entries that another model lacks are taken for zero, as a regression's coefficients are.
    """
    if not set(null.names) <= set(fit.names):
        return None
    places = [fit.names.index(name) for name in null.names]
    point = np.where(fit.metadata.is_fixed, fit.optimum.estimate, 0.0)
    is_held = ~fit.metadata.is_fixed
    point[places], is_held[places] = null.optimum.estimate, is_held[places] & null.metadata.is_fixed
    value = map_members(task, _log_likelihood, (point,), purpose=for_one_pass(task))
    is_same = abs(value - null.log_likelihood) < _SAME
    is_whole = is_held.sum() == fit.metadata.dimensions - null.metadata.dimensions
    return (point, np.flatnonzero(is_held)) if is_same and is_whole else None


def is_needless(fit: Fit, point: np.ndarray, held: np.ndarray, statistic: float) -> bool:
    """Whether the sample is large, and Wald's test agrees closely, as far as two errors out."""
    change = (point - fit.optimum.estimate)[held]
    wald = change @ np.linalg.solve(fit.cov[np.ix_(held, held)], change)
    gap = abs(np.sqrt(wald) - np.sqrt(statistic)) * 4 / max(statistic, 4)
    return bool(modified.is_needless(fit, np.array([gap]))[0])


def p_value(fit: Fit, task: Task, point: np.ndarray, held: np.ndarray, statistic: float) -> float:
    """From r*, or NaN where that does not exist."""
    given = fit.optimum.x, point, held, fit.cov
    slope, offset = map_members(task, _modification, given, purpose=for_one_pass(task))
    root = slope * np.sqrt(statistic) + offset
    return special.chdtrc(len(held), (root if len(held) == 1 else np.maximum(root, 0)) ** 2)


def _log_likelihood(objective: Objective, inputs: Inputs, point: Array) -> Array:
    return objective.log_likelihood(objective.space.entries.split(point), inputs)


def _modification(
    objective: Objective, inputs: Inputs, top: Array, point: Array, held: Array, cov: Array
) -> Modification:
    def values(x: Array) -> Array:
        return objective.declared(x, inputs)[held]

    # The anchor lies a short way along the profile, in the direction of the null.
    change = point[held] - values(top)
    force = jnp.linalg.solve(cov[held][:, held], change)
    step = cov[:, held] @ force / jnp.sqrt(force @ change)
    both = jnp.stack([objective.declared(top, inputs) + ANCHOR * step, point])
    measure = measurer(objective, inputs, top)
    found = lax.map(lambda at: measure(values, objective.start(inputs, at)), both)
    return Modification.between(*map(Point, *found, strict=True))
