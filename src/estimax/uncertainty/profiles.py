"""The profile likelihood: its intervals, its curve and its contours."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import ArrayLike

from estimax.accelerate import Purpose
from estimax.data.arrays import floats
from estimax.environment import has_doubles, is_traced, lenient
from estimax.errors import ModelError, check_count, check_level, listed, warn
from estimax.information.quantity import Of, Quantity, quantity
from estimax.information.synthetic import one_fit
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.task import Task
from estimax.parallel.guard import Claim, confirmed, guarded
from estimax.parallel.members import each_member, place
from estimax.results.fit import Fit
from estimax.results.table import Table, Tabular
from estimax.solve.status import Reason, has_maximum, is_cliff
from estimax.types import Data, Numbers
from estimax.uncertainty import walk
from estimax.uncertainty.derived import linearised, two_sided
from estimax.uncertainty.roots import LEAST_ROOT
from estimax.uncertainty.walk import End, Ray, Summit

_MOST_PARAMETERS = 1000  # each stride needs a dense Hessian
_RAYS = 12  # in one call, so that any number of them shares a compiled shape
_TRUSTED = 2e-3  # how far off a walk's value may be, since its last step is only predicted
_UNREACHED = 1e4  # a root so large that a walk ends at its distance limit instead


@dataclass(frozen=True, eq=False, repr=False)
class Profile(Tabular):
    """A profile likelihood curve.

    Attributes:
        name: Of the quantity.
        values: Its values, in increasing order.
        drop: How far the log-likelihood, maximised over the rest, is below its peak at each.
        params: The parameters at each of those maxima, by name.
        estimate: The quantity at the fit.
        stderr: Its standard error, for the parabola that the Wald interval assumes.
    """

    name: str
    values: np.ndarray
    drop: np.ndarray
    params: Namespace
    estimate: float
    stderr: float

    def table(self) -> Table:
        columns = {self.name: self.values, "log-likelihood drop": self.drop}
        return Table(f"Profile likelihood of {self.name}", columns)


@dataclass(frozen=True, eq=False, repr=False)
class Contour(Tabular):
    """The edge of a joint confidence region.

    Attributes:
        names: Of the two quantities.
        points: Shape (points, 2), in order around the estimate; NaN where the region is open.
        estimate: The two quantities at the fit.
        level: The region's coverage.
    """

    names: list[str]
    points: np.ndarray
    estimate: np.ndarray
    level: float

    def table(self) -> Table:
        columns = {"point": np.arange(len(self.points))}
        columns |= dict(zip(self.names, self.points.T, strict=True))
        return Table(f"The {100 * self.level:g}% profile likelihood contour", columns)


@lenient
def profile(
    fit: Fit,
    of: Of,
    *,
    level: float = 0.99,
    points: int = 41,
    values: Data = None,
    model: Model | None = None,
    data: Data = None,
) -> Profile:
    """The log-likelihood as a function of one quantity, maximised over everything else.

    Args:
        fit: One fit.
        of: A label, or a function of `p` that returns one number.
        level: The curve spans the interval of this level, or five errors on a side that is open.
        points: How many points it has.
        values: Where to evaluate it instead. The points that come back lie exactly on the
            curve, within a thousandth of their distance from the estimate of these.
        model: For a pickled fit.
        data: For a pickled fit.
    """
    task, wanted = _one(fit, of, 1, "ex.profile", model, data)
    local = linearised(fit, wanted)
    centre, error = float(local.values[0]), float(local.errors()[0])
    if values is None:
        ends = np.ravel(limits(fit, task, wanted, two_sided(level))[:2])
        reach = 5 * error if error > 0 else max(abs(centre), 1)
        low, high = np.where(np.isfinite(ends), ends, centre + np.array([-reach, reach]))
        values = np.linspace(low, high, check_count("points", points, 3))
    offsets = np.unique(np.asarray(values, float)) - centre
    if not np.isfinite(offsets).all():
        raise ModelError("values must be finite numbers.")
    along = np.sign(offsets)[:, None] * np.eye(1, wanted.size, wanted.places[0])
    end = _walk(fit, task, wanted, Ray(along, 0 * along, error, _UNREACHED, np.abs(offsets)))
    if trouble := _trouble(fit, end, wanted.shape.names * len(offsets)):
        warn(trouble)
    found = centre + np.sign(offsets) * end.distance
    drop = np.where(end.outcome == walk.FAILED, np.nan, end.drop)
    params = fit.metadata.entries.split(end.entries)
    return Profile(wanted.shape.names[0], found, drop, params, centre, error)


@lenient
def contour(
    fit: Fit,
    of: Of,
    *,
    level: float = 0.95,
    points: int = 48,
    model: Model | None = None,
    data: Data = None,
) -> Contour:
    """The joint confidence region of two quantities, maximised over everything else.

    Its edge is found along rays from the estimate, and follows any bound that cuts it.

    Args:
        fit: One fit.
        of: Two labels, as in `["mu", "sigma"]`, or a function of `p` that returns two numbers.
        level: The coverage, by the chi-squared distribution with two degrees of freedom.
        points: How many rays.
        model: For a pickled fit.
        data: For a pickled fit.
    """
    check_level(level)
    task, wanted = _one(fit, of, 2, "ex.contour", model, data)
    local = linearised(fit, wanted)
    cov = np.asarray(local.cov())
    if not np.isfinite(cov).all():
        low, high, _ = limits(fit, task, wanted, 1.0)
        cov = np.diag((high - low) ** 2 / 4)
    if not (np.isfinite(cov).all() and cov[0, 1] ** 2 < (1 - 1e-12) * cov[0, 0] * cov[1, 1]):
        raise ModelError(
            f"{' and '.join(wanted.shape.names)} have no bounded region: one is fixed, is not "
            "determined by the data, or follows from the other. Use ex.profile on each."
        )
    angles = 2 * np.pi * np.arange(check_count("points", points, 3)) / points
    whiten = np.zeros((2, wanted.size))
    whiten[:, wanted.places] = np.linalg.inv(np.linalg.cholesky(cov))
    along = np.column_stack([np.cos(angles), np.sin(angles)]) @ whiten
    across = np.column_stack([-np.sin(angles), np.cos(angles)]) @ whiten
    root = np.sqrt(-2 * np.log1p(-level))
    end = _walk(fit, task, wanted, Ray(along, across, 1.0, root, np.inf))
    if trouble := _trouble(fit, end, [" and ".join(wanted.shape.names)] * points):
        warn(trouble)
    found = wanted.at(end.entries)
    found = np.where((end.outcome <= walk.BLOCKED)[:, None], found, np.nan)
    return Contour(wanted.shape.names, found, np.asarray(local.values), level)


def limits(fit: Fit, task: Task, wanted: Quantity, root: float) -> tuple[Numbers, Numbers, str]:
    """Where each profile has dropped by `root**2 / 2`, and what went wrong if anything did."""
    sides = Sides(fit, task, wanted)
    return sides.limits(sides.walk(root))


class Sides:
    """The walks down each wanted value, and then those up them."""

    def __init__(self, fit: Fit, task: Task, wanted: Quantity):
        self._fit, self._task, self._wanted = fit, task, wanted
        local, count = linearised(fit, wanted), len(wanted.places)
        self._signs, twice = np.repeat([-1.0, 1.0], count), np.tile(np.arange(count), 2)
        self._along = self._signs[:, None] * (wanted.places[twice, None] == np.arange(wanted.size))
        self.centre = np.asarray(local.values.take(twice, axis=-1))
        self.errors = np.asarray(local.errors().take(twice, axis=-1))
        self._edges, self._names = edges_of(task, wanted, self.centre), wanted.shape.names * 2

    def walk(self, root: ArrayLike, modified: bool = False) -> End[np.ndarray]:
        room = self._signs * (self._edges - self.centre)
        rays = Ray(self._along, 0 * self._along, self.errors, root, room)
        return _walk(self._fit, self._task, self._wanted, rays, modified)

    def limits(self, end: End[np.ndarray]) -> tuple[Numbers, Numbers, str]:
        distance = np.where(end.goal < LEAST_ROOT, end.distance, np.maximum(end.distance, 0))
        is_endless = (end.outcome == walk.AT_LIMIT) | (end.outcome == walk.OPEN)
        found = np.where(is_endless, self._edges, self.centre + self._signs * distance)
        higher = (end.outcome == walk.HIGHER).any(axis=-1, keepdims=True)
        low, high = np.split(np.where((end.outcome == walk.FAILED) | higher, np.nan, found), 2, -1)
        return low, high, _trouble(self._fit, end, self._names)

    def named(self, ends: np.ndarray) -> str:
        """The subject of a sentence about some of the ends."""
        if ends.all():
            return "Every end"
        names = dict.fromkeys(np.array(self._names)[np.atleast_2d(ends).any(axis=0)].tolist())
        members = f" in {ends.any(axis=-1).sum():,} of the fits" * self._fit.batched
        return f"An end for {listed(names)}{members}"


def require_likelihood(fit: object, purpose: str) -> None:
    if not isinstance(fit, Fit):
        raise ModelError(f"{purpose} needs the result of ex.mle, not {type(fit).__name__}.")
    if fit.cov_kind == "sandwich":
        raise ModelError(
            f"{purpose} rests on the likelihood, so it would ignore this fit's sandwich "
            'correction. Use method="wald", ex.wald_test or ex.bootstrap.'
        )
    if fit.cov_kind == "reduced":
        raise ModelError(
            f"{purpose} starts from the likelihood's maximum, which a bias-reduced fit is not. "
            'Use method="wald" or ex.wald_test, or fit without reduce_bias=.'
        )
    if is_traced():
        raise ModelError(f"{purpose} cannot run inside jit, vmap or grad. Fit with batch=True.")


def _one(
    fit: Fit, of: Of, count: int, purpose: str, model: Model | None, data: Data
) -> tuple[Task, Quantity]:
    require_likelihood(fit, purpose)
    wanted = quantity(of, fit.metadata.entries)
    if len(wanted.places) != count:
        found = f"{len(wanted.places)}: {listed(wanted.shape.names)}"
        raise ModelError(f"{purpose} is for {count} value{'s' * (count > 1)}, but got {found}.")
    return one_fit(fit, purpose).task(model, data), wanted


def edges_of(task: Task, wanted: Quantity, centre: ArrayLike) -> np.ndarray:
    """How far down, then up, each value is known to be able to go."""
    if wanted.formula.recipe is not None:
        return np.repeat([-np.inf, np.inf], len(wanted.places))
    space = task.objective.space
    ends = space.edges.take(wanted.places, axis=1).ravel()
    return np.where(space.fixed[np.concatenate([wanted.places] * 2)], centre, ends)


def _walk(
    fit: Fit, task: Task, wanted: Quantity, given: Ray[ArrayLike], modified: bool = False
) -> End[np.ndarray]:
    """Walk with the quick solver; and for a plain root, with the careful one where that fails."""
    if not 0 < task.objective.space.size <= _MOST_PARAMETERS:
        raise ModelError(
            f"A profile needs from 1 to {_MOST_PARAMETERS:,} free parameters, not "
            f'{task.objective.space.size:,}. Use method="wald", or change fixed=.'
        )
    reason, x = np.atleast_1d(fit.optimum.reason)[:, None], np.atleast_2d(fit.optimum.x)
    sound, usable = reason == Reason.SOUND, has_maximum(reason)
    if (usable != sound).any():
        x = np.where(sound, x, each_member(task, walk.retreat, (x,)))
    summit = Summit(x, np.where(sound[:, 0], np.nan, fit.optimum.value))
    smooth = usable & (reason != Reason.KINK) & ~is_cliff(reason)
    lead = len(x), np.shape(given.along)[0]  # members and rays; the two directions add an axis
    shapes = [lead + np.shape(given.along)[1:]] * 2 + [lead] * 3
    rays = Ray(*map(np.broadcast_to, map(floats, given), shapes, strict=True))

    def work() -> End[np.ndarray]:
        kernel = walk.modified if modified else walk.quickly
        ends = _in_calls(task, kernel, summit, rays._replace(root=rays.root * smooth), wanted)
        again = (ends.outcome == walk.FAILED) & usable & (rays.root > 0)
        again &= has_doubles() and not modified
        if len(members := np.flatnonzero(again.any(axis=1))):
            redone = rays._replace(root=rays.root * again)
            starts, redone = jax.tree.map(lambda a: a[members], (summit, redone))
            better = _in_calls(task.subset(members), walk.carefully, starts, redone, wanted)
            place(ends, again, End(*(array[again[members]] for array in better)))
        return ends

    def holds(ends: End[np.ndarray]) -> bool:
        value = np.where(ends.outcome == walk.CROSSED, ends.value, np.nan)
        return confirmed(task, lambda members: Claim(ends.x[members], value[members], _TRUSTED))

    ends = guarded(work, holds)
    return ends if fit.batched else End(*(array[0] for array in ends))


def _in_calls(
    task: Task,
    kernel: Callable[..., End],
    summit: Summit[np.ndarray],
    rays: Ray[np.ndarray],
    wanted: Quantity,
) -> End[np.ndarray]:
    """Arrays have leading axes of members and rays."""
    count = rays.root.shape[1]
    size = count if task.count else _RAYS
    most = 1 if kernel is walk.carefully else 32
    purpose: Purpose = "search" if kernel is walk.carefully else "often"

    def run(start: int) -> End:
        chosen = start + np.arange(size)
        some = Ray(*(array[:, np.minimum(chosen, count - 1)] for array in rays))
        some = some._replace(root=some.root * (chosen < count))
        each, common = (summit, some), (wanted.formula,)
        return each_member(task, kernel, each, common, most=most, purpose=purpose)

    pieces = map(run, range(0, count, size))
    return jax.tree.map(lambda *each: np.concatenate(each, axis=1)[:, :count], *pieces)


def _trouble(fit: Fit, end: End[np.ndarray], names: list[str]) -> str:
    if not (wrong := end.outcome >= walk.HIGHER).any():
        return ""
    if fit.batched:
        members = np.flatnonzero(wrong.any(axis=-1))
        first = _trouble(fit[members[0]], End(*(a[members[0]] for a in end)), names)
        return f"{len(members):,} of {len(fit):,} profiles failed. In member {members[0]}: {first}"
    if (end.outcome == walk.HIGHER).any():
        best = np.nanargmin(end.drop)
        at = listed(map("{}={:.6g}".format, fit.names, end.entries[best], strict=True), 12)
        return (
            f"The profile found a better optimum, higher by at least {-end.drop[best]:.3g}, at "
            f"{at}. The fit is a local maximum: refit with that init=, or with starts=20."
        )
    which = listed(dict.fromkeys(np.array(names)[wrong]))
    cause = 'Use ex.bootstrap or method="wald".' if fit.ok else f"The fit is {fit.message}"
    return f"The profile of {which} could not be followed, and is NaN there. {cause}"
