"""What a result knows besides its numbers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from estimax.data.columns import Labels
from estimax.errors import DataError, ModelError, listed
from estimax.model.batches import make_task
from estimax.model.entries import Entries
from estimax.model.model import Model, check_model
from estimax.model.objective import Target
from estimax.model.task import Request, Task
from estimax.types import Data, Numbers


@dataclass(frozen=True)
class Metadata:
    """The static part of a result: plain, hashable and picklable."""

    entries: Entries
    target: Target
    fixed: bytes  # a flag for each entry, as bytes so that it can be hashed
    dimensions: int
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, task: Task, *notes: str) -> Metadata:
        objective = task.objective
        if task.dropped:
            rows = f"{task.dropped} row{'s' * (task.dropped > 1)}"
            notes += (f"Dropped {rows} with missing values.",)
        if 1 < len(classes := task.labels.get(task.model.outcome or "", ())) <= 10:
            notes += (f"The classes, from 0, are {listed(map(repr, classes), 10)}.",)
        notes += objective.notes
        target, fixed = objective.signature.target, objective.signature.fixed
        return cls(task.model.entries, target, fixed, objective.space.size, notes)

    @property
    def is_fixed(self) -> np.ndarray:
        return np.frombuffer(self.fixed, bool)


@dataclass(frozen=True, eq=False)
class Source:
    """Refers to a result's model and data. Pickling drops both, and keeps the options."""

    request: Request | None = None
    labels: Mapping[str, Labels] = field(default_factory=dict)
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    model: Model | None = None
    fetch: Callable[[], Task] | None = None

    @classmethod
    def of(cls, task: Task) -> Source:
        before = _fingerprint(task)

        def fetch() -> Task:
            if _fingerprint(task) != before:
                raise DataError(
                    "The data were changed in place after this result was made. Fit again, or "
                    "pass the original values as data=."
                )
            return task

        return cls(task.request, task.labels, task.groups, task.model, fetch)

    def member(self, index: int) -> Source:
        fetch, request = self.fetch, self.request
        request = request and request._replace(batch=False, by=None)
        own = fetch and cache(lambda: fetch().member(index))
        return replace(self, request=request, groups={}, fetch=own)

    def members(self, chosen: slice | np.ndarray) -> Source:
        groups = {name: keys[chosen] for name, keys in self.groups.items()}
        return replace(self, groups=groups, fetch=None)

    def the_model(self, model: Model | None) -> Model:
        if (model := model or self.model) is None:
            raise ModelError("This result has lost its model, as a pickled one does. Pass model=.")
        return model

    def model_for(self, metadata: Metadata, model: Model | None) -> Model:
        model = self.the_model(model)
        check_model(model)
        if model.entries != metadata.entries:
            raise ModelError(
                f"This model's parameters ({listed(model.entries.labels)}) are not those of the "
                f"result ({listed(metadata.entries.labels)})."
            )
        return model

    def task(self, metadata: Metadata, values: Numbers, model: Model | None, data: Data) -> Task:
        """The result's task, started from `values`; rebuilt if `model` or `data` is given."""
        if data is None and self.fetch is not None and model in (None, self.model):
            return self.fetch().changed(values)
        if data is None:
            raise ModelError("This result does not hold the data it came from. Pass data= too.")
        request = self.request or Request(batch=values.ndim > 1)
        request = request._replace(target=metadata.target, init=None, fixed=None)
        task = make_task(self.model_for(metadata, model), data, request, self.labels)
        return task.changed(values, fixed=metadata.fixed)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"model": None, "fetch": None}


def _fingerprint(task: Task) -> int:
    """A hash of the data, or of a sample if they are large. Results hold no copy to compare."""
    arrays = (a for part in task.parts for a in (*part.own.values(), *part.shared.values()))
    plain = (a for a in arrays if type(a) is np.ndarray)
    return hash(tuple((a.flat[:: a.size // 1000] if a.size > 2000 else a).tobytes() for a in plain))
