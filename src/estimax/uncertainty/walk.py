"""Walks out along a profile likelihood until it has dropped far enough, as a pure function.

To hold a function of the parameters near a target, a tilted spring on it is added to the
log-likelihood. Whatever the spring, the maximum is exactly on the profile, at the value that the
function then has, and the spring's force is the profile's slope there. So the ordinary solver
needs no constraints, and the root is found by Newton's method on `sqrt(2 * drop)`, which is
nearly linear.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.estimate.kernels import evaluator
from estimax.information.quantity import Formula
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.program.derivatives import expand
from estimax.solve import careful, newton
from estimax.solve.status import Reason, is_valid
from estimax.solve.terrain import Terrain

WALKING, CROSSED, AT_LIMIT, BLOCKED, OPEN, HIGHER, FAILED = range(7)
_MOST_STRIDES = 60
_SIDEWAYS = 1e4  # the stiffness that keeps a contour's ray straight

type Spring = Callable[[Array], Array]
type Climb = Callable[[Spring, Array, Array], tuple[Array, Array, Array]]  # the last: a tolerance


class Ray(NamedTuple):
    """A direction among a formula's values, and where to stop along it."""

    along: Any  # the distance walked is this times the change in the values
    across: Any  # this times the change is held at zero
    scale: Any  # the standard error of the distance, or NaN
    root: Any  # stop where sqrt(2 * drop) is this; zero for a ray that is not wanted
    limit: Any  # or at this distance


class Summit(NamedTuple):
    x: Any  # where the walks start
    value: Any  # of the maximum, or NaN if it is the value at x


class End(NamedTuple):
    outcome: Any
    distance: Any
    drop: Any
    entries: Any  # all the parameters there

    @classmethod
    def of(cls, rows: np.ndarray) -> End:
        return cls(rows[..., 0], rows[..., 1], rows[..., 2], rows[..., 3:])


def packed(summit: Summit, rays: Ray) -> np.ndarray:
    """A row for each ray, with the root first. Passing an array costs as much as a short walk."""
    size, count = summit.x.shape[-1], rays.along.shape[-1]
    rows = np.empty((*summit.value.shape, len(rays.along), 4 + size + 2 * count))
    for column, values in enumerate((rays.root, rays.scale, rays.limit, summit.value[..., None])):
        rows[..., column] = values
    rows[..., 4 : 4 + size] = summit.x[..., None, :]
    rows[..., 4 + size : -count], rows[..., -count:] = rays.along, rays.across
    return rows


def _unpacked(objective: Objective, rows: Array) -> tuple[Summit, Ray]:
    stop = 4 + objective.space.size
    along, across = jnp.split(rows[:, stop:], 2, axis=1)
    return Summit(rows[0, 4:stop], rows[0, 3]), Ray(
        along, across, rows[:, 1], rows[:, 0], rows[:, 2]
    )


class _Walk(NamedTuple):
    x: Array
    distance: Array
    drop: Array
    rate: Array  # of the root with the distance
    inside: tuple[Array, Array]  # the furthest point short of the root, and its distance
    outside: Array  # the least distance beyond it
    gain: Array  # how much the last stride changed the drop
    stalls: Array
    strides: Array
    outcome: Array


def quickly(objective: Objective, inputs: Inputs, rows: Array, of: Formula) -> Array:
    evaluate = evaluator(objective, inputs, often=True)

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

    return _walk_all(objective, inputs, rows, of, climb)


def carefully(objective: Objective, inputs: Inputs, rows: Array, of: Formula) -> Array:
    """With the solver that can stop on a kink or at a cliff."""

    def climb(spring: Spring, x: Array, _: Array) -> tuple[Array, Array, Array]:
        terrain = Terrain(
            lambda x: objective(x, inputs) + spring(x),
            objective.space.ends,
            True,
            objective.size + objective.space.size,
            objective.landmarks(inputs),
        )
        found = careful.settle(terrain, x, x)
        level = (found.reason == Reason.RIDGE) | (found.reason == Reason.ASYMPTOTE)
        return found.x, found.value, is_valid(found.reason) | level

    return _walk_all(objective, inputs, rows, of, climb)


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
    objective: Objective, inputs: Inputs, rows: Array, of: Formula, climb: Climb
) -> Array:
    given, centre = inputs[GIVEN], of(inputs[GIVEN])
    summit, rays = _unpacked(objective, rows)
    sound = jnp.isnan(summit.value)
    peak = jnp.where(sound, objective(summit.x, inputs), summit.value)

    def walk(ray: Ray) -> Array:
        def change(x: Array, direction: Array) -> Array:
            moved = of(objective.space.declared(x, given)) - centre
            return jnp.sum(jnp.where(direction != 0, direction * moved, 0))

        def stride(now: _Walk) -> _Walk:
            target, slope, stiffness = _aim(now, ray, scale)

            def spring(x: Array) -> Array:
                miss, astray = change(x, ray.along) - target, change(x, ray.across)
                return slope * miss - (stiffness * miss**2 + _SIDEWAYS * astray**2) / 2

            start = jnp.where(_root(now.drop) < 1.5 * ray.root, now.x, now.inside[0])
            # An ordinary walk ends within a few strides. A longer one must see tiny changes.
            tolerance = jnp.where(sound & (now.strides < 3), 1e-3, 1e-8)
            x, value, trusted = climb(spring, start, tolerance)
            distance, drop = change(x, ray.along), peak - (value - spring(x))
            slope -= stiffness * (distance - target)
            return _arrive(now, ray, scale, target, x, distance, drop, slope, trusted)

        guesses = [ray.scale, 10 * change(summit.x, ray.along), 0.1 * ray.along @ centre, 1.0]
        sizes = jnp.abs(jnp.stack(guesses)) * jnp.array([1, ~sound, 1, 1])
        scale = sizes[jnp.argmax(jnp.isfinite(sizes) & (sizes > 1e-12 * sizes[2]))]
        zero, count = jnp.zeros(()), jnp.zeros((), np.int32)
        outcome = jnp.where(ray.root > 0, jnp.where(ray.limit > 0, WALKING, AT_LIMIT), FAILED)
        first = _Walk(
            *(summit.x, zero, zero, 1 / scale, (summit.x, zero), zero + np.inf, zero),
            *(count, count, outcome.astype(np.int32)),
        )
        end = lax.while_loop(lambda now: now.outcome == WALKING, stride, first)
        rest = jnp.where(end.outcome == CROSSED, (ray.root - _root(end.drop)) / end.rate, 0)
        entries = objective.space.declared(end.x, given)
        return jnp.concatenate([jnp.stack([end.outcome, end.distance + rest, end.drop]), entries])

    return lax.map(walk, rays)


def _root(drop: Array) -> Array:
    return jnp.sqrt(2 * jnp.maximum(drop, 0))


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
    sure = {
        CROSSED: (jnp.abs(root - ray.root) < 3e-4 * jnp.minimum(ray.root, 1)) & (slope > 0),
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
    )
