"""One very large data set: the same Newton step, with derivatives summed over blocks of rows."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.accelerate import faster
from estimax.data.arrays import floats, pick
from estimax.estimate import kernels
from estimax.model.objective import WEIGHTS, Inputs, Objective
from estimax.model.task import Task
from estimax.parallel import guard
from estimax.parallel.chunks import progress_bar
from estimax.parallel.kernels import kernel_for
from estimax.parallel.rows import Blocks
from estimax.results.fit import Optimum
from estimax.solve import newton
from estimax.solve.derivatives import Quadratic, expand
from estimax.solve.status import Reason

_PILOT_SHARE = 30  # the pilot fit sees one row in this many
_NO_DAMPING = 1e-9  # a share of the usual, since the pilot ends close to the maximum
_PILOT_ROWS = 4096, 2**20  # at the least and at the most


def fit(task: Task) -> Optimum:
    """A pilot fit to a sample does the early steps, at a small part of their cost."""
    whole = Blocks(task.objective, task.arrays)
    block, length = whole.block, int(np.clip(whole.length // _PILOT_SHARE, *_PILOT_ROWS))
    pilot = Blocks(task.objective, _sample(whole, length))
    few = _one_block(whole)
    first = jax.device_get(kernel_for(block, _begin, "once")(few))
    state, _ = _climb(pilot, first, whole.length / pilot.length)
    if int(state.outcome) == newton.CONVERGED:
        first = first._replace(x=state.x, trial=state.x, damping=_NO_DAMPING * first.damping)
    state, usable = _climb(whole, first, 1.0)
    found = kernel_for(block, _conclude, "once")(state, few, np.asarray(usable))
    n_obs = np.sum(task.arrays[WEIGHTS][:], dtype=float) if WEIGHTS in task.arrays else whole.length
    return found._replace(n_obs=np.asarray(n_obs, float))


def confirmed(task: Task, found: Optimum) -> bool:
    """The guard, on one block of rows. The plain function would hold them all in memory."""
    if found.reason != Reason.SOUND:
        return True
    whole = Blocks(task.objective, task.arrays)
    few = _one_block(whole)
    here = Blocks(task.objective, {name: few[name] for name in task.arrays})
    value, gradient, curvature = here.total(_expansion, found.x)[0]
    axis = found.axis * np.sqrt(whole.length / here.length)
    claim = guard.Claim(found.x, value, 1e-6, axis, gradient @ axis, axis @ curvature @ axis)
    return bool(kernel_for(whole.block, _holds, "plain")(few, claim))


def _holds(block: Objective, inputs: Inputs, claim: guard.Claim) -> Array:
    return guard.holds(block, lambda x: block.log_likelihood(block.at(x, inputs), inputs), claim)


def _sample(whole: Blocks, length: int) -> Inputs:
    """One row from each of `length` stretches, at irregular places in case rows go in cycles."""
    places = (np.arange(length) + np.random.default_rng(0).random(length)) * (whole.length / length)
    chosen = np.minimum(places.astype(int), whole.length - 1)
    return {name: floats(pick(a, chosen)) for name, a in whole.columns.items()} | whole.shared


def _one_block(whole: Blocks) -> Inputs:
    return {WEIGHTS: floats(np.ones(whole.block.n_rows))} | _sample(whole, whole.block.n_rows)


def _climb(rows: Blocks, state: newton.State, scale: float) -> tuple[newton.State, bool]:
    step = kernel_for(rows.block, _step, "once")
    with progress_bar(None, " passes") as bar:
        while int(state.outcome) == newton.CLIMBING:
            found, faults = rows.total(_expansion, np.asarray(state.trial))
            if faults:
                return state, False
            state = step(state, jax.tree.map(lambda each: floats(scale * each), found), rows.shared)
            bar.update()
    return state, True


def _expansion(block: Objective, inputs: Inputs, x: Array) -> tuple[Quadratic, Array]:
    """That of a block's log-likelihood, and 1 if any of its rows is unusable."""
    function = faster(lambda x: block.log_likelihood(block.at(x, inputs), inputs))
    return kernels.expansion(function, block, x), (~block.usable(x, inputs)).astype(int)


def _begin(block: Objective, inputs: Inputs) -> newton.State:
    return newton.start(block.start(inputs))


def _step(block: Objective, state: newton.State, found: Quadratic, shared: Inputs) -> newton.State:
    penalty = expand(lambda x: jnp.asarray(block.penalty(x, block.at(x, shared))), state.trial)
    found = jax.tree.map(jnp.add, found, penalty)
    return newton.step(state, found, block.space.ends, newton.QUICK_STEPS)


def _conclude(block: Objective, state: newton.State, inputs: Inputs, usable: Array) -> Optimum:
    x = jnp.where(usable, state.x, np.nan)
    return kernels.conclude(block, inputs, x, state.here, state.outcome)
