"""Applies a pure function of one data set to every member of a task."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np

from estimax.accelerate import Purpose
from estimax.data.arrays import padded
from estimax.environment import is_traced
from estimax.model.objective import Inputs, Objective, loaded
from estimax.model.task import Part, Task
from estimax.parallel.chunks import chunk_size, in_chunks, placed, progress_bar
from estimax.parallel.kernels import kernel_for

type Trees = tuple[Any, ...]  # of arrays

_BUDGET = 2**20  # numbers in the derivatives of one chunk


def for_one_pass(task: Task) -> Purpose:
    return "once" if task.count is None and task.objective.is_light else "often"


def map_members[T](
    task: Task,
    function: Callable[..., T],
    each: Trees = (),
    common: Trees = (),
    *,
    most: int = 256,
    purpose: Purpose = "often",
) -> T:
    """`function(objective, inputs, *each, *common)`, with a leading axis for a batch.

    For a batch, the arrays in `each` have that axis too. At `most` members share a call on a CPU.
    """
    if task.count is None:
        found = kernel_for(task.objective, function, purpose)(task.inputs(), *each, *common)
        return found if is_traced() else jax.device_get(found)
    if is_traced():
        objective, own, shared, _ = task.parts[0]
        return _Mapped(function)(objective, loaded(own), each, loaded(shared), common)

    def size_of(objective: Objective) -> int:
        return chunk_size(objective.size * (objective.space.size + 1), _BUDGET, most)

    def run(part: Part, size: int, start: int, stop: int) -> T:
        own, shared = loaded(part.chunk(start, stop), size), loaded(part.shared)
        chosen = jax.tree.map(lambda a: a[padded(part.members[start:stop], size)], each)
        if size > 1:
            return kernel_for(part.objective, _Mapped(function), purpose)(
                own, chosen, shared, common
            )
        own, chosen = _first((own, chosen))  # `vmap` would only make its loops slower
        return lifted(kernel_for(part.objective, function, purpose)(own | shared, *chosen, *common))

    return collect(task, run, size_of)


def each_member[T](
    task: Task,
    function: Callable[..., T],
    each: Trees = (),
    common: Trees = (),
    *,
    most: int = 256,
    purpose: Purpose = "often",
) -> T:
    """`map_members`, with a leading axis even for one data set."""
    if task.count is not None:
        return map_members(task, function, each, common, most=most, purpose=purpose)
    return lifted(map_members(task, function, _first(each), common, purpose=purpose))


def collect[T](
    task: Task,
    run: Callable[[Part, int, int, int], T],
    size_of: Callable[[Objective], int],
    unit: str = " members",
) -> T:
    """The results of `run(part, size, start, stop)` on every chunk, as arrays over the members.

    Rows past `stop - start` are padding. A member of no part gets NaN, or zero for an integer.
    """
    count = task.count or 1
    is_complete = sum(len(part.members) for part in task.parts) == count

    def blank(like: np.ndarray) -> np.ndarray:
        whole = np.empty((count, *like.shape[1:]), like.dtype)
        if not is_complete:
            whole[...] = np.nan if like.dtype.kind == "f" else 0
        return whole

    results: list[T] = []
    first = threading.Lock()

    def store(part: Part, size: int, start: int, stop: int) -> int:
        found = jax.tree.map(
            lambda a: a[: stop - start], jax.device_get(run(part, size, start, stop))
        )
        with first:
            if not results:
                results.append(jax.tree.map(blank, found))
        members = part.members[start:stop]  # in increasing order
        is_run = members[-1] - members[0] == len(members) - 1  # a slice is copied much faster
        place(results[0], slice(members[0], members[-1] + 1) if is_run else members, found)
        return stop - start

    with progress_bar(count, unit) as bar:
        for part in task.parts:
            length = len(part.members)
            with placed(length, part.objective.size, size_of(part.objective)) as size:
                for done in in_chunks(partial(store, part, size), length, size):
                    bar.update(done)
    return results[0]


def place[T](whole: T, places: np.ndarray | slice, found: T) -> None:
    """`whole[places] = found` for each array."""
    for array, values in zip(jax.tree.leaves(whole), jax.tree.leaves(found), strict=True):
        array[places] = values


@dataclass(frozen=True)
class _Mapped[T]:
    function: Callable[..., T]

    def __call__(
        self, objective: Objective, own: Inputs, each: Trees, shared: Inputs, common: Trees
    ) -> T:
        def one(own: Inputs, each: Trees) -> T:
            return self.function(objective, own | shared, *each, *common)

        return jax.vmap(one)(own, each)


def _first[T](tree: T) -> T:
    return jax.tree.map(lambda array: array[0], tree)


def lifted[T](tree: T) -> T:
    return jax.tree.map(lambda array: np.array(array)[None], tree)
