"""What a result knows besides its numbers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from estimax.data.layout import Form
from estimax.data.pairing import Codings
from estimax.errors import ModelError, listed
from estimax.latent.marginal import for_likelihood
from estimax.model.batches import make_task
from estimax.model.entries import Entries
from estimax.model.kept import Kept
from estimax.model.model import Model, check_model
from estimax.model.objective import Target
from estimax.model.stamps import Stamp, require_unchanged
from estimax.model.task import Request, Task
from estimax.types import Data, Numbers

_ENDLESS = np.array([[-np.inf], [np.inf]])


@dataclass(frozen=True)
class Metadata:
    """The static part of a result: plain, hashable and picklable."""

    entries: Entries
    target: Target
    fixed: bytes  # a flag for each entry, as bytes so that it can be hashed
    dimensions: int
    notes: tuple[str, ...] = ()
    restricted: tuple[str, ...] = ()  # the entries that a restricted likelihood integrates out
    # The rest is for the table's intervals and tests.
    edges: bytes = b""  # of each entry's range, as floats
    coefficients: tuple[str, ...] = ()  # the parameters for which zero means no effect
    values_per_row: float = 1.0
    has_dispersion: bool = False
    has_effects: bool = False
    has_reduced_errors: bool = False  # whether they are taken at a bias-reduced estimate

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
        entries, names = task.model.entries, getattr(task.model.integral, "restricted", ())
        restricted = tuple(
            label for name in names for label in entries.labels[entries.slices[name]]
        )
        sample = objective.values_per_row, objective.has_dispersion, bool(task.model.integral)
        table = objective.space.edges.tobytes(), task.model.coefficients, *sample
        return cls(entries, target, fixed, objective.space.size, notes, restricted, *table)

    @property
    def is_fixed(self) -> np.ndarray:
        return np.frombuffer(self.fixed, bool)

    @property
    def ranges(self) -> np.ndarray:
        """The low and the high `edges`. A result pickled by an earlier release has none."""
        return np.frombuffer(self.edges).reshape(2, -1) if self.edges else _ENDLESS

    @property
    def is_tested(self) -> np.ndarray:
        found = np.zeros(self.entries.size, bool)
        for name in self.entries.slices.keys() & self.coefficients:
            found[self.entries.slices[name]] = True
        return found & ~self.is_fixed


class Origin(NamedTuple):
    """What a result's model computed at the time, and on what."""

    form: Form
    stamp: Stamp
    rows: tuple[str, ...]  # the columns that have one value for each row


@dataclass(frozen=True, eq=False)
class Source:
    """Refers to a result's model and data. Pickling drops both, and keeps the options."""

    request: Request | None = None
    labels: Codings | None = None
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)
    model: Model | None = None
    origin: Origin | None = None
    kept: Kept | None = None
    chosen: np.ndarray | None = (
        None  # the member or members, if this is part of the batch in `kept`
    )

    @classmethod
    def of(cls, task: Task) -> Source:
        objective = task.objective
        origin = Origin(objective.signature.form, objective.stamp, objective.rows)
        return cls(task.request, task.labels, task.groups, task.model, origin, Kept(task))

    @property
    def has_data(self) -> bool:
        is_in_order = self.chosen is None or np.all(np.diff(self.chosen.ravel()) > 0)
        return self.kept is not None and bool(is_in_order)

    def fetch(self, to_run: bool = True) -> Task:
        """The task as it was. It raises if the data have changed since; or if the model has, and
        is to be run."""
        if self.kept is None or not self.has_data:
            raise ModelError("This result does not hold the data it came from. Pass data= too.")
        if self.chosen is None:
            return self.kept.task(to_run)
        if self.chosen.ndim == 0:
            return self.kept.member(int(self.chosen), to_run)
        return self.kept.task(to_run).subset(self.chosen)

    def member(self, index: int) -> Source:
        request = self.request and self.request._replace(batch=False, by=None)
        chosen = np.asarray(index if self.chosen is None else self.chosen[index])
        return replace(self, request=request, groups={}, chosen=chosen)

    def members(self, index: slice | np.ndarray, count: int) -> Source:
        groups = {name: keys[index] for name, keys in self.groups.items()}
        every = np.arange(count) if self.chosen is None else self.chosen
        return replace(self, groups=groups, chosen=every[index])

    def the_model(self, model: Model | None) -> Model:
        if (model := model or self.model) is None:
            raise ModelError("This result has lost its model, as a pickled one does. Pass model=.")
        return model

    def model_for(self, metadata: Metadata, model: Model | None) -> Model:
        model = self.the_model(model)
        check_model(model)
        if model.entries != metadata.entries or (metadata.restricted and not model.integral):
            names = {metadata.entries.locate(label)[0] for label in metadata.restricted}
            model = for_likelihood(model, list(names))  # as `ex.mle` took it
        if model.entries != metadata.entries:
            raise ModelError(
                f"This model's parameters ({listed(model.entries.labels)}) are not those of the "
                f"result ({listed(metadata.entries.labels)})."
            )
        if model is self.model and self.origin is not None:
            model.refresh()
            require_unchanged(model, self.origin.form, self.origin.stamp, "likelihood")
        return model

    def task(self, metadata: Metadata, values: Numbers, model: Model | None, data: Data) -> Task:
        """The result's task, started from `values`; rebuilt if `model` or `data` is given."""
        if data is None:
            own = self if model in (None, self.model) else replace(self, kept=None)
            return own.fetch().changed(values)
        request = self.request or Request(batch=values.ndim > 1)
        request = request._replace(target=metadata.target, init=None, fixed=None)
        task = make_task(self.model_for(metadata, model), data, request, self.labels)
        return task.changed(values, fixed=metadata.fixed)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"model": None, "origin": None, "kept": None}
