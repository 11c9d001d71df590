"""What a traced function does with columns of codes, and with columns that may be infinite."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn

from estimax.structure import primitives
from estimax.structure.program import Program, Step, has_custom_derivative, library_name, type_of

_KEEP_MAGNITUDE = primitives.ORDINARY - {"iota"}
_COPIES = primitives.REARRANGEMENTS | {"convert_element_type", "copy", "select_n", "gather"}


class CodeUse(NamedTuple):
    ranked: set[str]  # the columns whose order of codes changes the result
    alike: list[tuple[set[str], float]]  # those that need one coding, and how many codes fit
    places: dict[str, int]  # the length of the shortest axis that each column indexes as it stands


def code_use(
    program: Program,
    columns: Mapping[str, int],
    parameters: Collection[int],
    ordered: Collection[int],
) -> CodeUse:
    """`columns`, `parameters` and those of them that are `ordered` are inputs of the program."""
    sizes = {name: carried(program, i) for name, i in columns.items()}
    copies = {name: carried(program, i, _COPIES) for name, i in columns.items()}
    ranked = {name for name in columns if not sizes[name].isdisjoint(program.outputs)}
    reach = {i: program.downstream([i]) for i in parameters}
    axes: dict[tuple[object, object, float], set[str]] = defaultdict(set)
    places: dict[str, int] = {}
    for step in program.steps:
        if step.name == "gather":
            table, indices = step.inputs
            indexing = {name for name in columns if indices in sizes[name]}
            roots = frozenset(i for i in parameters if table in reach[i])
            ranked |= indexing if not roots.isdisjoint(ordered) else set()
            along = step.eqn.params["dimension_numbers"].start_index_map
            if len(indexing) == len(along) == 1:
                (name,), length = indexing, program.shapes[table][along[0]]
                axes[roots or table, along, length].add(name)
                if indices in copies[name]:
                    places[name] = min(length, places.get(name, length))
        elif step.name in ("eq", "ne"):
            sides = [{name for name in columns if i in copies[name]} for i in step.inputs]
            axes[step.outputs, None, np.inf] = sides[0] | sides[1] if all(sides) else set()
    alike = [(names, key[-1]) for key, names in axes.items() if len(names) > 1]
    return CodeUse(ranked, alike, places)


def limits(program: Program, columns: Mapping[str, int], parameters: Collection[int]) -> set[str]:
    """The columns in which infinity has a meaning: the function asks whether they are infinite, or
    they are one end of a difference such as `cdf(high) - cdf(low)`."""
    moving, found = program.downstream(parameters), set()
    reach = {name: program.downstream([i]) for name, i in columns.items()}
    makers = {i: step for step in program.steps for i in step.outputs}

    def origin(i: int) -> object:
        return (step := makers.get(i)) and (step.name, library_name(step.eqn))

    for step in program.steps:
        sides = [{name for name in columns if i in reach[name]} for i in step.inputs]
        if asks_if_infinite(step.eqn):
            found |= sides[0] if step.inputs[0] not in moving else set()
        elif step.name == "sub" and moving.issuperset(step.inputs) and all(sides):
            found |= (
                sides[0] ^ sides[1] if origin(step.inputs[0]) == origin(step.inputs[1]) else set()
            )
    return found


def asks_if_infinite(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "is_finite" or library_name(eqn) == "isinf"


def carried(program: Program, source: int, through: Collection[str] = _KEEP_MAGNITUDE) -> set[int]:
    """The values that have the magnitude of `source` in them: not by a test, nor as an index."""
    reached = {source}
    for step in program.steps:
        is_known = step.name in through or (
            through is _KEEP_MAGNITUDE and has_custom_derivative(step.eqn)
        )
        if is_known and not reached.isdisjoint(_magnitudes(step)):
            pairs = zip(step.outputs, step.eqn.outvars, strict=True)
            reached.update(i for i, var in pairs if type_of(var) != np.bool_)
    return reached


def _magnitudes(step: Step) -> tuple[int, ...]:
    if step.name in primitives.SCATTERS:
        return step.inputs[::2]
    if step.name in ("gather", "dynamic_slice"):
        return step.inputs[:1]
    return step.inputs[1:] if step.name == "select_n" else step.inputs
