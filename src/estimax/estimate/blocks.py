"""One very large data set: the same Newton step, with derivatives summed over blocks of rows.

A block fits in cache, a job of many blocks is one compiled call, and jobs go to all the workers.
If the model has sufficient statistics, one pass sums those instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.estimate import kernels
from estimax.execute.chunks import floats, pick, window
from estimax.execute.devices import on_cpu
from estimax.execute.workers import in_parallel, progress_bar
from estimax.model.independence import is_independent
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective, loaded
from estimax.model.sufficient import (
    from_statistics,
    has_statistics,
    off_centre,
    separated,
    statistics,
)
from estimax.program.derivatives import Quadratic, expand
from estimax.program.flat import rewrite
from estimax.program.rules import FAST, QUICK_TO_COMPILE
from estimax.results.fit import Report
from estimax.solve import newton

_LEAST_ROWS = 100_000  # or a tenth as many, if they are wide
_PILOT_SHARE = 30  # the pilot fit sees one row in this many
_LEAST_JOBS = 8  # not the number of workers, on which the rounding should not depend


def suits(objective: Objective, arrays: Inputs) -> bool:
    return (
        objective.n_rows * (10 if objective.size > 2**21 else 1) >= _LEAST_ROWS
        and objective.space.size > 0
        and bool(objective.term_shape)
        and objective.form.weights != "sampling"
        and is_independent(objective, arrays)
    )


def _sizes(objective: Objective) -> tuple[int, int]:
    """Rows in a block, and the most in a job."""
    per_row = max(1, objective.size // objective.n_rows)
    if not on_cpu():
        return (max(2**24 // (per_row * objective.space.size), 256),) * 2
    rows = int(np.clip(2 ** np.floor(np.log2(2**13 / per_row)), 256, 2048))
    return rows, rows * int(np.clip(2**19 // (rows * per_row), 1, 64))


@dataclass(frozen=True)
class _Total:
    """The sum of `summand(block, at, inputs)` over a job's rows; then 1 if any is unusable."""

    summand: Callable[[Objective, Array, Inputs], Array]

    def __call__(
        self, block: Objective, at: Array, x: Array, job: Inputs, rest: Inputs, places: Array
    ) -> Array:
        rows, (count, *offsets) = block.n_rows, places
        shapes = block.shapes | {WEIGHTS: (rows,)}

        def one(i: Array) -> Array:
            inputs = dict(rest)
            for (name, flat), offset in zip(job.items(), offsets, strict=True):
                size = int(np.prod(shapes[name]))
                piece = lax.dynamic_slice_in_dim(flat, offset + i * size, size)
                inputs[name] = piece.reshape(shapes[name])
            real = i * rows + jnp.arange(rows) < count
            inputs[WEIGHTS] = inputs.get(WEIGHTS, 1.0) * real.astype(x.dtype)
            found = rewrite(lambda *args: self.summand(block, *args), FAST)(at, inputs)
            return jnp.append(found.astype(float), ~block.usable(x, inputs))

        zero = jnp.zeros_like(jax.eval_shape(one, count))
        return lax.fori_loop(0, (count + rows - 1) // rows, lambda i, total: total + one(i), zero)


def _expansion(block: Objective, x: Array, inputs: Inputs) -> Array:
    def function(x: Any) -> Array:
        return block.log_likelihood(block.space.constrain(x, inputs[GIVEN]), inputs)

    return jnp.concatenate([jnp.ravel(each) for each in kernels.expansion(function, block, x)])


def _statistics(block: Objective, centres: Array, inputs: Inputs) -> Array:
    return statistics(block, inputs, centres)


def _begin(block: Objective, inputs: Inputs) -> newton.State:
    return newton.start(block.start(inputs).astype(block.precision(inputs)))


def _step(block: Objective, state: newton.State, total: Array, given: Array) -> newton.State:
    def penalty(x: Array) -> Quadratic:
        return expand(lambda x: jnp.asarray(block.penalty(x, block.space.constrain(x, given))), x)

    size = len(state.x)
    found = Quadratic(total[0], total[1 : size + 1], total[size + 1 :].reshape(size, size))
    found = jax.tree.map(jnp.add, found, rewrite(penalty, QUICK_TO_COMPILE)(state.trial))
    return newton.step(state, found, block.space.ends, newton.QUICK_STEPS)


def _conclude(block: Objective, state: newton.State, inputs: Inputs, usable: Array) -> Report:
    x = jnp.where(usable, state.x, np.nan)
    return kernels.report(
        block, inputs, newton.conclude(x, state.here, state.outcome, block.space.ends)
    )


def _centres(block: Objective, few: Inputs) -> tuple[Array, Array]:
    return block.start(few), jnp.array(separated(block, few).centres, float)


def _fit_statistics(block: Objective, few: Inputs, x: Array, centres: Array, total: Array) -> Any:
    def function(x: Array) -> Array:
        return from_statistics(block, x, few, total[:-1], centres)

    return _conclude(block, kernels.climb(block, function, x), few, total[-1] == 0)


class _Rows:
    """Columns that are summed over in jobs, with the inputs that every job shares."""

    def __init__(self, objective: Objective, source: Inputs, rest: Inputs, single: bool) -> None:
        self.source, self.rest, self.single = dict(sorted(source.items())), rest, single
        self.length = len(next(iter(source.values())))
        rows, self.most = _sizes(objective)
        self.block = objective.with_rows(rows, weights="frequency")
        least = -(-self.most // (4 * rows))  # blocks, or a job is not worth handing to a thread
        self.span = min(max(-(-self.length // (_LEAST_JOBS * rows)), least) * rows, self.most)

    def total(self, summand: Any, at: Any, x: Any) -> np.ndarray:
        kernel = self.block.kernel(_Total(summand), "throughput")

        def one(start: int) -> np.ndarray:
            count = min(self.span, self.length - start)
            cuts = {
                name: window(values, start, count, self.block.n_rows, self.most, self.single)
                for name, values in self.source.items()
            }
            places = np.array([count, *(offset for _, offset in cuts.values())])
            job = {name: flat for name, (flat, _) in cuts.items()}
            return np.asarray(kernel(at, x, job, self.rest, places))

        if self.length <= self.span:
            return one(0)
        with np.errstate(invalid="ignore", over="ignore"):
            return sum(in_parallel(one, range(0, self.length, self.span)), np.zeros(()))

    def climb(self, state: Any, scale: float, advance: Callable[[], Any]) -> tuple[Any, bool]:
        step = self.block.kernel(_step, "once")
        while int(state.outcome) == newton.CLIMBING:
            x = np.asarray(state.trial)
            total = self.total(_expansion, x, x)
            if total[-1]:
                return state, False
            state = step(state, floats(scale * total[:-1], self.single), self.rest[GIVEN])
            advance()
        return state, True


def fit(objective: Objective, arrays: Inputs, single: bool) -> Report:
    n, names = objective.n_rows, objective.rows + (WEIGHTS,) * (WEIGHTS in arrays)
    rest = loaded({name: values for name, values in arrays.items() if name not in names})
    summed = has_statistics(objective.with_rows(_sizes(objective)[0], weights="frequency"))
    single &= not summed  # one pass has little to gain, and its sums need their digits
    whole = _Rows(objective, {name: arrays[name] for name in names}, rest, single)
    block, rows = whole.block, whole.block.n_rows

    length = max(rows, 0 if summed else int(np.clip(n // _PILOT_SHARE, 4096, 2**20)))
    # One row from each stretch, at irregular places in case the rows go in cycles.
    places = np.arange(length) + np.random.default_rng(0).random(length)
    chosen = np.minimum(places * (n / length), n - 1).astype(int)
    pilot = {name: floats(pick(arrays[name], chosen), single) for name in names}
    few = {name: values[:: length // rows][:rows] for name, values in pilot.items()}
    few = {WEIGHTS: floats(np.ones(rows))} | few | rest

    if summed:
        x, centres = block.kernel(_centres, "once")(few)
        total = whole.total(_statistics, centres, x)
        for _ in range(3):  # the sample may have missed the rows that a centre is for
            if (shift := off_centre(total[:-1], len(centres))).any():
                centres = np.asarray(centres) + shift
                total = whole.total(_statistics, centres, x)
        found = block.kernel(_fit_statistics)(few, x, centres, total)
    else:
        # A pilot fit to a sample does the early steps, at a small part of their cost.
        first = block.kernel(_begin, "once")(few)
        state, _ = _Rows(objective, pilot, rest, single).climb(first, n / length, lambda: None)
        if int(state.outcome) == newton.CONVERGED:
            first = first._replace(x=state.x, trial=state.x, damping=floats(1e-10, single))
        with progress_bar(None, " passes") as bar:
            state, usable = whole.climb(first, 1.0, bar.update)
        found = block.kernel(_conclude, "once")(state, few, np.asarray(usable))
    n_obs = np.sum(arrays[WEIGHTS][:], dtype=float) if WEIGHTS in arrays else float(n)
    return found._replace(n_obs=np.asarray(n_obs))
