"""Spreads a batch over a Dask cluster."""

import pickle
from concurrent.futures import Future
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import numpy as np

from estimax.environment import is_plain, plain
from estimax.errors import optional
from estimax.estimate import batch, drivers
from estimax.estimate.drivers import Solved
from estimax.model.objective import Inputs, Objective, objective_for
from estimax.model.task import Part, Request, Task
from estimax.parallel.chunks import in_order, progress_bar
from estimax.parallel.members import place
from estimax.results.fit import Optimum
from estimax.solve.status import Reason

_CHUNKS_A_JOB = 4  # enough work to outweigh a round trip


def solve(task: Task, dense: bool, float32: bool, client: Any) -> Solved:
    """Each job carries all that it needs, so the scheduler can rerun it on any worker."""
    ahead = 4 * max(sum(client.nthreads().values()), 2)
    jobs, options = [], (dense, float32, is_plain())
    for part in task.parts:
        shared = {name: np.asarray(values) for name, values in part.shared.items()}
        packed = optional("cloudpickle", "dask").dumps(
            (task.model, part.objective.signature, shared)
        )
        size = _CHUNKS_A_JOB * (batch.sizes(part.objective)[1] if dense else 1)
        jobs += [(part, packed, slice(i, i + size)) for i in range(0, len(part.members), size)]

    def submit(job: tuple[Part, bytes, slice]) -> Future[Solved]:
        part, packed, span = job
        return client.submit(_solve_remotely, packed, part.chunk(span.start, span.stop), *options)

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


@lru_cache(maxsize=4)
def _unpacked(packed: bytes) -> tuple[Objective, Inputs]:
    model, signature, shared = pickle.loads(packed)
    return objective_for(model, signature), shared


def _solve_remotely(
    packed: bytes, own: Inputs, dense: bool, float32: bool, plainly: bool
) -> Solved:
    (objective, shared), count = _unpacked(packed), len(next(iter(own.values())))
    task = Task(Request(batch=True), (Part(objective, own, shared, np.arange(count)),), count)
    with plain() if plainly else nullcontext():
        return drivers.solve(task, dense, float32)
