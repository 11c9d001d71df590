"""A task as it was at the call, for results that come back to it later."""

from dataclasses import replace

import jax
import numpy as np

from estimax.data.arrays import Picked, Ragged
from estimax.data.seals import MOST_COPIED, Seal, detached
from estimax.errors import DataError
from estimax.model.objective import Inputs, objective_for
from estimax.model.stamps import require_unchanged
from estimax.model.task import Part, Task
from estimax.types import Sliceable


class Kept:
    """Arrays of up to `most` bytes are copied. Larger ones are shared with the user, and sealed."""

    def __init__(self, task: Task, most: float = MOST_COPIED):
        self._seals: dict[int, Seal] = {}
        copies: dict[int, Sliceable] = {}  # by address, since the parts of a batch share arrays

        def keep(values: Sliceable) -> Sliceable:
            if isinstance(values, Picked | Ragged):
                return replace(values, values=keep(values.values))
            if values is None or isinstance(values, jax.Array):  # which cannot be changed
                return values
            if id(values) not in copies:
                copies[id(values)] = detached(values, most)
                if copies[id(values)] is values and values.shape:
                    self._seals[id(values)] = Seal(values)
            return copies[id(values)]

        def kept(arrays: Inputs) -> Inputs:
            return {name: keep(values) for name, values in arrays.items()}

        parts = tuple(p._replace(own=kept(p.own), shared=kept(p.shared)) for p in task.parts)
        original = task.data if task.original is None else task.original
        self._task = replace(task, parts=parts, data=detached(task.data, most), original=original)

    def task(self, to_run: bool = True) -> Task:
        """It raises if the data have changed since; or if the model has, and is to be run."""
        _require(all(seal.is_intact() for seal in self._seals.values()))
        return self._current(self._task.parts) if to_run else self._task

    def member(self, index: int, to_run: bool = True) -> Task:
        """Only that member's own data are checked."""
        parts = tuple(part for part in self._task.parts if index in part.members)
        for _, own, shared, members in parts:
            for values in shared.values():
                self._check(values, None)
            for values in own.values():
                self._check(values, np.flatnonzero(members == index))
        return (self._current(parts) if to_run else self._task).member(index)

    def _check(self, values: Sliceable, rows: np.ndarray | None) -> None:
        if isinstance(values, Picked | Ragged):
            self._check(values.values, None if rows is None else values.sources(rows))
        elif seal := self._seals.get(id(values)):
            _require(seal.is_intact(rows))

    def _current(self, parts: tuple[Part, ...]) -> Task:
        model, current = self._task.model, []
        model.refresh()
        for part in parts:
            signature = part.objective.signature
            require_unchanged(model, signature.form, part.objective.stamp, signature.target)
            current.append(part._replace(objective=objective_for(model, signature)))
        return replace(self._task, parts=tuple(current))


def _require(is_intact: bool) -> None:
    if not is_intact:
        raise DataError(
            "The data were changed in place after this result was made, and were too large to keep "
            "a copy of. Fit again, or pass the original values as data=."
        )
