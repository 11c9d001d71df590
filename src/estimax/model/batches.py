"""Turns each way of giving many data sets into parts that share a compiled shape."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from estimax.data import columns, pairing
from estimax.data.arrays import Ragged
from estimax.data.layout import Layout
from estimax.data.pairing import Codings, codings_of
from estimax.environment import is_traced
from estimax.errors import DataError, ModelError, listed, unknown
from estimax.model.independence import require_droppable, separable_lengths
from estimax.model.model import Model, check_model
from estimax.model.namespace import Values
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective, Signature
from estimax.model.task import (
    Part,
    Request,
    Task,
    bind,
    complete_rows,
    one_data_set,
    read_arrays,
    unshaped,
    with_sound_labels,
)
from estimax.structure.rows import distinctive_length
from estimax.types import Data, Numbers

# Below this many rows of padding in all, another compiled length would not pay for itself.
_WORTH_COMPILING = 2e5


def make_task(model: Model, data: Data, request: Request, labels: Codings | None = None) -> Task:
    check_model(model)
    request.check()
    model.refresh()
    read: Callable[..., Task] = _listed if isinstance(data, list | tuple) else _stacked
    if request.by is not None:
        read = _grouped
    elif request.batch is False or request.batch is None:
        read = one_data_set
    return with_sound_labels(partial(read, model, data, request), labels)


@dataclass
class _Builder:
    model: Model
    signature: Signature
    request: Request
    given: Numbers
    dropped: int = 0

    def part(self, own: Inputs, shared: Inputs, members: np.ndarray, pad: bool = False) -> Part:
        if self.given.ndim > 1:
            own = own | {GIVEN: self.given[members]}
        else:
            shared = shared | {GIVEN: self.given}
        one = {name: jax.ShapeDtypeStruct(own[name].shape[1:], float) for name in own}
        request = self.request
        if pad and request.weighting is None:
            request = request._replace(frequency_weights=WEIGHTS)
        return Part(bind(self.model, self.signature, one | shared, request), own, shared, members)

    def ragged(
        self,
        long: Inputs,
        lengths: np.ndarray,
        members: np.ndarray,
        own: Inputs,
        shared: Inputs,
        rows: np.ndarray | None = None,
    ) -> list[Part]:
        """Parts for members whose rows follow each other in `long`, taken in the order `rows`."""
        long = {name: np.asarray(values) for name, values in long.items()}

        def example() -> Objective:
            """For a number of rows that no other array has, so that the rows are unmistakable."""
            others = {name: values.shape[1:] for name, values in own.items()}
            others |= {name: values.shape for name, values in shared.items()}
            count = distinctive_length({n for shape in others.values() for n in shape})
            shapes = others | {name: (count, *values.shape[1:]) for name, values in long.items()}
            arrays = {name: jax.ShapeDtypeStruct(shape, float) for name, shape in shapes.items()}
            return bind(self.model, self.signature, arrays, self.request)

        if self.request.missing == "drop" and not (keep := complete_rows(long, list(long))).all():
            require_droppable(example(), set(lengths.tolist()) - {0})
            rows = np.arange(len(keep)) if rows is None else rows
            owner = np.repeat(np.arange(len(lengths)), lengths)[keep[rows]]
            self.dropped += len(rows) - len(owner)
            rows, lengths = rows[keep[rows]], np.bincount(owner, minlength=len(lengths))

        starts, widths = np.cumsum(lengths) - lengths, lengths
        pads = np.zeros(len(lengths), bool)
        if len(found := np.unique(lengths[lengths > 0])) > 1:
            wider = _padded_widths(lengths)
            with suppress(DataError, ModelError):  # a model may be tied to certain lengths
                asked = [*found.tolist(), *np.unique(wider[lengths > 0]).tolist()]
                proven = list(separable_lengths(example(), asked))
                pads = np.isin(lengths, proven) & np.isin(wider, proven)
            widths = np.where(pads, wider, lengths)
        kinds, parts = 2 * widths + pads, []  # one integer for each pair (width, is padded)
        for kind in np.unique(kinds[lengths > 0]).tolist():
            (width, pad), chosen = divmod(kind, 2), np.flatnonzero((kinds == kind) & (lengths > 0))
            runs = (rows, starts[chosen], lengths[chosen], width)
            arrays = {WEIGHTS: Ragged(None, *runs)} if pad else {}
            arrays |= {n: Ragged(values, *runs, n == WEIGHTS) for n, values in long.items()}
            others = {name: np.asarray(values)[chosen] for name, values in own.items()}
            parts.append(self.part(arrays | others, shared, members[chosen], bool(pad)))
        return parts

    def task(
        self,
        parts: list[Part],
        count: int,
        labels: Codings,
        groups: Mapping[str, np.ndarray] | None = None,
    ) -> Task:
        if not parts:
            raise DataError("The data are empty: no member of the batch has a complete row.")
        return Task(self.request, tuple(parts), count, labels, groups or {}, dropped=self.dropped)


def _padded_widths(lengths: np.ndarray) -> np.ndarray:
    """Powers of two, so that a few compiled shapes serve every length."""
    widths = 2 ** np.ceil(np.log2(np.maximum(lengths, 8))).astype(int)
    distinct = np.unique(widths)
    for narrow, wide in zip(distinct, distinct[1:], strict=False):
        if np.sum(wide - lengths[widths == narrow]) < _WORTH_COMPILING:
            widths[widths == narrow] = wide
    return widths


def _builder(
    model: Model, layout: Layout, labels: Codings, request: Request, count: int
) -> _Builder:
    if count == 0:
        raise DataError("The data are empty: the batch has no members.")
    signature, given = unshaped(model, layout, labels, request, count)
    return _Builder(model, signature, request, given)


def _stacked(model: Model, data: Data, request: Request, labels: Codings | None) -> Task:
    raws = columns.split(model.prepare(data))
    named = (request.batch,) if isinstance(request.batch, str) else request.batch
    if named is not True and not isinstance(named, Iterable):
        raise ModelError("batch must be True, or the names of the columns that have a batch axis.")
    for name in () if named is True else named:
        if name not in raws:
            raise unknown("column", name, (each for each in raws if each != columns.ARRAY))

    def batched(name: str) -> bool:
        return named is True or name in named

    layout = model.layout(raws, batched)
    by_row = [name for name, _ in layout if not batched(name)]
    found = read_arrays(raws, layout, request.weights, labels, by_row)
    shared = {name: column.values for name, column in found.items()}
    own = {
        name: shared.pop(name)
        for name, values in list(shared.items())
        if (len(values.shape) > 1 if name == WEIGHTS else values.shape and batched(name))
    }
    counts = {values.shape[0] for values in own.values()}
    if len(counts) != 1:
        shapes = listed(
            f"{columns.describe(n)} has shape {c.values.shape}" for n, c in found.items()
        )
        raise DataError(
            f"The batched columns need one leading axis in common, but {shapes}. If some are "
            'shared by all members, name the others, as in batch=("y",).'
        )
    count = counts.pop()
    builder, members = _builder(model, layout, codings_of(found), request, count), np.arange(count)
    parts = [builder.part(own, shared, members)]
    if request.missing == "drop":
        objective = parts[0].objective
        n, names = objective.n_rows, objective.rows + (WEIGHTS,) * (WEIGHTS in found)
        long = {}
        for name in names:
            values = np.asarray(own.pop(name) if name in own else shared.pop(name)[None])
            values = np.broadcast_to(values, (count, *values.shape[1:]))
            long[name] = values.reshape(-1, *values.shape[2:])
        parts = builder.ragged(long, np.full(count, n), members, own, shared)
    return replace(builder.task(parts, count, codings_of(found)), data=data)


def _grouped(model: Model, data: Data, request: Request, labels: Codings | None) -> Task:
    prepared, keyed = model.prepare(data), columns.split(data)
    raws = keyed if prepared is data else columns.split(prepared)
    assert request.by is not None
    keys: dict[str, np.ndarray] = {}
    codes: Any = 0
    names = (request.by,) if isinstance(request.by, str) else request.by
    if strange := [name for name in names if name not in keyed]:
        raise unknown("column", strange[0], (each for each in keyed if each != columns.ARRAY))
    grouped = {name: columns.groups(name, keyed[name], request.missing == "drop") for name in names}
    labelled = np.all([places >= 0 for _, places in grouped.values()], axis=0)
    for name, (values, places) in grouped.items():
        places = places[labelled]
        if keys:
            joint, places = np.unique(codes * len(values) + places, return_inverse=True)
            keys = {key: found[joint // len(values)] for key, found in keys.items()}
            values = values[joint % len(values)]
        keys[name], codes = values, places

    layout = model.layout(raws, lambda _: False)
    found = read_arrays(raws, layout, request.weights, labels)
    long = {n: c.values for n, c in found.items() if c.values.shape[:1] == labelled.shape}
    shared = {name: column.values for name, column in found.items() if name not in long}
    if not long:
        raise DataError(f"No column that the model reads has the {len(labelled)} rows of by=.")
    if not labelled.all():
        long = {name: np.asarray(values)[labelled] for name, values in long.items()}
    lengths = np.bincount(codes)
    rows = None if np.all(codes[1:] >= codes[:-1]) else np.argsort(codes, kind="stable")
    request = request._replace(init=_by_key(request.init, keys), fixed=_by_key(request.fixed, keys))
    builder = _builder(model, layout, codings_of(found), request, len(lengths))
    builder.dropped = int(np.sum(~labelled))
    parts = builder.ragged(long, lengths, np.arange(len(lengths)), {}, shared, rows)
    return builder.task(parts, len(lengths), codings_of(found), keys)


def _by_key(values: Values | None, keys: Mapping[str, np.ndarray]) -> Values | None:
    """Values for each group, with any pandas Series put in the groups' order by its index."""
    if not isinstance(values, Mapping):
        return values
    order = list(zip(*keys.values(), strict=True)) if len(keys) > 1 else next(iter(keys.values()))

    def aligned(value: Data) -> Data:
        indexed = nw.dependencies.is_pandas_series(value) and value.index.isin(order).any()
        return value.reindex(order) if indexed else value

    return {name: aligned(values[name]) for name in values}


def _listed(
    model: Model, datasets: Sequence[Data], request: Request, labels: Codings | None
) -> Task:
    if request.batch is not True:
        raise ModelError("A list of data sets has no shared columns. Use batch=True.")
    if not datasets:
        raise DataError("The data are empty: the batch has no members.")
    datasets = list(map(model.prepare, datasets))
    if request.weights is None and not is_traced() and all(map(_is_plain_vector, datasets)):
        # Much the commonest case, and worth reading in one go.
        long = {columns.ARRAY: np.concatenate(datasets)}
        lengths = np.array(list(map(len, datasets)))
        layout = model.layout({columns.ARRAY: datasets[lengths.argmax()]}, lambda _: False)
        builder = _builder(model, layout, {}, request, len(lengths))
        members = np.arange(len(lengths))
        parts = builder.ragged(long, lengths, members, {}, {}) if lengths.any() else []
        return builder.task(parts, len(lengths), {})
    raws = list(map(columns.split, datasets))
    layout = _first_layout(model, raws)
    weights = request.weights
    if weights is None or isinstance(weights, str):
        weights = [weights] * len(raws)
    if len(weights) != len(raws):
        raise DataError(f"There are {len(raws)} data sets but {len(weights)} sets of weights.")
    found = [read_arrays(raw, layout, w, labels) for raw, w in zip(raws, weights, strict=True)]
    labels = pairing.pooled(map(codings_of, found))
    for i in range(len(found)):  # a code must mean the same in every member
        if codings_of(found[i]) != labels:
            found[i] = read_arrays(raws[i], layout, weights[i], labels)
    builder = _builder(model, layout, labels, request, len(found))
    arrays = [{name: column.values for name, column in each.items()} for each in found]

    if is_traced():
        if len({tuple(values.shape for values in each.values()) for each in arrays}) > 1:
            raise ModelError("Data sets of unequal length can only be fitted outside jit and vmap.")
        own: Inputs = {name: jax.numpy.stack([each[name] for each in arrays]) for name in arrays[0]}
        return builder.task([builder.part(own, {}, np.arange(len(found)))], len(found), labels)

    largest = max(arrays, key=lambda each: sum(values.size for values in each.values()))
    row_names = bind(model, builder.signature, largest, request).rows
    row_names += (WEIGHTS,) * (WEIGHTS in largest)
    alike = defaultdict(list)
    for index, each in enumerate(arrays):
        # A member whose columns differ in length is left out, and so reported as bad data.
        if len({each[name].shape[:1] for name in row_names}) <= 1:
            alike[tuple(each[name].shape[name in row_names :] for name in each)].append(index)
    parts = []
    for indices in alike.values():
        chosen, members = [arrays[index] for index in indices], np.array(indices)
        own = {n: np.stack([each[n] for each in chosen]) for n in largest if n not in row_names}
        if not row_names:
            parts.append(builder.part(own, {}, members))
            continue
        long = {name: np.concatenate([each[name] for each in chosen]) for name in row_names}
        lengths = np.array([len(each[row_names[0]]) for each in chosen])
        parts += builder.ragged(long, lengths, members, own, {}) if lengths.any() else []
    return builder.task(parts, len(found), labels)


def _is_plain_vector(data: Data) -> bool:
    return type(data) is np.ndarray and data.ndim == 1 and data.dtype.kind in "biuf"


def _first_layout(model: Model, raws: Sequence[Mapping[str, Data]]) -> Layout:
    """The layout by the first member that is not empty."""
    for raw in raws[:-1]:
        try:
            return model.layout(raw, lambda _: False)
        except DataError:
            continue
    return model.layout(raws[-1], lambda _: False)
