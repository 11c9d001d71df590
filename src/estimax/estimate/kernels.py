"""One fit as pure functions of its inputs. Every driver is built from these."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.accelerate import faster, in_float32
from estimax.environment import has_doubles
from estimax.estimate.support import unsupported, withheld
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.repair import repaired
from estimax.parallel.guard import Claim
from estimax.results.fit import Optimum, array_module
from estimax.results.messages import ON_BOUND, SUSPECT
from estimax.solve import careful, lbfgs, newton
from estimax.solve.derivatives import Quadratic, expand, expand_forward, expand_scalars, slopes
from estimax.solve.linalg import invert
from estimax.solve.status import ON_THE_BOUND, Reason, Solution, Status, status_of
from estimax.solve.surface import Surface

type Target = Callable[[Array], Array]

MOST_FOR_NEWTON = 200  # beyond this many parameters, L-BFGS
_MOST_FOR_DIAGNOSIS = 1000  # beyond this many, no dense Hessian unless it is asked for
_MOST_FOR_FORWARD = 6  # beyond this many, forward mode has too many pairs to take
_MOST_LEFT_BY_FLOAT32 = 1e-4  # the squared distance from the maximum, in standard errors


def can_diagnose(objective: Objective) -> bool:
    """Whether the careful solver can take over."""
    return has_doubles() and objective.space.size <= _MOST_FOR_DIAGNOSIS


def target(objective: Objective, inputs: Inputs) -> Target:
    """The objective as a function of `x` alone, accelerated. What comes of it needs the guard."""
    return faster(partial(objective, inputs=inputs))


def expansion(function: Target, objective: Objective, x: Array) -> Quadratic:
    """The derivatives in whichever mode runs faster for these parameters."""
    mode: Callable[..., Quadratic] = expand
    if len(x) <= _MOST_FOR_FORWARD and objective.looped:
        mode = expand_forward
    elif 2 < len(x) <= _MOST_FOR_FORWARD and objective.space.scalar and not objective.is_unusual:
        mode = expand_scalars
    return objective.repaired(partial(mode, function))(x)


def evaluator(
    objective: Objective, inputs: Inputs, float32: bool = False
) -> Callable[[Array], Quadratic]:
    """The expansion at any point, for one data set."""
    evaluate = partial(expansion, target(objective, inputs), objective)
    return in_float32(evaluate) if float32 else evaluate


def value_and_gradient(
    objective: Objective, inputs: Inputs
) -> Callable[[Array], tuple[Array, Array]]:
    return objective.repaired(jax.value_and_grad(target(objective, inputs)))


def usable_start(objective: Objective, inputs: Inputs, float32: bool = False) -> Array:
    """The start; NaN for unusable data, at which any climb stops at once."""
    x = objective.start(inputs)
    return jnp.where(objective.usable(x, inputs), x, np.nan).astype(
        np.float32 if float32 else float
    )


def climb(objective: Objective, function: Target, x: Array) -> newton.State:
    """Newton's method in the mode that is quickest to compile."""
    evaluate = objective.repaired(partial(expand, function))
    return newton.climb(evaluate, newton.start(x), objective.space.ends, newton.QUICK_STEPS)


def fit_newton(objective: Objective, inputs: Inputs, float32: bool = False) -> Optimum:
    first = newton.start(usable_start(objective, inputs, float32))
    evaluate = evaluator(objective, inputs, float32)
    state = newton.climb(evaluate, first, objective.space.ends, newton.QUICK_STEPS)
    return conclude(objective, inputs, state.x, state.here, state.outcome)


def fit_newton_in_float32(objective: Objective, inputs: Inputs) -> Optimum:
    return fit_newton(objective, inputs, float32=True)


def conclude(
    objective: Objective, inputs: Inputs, x: Array, here: Quadratic, outcome: Array
) -> Optimum:
    """Where Newton's method stopped. A climb in single precision gets one last step in double,
    since a long sum keeps too few digits in single for a test or an AIC."""
    if x.dtype != jnp.result_type(float):
        here = evaluator(objective, inputs)(x := x.astype(float))
        left = here.gradient @ invert(here.curvature) @ here.gradient
        outcome = jnp.where(left < _MOST_LEFT_BY_FLOAT32, outcome, newton.STOPPED)
        here = here._replace(value=here.value + left / 2)
    return describe(objective, inputs, newton.conclude(x, here, outcome, objective.space.ends))


def fit_lbfgs(objective: Objective, inputs: Inputs) -> Optimum:
    start = usable_start(objective, inputs)
    found = lbfgs.maximise(target(objective, inputs), start, objective.space.ends)
    undecided = (found.reason != Reason.SOUND) & can_diagnose(objective)
    undecided |= ~jnp.isfinite(found.value)
    reason = jnp.where(undecided, Reason.UNDECIDED, found.reason)
    return describe(objective, inputs, found._replace(reason=reason))


def surface(objective: Objective, inputs: Inputs, function: Target) -> Surface:
    size, landmarks = objective.size + objective.space.size, objective.landmarks(inputs)
    return Surface(function, objective.space.ends, objective.kinked, size, landmarks, repaired)


def fit_carefully(objective: Objective, inputs: Inputs, x: Array) -> Optimum:
    whole = surface(objective, inputs, target(objective, inputs))
    found = careful.settle(whole, objective.start(inputs), x)
    return describe(objective, inputs, found, thorough=True)


def claim(found: Optimum) -> Claim:
    """What a fit says of the objective, for the guard. Where it ran off, values are rounding."""
    xp = array_module(found.reason)
    value = xp.where(found.reason < Reason.UNDECIDED, found.value, np.nan)
    value = xp.where(found.reason == Reason.IMPOSSIBLE, -np.inf, value)
    slack = xp.where(found.reason == Reason.BOUND, 1e-2, 1e-6)  # there the value is a limit
    return Claim(found.x, value, slack, found.axis if found.cov.size else None)


def fit_nothing(objective: Objective, inputs: Inputs) -> Optimum:
    """With every parameter fixed there is only the value to work out."""
    x = jnp.zeros(0)
    value = objective(x, inputs)
    reason = jnp.where(jnp.isfinite(value), Reason.SOUND, Reason.IMPOSSIBLE)
    reason = jnp.where(objective.usable(x, inputs), reason, Reason.BAD_VALUES)
    return describe(objective, inputs, Solution(x, value, jnp.zeros((0, 0)), reason, x != x, x))


def describe_unconfirmed(objective: Objective, inputs: Inputs) -> Optimum:
    """The start as it stands, for a random bound."""
    x = usable_start(objective, inputs)
    reason, zeros = jnp.asarray(Reason.STOCHASTIC), jnp.zeros_like(x)
    return describe(
        objective,
        inputs,
        Solution(x, objective(x, inputs), jnp.zeros((0, 0)), reason, x != x, zeros),
    )


def covariance(objective: Objective, inputs: Inputs, x: Array) -> Array:
    """The inverse curvature on the unconstrained scale, built a few columns at a time."""
    product = lbfgs.curvature_product(lambda x: objective(x, inputs), x)[1]
    width = int(np.clip(2**22 // objective.size, 1, 256))
    return invert(jax.lax.map(product, jnp.eye(len(x)), batch_size=width))


def describe_sound(objective: Objective, inputs: Inputs, x: Array, dense: bool = True) -> Optimum:
    """The fit at a point that is known to be a sound maximum."""
    cov = covariance(objective, inputs, x) if dense else jnp.zeros((0, 0))
    sound, zeros = jnp.asarray(Reason.SOUND), jnp.zeros_like(x)
    return describe(objective, inputs, Solution(x, objective(x, inputs), cov, sound, x != x, zeros))


def one_error_along(cov: Array) -> Array:
    """A step of one standard error, in a direction that involves every coordinate."""
    weights = np.cos(1 + 2.4 * np.arange(len(cov))) * jax.lax.rsqrt(jnp.diag(cov))
    step = jnp.sum(cov * weights, axis=1)
    return step * jax.lax.rsqrt(jnp.sum(step * weights))


def scores(objective: Objective, inputs: Inputs, x: Array) -> Array:
    """The gradient of each observation's unweighted term, as a column."""
    return slopes(lambda x: objective.terms(objective.at(x, inputs), inputs), x)


def declared_sandwich(
    objective: Objective, inputs: Inputs, x: Array, sandwich: Array, cov: Array, unseen: Array
) -> Array:
    """On the declared scale, with NaN for what moves along the `unseen` directions."""
    declared = partial(objective.space.declared_cov, x, inputs[GIVEN])
    return withheld(declared(sandwich), declared(cov), declared(unseen @ unseen.T))


def describe(
    objective: Objective, inputs: Inputs, found: Solution, thorough: bool = False
) -> Optimum:
    """Carry a solution over to the declared scale, and withhold the errors that do not exist.

    Unless `thorough`, no coordinate is at an end, which saves a good deal of compiling.
    """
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
        on_bound = jnp.where(held, ON_THE_BOUND * found.side, x)
        estimate = space.declared(on_bound, given)
        pinned = moved_by(held) & ~moved_by(~held, on_bound)
        suspect = moved_by(found.suspect, on_bound)
        bound = space.on_bound(estimate, moved_by(held), pinned)
        flags = (SUSPECT * suspect + ON_BOUND * bound).astype(np.int8)
        partly = (status <= Status.AT_BOUNDARY) | (reason == Reason.ASYMPTOTE)
        unknown = jnp.where(partly, suspect | bound, True)

    cov, axis = found.cov, jnp.zeros_like(x)
    if not deferred:
        axis = jnp.where(reason == Reason.SOUND, one_error_along(cov), 0)
        if objective.signature.weights == "sampling" and space.size:
            weights = objective.weights(inputs)[None]
            each = jnp.where(weights > 0, weights * scores(objective, inputs, x), 0)
            influence = cov @ each
            cov = declared_sandwich(
                objective,
                inputs,
                x,
                influence @ influence.T,
                cov,
                unsupported(cov, each, each, None),
            )
        else:
            cov = space.declared_cov(x, given, cov)
        unknown &= ~space.fixed
        cov = jnp.where(unknown[:, None] | unknown, np.nan, cov)
        cov = jnp.where(space.fixed[:, None] | space.fixed, 0, cov) if space.fixed.any() else cov

    bad = status == Status.BAD_DATA
    estimate = jnp.where(bad & ~space.fixed, np.nan, estimate)
    log_likelihood = jnp.where(bad | (reason == Reason.UNBOUNDED), np.nan, log_likelihood)
    n_obs = objective.n_obs(inputs)
    return Optimum(estimate, cov, flags, log_likelihood, found.value, n_obs, reason, x, axis)
