"""The one way to cut work into chunks, and to spread those over this machine's cores or devices."""

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache

import jax
from tqdm import tqdm

from estimax.environment import inheriting
from estimax.placement import MOST_SCALE, card_scale, devices, on_cpu, placed_for

_RUNG = 8  # the ratio between one size of a card's chunks and the next
_A_CARD = 2  # workers, so that some copy while others compute
_THREAD_NAME = "estimax"
_WITNESS = jax.jit(lambda: None)


def worker_count() -> int:
    """A thread for each core, or a few for each card."""
    return os.process_cpu_count() or 1 if on_cpu() else _A_CARD * len(devices())


def chunk_size(work: int, budget: int, most: int) -> int:
    """How many items, of `work` numbers each, make up a `budget` of numbers on a CPU's core."""
    return max(min(budget // work, most), 1)


@contextmanager
def placed(count: int, work: int, size: int) -> Iterator[int]:
    """Choose the device for `count` items of `work` numbers each. Gives the size of a chunk there,
    where `size` is that on a core.

    A card has a few sizes, so that most batches find theirs compiled and none is mostly padding.
    """
    with placed_for(work * min(count, size * MOST_SCALE)):
        scale = 1 if on_cpu() else card_scale()
        while scale > 1 and count <= 2 * size * max(scale // _RUNG, 1):
            scale = max(scale // _RUNG, 1)
        yield size * scale


def in_chunks[T](function: Callable[[int, int], T], count: int, size: int) -> Iterator[T]:
    """`function(start, stop)` for each run of `size` in `range(count)`, in order.

    The calls go to threads that take the devices in turn. Compiled code releases the GIL.
    """
    spans = [(start, min(start + size, count)) for start in range(0, count, size)]
    places = devices()

    @inheriting
    def run(number: int) -> T:
        if len(places) == 1:
            return function(*spans[number])
        with jax.default_device(places[number % len(places)]):
            return function(*spans[number])

    if len(spans) < 2 or not _can_hand_over():
        return (function(*span) for span in spans)
    return in_order(
        lambda number: _pool().submit(run, number), range(len(spans)), 2 * worker_count()
    )


def meanwhile(function: Callable[[], object]) -> None:
    """Start what may as well not be done, such as compiling ahead, if there is a core for it."""
    if worker_count() > 1 and _can_hand_over():
        _pool().submit(inheriting(function))


def in_order[J, T](submit: Callable[[J], Future[T]], jobs: Iterable[J], ahead: int) -> Iterator[T]:
    """The results of futures, with only `ahead` of them alive, so that memory stays bounded."""
    pending: deque[Future[T]] = deque()
    try:
        for job in jobs:
            pending.append(submit(job))
            if len(pending) >= ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def progress_bar(total: int | None, unit: str) -> tqdm:
    """A bar that appears after two seconds, and only in a terminal or a notebook."""
    notebook = "ipykernel" in sys.modules
    return tqdm(total=total, unit=unit, delay=2, leave=False, disable=False if notebook else None)


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.process_cpu_count(), thread_name_prefix=_THREAD_NAME)


def _can_hand_over() -> bool:
    """A worker must not wait for other workers. Nor can every JAX context be copied to one: it
    has them all if JAX gives it the very program that it traced for the caller."""
    if threading.current_thread().name.startswith(_THREAD_NAME):
        return False
    here, there = _WITNESS.trace(), _pool().submit(inheriting(_WITNESS.trace)).result()
    return here.jaxpr is there.jaxpr and not jax.config.jax_disable_jit
