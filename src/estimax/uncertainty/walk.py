"""Walks out along a profile likelihood until it has dropped far enough, as a pure function.

To hold a function of the parameters near a target, a tilted spring on it is added to the
log-likelihood. Whatever the spring, the maximum is exactly on the profile, at the value that the
function then has, and the spring's force is the profile's slope there. So the ordinary solver
needs no constraints, and the root is found by Newton's method on `sqrt(2 * drop)`, which is
nearly linear.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.estimate import kernels
from estimax.information.quantity import Formula
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.solve import careful, newton
from estimax.solve.derivatives import expand
from estimax.solve.status import Reason, is_valid
from estimax.uncertainty.roots import ANCHOR, LEAST_ROOT, Modification, Point, measurer

# How a walk ends: at the wanted drop, at its distance limit, against a bound, never dropping far
# enough, above the fit's own maximum, or lost. `profiles` relies on this order.
WALKING, CROSSED, AT_LIMIT, BLOCKED, OPEN, HIGHER, FAILED = range(7)
_MOST_STRIDES = 60
_SIDEWAYS = 1e4  # the stiffness that keeps a contour's ray straight

type Spring = Callable[[Array], Array]
type Climb = Callable[[Spring, Array, Array], tuple[Array, Array, Array]]  # the last: a tolerance


class Ray[A = Array](NamedTuple):
    """A direction among a formula's values, and where to stop along it."""

    along: A  # the distance walked is its dot product with the change in the values
    across: A  # its dot product with that change is held at zero
    scale: A  # the standard error of the distance, or NaN
    root: A  # stop where sqrt(2 * drop), or r*, is this; zero for a ray that is not wanted
    limit: A  # or at this distance


class Summit[A = Array](NamedTuple):
    x: A  # where the walks start
    value: A  # of the maximum, or NaN if it is the value at x


class End[A = Array](NamedTuple):
    outcome: A
    distance: A
    drop: A
    entries: A  # all the parameters there
    x: A
    value: A  # of the objective there
    goal: A  # the plain root that was sought; negative if it lies behind the estimate


class _Walk(NamedTuple):
    x: Array
    distance: Array
    drop: Array
    rate: Array  # the derivative of sqrt(2 * drop) in the distance
    inside: tuple[Array, Array]  # the furthest point short of the root, and its distance
    outside: Array  # the least distance beyond it
    gain: Array  # how much the last stride changed the drop
    stalls: Array  # how many strides in a row went nowhere
    strides: Array
    outcome: Array
    goal: Array
    anchor: Point | None  # where r* is sought: the first point, which is close to the estimate
    is_regular: Array  # whether r* exists here


def quickly(objective: Objective, inputs: Inputs, summit: Summit, rays: Ray, of: Formula) -> End:
    return _walk_all(objective, inputs, summit, rays, of, _by_newton(objective, inputs))


def modified(objective: Objective, inputs: Inputs, summit: Summit, rays: Ray, of: Formula) -> End:
    """To where r* is the ray's root. The distance is NaN if that is nowhere along the ray."""
    measure = measurer(objective, inputs, summit.x)
    return _walk_all(objective, inputs, summit, rays, of, _by_newton(objective, inputs), measure)


def _by_newton(objective: Objective, inputs: Inputs) -> Climb:
    evaluate = kernels.evaluator(objective, inputs)

    def climb(spring: Spring, x: Array, tolerance: Array) -> tuple[Array, Array, Array]:
        def near(state: newton.State) -> Array:
            undamped = state.damping < 0.1 * state.least_pivot
            return (state.predicted < tolerance) & undamped & (state.failures == 0)

        def step(state: newton.State) -> newton.State:
            parts = evaluate(state.trial), expand(spring, state.trial)
            found = jax.tree.map(jnp.add, *parts)
            return newton.step(state, found, objective.space.ends, newton.QUICK_STEPS)

        # The start is close to the maximum already, so it needs no damping.
        state = newton.start(x)._replace(damping=jnp.asarray(1e-7, x.dtype))
        state = lax.while_loop(lambda s: (s.outcome == newton.CLIMBING) & ~near(s), step, state)
        level = (state.predicted < 1e-6) & (state.damping < 1e-4)
        trusted = (state.outcome == newton.CONVERGED) | near(state) | level
        ahead = state.trial, state.here.value + state.predicted  # a last step, taken on trust
        x, value = newton.choose(near(state), ahead, (state.x, state.here.value))
        return x, value, trusted

    return climb


def carefully(objective: Objective, inputs: Inputs, summit: Summit, rays: Ray, of: Formula) -> End:
    """With the solver that can stop on a kink or at a cliff."""
    function = kernels.target(objective, inputs)

    def climb(spring: Spring, x: Array, _: Array) -> tuple[Array, Array, Array]:
        whole = kernels.surface(objective, inputs, lambda x: function(x) + spring(x))
        found = careful.settle(replace(whole, kinked=True), x, x)
        level = (found.reason == Reason.RIDGE) | (found.reason == Reason.ASYMPTOTE)
        return found.x, found.value, is_valid(found.reason) | level

    return _walk_all(objective, inputs, summit, rays, of, climb)


def retreat(objective: Objective, inputs: Inputs, x: Array) -> Array:
    """`x`, with any logarithm that has run to an end brought back to where it starts to matter."""
    steps, value = np.r_[0:40, 40:240:4].astype(float), objective(x, inputs)

    def back(axis: Array) -> Array:
        inward = -jnp.sign(x) * axis
        drops = value - lax.map(lambda t: objective(x + t * inward, inputs), steps)
        matters = (drops > 1e-2) | (steps > jnp.abs(x @ axis) + 20)
        return inward * jnp.asarray(steps)[jnp.maximum(jnp.argmax(matters) - 1, 0)]

    axes = np.eye(len(x))[objective.space.ends.logarithmic]
    return x + jnp.sum(lax.map(back, axes), axis=0) if len(axes) else x


def _walk_all(
    objective: Objective,
    inputs: Inputs,
    summit: Summit,
    rays: Ray,
    of: Formula,
    climb: Climb,
    measure: Callable[[Spring, Array], Point] | None = None,
) -> End:
    given, centre = inputs[GIVEN], of(inputs[GIVEN])
    sound = jnp.isnan(summit.value)
    peak = jnp.where(sound, objective(summit.x, inputs), summit.value)

    def walk(ray: Ray) -> End:
        def change(x: Array, direction: Array) -> Array:
            moved = of(objective.space.declared(x, given)) - centre
            return jnp.sum(jnp.where(direction != 0, direction * moved, 0))

        def stride(now: _Walk) -> _Walk:
            aimed = ray._replace(root=now.goal)
            if measure:
                least = jnp.maximum(now.goal, LEAST_ROOT)
                aimed = ray._replace(root=jnp.where(now.strides == 0, ANCHOR, least))
            target, slope, stiffness = _aim(now, aimed, scale)

            def spring(x: Array) -> Array:
                miss, astray = change(x, ray.along) - target, change(x, ray.across)
                return slope * miss - (stiffness * miss**2 + _SIDEWAYS * astray**2) / 2

            start = jnp.where(_root(now.drop) < 1.5 * aimed.root, now.x, now.inside[0])
            # An ordinary walk ends within a few strides. A longer one must see tiny changes.
            tolerance = jnp.where(sound & (now.strides < 3), 1e-3, 1e-8)
            if measure:  # the correction is a ratio of small numbers near the estimate
                tolerance = jnp.minimum(tolerance, 1e-3 * aimed.root)
            x, value, trusted = climb(spring, start, tolerance)
            distance, drop = change(x, ray.along), peak - (value - spring(x))
            slope -= stiffness * (distance - target)
            if measure:
                now = _with_goal(now, ray, measure(lambda x: change(x, ray.along)[None], x))
                aimed = ray._replace(root=jnp.maximum(now.goal, LEAST_ROOT))
            return _arrive(now, aimed, scale, target, x, distance, drop, slope, trusted)

        # The unit of distance: the standard error, or else the first usable stand-in for it.
        guesses = ray.scale, 10 * change(summit.x, ray.along), 0.1 * ray.along @ centre, 1.0
        sizes = jnp.abs(jnp.stack(guesses)) * jnp.array([1, ~sound, 1, 1])
        scale = sizes[jnp.argmax(jnp.isfinite(sizes) & (sizes > 1e-12 * sizes[2]))]
        zero, count = jnp.zeros(()), jnp.zeros((), np.int32)
        outcome = jnp.where(ray.root != 0, jnp.where(ray.limit > 0, WALKING, AT_LIMIT), FAILED)
        first = _Walk(
            *(summit.x, zero, zero, 1 / scale, (summit.x, zero), zero + np.inf, zero),
            *(count, count, outcome.astype(np.int32), ray.root),
            *(Point(zero, zero, zero == 0) if measure else None, zero == 0),
        )
        end = lax.while_loop(lambda now: now.outcome == WALKING, stride, first)
        root = _root(end.drop)
        distance = end.distance + (end.goal - root) / end.rate
        if measure:  # close to the estimate, the distance is a parabola in the root
            near = scale * end.goal + (end.distance - scale * root) * (end.goal / root) ** 2
            distance = jnp.where(end.goal < LEAST_ROOT, near, distance)
        distance = jnp.where(end.is_regular & (end.goal >= -LEAST_ROOT), distance, np.nan)
        distance = jnp.where(end.outcome == CROSSED, distance, end.distance)
        entries = objective.space.declared(end.x, given)
        return End(end.outcome, distance, end.drop, entries, end.x, peak - end.drop, end.goal)

    return lax.map(walk, rays)


def _root(drop: Array) -> Array:
    return jnp.sqrt(2 * jnp.maximum(drop, 0))


def _with_goal(now: _Walk, ray: Ray, point: Point) -> _Walk:
    """The plain root at which r* would be the ray's, as seen from this point."""
    anchor = newton.choose(now.strides == 0, point, now.anchor)
    assert anchor is not None
    slope, offset = Modification.between(anchor, point)
    is_regular = jnp.isfinite(goal := (ray.root - offset) / slope)
    return now._replace(
        goal=jnp.where(is_regular, goal, now.goal), anchor=anchor, is_regular=is_regular
    )


def _aim(now: _Walk, ray: Ray, scale: Array) -> tuple[Array, Array, Array]:
    """The next distance to try, the slope expected there, and the stiffness of the spring."""
    root, inside = _root(now.drop), now.inside[1]
    target = now.distance + (ray.root - root) / now.rate
    bracketed = (target > inside) & (target < now.outside)
    # The first strides are short, so as not to step over another peak.
    growth = jnp.minimum(0.1 * 2.0**now.strides, 9)
    furthest = inside + jnp.maximum(jnp.minimum(ray.root, 3) * scale, growth * inside)
    target = jnp.where(
        jnp.isfinite(now.outside),
        jnp.where(bracketed, target, (inside + now.outside) / 2),
        jnp.minimum(target, furthest),
    )
    # Many formulas lose their digits at a bound, so close in on it by degrees.
    target = jnp.minimum(target, now.distance + 0.99 * (ray.limit - now.distance))
    move = target - now.distance
    local = 0.1 * jnp.minimum(1 / now.rate, jnp.maximum(inside, scale))
    length = jnp.minimum(jnp.maximum(jnp.abs(move), local), now.outside - inside)
    slope = jnp.clip(root + move * now.rate, 0, ray.root) * now.rate
    return target, jnp.minimum(slope, 10 / length + root * now.rate), 100 / length**2


def _arrive(
    now: _Walk,
    ray: Ray,
    scale: Array,
    target: Array,
    x: Array,
    distance: Array,
    drop: Array,
    slope: Array,
    trusted: Array,
) -> _Walk:
    """Record a point of the profile, and decide whether the walk is over."""
    root, gain = _root(drop), jnp.abs(drop - now.drop)
    short = root < ray.root
    rate = jnp.where((root > 1e-4) & (slope > 0), slope / root, 1e-30 / scale)
    fading = gain <= jnp.maximum(now.gain, 1e-7)
    stuck = jnp.abs(distance - now.distance) <= 1e-3 * jnp.abs(target - now.distance)
    stalls = jnp.where(short & stuck & fading & (gain < 1e-5), now.stalls + 1, 0)
    left = jnp.abs(ray.limit - distance)
    # The rest of the way is extrapolated. For r*, which is itself approximate, it may be further.
    near = 3e-4 if now.anchor is None else 1e-2
    sure = {
        CROSSED: (jnp.abs(root - ray.root) < near * jnp.minimum(ray.root, 1)) & (slope > 0),
        AT_LIMIT: short & (left < 1e-3 * ray.limit) & (left * jnp.abs(slope) < 1e-3),
        BLOCKED: stalls > 1,
        OPEN: short & (distance > 1e5 * scale) & fading & (gain < 1e-3) & jnp.isinf(ray.limit),
    }
    cases = {HIGHER: drop < -1e-3} | {name: trusted & holds for name, holds in sure.items()}
    cases[FAILED] = (now.strides >= _MOST_STRIDES) | ~jnp.isfinite(drop + distance)
    outcome = jnp.zeros((), np.int32) + WALKING
    for name in reversed(cases):
        outcome = jnp.where(cases[name], name, outcome)
    return _Walk(
        x,
        distance,
        drop,
        rate,
        newton.choose(short & (distance >= now.inside[1]), (x, distance), now.inside),
        jnp.where(short, jnp.where(distance < now.outside, now.outside, np.inf), distance),
        gain,
        stalls,
        now.strides + 1,
        outcome,
        *now[-3:],
    )
