"""Spreads jobs over the cores or devices of this machine, or over a cluster."""

import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from estimax.execute.devices import on_cpu


def _cores() -> int:
    usable = getattr(os, "sched_getaffinity", None)  # only Linux can restrict a process's cores
    return len(usable(0)) if usable else os.cpu_count() or 1


_POLLING = 2e-4 if _cores() > 1 else 0  # seconds; a lone core is needed for the work itself


def worker_count() -> int:
    """A thread for each core; or two for each card, so that one copies while one computes."""
    if not on_cpu():
        return 2 * jax.local_device_count()
    return _cores()


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Keyed by process, since threads do not survive a fork."""
    return ThreadPoolExecutor(worker_count(), thread_name_prefix="estimax")


def in_parallel[T](function: Callable[[Any], T], jobs: Iterable[Any]) -> Iterator[T]:
    """`map`, on threads that take the devices in turn. Compiled calls release the GIL."""
    devices = jax.local_devices()

    def run(numbered: tuple[int, Any]) -> T:
        number, job = numbered
        device = devices[number % len(devices)] if len(devices) > 1 else None
        with jax.default_device(device):
            return function(job)

    pool = _pool(os.getpid())
    return in_order(lambda job: pool.submit(run, job), enumerate(jobs), 2 * worker_count())


def in_order(submit: Callable[[Any], Any], jobs: Iterable[Any], ahead: int) -> Iterator[Any]:
    """The results of futures, with only `ahead` of them alive, so that memory stays bounded."""
    pending: deque[Any] = deque()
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


def fetched(array: Any) -> np.ndarray:
    """A result that may come at once. Waking a thread that sleeps takes as long as a small fit."""
    deadline = time.perf_counter() + _POLLING
    while not array.is_ready() and time.perf_counter() < deadline:
        pass
    return np.asarray(array)


def progress_bar(total: int | None, unit: str) -> tqdm:
    """A bar that appears after two seconds, and only in a terminal or a notebook."""
    notebook = "ipykernel" in sys.modules
    return tqdm(total=total, unit=unit, delay=2, leave=False, disable=False if notebook else None)
