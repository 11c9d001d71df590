"""One fit as pure functions of its inputs. Every driver is built from these."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.execute.devices import has_doubles, on_cpu
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.sufficient import for_many_points
from estimax.program.derivatives import Quadratic, expand, expand_forward, expand_scalars, slopes
from estimax.program.flat import rewrite
from estimax.program.hoist import Hoisted
from estimax.program.rules import FAST, QUICK_TO_COMPILE, repaired
from estimax.results.fit import Report
from estimax.results.messages import ON_BOUND, SUSPECT
from estimax.solve import careful, lbfgs, newton
from estimax.solve.status import Reason, Solution, Status, status_of
from estimax.solve.terrain import Terrain
from estimax.solve.whiten import invert

MOST_FOR_NEWTON = 200  # beyond this many parameters, L-BFGS
_MANY_ROWS = 1000
_MOST_FOR_DIAGNOSIS = 1000  # beyond this many, no dense Hessian unless it is asked for


def can_diagnose(objective: Objective) -> bool:
    """Whether the careful solver can take over."""
    return has_doubles() and objective.space.size <= _MOST_FOR_DIAGNOSIS


def expansion(function: Callable[[Any], Array], objective: Objective, x: Array) -> Quadratic:
    """The derivatives in whichever mode runs faster for these parameters."""
    if len(x) <= 6 and objective.looped:
        return expand_forward(function, x)
    if len(x) <= 6 and objective.space.scalar:
        return expand_scalars(function, x)
    return expand(function, x)


def hoisted(objective: Objective, own: Any, shared: Any, often: bool) -> Hoisted:
    """The expansion at `x`, with what the data alone determine set apart.

    That includes any sufficient statistics, if the rows are many or it is to be called `often`.
    """
    x = jax.ShapeDtypeStruct((objective.space.size,), objective.precision(own | shared))
    heavy = often or objective.n_terms >= _MANY_ROWS
    summed = heavy and x.dtype == np.float64  # or there are too few digits for long sums
    # Each pair of scalars is traced apart, which a light fit would not earn back.
    by_pairs = heavy or objective.looped or objective.space.size <= 3

    def evaluate(x: Array, own: Inputs, shared: Inputs) -> Quadratic:
        inputs = own | shared
        target = for_many_points(objective, inputs) if summed else partial(objective, inputs=inputs)
        return expansion(target, objective, x) if by_pairs else expand(target, x)

    return Hoisted(evaluate, x, own, shared, FAST if on_cpu() else QUICK_TO_COMPILE)


def evaluator(objective: Objective, inputs: Inputs, often: bool) -> Callable[[Array], Quadratic]:
    """The expansion at any point, for one data set."""
    split = hoisted(objective, inputs, {}, often)
    stored = split.store_own(inputs, {}), split.store_shared({})
    return lambda x: split(x, *stored)


def usable_start(objective: Objective, inputs: Inputs) -> Array:
    """The start; NaN for unusable data, at which any climb stops at once."""
    x = objective.start(inputs)
    return jnp.where(objective.usable(x, inputs), x, np.nan).astype(objective.precision(inputs))


def climb(objective: Objective, function: Callable[[Array], Array], x: Array) -> newton.State:
    plain = partial(expand, function)
    evaluate = repaired(plain) if objective.form.repair else rewrite(plain, QUICK_TO_COMPILE)
    return newton.climb(evaluate, newton.start(x), objective.space.ends, newton.QUICK_STEPS)


def climb_newton(objective: Objective, inputs: Inputs, often: bool) -> Solution:
    ends, first = objective.space.ends, newton.start(usable_start(objective, inputs))
    state = newton.climb(evaluator(objective, inputs, often), first, ends, newton.QUICK_STEPS)
    return newton.conclude(state.x, state.here, state.outcome, ends)


def climb_lbfgs(objective: Objective, inputs: Inputs) -> Solution:
    found = lbfgs.maximise(
        lambda x: objective(x, inputs), usable_start(objective, inputs), objective.space.ends
    )
    undecided = (found.reason != Reason.SOUND) & can_diagnose(objective)
    undecided |= ~jnp.isfinite(found.value)
    return found._replace(reason=jnp.where(undecided, Reason.UNDECIDED, found.reason))


def settle(objective: Objective, inputs: Inputs, x: Array) -> Solution:
    size = objective.size + objective.space.size
    terrain = Terrain(
        lambda x: objective(x, inputs),
        objective.space.ends,
        objective.kinked,
        size,
        objective.landmarks(inputs),
    )
    return careful.settle(terrain, objective.start(inputs), x)


def fit_newton(objective: Objective, inputs: Inputs, often: bool = False) -> Report:
    return report(objective, inputs, climb_newton(objective, inputs, often))


def fit_lbfgs(objective: Objective, inputs: Inputs) -> Report:
    return report(objective, inputs, climb_lbfgs(objective, inputs))


def fit_carefully(objective: Objective, inputs: Inputs, x: Array) -> Report:
    return report(objective, inputs, settle(objective, inputs, x), thorough=True)


def fit_nothing(objective: Objective, inputs: Inputs) -> Report:
    """With every parameter fixed there is only the value to work out."""
    x = jnp.zeros(0)
    value = objective(x, inputs)
    reason = jnp.where(jnp.isfinite(value), Reason.SOUND, Reason.IMPOSSIBLE)
    reason = jnp.where(objective.usable(x, inputs), reason, Reason.BAD_VALUES)
    return report(objective, inputs, Solution(x, value, jnp.zeros((0, 0)), reason, x != x, x))


def report_unconfirmed(objective: Objective, inputs: Inputs) -> Report:
    """The start as it stands, for a random bound."""
    x = usable_start(objective, inputs)
    reason, zeros = jnp.asarray(Reason.STOCHASTIC), jnp.zeros_like(x)
    return report(
        objective,
        inputs,
        Solution(x, objective(x, inputs), jnp.zeros((0, 0)), reason, x != x, zeros),
    )


def covariance(objective: Objective, inputs: Inputs, x: Array) -> Array:
    """The inverse curvature on the unconstrained scale, built a few columns at a time."""
    product = lbfgs.curvature_product(lambda x: objective(x, inputs), x)[1]
    width = int(np.clip(2**22 // objective.size, 1, 256))
    return invert(jax.lax.map(product, jnp.eye(len(x)), batch_size=width))


def report_sound(objective: Objective, inputs: Inputs, x: Array, dense: bool = True) -> Report:
    """The report at a point that is known to be a sound maximum."""
    cov = covariance(objective, inputs, x) if dense else jnp.zeros((0, 0))
    sound, zeros = jnp.asarray(Reason.SOUND), jnp.zeros_like(x)
    return report(objective, inputs, Solution(x, objective(x, inputs), cov, sound, x != x, zeros))


def scores(objective: Objective, inputs: Inputs, x: Array) -> Array:
    """The gradient of each observation's unweighted term, as a column."""
    return slopes(lambda x: objective.terms(objective.space.constrain(x, inputs[GIVEN]), inputs), x)


def report(objective: Objective, inputs: Inputs, found: Solution, thorough: bool = False) -> Report:
    """Carry a solution over to the declared scale, and withhold the errors that do not exist.

    Unless `thorough`, no coordinate is at an end, which saves a good deal of compiling.
    """
    found = found._replace(
        **{name: getattr(found, name).astype(float) for name in ("x", "value", "cov")}
    )
    space, given, x = objective.space, inputs[GIVEN], found.x
    reason = jnp.where(jnp.any(jnp.isnan(x)), Reason.BAD_VALUES, found.reason).astype(np.int32)
    status = status_of(reason)
    estimate = space.declared(x, given)
    log_likelihood = found.value - objective.penalty(x, space.constrain(x, given))
    flags = jnp.zeros(len(estimate), np.int8)
    unknown = jnp.broadcast_to(status != Status.OK, estimate.shape)
    deferred = found.cov.size == 0 and space.size > 0

    if thorough or deferred:

        def moved_by(coordinates: Array, at: Array = x) -> Array:
            spread = coordinates * (1 + np.sqrt(np.arange(len(x))) % 1)  # so that nothing cancels
            return space.push(at, given, spread) != 0

        held = jnp.where(found.side < 0, space.ends.bounded_below, space.ends.bounded_above)
        held &= found.side != 0
        on_bound = jnp.where(held, 800 * found.side, x)  # where exp is exactly 0
        estimate = space.declared(on_bound, given)
        pinned = moved_by(held) & ~moved_by(~held, on_bound)
        suspect = moved_by(found.suspect, on_bound)
        bound = space.on_bound(estimate, moved_by(held), pinned)
        flags = (SUSPECT * suspect + ON_BOUND * bound).astype(np.int8)
        partly = (status <= Status.AT_BOUNDARY) | (reason == Reason.ASYMPTOTE)
        unknown = jnp.where(partly, suspect | bound, True)

    cov = found.cov
    if not deferred:
        if objective.form.weights == "sampling":
            weights = objective.weights(inputs)[None]
            influence = cov @ jnp.where(weights > 0, weights * scores(objective, inputs, x), 0)
            cov = influence @ influence.T
        cov = space.jacobian_times(x, given, space.jacobian_times(x, given, cov).T)
        unknown &= ~space.fixed
        cov = jnp.where(unknown[:, None] | unknown, np.nan, (cov + cov.T) / 2)
        cov = jnp.where(space.fixed[:, None] | space.fixed, 0, cov) if space.fixed.any() else cov

    bad = status == Status.BAD_DATA
    estimate = jnp.where(bad & ~space.fixed, np.nan, estimate)
    log_likelihood = jnp.where(bad | (reason == Reason.UNBOUNDED), np.nan, log_likelihood)
    n_obs = objective.n_obs(inputs)
    return Report(estimate, cov, flags, log_likelihood, found.value, n_obs, reason, x)
