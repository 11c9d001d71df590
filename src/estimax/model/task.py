"""One data set or many, read and bound to a model: what every verb works on."""

import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from estimax.data import columns, pairing
from estimax.data.arrays import Picked, Ragged, cut, pick
from estimax.data.index import for_rows
from estimax.data.layout import Layout, with_labels
from estimax.data.pairing import Codings, codings_of
from estimax.environment import is_traced
from estimax.errors import DataError, ModelError, check_choice, unknown
from estimax.model.independence import require_droppable, require_terms
from estimax.model.labels import suited
from estimax.model.model import Model
from estimax.model.namespace import Values
from estimax.model.objective import (
    GIVEN,
    WEIGHTS,
    Inputs,
    Objective,
    Signature,
    Target,
    Weighting,
    loaded,
    objective_for,
)
from estimax.model.space import assign
from estimax.types import Data, Numbers

type Weights = npt.ArrayLike | str | None  # a value for each row, or the name of a column


class Request(NamedTuple):
    """The options that say what is to be estimated, rather than how."""

    target: Target = "likelihood"
    init: Values | None = None
    fixed: Values | None = None
    missing: str = "raise"
    frequency_weights: Weights = None
    sampling_weights: Weights = None
    batch: bool | str | Sequence[str] = False
    by: str | Sequence[str] | None = None
    reduce_bias: bool = False

    @property
    def weighting(self) -> Weighting:
        if self.frequency_weights is not None:
            return "frequency"
        return None if self.sampling_weights is None else "sampling"

    @property
    def weights(self) -> Data:
        return self.sampling_weights if self.frequency_weights is None else self.frequency_weights

    def check(self) -> None:
        check_choice("missing", self.missing, ("raise", "drop"))
        if self.frequency_weights is not None and self.sampling_weights is not None:
            raise ModelError("Give frequency_weights or sampling_weights, not both.")
        if self.by is not None and self.batch not in (False, True):
            raise ModelError("by= makes a batch of a long table already. Leave batch= out.")
        if (self.by is not None or self.missing == "drop") and is_traced():
            raise ModelError("by= and missing= change shapes, so use them outside jit and vmap.")


class Part(NamedTuple):
    """Members of a batch that share one compiled shape."""

    objective: Objective
    own: Inputs  # with a leading axis of members
    shared: Inputs
    members: np.ndarray  # their places in the batch

    def chunk(self, start: int, stop: int) -> Inputs:
        return {name: cut(values, start, stop) for name, values in self.own.items()}


@dataclass(frozen=True, eq=False)
class Task:
    request: Request
    parts: tuple[Part, ...]
    count: int | None  # of members; None for one data set
    labels: Codings = field(default_factory=dict)  # of the categorical columns
    groups: Mapping[str, np.ndarray] = field(default_factory=dict)  # each member's `by` values
    kept: np.ndarray | None = None  # the rows of `data` in use, if not each one once
    dropped: int = 0
    data: Data = None  # as it was given, for columns that the model does not read
    original: Data = None  # the user's own object, if `data` is a copy from the time of the call

    @property
    def objective(self) -> Objective:
        return self.parts[0].objective

    @property
    def model(self) -> Model:
        return self.objective.model

    @property
    def arrays(self) -> Inputs:
        """One data set's inputs as they were given, perhaps lazy."""
        return self.parts[0].shared

    def inputs(self) -> Inputs:
        return loaded(self.arrays)

    def table(self) -> dict[str, columns.Column]:
        """One data set's rows in use, with the columns that only another model would read."""
        found = {}
        for name, raw in ({} if self.data is None else columns.split(self.data)).items():
            if name != columns.ARRAY:
                with suppress(DataError):  # a column that is not numbers or labels, such as dates
                    found[name] = columns.read(name, raw)
        if self.kept is not None and found:
            rows = statistics.mode(column.values.shape[:1] for column in found.values())
            found |= {
                name: column._replace(values=pick(column.values, self.kept))
                for name, column in found.items()
                if column.values.shape[:1] == rows
            }
        return found | {
            name: columns.Column(self.arrays[name], self.labels.get(name))
            for name in self.objective.shapes
        }

    def changed(self, given: Numbers | None = None, **signature: object) -> Task:
        """The same data with other starting or fixed values, or another target."""
        parts = []
        for objective, own, shared, members in self.parts:
            if given is not None:
                own, shared = ({n: v for n, v in d.items() if n != GIVEN} for d in (own, shared))
                if given.ndim > 1:
                    own[GIVEN] = given[members]
                else:
                    shared[GIVEN] = given
            objective = objective.variant(**signature) if signature else objective
            parts.append(Part(objective, own, shared, members))
        return replace(self, parts=tuple(parts))

    def subset(self, members: np.ndarray) -> Task:
        """Some members of a batch, in increasing order, as a batch whose data are still unread."""
        if self.count is None:
            return self
        place, parts = np.full(self.count, -1), []
        place[members] = np.arange(len(members))
        for objective, own, shared, old in self.parts:
            if len(chosen := np.flatnonzero(place[old] >= 0)):
                some = {name: Picked(values, chosen) for name, values in own.items()}
                parts.append(Part(objective, some, shared, place[old[chosen]]))
        return replace(self, parts=tuple(parts), count=len(members))

    def compiled_for(self, index: int) -> tuple[Objective, Inputs]:
        """One member's objective and inputs, with any padding, so that its part's code serves."""
        objective, own, shared, members = next(p for p in self.parts if index in p.members)
        place = int(np.argmax(members == index))
        return objective, shared | {n: cut(a, place, place + 1)[0] for n, a in own.items()}

    def member(self, index: int) -> Task:
        """One member of a batch as a task of its own, without any padding."""
        for objective, own, shared, members in self.parts:
            for place in np.flatnonzero(members == index).tolist():
                arrays = dict(shared)
                for name, values in own.items():
                    if not isinstance(values, Ragged):
                        arrays[name] = cut(values, place, place + 1)[0]
                    elif values.values is not None:
                        arrays[name] = values.run(place)
                request = self.request._replace(batch=False, by=None)
                unpadded = bind(objective.model, objective.signature, arrays, request)
                return alone(unpadded, arrays, self, request)
        raise DataError(f"Member {index} of the batch has no data.")


def alone(objective: Objective, arrays: Inputs, like: Task, request: Request | None = None) -> Task:
    """A task for one data set that is already in the form that the model reads."""
    part = Part(objective, {}, arrays, np.zeros(1, int))
    return Task(request or like.request, (part,), None, like.labels)


def bind(model: Model, signature: Signature, arrays: Inputs, request: Request) -> Objective:
    """The objective of this `signature` for the shapes of `arrays`."""
    shapes = tuple(tuple(arrays[name].shape) for name, _ in signature.layout)
    for (name, _), shape in zip(signature.layout, shapes, strict=True):
        if 0 in shape:
            raise DataError(f"The data are empty: {columns.describe(name)} has no values.")
    signature = signature._replace(shapes=shapes, weights=request.weighting)
    objective = objective_for(model, signature._replace(plan=model.plan(signature.form, arrays)))
    if request.weighting:
        require_terms(objective, "Weighting")
        if tuple(arrays[WEIGHTS].shape) != (objective.n_terms,):
            found = f"have shape {tuple(arrays[WEIGHTS].shape)}"
            raise DataError(f"The weights {found}, but there are {objective.n_terms} observations.")
    return objective


def read_arrays(
    raws: dict[str, Data],
    layout: Layout,
    weights: Weights,
    labels: Codings | None = None,
    by_row: Iterable[str] | None = None,
) -> dict[str, columns.Column]:
    """The columns in use, with the weights as one more.

    A Series of weights pairs with the index of the columns `by_row`, which by default are all.
    """
    found = pairing.read_all(raws, dict(layout), labels)
    if isinstance(weights, str):
        if weights not in raws:
            raise unknown("column", weights, (name for name in raws if name != columns.ARRAY))
        found[WEIGHTS] = pairing.read_all(raws, {weights: float}, {})[weights]
    elif weights is not None:
        holders = (columns.holder(raws[name]) for name in (raws if by_row is None else by_row))
        own = {"weights": for_rows("the weights", weights, holders)}
        found[WEIGHTS] = pairing.read_all(own, {"weights": float}, {})["weights"]
    return found


def with_sound_labels(read: Callable[[Codings | None], Task], labels: Codings | None) -> Task:
    """`read(labels)`; and again, if other codes suit what the model does with them."""
    task = read(labels)
    shared = suited(task.model, task.objective.signature.form, task.labels)
    return task if shared == task.labels else read(shared)


def unshaped(
    model: Model, layout: Layout, labels: Codings, request: Request, count: int | None
) -> tuple[Signature, Numbers]:
    """A signature that still lacks its shapes, and the starting and fixed values."""
    kinds = vars(model.params) if request.target == "likelihood" else model.prior.kinds
    options = {"init": request.init, "fixed": request.fixed}
    given, fixed = assign(kinds, model.entries, options, count, labels.values())
    layout, codebook = with_labels(layout, labels)
    return Signature(request.target, layout, (), fixed.tobytes(), None, codebook=codebook), given


def complete_rows(arrays: Inputs, names: Sequence[str], axes: int = 1) -> np.ndarray:
    """Whether each position along the first `axes` axes has no gap in any of these arrays."""
    gaps = (np.isnan(np.asarray(arrays[name], float)) for name in names)
    return ~np.any([gap.any(axis=tuple(range(axes, gap.ndim))) for gap in gaps], axis=0)


def one_data_set(model: Model, data: Data, request: Request, labels: Codings | None = None) -> Task:
    raws = pairing.narrowed(columns.split(model.prepare(data)), labels)
    layout = model.layout(raws, lambda _: False)
    found = read_arrays(raws, layout, request.weights, labels)
    signature, given = unshaped(model, layout, codings_of(found), request, None)
    arrays = {name: column.values for name, column in found.items()} | {GIVEN: given}
    objective = bind(model, signature, arrays, request)

    kept, dropped = None, 0
    names = objective.rows + (WEIGHTS,) * (WEIGHTS in arrays)
    if request.missing == "drop" and not (complete := complete_rows(arrays, names)).all():
        if not complete.any():
            raise DataError("The data are empty once the rows with missing values are dropped.")
        require_droppable(objective)
        kept, dropped = np.flatnonzero(complete), int(np.sum(~complete))
        arrays |= {name: np.asarray(arrays[name])[kept] for name in names}
        objective = bind(model, signature, arrays, request)
    part = Part(objective, {}, arrays, np.zeros(1, int))
    return Task(request, (part,), None, codings_of(found), kept=kept, dropped=dropped, data=data)
