"""One very large data set: the same Newton step, with derivatives summed over blocks of rows.

A block fits in cache, a chunk of blocks is one compiled call, and chunks go to all the workers.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.estimate import kernels
from estimax.execute.chunks import cut, floats, pick
from estimax.execute.devices import on_cpu
from estimax.execute.workers import in_parallel, progress_bar
from estimax.model.independence import is_independent
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective, loaded
from estimax.program.derivatives import Quadratic, expand
from estimax.program.flat import rewrite
from estimax.program.rules import FAST, QUICK_TO_COMPILE
from estimax.results.fit import Report
from estimax.solve import newton

_LEAST_ROWS = 30_000
_PILOT_SHARE = 30  # the pilot fit sees one row in this many


def suits(objective: Objective, arrays: Inputs) -> bool:
    return (
        objective.n_rows >= _LEAST_ROWS
        and objective.space.size > 0
        and bool(objective.term_shape)
        and objective.form.weights != "sampling"
        and is_independent(objective, arrays)
    )


def _sizes(objective: Objective) -> tuple[int, int]:
    """Rows in a block, and blocks in a chunk."""
    per_row = max(1, objective.size // objective.n_rows)
    if not on_cpu():
        return max(2**24 // (per_row * objective.space.size), 256), 1
    rows = int(np.clip(2 ** np.round(np.log2(2**14 / per_row)), 256, 2048))
    return rows, int(np.clip(2**19 // (rows * per_row), 1, 32))


def _sum_chunk(block: Objective, x: Array, chunk: Inputs, rest: Inputs, count: Array) -> Any:
    """The log-likelihood's expansion over the first `count` rows of a chunk; NaN if unusable."""
    rows = block.n_rows

    def one(x: Array, inputs: Inputs) -> Quadratic:
        def function(x: Any) -> Array:
            return block.log_likelihood(block.space.constrain(x, inputs[GIVEN]), inputs)

        return kernels.expansion(function, block, x)

    def add(i: Array, carry: tuple[Quadratic, Array]) -> tuple[Quadratic, Array]:
        inputs = rest | {n: lax.dynamic_slice_in_dim(a, i * rows, rows) for n, a in chunk.items()}
        real = i * rows + jnp.arange(rows) < count
        inputs[WEIGHTS] = inputs.get(WEIGHTS, 1.0) * real.astype(x.dtype)
        found = rewrite(one, FAST)(x, inputs)
        return jax.tree.map(jnp.add, carry[0], found), carry[1] & block.usable(x, inputs)

    zero = Quadratic(jnp.zeros(()), jnp.zeros(x.shape), jnp.zeros(2 * x.shape))
    return lax.fori_loop(0, (count + rows - 1) // rows, add, (zero, jnp.ones((), bool)))


def _begin(block: Objective, inputs: Inputs) -> newton.State:
    return newton.start(block.start(inputs).astype(block.precision(inputs)))


def _step(block: Objective, state: newton.State, found: Quadratic, given: Array) -> newton.State:
    def penalty(x: Array) -> Quadratic:
        return expand(lambda x: jnp.asarray(block.penalty(x, block.space.constrain(x, given))), x)

    found = jax.tree.map(jnp.add, found, rewrite(penalty, QUICK_TO_COMPILE)(state.trial))
    return newton.step(state, found, block.space.ends, newton.QUICK_STEPS)


def _conclude(block: Objective, state: newton.State, inputs: Inputs, usable: Array) -> Report:
    x = jnp.where(usable, state.x, np.nan)
    return kernels.report(
        block, inputs, newton.conclude(x, state.here, state.outcome, block.space.ends)
    )


def fit(objective: Objective, arrays: Inputs, single: bool) -> Report:
    n, (rows, count) = objective.n_rows, _sizes(objective)
    size, block = rows * count, objective.with_rows(rows, weights="frequency")
    names = objective.rows + (WEIGHTS,) * (WEIGHTS in arrays)
    rest = loaded({name: values for name, values in arrays.items() if name not in names})
    sum_chunk = block.kernel(_sum_chunk, "throughput")

    def climb(
        state: Any, source: Inputs, length: int, advance: Callable[[], Any]
    ) -> tuple[Any, bool]:
        def one(x: np.ndarray, start: int) -> Any:
            chunk = loaded(
                {name: cut(source[name], start, start + size) for name in names}, single, size
            )
            return jax.device_get(sum_chunk(x, chunk, rest, np.int32(min(size, length - start))))

        while state.outcome == newton.CLIMBING:
            pieces = in_parallel(partial(one, np.asarray(state.trial)), range(0, length, size))
            total, usable = _total(pieces)
            if not usable:
                return state, False
            scaled = Quadratic(*(floats(part * (n / length), single) for part in total))
            state = jax.device_get(block.kernel(_step, "once")(state, scaled, rest[GIVEN]))
            advance()
        return state, True

    # A pilot fit to a sample does the early steps, at a small part of their cost.
    length = int(np.clip(n // _PILOT_SHARE, 2 * rows, 2**20))
    chosen = np.sort(np.random.default_rng(0).integers(n, size=length))
    pilot = {name: pick(arrays[name], chosen) for name in names}
    few = {name: floats(values[:: length // rows][:rows], single) for name, values in pilot.items()}
    few = {WEIGHTS: floats(np.ones(rows))} | few | rest
    first = jax.device_get(block.kernel(_begin, "once")(few))
    state, _ = climb(first, pilot, length, lambda: None)
    if state.outcome == newton.CONVERGED:
        first = first._replace(x=state.x, trial=state.x, damping=floats(1e-10, single))
    with progress_bar(None, " passes") as bar:
        state, usable = climb(first, arrays, n, bar.update)
    found = block.kernel(_conclude, "once")(state, few, np.asarray(usable))
    total = np.sum(arrays[WEIGHTS][:], dtype=float) if WEIGHTS in arrays else float(n)
    return found._replace(n_obs=np.asarray(total))


def _total(pieces: Iterable[tuple[Quadratic, Any]]) -> tuple[list[Any], bool]:
    """Summed in order and in double precision, so the result does not depend on the workers."""
    total: list[Any] = [np.zeros(())] * 3
    usable = True
    with np.errstate(invalid="ignore", over="ignore"):
        for piece, fine in pieces:
            total, usable = (
                [a + b for a, b in zip(total, piece, strict=True)],
                usable and bool(fine),
            )
    return total, usable
