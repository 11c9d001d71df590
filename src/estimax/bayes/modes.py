"""Where sampling starts: the mode of the unconstrained density, its curvature, and its rivals."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import special

from estimax.accelerate import Purpose
from estimax.bayes.metric import root_of
from estimax.errors import ModelError
from estimax.estimate import drivers, kernels, multistart
from estimax.model import diagnose
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.guard import Claim, confirmed, guarded
from estimax.parallel.members import each_member
from estimax.solve import lbfgs, newton
from estimax.solve.linalg import eliminate, invert

MOST_DENSE = 128  # beyond this many dimensions, nothing of their square is formed
_STARTS = 11


class Modes(NamedTuple):
    """What each start led to, the one to begin from first."""

    x: Any
    cov: Any  # the Laplace covariance; empty if there are too many dimensions
    log_mass: Any  # by the Laplace approximation; minus infinity where there is no true mode
    scale: Any  # of each coordinate around the first, from the curvature alone
    value: Any  # at the first
    broken: Any  # whether the derivatives there are NaN, as from the unused branch of a `where`

    @property
    def need_repair(self) -> bool:
        return bool(np.any(self.broken & np.isfinite(self.value)))


def find_modes(task: Task) -> Modes:
    """With a leading axis of members, even for one data set, which raises if it cannot be used.
    In a batch, such a member's `value` is not finite."""
    size = task.objective.space.size
    if size == 0:
        raise ModelError("Every parameter is fixed, so there is no posterior to draw from.")

    def holds(modes: Modes) -> bool:
        peaked = np.isfinite(modes.log_mass[:, :1])  # elsewhere the start was moved afterwards
        value = np.where(peaked, modes.value[:, None], np.nan)
        return confirmed(task, lambda members: Claim(modes.x[members, :1], value[members]))

    modes = guarded(lambda: _search(task), holds)
    if task.count is None and not np.isfinite(modes.value[0]):
        blame = diagnose.bad_values if np.isnan(modes.x[0, 0]).any() else diagnose.impossible
        raise blame(task)
    return modes


def laplace_modes(task: Task) -> Modes:
    """For a costly density, whose search may fail without harm."""
    starts = np.full((task.count or 1, task.objective.space.size), np.nan)
    return each_member(task, _few_starts, (starts,), most=16)


def _search(task: Task) -> Modes:
    size = task.objective.space.size
    kernel = _dense if size <= MOST_DENSE else _sparse
    purpose: Purpose = "often" if size <= MOST_DENSE else "large"
    starts = np.full((task.count or 1, size), np.nan)

    def search(task: Task) -> Modes:
        return each_member(task, kernel, (starts,), most=16, purpose=purpose)

    modes = search(task)
    # A start outside the support is not the data's fault until others have been tried.
    lost = np.flatnonzero(
        (~np.isfinite(modes.value) | modes.broken) & np.isfinite(modes.x[:, 0, 0])
    )
    if len(lost) and kernels.can_diagnose(task.objective):
        starts[lost] = drivers.carefully(task.subset(lost), modes.x[lost, 0]).x
        modes = search(task)
        if modes.need_repair:
            modes = search(task.changed(repair=True))._replace(broken=modes.broken)
    return modes


def heaviest(modes: Modes, stay: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each member the place, covariance and mass of the best mode; or of the first, to `stay`
    near the users' start or if no other is clearly better."""
    others = modes.log_mass.argmax(axis=1)
    first = stay | ~(modes.log_mass.max(axis=1) > modes.log_mass[:, 0] + 1)
    best = np.arange(len(others)), np.where(first, 0, others)
    return modes.x[best], modes.cov[best], modes.log_mass[best]


def missed_mode(x: np.ndarray, modes: Modes) -> np.ndarray:
    """Whether a mode with 2% of the heaviest's mass has next to no draws around it."""
    missed = np.zeros(len(x), bool)
    for member in np.flatnonzero(np.isfinite(modes.log_mass).sum(axis=1) > 1):
        places, covs, masses = (array[member] for array in (modes.x, modes.cov, modes.log_mass))
        errors = np.sqrt(np.diag(covs[masses.argmax()]))
        heavy = np.flatnonzero(masses > masses.max() - np.log(50))
        distinct = heavy[
            np.unique(
                np.round((places[heavy] - places[masses.argmax()]) / errors),
                axis=0,
                return_index=True,
            )[1]
        ]
        for k in distinct if len(distinct) > 1 or masses.argmax() > 0 else ():
            offsets = np.linalg.solve(
                root_of(covs[k]), (x[member].reshape(-1, x.shape[-1]) - places[k]).T
            )
            near = np.mean(np.sum(offsets**2, axis=0) < special.chdtri(x.shape[-1], 1e-3))
            missed[member] |= near < 0.05 * np.exp(masses[k] - special.logsumexp(masses[distinct]))
    return missed


def _origin(objective: Objective, inputs: Inputs, start: Array) -> Array:
    own = kernels.usable_start(objective, inputs)
    return jnp.where(jnp.isnan(start + own), own, start)


def _few_starts(objective: Objective, inputs: Inputs, start: Array) -> Modes:
    return _dense(objective, inputs, start, _STARTS if objective.size < 1000 else 2)


def _dense(objective: Objective, inputs: Inputs, start: Array, most: int = _STARTS) -> Modes:
    logarithmic, size = objective.space.ends.logarithmic, objective.space.size
    origin, density = _origin(objective, inputs, start), kernels.target(objective, inputs)
    noise = np.random.default_rng(0).normal(size=(_STARTS, 2, size))
    # Further starts are a small cost beside sampling only while the Hessian is small.
    count = most if size <= 24 else 2

    def visit(first: Modes, turn: Any) -> tuple[Modes, Modes]:
        number, noise = turn
        errors, trusted = jnp.sqrt(jnp.diag(first.cov)), jnp.isfinite(first.log_mass)
        other = multistart.elsewhere(objective, inputs, first.x, errors, trusted, noise, number - 1)
        start = jnp.where(number == 0, origin, other)
        state = kernels.climb(objective, density, start)
        value, gradient, curvature = state.here
        cov = invert(curvature)
        peaked = (gradient @ cov @ gradient < 1e-3) & jnp.all(~logarithmic | (jnp.diag(cov) < 1e3))
        peaked &= jnp.sum(newton.resolution(state.x, jnp.diag(curvature))) < 1e-2
        log_mass = value - jnp.sum(jnp.log(eliminate(curvature, 0.0, jnp.zeros(size))[1])) / 2
        scale = 1 / jnp.sqrt(jnp.abs(jnp.diag(curvature)))
        # With no mode, as in a funnel, a scale has collapsed: it starts afresh.
        collapsed = ~peaked & jnp.any(logarithmic & (state.x < origin - 12))
        x = jnp.where(collapsed & logarithmic & (state.x < origin - 12), origin, state.x)
        runaway = ~peaked & (jnp.abs(x) > np.where(logarithmic, 60, 1e30))
        x = jnp.where(runaway, origin, x)
        scale = jnp.where(collapsed | ~jnp.isfinite(scale), 1, scale)
        scale = jnp.where(
            peaked, scale, jnp.minimum(scale, jnp.where(logarithmic, 1, 1 + jnp.abs(x)))
        )
        broken = ~jnp.isfinite(value)
        value = jnp.where(broken & (number == 0), density(origin), value)
        found = Modes(x, cov, jnp.where(peaked, log_mass, -np.inf), scale, value, broken)
        return newton.choose(number == 0, found, first), found

    zero = jnp.zeros(())
    blank = Modes(origin, jnp.eye(size), zero, origin, zero, zero > 0)
    first, found = lax.scan(visit, blank, (np.arange(count), noise[:count]))
    return found._replace(scale=first.scale, value=first.value, broken=first.broken)


def _sparse(objective: Objective, inputs: Inputs, start: Array) -> Modes:
    density = kernels.target(objective, inputs)

    def scale_at(x: Array) -> Array:
        scale = lbfgs.equilibrate(lbfgs.curvature_product(density, x)[1], len(x))
        return jnp.where(objective.space.ends.logarithmic, jnp.minimum(scale, 1), scale)

    origin = newton.off_round_numbers(_origin(objective, inputs, start))
    x = lbfgs.ascend(density, origin, scale_at(origin), 1e-3, steps=100)
    # A scale that keeps shrinking marks a funnel, whose tip is no place to start.
    gradient = jax.grad(density)(x)
    funnel = jnp.any(objective.space.ends.logarithmic & (x < origin - 1) & (gradient < -1))
    x = jnp.where(funnel, origin, x)
    at_first = scale_at(x), density(x), jnp.isnan(jnp.sum(gradient))
    return Modes(x[None], jnp.zeros((1, 0, 0)), jnp.full(1, -np.inf), *at_first)
