"""Fits one model to many variants of one data set, as batches."""

from collections.abc import Iterator

import numpy as np

from estimax.environment import is_traced
from estimax.errors import ModelError
from estimax.estimate.engine import Settings, maximise
from estimax.model.objective import WEIGHTS, Inputs
from estimax.model.task import Part, Task
from estimax.results.fit import Fit
from estimax.solve.status import Status, status_of

_NUMBERS = 2**23  # held in memory at once


def blocks(task: Task, count: int) -> Iterator[tuple[int, int]]:
    """The first replicate of each block, and how many it has."""
    size = sum(int(np.prod(shape)) for shape in task.objective.shapes.values())
    most = max(_NUMBERS // size, 1)
    return ((first, min(most, count - first)) for first in range(0, count, most))


def refit(task: Task, own: Inputs, settings: Settings) -> Fit:
    """A fit for each set of columns, or of frequency weights, along the first axis of `own`."""
    objective, request = task.objective, task.request._replace(batch=True)
    if WEIGHTS in own:
        objective = objective.variant(weights="frequency")
        request = request._replace(frequency_weights=WEIGHTS, sampling_weights=None)
    count = len(next(iter(own.values())))
    shared = {name: values for name, values in task.inputs().items() if name not in own}
    part = Part(objective, own, shared, np.arange(count))
    return maximise(Task(request, (part,), count, task.labels), settings)


def failures(reasons: np.ndarray) -> str:
    """Such as "3 NOT_CONVERGED, 1 BAD_DATA"."""
    found, counts = np.unique(status_of(reasons), return_counts=True)
    return ", ".join(f"{n:,} {Status(s).name}" for s, n in zip(found, counts, strict=True))


def require_host(purpose: str) -> None:
    if is_traced():
        raise ModelError(f"{purpose} cannot run inside jit, vmap or grad.")
