"""Sums over very many rows.

A block fits in cache, a job of many blocks is one compiled call, and jobs go to all the workers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.execute.chunks import Window, window
from estimax.execute.devices import is_traced, on_cpu
from estimax.execute.workers import in_parallel, worker_count
from estimax.model.independence import is_independent
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective, loaded
from estimax.model.task import Task
from estimax.program.flat import rewrite
from estimax.program.rules import FAST

type Summand = Callable[[Objective, Array, Inputs], Array]

_LEAST_ROWS = 100_000  # or a tenth as many, if they are wide
_LEAST_JOBS = 8  # not the number of workers, on which the rounding should not depend
_MOST_QUEUED = 4  # jobs that a worker starts before it waits, since waking it takes a while


def are_many(objective: Objective, arrays: Inputs, cost: int = 1, strict: bool = True) -> bool:
    """Whether the rows are worth taking in blocks, and can be. Each counts as `cost` rows."""
    return (
        objective.n_rows * max(cost, 10 * (objective.size > 2**21)) >= _LEAST_ROWS
        and objective.space.size > 0
        and bool(objective.term_shape)
        and objective.form.weights != "sampling"
        and is_independent(objective, arrays, strict=strict)
    )


def _sizes(objective: Objective, cost: int = 1) -> tuple[int, int]:
    """Rows in a block, and the most in a job."""
    per_row = cost * max(1, objective.size // objective.n_rows)
    if not on_cpu():
        return (max(2**24 // (per_row * objective.space.size), 256),) * 2
    rows = int(min(max(2 ** math.floor(math.log2(2**13 / per_row)), 256), 2048))
    return rows, rows * min(max(2**19 // (rows * per_row), 1), 128)


def block_of(objective: Objective, cost: int = 1) -> Objective:
    return objective.with_rows(_sizes(objective, cost)[0], weights="frequency")


@dataclass(frozen=True)
class _Total:
    """The sum of `summand(block, at, inputs)` over a job's rows.

    Given a point `x`, one more number follows: 1 if any row is unusable there.
    """

    summand: Summand

    def __call__(
        self, block: Objective, at: Array, x: Array | None, job: Inputs, rest: Inputs, places: Array
    ) -> Array:
        rows, count, cuts = block.n_rows, places[0], places[1:].reshape(-1, 2)
        shapes = block.shapes | {WEIGHTS: (rows,)}

        def one(i: Array) -> Array:
            inputs = {WEIGHTS: jnp.ones(rows, at.dtype)} | rest
            for (name, flat), cut in zip(job.items(), cuts, strict=True):
                inputs[name] = Window(flat, *cut).piece(i, shapes[name])
            real = i * rows + jnp.arange(rows) < count
            masked = inputs | {WEIGHTS: inputs[WEIGHTS] * real}
            found = rewrite(lambda *args: self.summand(block, *args), FAST)(at, masked)
            found = found.astype(float)
            return found if x is None else jnp.append(found, ~block.usable(x, inputs))

        zero = jnp.zeros_like(jax.eval_shape(one, count))
        return lax.fori_loop(0, (count + rows - 1) // rows, lambda i, total: total + one(i), zero)


class Rows:
    """Columns that are summed over in jobs, with the inputs that every job shares."""

    def __init__(self, objective: Objective, arrays: Inputs, single: bool = False, cost: int = 1):
        self.source = {n: arrays[n] for n in sorted(arrays) if n in (*objective.rows, WEIGHTS)}
        self.rest = loaded({n: values for n, values in arrays.items() if n not in self.source})
        self.length, self.single = len(arrays[objective.rows[0]]), single
        self.block, (rows, self.most) = block_of(objective, cost), _sizes(objective, cost)
        least = -(-self.most // (4 * rows))  # blocks, or a job is not worth handing to a thread
        self.span = min(max(-(-self.length // (_LEAST_JOBS * rows)), least) * rows, self.most)

    def total(self, summand: Summand, at: Any, x: Any = None, brief: bool = False) -> np.ndarray:
        """The jobs of a `brief` summand are as long as can be, since each call has its cost."""
        kernel = self.block.kernel(_Total(summand), "throughput")
        span = self.most if brief else self.span

        def begin(start: int) -> Array:
            count = min(span, self.length - start)
            cuts = {
                name: window(values, start, count, self.block.n_rows, self.most, self.single)
                for name, values in self.source.items()
            }
            places = np.array([count, *chain.from_iterable(cut[1:] for cut in cuts.values())])
            return kernel(at, x, {name: cut.flat for name, cut in cuts.items()}, self.rest, places)

        def run(starts: range) -> list[np.ndarray]:
            return [np.asarray(job) for job in list(map(begin, starts))]

        starts = range(0, self.length, span)
        if len(starts) == 1:
            return run(starts)[0]
        step = min(max(len(starts) // worker_count(), 1), _MOST_QUEUED)
        queues = (starts[i : i + step] for i in range(0, len(starts), step))
        with np.errstate(invalid="ignore", over="ignore"):
            return sum(chain.from_iterable(in_parallel(run, queues)), np.zeros(()))


@dataclass(frozen=True)
class _AtGiven:
    """The given values stay with the data, which may lie exactly on one of them."""

    kernel: Callable[[Objective, Inputs], Array]

    def __call__(self, block: Objective, _: Array, inputs: Inputs) -> Array:
        return self.kernel(block, inputs)


def summed(
    task: Task, kernel: Callable[[Objective, Inputs], Array], cost: int = 1
) -> np.ndarray | None:
    """A kernel that sums over the rows of one data set, if they are many."""
    if task.count is not None or is_traced() or not are_many(task.objective, task.arrays, cost):
        return None
    rows = Rows(task.objective, task.arrays, cost=cost)
    return rows.total(_AtGiven(kernel), rows.rest[GIVEN])


def by_blocks(
    kernel: Callable[[Objective, Inputs], Any], objective: Objective, inputs: Inputs
) -> Any:
    """A kernel whose results have a first axis of rows, with its working kept in cache."""
    total = objective.n_rows
    block = objective.with_rows(rows := min(_sizes(objective)[0], total))
    names = [name for name in (*objective.rows, WEIGHTS) if name in inputs]

    def one(start: Any) -> Any:
        cut = {name: lax.dynamic_slice_in_dim(inputs[name], start, rows) for name in names}
        return kernel(block, inputs | cut)

    def fill(number: Array, whole: Any) -> Any:
        start = jnp.minimum(number * rows, total - rows)  # the last two overlap
        place = partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
        return jax.tree.map(place, whole, one(start))

    blank = jax.tree.map(
        lambda a: jnp.empty((total, *a.shape[1:]), a.dtype), jax.eval_shape(one, 0)
    )
    return lax.fori_loop(0, -(-total // rows), fill, blank)
