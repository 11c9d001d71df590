"""Spreads a batch over the workers of an executor or a Dask cluster."""

import pickle
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import cloudpickle
import numpy as np

from estimax.environment import inheriting, is_plain, lenient, plain
from estimax.errors import ModelError
from estimax.estimate import batch, drivers
from estimax.estimate.drivers import Solved
from estimax.model.objective import Inputs, Objective, objective_for
from estimax.model.task import Part, Request, Task
from estimax.parallel.chunks import in_order, progress_bar, worker_count
from estimax.parallel.members import place
from estimax.results.fit import Optimum
from estimax.solve.status import Reason

_CHUNKS_A_JOB = 4  # enough work to outweigh a round trip


def solve(task: Task, dense: bool, float32: bool, client: Any) -> Solved:
    """Each job carries all that it needs, so the scheduler can rerun it on any worker."""
    workers = worker_count() if isinstance(client, Executor) else sum(client.nthreads().values())
    ahead = 4 * max(workers, getattr(client, "_max_workers", 2))
    jobs, options = [], (dense, float32)
    for part in task.parts:
        work: Callable[..., Solved]
        if isinstance(client, ThreadPoolExecutor):  # threads share the model and its compiled code
            work = inheriting(partial(_solve, part.objective, part.shared))
        else:
            work = partial(_solve_remotely, _packed(part), is_plain())
        size = _CHUNKS_A_JOB * (batch.sizes(part.objective)[1] if dense else 1)
        jobs += [(part, work, slice(i, i + size)) for i in range(0, len(part.members), size)]

    def submit(job: tuple[Part, Callable[..., Solved], slice]) -> Future[Solved]:
        part, work, span = job
        return client.submit(work, part.chunk(span.start, span.stop), *options)

    whole, refitted = None, 0
    with progress_bar(task.count, " fits") as bar:
        for (part, _, span), found in zip(jobs, in_order(submit, jobs, ahead), strict=True):
            whole = whole or _unfitted(found.optimum, task.count or 0)
            place(whole, part.members[span], found.optimum)
            refitted += found.refitted
            bar.update(len(found.optimum.reason))
    assert whole is not None
    return Solved(whole, refitted)


def _unfitted(like: Optimum, count: int) -> Optimum:
    """Room for every member. One that belongs to no part had no usable data."""
    fills = Optimum(*[np.nan] * len(like))._replace(flags=0, n_obs=0, reason=Reason.BAD_VALUES)
    pairs = zip(like, fills, strict=True)
    return Optimum(*(np.full((count, *a.shape[1:]), fill, a.dtype) for a, fill in pairs))


def _packed(part: Part) -> bytes:
    objective, signature = part.objective, part.objective.signature
    shared = {name: np.asarray(values) for name, values in part.shared.items()}
    return cloudpickle.dumps(
        (objective.model, signature, objective.stamp.of(signature.target), shared)
    )


@lru_cache(maxsize=4)
def _unpacked(packed: bytes) -> tuple[Objective, Inputs]:
    model, signature, stamp, shared = pickle.loads(packed)
    model.refresh()
    objective = objective_for(model, signature)
    if objective.stamp.of(signature.target) != stamp:
        raise ModelError(
            "The model computes something else on a worker. A function from a module is sent by "
            "name, so it reads the worker's own copy of that module's globals: bind their values "
            "with functools.partial. The workers also need the same versions of the libraries."
        )
    return objective, shared


@lenient
def _solve_remotely(
    packed: bytes, plainly: bool, own: Inputs, dense: bool, float32: bool
) -> Solved:
    with plain() if plainly else nullcontext():
        return _solve(*_unpacked(packed), own, dense, float32)


def _solve(objective: Objective, shared: Inputs, own: Inputs, dense: bool, float32: bool) -> Solved:
    count = len(next(iter(own.values())))
    task = Task(Request(batch=True), (Part(objective, own, shared, np.arange(count)),), count)
    return drivers.solve(task, dense, float32)
