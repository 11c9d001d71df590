"""Looks at the ends of each parameter's range, for mass that no chain would have reached.

A chain stays in the valley that it starts in. It cannot see that the density levels off far away,
which makes a posterior improper, or that it rises again at the other end, as that of an angle does.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import log_sigmoid

from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.parameters import Interval
from estimax.model.task import Task
from estimax.parallel.members import each_member, for_one_pass
from estimax.structure.program import Program, Step

_FAR = np.array([14.0, 17.0, 20.0])  # logarithms of distances; further out, formulas lose digits
_LEAST_DECAY = 0.01  # of the log mass for each unit of those, in a tail that is taken to end
_LEAST_AT_END = np.log(0.05)  # of the density at a bound, beside that of a draw, to matter
_GUARD = 1e-6  # a constant this near to 0 or 1 is there to keep a logarithm finite


def unreached(task: Task, samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each member and entry: whether a tail never ends, and whether mass at a bound is missed.

    `samples` has the axes member, chain, draw and entry.
    """
    if not np.any(_suspects(task.objective)):
        nothing = np.zeros((len(samples), samples.shape[-1]), bool)
        return nothing, nothing
    points = samples[:, 0, -1], samples.min(axis=(1, 2)), samples.max(axis=(1, 2))
    endless, missed = each_member(task, _look, points, most=16, purpose=for_one_pass(task))
    return np.asarray(endless), np.asarray(missed)


def _suspects(objective: Objective) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates that have no proper prior, and those that lie between two bounds."""
    space, prior = objective.space, objective.model.prior
    is_bounded = space.ends.bounded_below & space.ends.bounded_above
    is_bounded &= [isinstance(space.kinds[name], Interval) for name in space.owners]
    is_flat = {name: prior.is_flat(name) for name in space.kinds}
    return np.array([is_flat[name] for name in space.owners]), is_bounded


def _look(
    objective: Objective, inputs: Inputs, draw: Array, least: Array, most: Array
) -> tuple[Array, Array]:
    space, (is_flat, is_bounded) = objective.space, _suspects(objective)
    x, sides = space.unconstrain(draw), np.array([[-1.0], [1.0]])
    density = _unguarded(lambda x: objective(x, inputs), x)
    (flat,), (bounded,) = is_flat.nonzero(), is_bounded.nonzero()

    # On a linear scale the distance grows as exp(_FAR), and so does the width that it stands for.
    is_linear = ~space.ends.logarithmic[flat, None, None]
    steps = jnp.where(is_linear, np.exp(_FAR) * (1 + jnp.abs(x[flat, None, None])), _FAR)
    far, near = x[flat, None, None] + sides * steps, np.tile(sides.T * _FAR[-1], (len(bounded), 1))
    moved = np.r_[np.repeat(flat, 2 * len(_FAR)), np.repeat(bounded, 2), 0]
    targets = jnp.concatenate([far.ravel(), near.ravel(), x[:1]])
    values = jax.lax.map(lambda each: density(x.at[each[0]].set(each[1])), (moved, targets))
    tails, ends, here = jnp.split(values, [far.size, len(moved) - 1])

    slopes = jnp.diff(tails.reshape(-1, 2, len(_FAR))) / np.diff(_FAR) + is_linear
    is_endless = jnp.any(jnp.all(slopes > -_LEAST_DECAY, axis=2), axis=1)

    # Without the Jacobian, these are densities on the declared scale.
    rise = ends.reshape(-1, 2) + _FAR[-1] - (here - log_sigmoid(x) - log_sigmoid(-x))[bounded, None]
    halves = jnp.stack([space.unconstrain(least) > 0, space.unconstrain(most) < 0], axis=1)
    is_missed = jnp.any((rise > _LEAST_AT_END) & halves[bounded], axis=1)

    def entries(coordinates: np.ndarray, flags: Array) -> Array:
        direction = jnp.zeros_like(x).at[coordinates].set(flags * (1 + np.sqrt(coordinates) % 1))
        return (space.push(x, inputs[GIVEN], direction) != 0) & jnp.any(flags)

    return entries(flat, is_endless), entries(bounded, is_missed)


def _unguarded(function: Callable[[Array], Array], x: Array) -> Callable[[Array], Array]:
    """Clipping a probability, or adding a speck to it, levels off a density that truly falls."""
    program = Program(function, x)
    varying = program.downstream(program.inputs)

    def drop(step: Step, operands: list[Array]) -> list[Array] | None:
        moves = [i in varying for i in step.inputs]
        if step.name not in ("max", "min", "add") or sum(moves) != 1:
            return None
        (found,), value, constant = step.bind(operands), *operands[:: 1 if moves[0] else -1]
        if not jnp.issubdtype(found.dtype, jnp.floating):
            return None
        gap = 1 - constant if step.name == "min" else constant
        return [jnp.where((gap > 0) & (gap <= _GUARD), value, found)]

    return lambda x: program.run([x], drop)
