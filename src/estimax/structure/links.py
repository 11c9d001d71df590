"""Which entries of a program's first input each entry of its output depends on.

Each step links the entries of an operand to those of a result. The links are arrays, worked out
from the step's own indices, so they follow the data and can be traced. A step that is not known
links everything to everything.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy import sparse

from estimax.structure import primitives
from estimax.structure.program import Program, Shape, Step
from estimax.structure.terms import varying

_ALONG_AN_AXIS = frozenset("sort cumsum cumprod cummax cummin cumlogsumexp".split())

_TABLES = {
    "gather": 1,
    "dynamic_slice": 1,
    "dynamic_update_slice": 2,
}  # operands before the indices


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Link:
    """An entry of the `target` value reads those of the `source` that have the same key.

    Keys run from 0 to `count`, which itself matches nothing. None stands for each entry's position.
    """

    source_keys: Array | None
    target_keys: Array | None
    source: int = field(metadata={"static": True})
    target: int = field(metadata={"static": True})
    count: int = field(metadata={"static": True})


def links(program: Program, args: Sequence[Array]) -> list[Link]:
    """In order, from the first input, which is value 0, to the output."""
    moving, values, found = varying(program), program.values(args), []
    for step in program.upstream(program.outputs):
        operands = [values[i] for i in step.inputs]
        for place, source in enumerate(step.inputs):
            for which, target in enumerate(step.outputs):
                if source in moving and target in moving:
                    *keys, count = _keys(step, operands, place, which, program.shapes[target])
                    flat = (each if each is None else jnp.ravel(each) for each in keys)
                    found.append(Link(next(flat), next(flat), source, target, count))
    return found


def reads(chain: Sequence[Link], first: sparse.csr_array, most: int) -> sparse.csr_array | None:
    """For each entry of the output, the union of the input's rows in `first` that it reads.

    It is None if that of some value would have over `most` entries.
    """
    known = {0: first}
    for link in chain:
        rows = known[link.source]
        if (keys := link.source_keys) is not None:
            merge = np.ones(len(keys), bool), (keys, np.arange(len(keys)))
            rows = (sparse.csr_array(merge, (link.count + 1, len(keys))) @ rows)[:-1]
        if (keys := link.target_keys) is not None:
            rows = sparse.vstack(
                [rows, sparse.csr_array((1, first.shape[1]), dtype=bool)], format="csr"
            )
            if np.diff(rows.indptr)[keys].sum() > most:
                return None
            rows = rows[np.asarray(keys)]
        known[link.target] = known[link.target] + rows if link.target in known else rows
    return known[chain[-1].target]


def greatest(chain: Sequence[Link], marks: Array) -> Array:
    """For each entry of the output, the greatest of the input's `marks` that it reads, or 0."""
    known = {0: marks}
    for link in chain:
        found = known[link.source]
        if link.source_keys is not None:
            found = jnp.zeros(link.count, marks.dtype).at[link.source_keys].max(found, mode="drop")
        if link.target_keys is not None:
            found = found.at[link.target_keys].get(mode="fill", fill_value=0)
        known[link.target] = jnp.maximum(known.get(link.target, found), found)
    return known[chain[-1].target]


def _keys(
    step: Step, operands: list[Array], place: int, which: int, result: Shape
) -> tuple[Array | None, Array | None, int]:
    """For one operand and one result of the step."""
    name, params, shape = step.name, step.eqn.params, jnp.shape(operands[place])
    size, axes = math.prod(shape), set(range(len(shape)))
    if name in primitives.ELEMENTWISE or (name in primitives.SCATTERS and place == 0):
        return None, None if shape == result else _numbered(result, shape), size
    if name in primitives.COPIES and place < _TABLES.get(name, len(operands)):
        return None, _moved(step, operands, place)[which], size
    if name in primitives.SCATTERS and place == 2:
        return _destinations(step, operands), None, math.prod(result)

    kept: Sequence[int] = ()  # axes of the operand whose entries stay apart
    placed: Sequence[int] = ()  # and where those are in the result
    if name in primitives.REDUCTIONS:
        kept, placed = sorted(axes - set(params["axes"])), range(len(result))
    elif name in _ALONG_AN_AXIS:
        kept = placed = sorted(axes - {params.get("axis", params.get("dimension"))})
    elif name == "triangular_solve":
        apart = [len(shape) - 2 + params["left_side"]] * place  # the columns of the right side
        kept = placed = [*range(len(shape) - 2), *apart]
    elif name == "dot_general":
        summed, batch = (each[place] for each in params["dimension_numbers"])
        free = sorted(axes - {*summed, *batch})
        first = len(result) - len(free) if place else len(batch)
        kept, placed = [*batch, *free], [*range(len(batch)), *range(first, first + len(free))]
    return _by_axes(shape, kept), _by_axes(result, placed), math.prod(shape[a] for a in kept)


def _numbered(shape: Shape, like: Shape) -> Array:
    return jnp.broadcast_to(jnp.arange(math.prod(like), dtype=np.int32).reshape(like), shape)


def _by_axes(shape: Shape, axes: Sequence[int]) -> Array:
    """Numbers that tell entries apart by their places along these axes alone."""
    keys = jnp.zeros(shape, np.int32)
    for axis in axes:
        keys = keys * shape[axis] + lax.broadcasted_iota(np.int32, shape, axis)
    return keys


def _moved(step: Step, operands: list[Array], place: int) -> list[Array]:
    """Where in one operand each entry of each result came from: the step is run on positions."""
    shape = jnp.shape(operands[place])
    nowhere = math.prod(shape)
    tables = _TABLES.get(step.name)
    positions = [jnp.full(jnp.shape(each), nowhere, np.int32) for each in operands[:tables]]
    positions[place] = _numbered(shape, shape)
    changes = {"fill_value": nowhere} if step.name == "gather" else {}
    return step.bind([*positions, *operands[len(positions) :]], **changes)


def _destinations(scatter: Step, operands: list[Array]) -> Array:
    """Of each update. Scattering is the transpose of gathering, so this gathers the positions."""
    (table, indices, updates), params = operands, scatter.eqn.params

    def spread(updates: Array) -> Array:
        zeros = jnp.zeros(table.shape)
        return lax.scatter_add(
            zeros, indices, updates, params["dimension_numbers"], mode=params["mode"]
        )

    from_one = (1 + _numbered(table.shape, table.shape)).astype(float)
    (found,) = jax.linear_transpose(spread, jnp.zeros(updates.shape))(from_one)
    return jnp.where(found > 0, found - 1, table.size).astype(np.int32)
