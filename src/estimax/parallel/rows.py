"""Very many rows, taken in blocks.

A block fits in cache, a chunk of blocks is one compiled call, and chunks go to all the workers.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.data.arrays import cut
from estimax.environment import is_traced
from estimax.model.independence import separable_lengths
from estimax.model.objective import WEIGHTS, Inputs, Objective, loaded
from estimax.model.task import Task
from estimax.parallel.chunks import chunk_size, in_chunks, placed
from estimax.parallel.kernels import kernel_for
from estimax.placement import card_memory, on_cpu

_LEAST_ROWS = 100_000  # or a tenth as many, if they are wide
_WIDE = 2**21  # numbers in one evaluation
_BLOCK, _CHUNK = 2**13, 2**18  # numbers
_KEPT_ON_A_CARD = 0.25  # the share of its memory in which rows stay between passes


def _sizes(objective: Objective, cost: int) -> tuple[int, int]:
    """Rows in a block, and blocks in a core's chunk."""
    per_row = cost * max(1, objective.size // objective.n_rows)
    rows = max(2 ** (chunk_size(per_row, _BLOCK, 2048).bit_length() - 1), 256)
    return rows, max(min(_CHUNK // (rows * per_row), 32), 1)


def are_many(task: Task, cost: int = 1) -> bool:
    """Whether the rows are worth taking in blocks, and provably can be. Each counts as `cost`."""
    objective = task.objective
    if task.count is not None or is_traced() or objective.signature.weights == "sampling":
        return False
    if objective.n_rows * max(cost, 10 * (objective.size > _WIDE)) < _LEAST_ROWS:
        return False
    lengths = {objective.n_rows, _sizes(objective, cost)[0]}
    return objective.space.size > 0 and separable_lengths(objective, lengths) == lengths


class Blocks:
    """One data set's columns, which may be lazy, and the objective of one `block` of their rows."""

    def __init__(self, objective: Objective, arrays: Inputs, cost: int = 1):
        self.columns = {n: arrays[n] for n in (*objective.rows, WEIGHTS) if n in arrays}
        self.shared = loaded({n: values for n, values in arrays.items() if n not in self.columns})
        self.length = len(arrays[objective.rows[0]])
        rows, self._blocks = _sizes(objective, cost)
        self.block = objective.with_rows(rows, weights="frequency")
        self._work = cost * self.block.size // rows  # for each row
        self._uploaded: dict[int, Inputs] = {}  # chunks by their first row, for the next pass

    def total[T](self, summand: Callable[..., T], *args: Any) -> T:
        """The sum of `summand(block, inputs, *args)` over the blocks. Padding has no weight."""
        with np.errstate(invalid="ignore", over="ignore"):
            return jax.tree.map(lambda *parts: sum(parts), *self._run(_Total(summand), args))

    def stacked[T](self, function: Callable[..., T], *args: Any) -> T:
        """`function(block, inputs, *args)`, whose results have a first axis of rows, end to end."""
        chunks = self._run(_Stacked(function), args)
        return jax.tree.map(lambda *parts: np.concatenate(parts)[: self.length], *chunks)

    def _run[T](self, function: Callable[..., T], args: tuple[Any, ...]) -> list[T]:
        kernel = kernel_for(self.block, function)

        def run(start: int, stop: int) -> T:
            chunk = self._chunk(start, stop, size)
            return jax.device_get(kernel(chunk, self.shared, np.int32(stop - start), args))

        with placed(self.length, self._work, self._blocks * self.block.n_rows) as size:
            return list(in_chunks(run, self.length, size))

    def _chunk(self, start: int, stop: int, size: int) -> Inputs:
        if start in self._uploaded:
            return self._uploaded[start]
        chunk = loaded({name: cut(a, start, stop) for name, a in self.columns.items()}, size)
        if not on_cpu():
            numbers = sum(math.prod(a.shape[1:]) for a in self.columns.values()) * (start + size)
            if 8 * numbers < _KEPT_ON_A_CARD * card_memory():
                chunk = self._uploaded[start] = jax.device_put(chunk)
        return chunk


def _inputs_of(block: Objective, chunk: Inputs, count: Array, number: Array) -> Inputs:
    rows = block.n_rows
    inputs = {name: lax.dynamic_slice_in_dim(a, number * rows, rows) for name, a in chunk.items()}
    is_real = number * rows + jnp.arange(rows) < count
    return inputs | {WEIGHTS: jnp.where(is_real, inputs.get(WEIGHTS, 1.0), 0.0)}


def _each_block[T](function: Callable[[Array], T], block: Objective, chunk: Inputs) -> T:
    """A core takes the blocks in turn, to stay in its cache. A card takes them all at once."""
    numbers = jnp.arange(len(next(iter(chunk.values()))) // block.n_rows)
    return lax.map(function, numbers) if on_cpu() else jax.vmap(function)(numbers)


@dataclass(frozen=True)
class _Total[T]:
    summand: Callable[..., T]

    def __call__(
        self, block: Objective, chunk: Inputs, shared: Inputs, count: Array, args: tuple[Any, ...]
    ) -> T:
        def add(number: Array, total: T) -> T:
            return jax.tree.map(jnp.add, total, one(number))

        @jax.jit  # traced once, for its shape and for the loop
        def one(number: Array) -> T:
            return self.summand(block, shared | _inputs_of(block, chunk, count, number), *args)

        def if_real(number: Array) -> T:
            return jax.tree.map(
                lambda a: jnp.where(number * block.n_rows < count, a, 0), one(number)
            )

        if not on_cpu():
            return jax.tree.map(lambda a: a.sum(axis=0), _each_block(if_real, block, chunk))
        zeros = jax.tree.map(jnp.zeros_like, one.eval_shape(count))
        return lax.fori_loop(np.int32(0), -(-count // block.n_rows), add, zeros)


@dataclass(frozen=True)
class _Stacked[T]:
    function: Callable[..., T]

    def __call__(
        self, block: Objective, chunk: Inputs, shared: Inputs, count: Array, args: tuple[Any, ...]
    ) -> T:
        def one(number: Array) -> T:
            return self.function(block, shared | _inputs_of(block, chunk, count, number), *args)

        return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), _each_block(one, block, chunk))
