"""Pairs the clusters that a user gives after a fit with the rows of that fit."""

from functools import partial

import numpy as np
from jax.errors import TracerArrayConversionError

from estimax.data import columns
from estimax.data.columns import ARRAY
from estimax.data.distinct import distinct
from estimax.data.index import for_rows
from estimax.errors import DataError, ModelError, unknown
from estimax.model.objective import WEIGHTS
from estimax.model.task import Task
from estimax.types import Data


def cluster_codes(task: Task, cluster: Data) -> np.ndarray:
    """The cluster of each term, numbered from zero. One that has no weight gets no number."""
    objective, kept = task.objective, task.kept
    if task.count is not None and (
        task.request.by or objective.signature.weights != task.request.weighting
    ):
        raise ModelError("cluster= needs the members of a batch to have the same rows.")
    name = cluster if isinstance(cluster, str) else "cluster"
    codes = columns.groups(name, _for_fitted_rows(task, cluster))[1]
    if kept is not None and len(codes) == objective.n_rows + task.dropped:
        codes = codes[kept]
    if len(codes) not in (objective.n_rows, objective.n_terms):
        raise DataError(f"There are {len(codes)} cluster labels for {objective.n_rows} rows.")
    codes = codes[-objective.n_terms :]
    if isinstance(weights := task.arrays.get(WEIGHTS), np.ndarray):
        codes = np.where(weights > 0, codes, codes[np.argmax(weights > 0)])
    if not (codes := distinct(codes)[1]).any():
        raise DataError("All rows are in one cluster, which says nothing about the errors.")
    return codes


def _for_fitted_rows(task: Task, cluster: Data) -> Data:
    then = {} if task.data is None else columns.split(task.data)
    now = then if task.original is None else columns.split(task.original)
    have_moved = now is not then and _have_moved(task, then, now)
    given, is_named = cluster, isinstance(cluster, str)
    if is_named:
        if cluster in then and (have_moved or cluster not in now):
            return then[cluster]
        if cluster not in now:
            raise unknown("column", cluster, (name for name in now if name != ARRAY))
        given = columns.native(now)[cluster] if have_moved else now[cluster]
    holders = [] if task.count else map(columns.holder, then.values())
    aligned = for_rows("the clusters", given, holders)
    if have_moved and aligned is given:
        raise DataError(
            "The rows of the data were sorted or dropped in place after the fit, so it is not "
            "clear which rows these clusters belong to. Name a column that the data had at the "
            "time, or fit again."
        )
    return aligned


def _have_moved(task: Task, then: dict[str, Data], now: dict[str, Data]) -> bool:
    """Whether the user's own data now hold other rows than the fit's, or those in another order."""
    common = [name for name in then if name in now and not columns.is_table(then[name])]
    for name in [name for name in common if name in task.objective.shapes] or common:
        try:
            before, after = (
                np.asarray(columns.read(name, raws[name]).values) for raws in (then, now)
            )
        except DataError, TracerArrayConversionError:  # nothing can reorder a traced column
            continue
        if before.shape != after.shape:
            return True
        same = partial(np.array_equal, equal_nan=True)
        if before.ndim and not same(before, after) and same(np.sort(before, 0), np.sort(after, 0)):
            return True
    return False
