"""One very large data set: the same Newton step, with derivatives summed over blocks of rows.

If the model has sufficient statistics, one pass sums those instead.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.estimate import kernels
from estimax.execute.chunks import floats, pick
from estimax.execute.workers import fetched, progress_bar
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.model.rows import Rows, block_of
from estimax.model.sufficient import (
    from_statistics,
    has_statistics,
    off_centre,
    separated,
    statistics,
)
from estimax.program.derivatives import Quadratic, expand
from estimax.program.flat import rewrite
from estimax.program.rules import QUICK_TO_COMPILE
from estimax.results.fit import Report
from estimax.solve import newton

_PILOT_SHARE = 30  # the pilot fit sees one row in this many


def fit(objective: Objective, arrays: Inputs, single: bool) -> Report:
    if has_statistics(block_of(objective)):  # one pass needs its digits, and has little to gain
        found = _from_sums(Rows(objective, arrays))
    else:
        found = _in_passes(objective, Rows(objective, arrays, single))
    n_obs = np.sum(arrays[WEIGHTS][:], dtype=float) if WEIGHTS in arrays else objective.n_rows
    return found._replace(n_obs=np.asarray(n_obs, float))


def _sample(whole: Rows, length: int) -> tuple[Inputs, Inputs]:
    """That many of the rows, and the inputs of one block of those."""
    # One row from each stretch, at irregular places in case the rows go in cycles.
    places = (np.arange(length) + _jitter(length)) * (whole.length / length)
    chosen, rows = np.minimum(places.astype(int), whole.length - 1), whole.block.n_rows
    sample = {name: floats(pick(a, chosen), whole.single) for name, a in whole.source.items()}
    few = {name: values[:: length // rows][:rows] for name, values in sample.items()}
    return sample, {WEIGHTS: floats(np.ones(rows))} | few | whole.rest


@lru_cache(maxsize=1)
def _jitter(length: int) -> np.ndarray:
    return np.random.default_rng(0).random(length)


def _from_sums(whole: Rows) -> Report:
    block, few = whole.block, _sample(whole, whole.block.n_rows)[1]
    x, centres = map(fetched, block.kernel(_centres, "nested")(few))
    total = whole.total(_statistics, centres, x, brief=True)
    for _ in range(3 if len(centres) else 0):  # the sample may have missed a centre's own rows
        if not (shift := off_centre(total[:-1], len(centres))).any():
            break
        centres = centres + shift
        total = whole.total(_statistics, centres, x, brief=True)
    found = block.kernel(_fit_statistics, "nested")(few, x, centres, total)
    return Report.unpacked(fetched(found), block)


def _centres(block: Objective, few: Inputs) -> tuple[Array, Array]:
    return block.start(few), jnp.array(separated(block, few).centres, float)


def _statistics(block: Objective, centres: Array, inputs: Inputs) -> Array:
    return statistics(block, inputs, centres)


def _fit_statistics(block: Objective, few: Inputs, x: Array, centres: Array, total: Array) -> Array:
    def function(x: Array) -> Array:
        return from_statistics(block, x, few, total[:-1], centres)

    return _conclude(block, kernels.climb(block, function, x), few, total[-1] == 0)


def _in_passes(objective: Objective, whole: Rows) -> Report:
    """A pilot fit to a sample does the early steps, at a small part of their cost."""
    block, length = whole.block, min(max(whole.length // _PILOT_SHARE, 4096), 2**20)
    sample, few = _sample(whole, max(length, block.n_rows))
    pilot = Rows(objective, sample | whole.rest, whole.single)
    first = block.kernel(_begin, "once")(few)
    state, _ = _climb(pilot, first, whole.length / pilot.length, lambda: None)
    if int(state.outcome) == newton.CONVERGED:
        first = first._replace(x=state.x, trial=state.x, damping=floats(1e-10, whole.single))
    with progress_bar(None, " passes") as bar:
        state, usable = _climb(whole, first, 1.0, bar.update)
    found = block.kernel(_conclude, "once")(state, few, np.asarray(usable))
    return Report.unpacked(np.asarray(found), block)


def _climb(rows: Rows, state: Any, scale: float, advance: Callable[[], Any]) -> tuple[Any, bool]:
    step = rows.block.kernel(_step, "once")
    while int(state.outcome) == newton.CLIMBING:
        x = np.asarray(state.trial)
        total = rows.total(_expansion, x, x)
        if total[-1]:
            return state, False
        state = step(state, floats(scale * total[:-1], rows.single), rows.rest[GIVEN])
        advance()
    return state, True


def _expansion(block: Objective, x: Array, inputs: Inputs) -> Array:
    def function(x: Any) -> Array:
        return block.log_likelihood(block.space.constrain(x, inputs[GIVEN]), inputs)

    return jnp.concatenate([jnp.ravel(each) for each in kernels.expansion(function, block, x)])


def _begin(block: Objective, inputs: Inputs) -> newton.State:
    return newton.start(block.start(inputs).astype(block.precision(inputs)))


def _step(block: Objective, state: newton.State, total: Array, given: Array) -> newton.State:
    def penalty(x: Array) -> Quadratic:
        return expand(lambda x: jnp.asarray(block.penalty(x, block.space.constrain(x, given))), x)

    size = len(state.x)
    found = Quadratic(total[0], total[1 : size + 1], total[size + 1 :].reshape(size, size))
    found = jax.tree.map(jnp.add, found, rewrite(penalty, QUICK_TO_COMPILE)(state.trial))
    return newton.step(state, found, block.space.ends, newton.QUICK_STEPS)


def _conclude(block: Objective, state: newton.State, inputs: Inputs, usable: Array) -> Array:
    x = jnp.where(usable, state.x, np.nan)
    found = newton.conclude(x, state.here, state.outcome, block.space.ends)
    return kernels.report(block, inputs, found).packed()
