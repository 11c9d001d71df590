"""Intervals from the modified signed root r*, and from the plain profile where that must do."""

import jax
import numpy as np

from estimax.environment import has_doubles
from estimax.information.quantity import Quantity
from estimax.model.task import Task
from estimax.results.fit import Fit
from estimax.solve.status import Reason
from estimax.types import Numbers
from estimax.uncertainty import canonical, walk
from estimax.uncertainty.profiles import Sides
from estimax.uncertainty.roots import LEAST_ROOT
from estimax.uncertainty.walk import End

_AMPLE = 100  # values for each parameter. With fewer, the correction is always made
# With more, it is under a third of this many standard errors if the profile's distance from Wald's
# interval, times the number of parameters, is under this.
_NEGLIGIBLE = 0.25
NEEDLESS = "the sample is large enough for the correction not to matter"
IRREGULAR = "the correction breaks down there, as it does at a bound or with too few rows"


def obstacle(fit: Fit, task: Task) -> str:
    """Why no member of this fit has a modified root, if none has."""
    if fit.metadata.target != "likelihood" or fit.metadata.restricted:
        return "the correction is for a plain maximum likelihood fit"
    if not np.any(fit.optimum.reason == Reason.SOUND):
        return "the fit is on a bound or a kink, or is not a regular maximum"
    if not has_doubles():
        return "the correction needs double precision"
    if not all(canonical.form(part.objective) for part in task.parts):
        return "the correction needs more terms than parameters, or a small model that can simulate"
    return ""


def values_each(fit: Fit) -> np.ndarray:
    """How many values there are for each parameter, with a last axis of one."""
    values = np.asarray(fit.optimum.n_obs)[..., None] * fit.metadata.values_per_row
    return values / fit.metadata.dimensions


def is_needless(fit: Fit, gap: np.ndarray | float) -> np.ndarray:
    """Whether the correction is too small to matter, where r is `gap` from Wald's statistic."""
    # Effects leave a spread with as little information as there are groups.
    is_ample = (values_each(fit) >= _AMPLE) & (not fit.metadata.has_effects)
    return is_ample & (gap * fit.metadata.dimensions < _NEGLIGIBLE)


def limits(
    fit: Fit, task: Task, wanted: Quantity, root: float
) -> tuple[Numbers, Numbers, str, str]:
    """Where r* is `root` to each side; what went wrong; and why the plain profile stood in."""
    sides = Sides(fit, task, wanted)
    if cause := obstacle(fit, task):
        return *sides.limits(sides.walk(root)), _instead("Every end", cause)
    every = np.ones(sides.centre.shape, bool)
    is_sound, is_large = (fit.optimum.reason == Reason.SOUND)[..., None], is_needless(fit, 0.0)
    end, is_plain = None, ~every
    if is_large.any():
        end = sides.walk(root * (every & is_large))
        with np.errstate(all="ignore"):
            gap = np.abs(end.distance / sides.errors - root)
        is_plain = is_sound & is_needless(fit, np.where(sides.errors == 0, 0, gap))
    is_modified = is_sound & ~is_plain
    if is_modified.any():
        found = _walked(fit, sides, root * is_modified)
        is_modified &= (found.outcome != walk.FAILED) & ~np.isnan(found.distance)
        is_modified &= ~(found.distance + _turned(found.distance, fit) < 0)  # ends that cross
        end = _merged(is_modified, found, end)
    if (is_left := ~is_modified & ~is_large).any():
        end = _merged(is_left, sides.walk(root * is_left), end)
    assert end is not None
    causes = {NEEDLESS: is_plain, IRREGULAR: ~is_modified & ~is_plain}
    notes = (_instead(sides.named(ends), cause) for cause, ends in causes.items() if ends.any())
    return *sides.limits(end), " ".join(notes)


def _walked(fit: Fit, sides: Sides, root: np.ndarray) -> End[np.ndarray]:
    """A large bias can put both ends on one side of the estimate, so one walk must turn round."""
    end = sides.walk(root, modified=True)
    if not (is_behind := (end.outcome == walk.CROSSED) & (end.goal < -LEAST_ROOT)).any():
        return end

    back = sides.walk(_turned(-root * is_behind, fit), modified=True)
    back = jax.tree.map(lambda array: _turned(array, fit), back)
    distance = np.where(back.outcome == walk.CROSSED, -back.distance, np.nan)
    return _merged(is_behind, back._replace(distance=distance, goal=end.goal), end)


def _turned(array: np.ndarray, fit: Fit) -> np.ndarray:
    """For each ray, what belongs to the opposite one."""
    return np.roll(array, array.shape[fit.batched] // 2, axis=int(fit.batched))


def _merged(rays: np.ndarray, new: End[np.ndarray], old: End[np.ndarray] | None) -> End[np.ndarray]:
    return new if old is None else jax.tree.map(lambda a, b: np.where(rays.T, a.T, b.T).T, new, old)


def _instead(ends: str, cause: str) -> str:
    return f"{ends} is from the plain profile: {cause}."
