"""Takes a traced total apart into its terms, and finds its degree as a polynomial.

These are with respect to the program's first input.
"""

import math
from collections.abc import Iterable, Sequence
from itertools import compress

import jax
import jax.numpy as jnp
from jax import Array

from estimax.structure import primitives
from estimax.structure.program import Program, Step, type_of

_SUMS = frozenset({"reduce_sum", "dot_general", "scatter-add"})
_ALWAYS_LINEAR = primitives.COPIES | frozenset(
    """add add_any sub neg copy convert_element_type select_n reduce_sum cumsum scatter
    scatter-add""".split()
)
_NEVER_TRUE = frozenset({"eq", "ne", "is_finite"})  # as NumPyro asks whether a number is real


def varying(program: Program, sources: Iterable[int] = (0,)) -> set[int]:
    """The values that move with the first input, or with other `sources`."""
    found = set(sources)
    for step in program.steps:
        if step.name not in _NEVER_TRUE and not found.isdisjoint(step.inputs):
            found.update(step.outputs)
    return found


def degree(program: Program) -> float:
    """Of the first output; infinite unless that is seen to be a polynomial."""
    degrees: dict[int, float] = {program.inputs[0]: 1}
    for step in program.steps:
        each = [degrees.get(i, 0) for i in step.inputs]
        found = math.inf
        if not any(each) or step.name in _NEVER_TRUE:
            found = 0
        elif step.name in ("mul", "dot_general"):
            found = sum(each)
        elif step.name in ("square", "integer_pow") and step.eqn.params.get("y", 2) > 0:
            found = each[0] * step.eqn.params.get("y", 2)
        elif _is_linear(step, list(map(bool, each))):
            found = max(each)
        degrees.update(dict.fromkeys(step.outputs, found))
    return degrees.get(program.outputs[0], 0)


def terms(program: Program, args: Sequence[Array]) -> Array:
    """A vector that adds up to the program's one output, but for a constant.

    Every sum that the output is linear in is undone, so that each term reads as little as it can.
    """
    moving, totals = varying(program), set[int]()
    for step in program.steps:
        is_linear = _is_linear(step, [i in moving for i in step.inputs])
        is_sum = step.name in _SUMS or not totals.isdisjoint(step.inputs)
        if is_linear and is_sum and not moving.isdisjoint(step.outputs):
            totals.update(step.outputs)
    wanted, tail = {program.outputs[0]}, list[Step]()
    for step in reversed(program.steps):
        if not wanted.isdisjoint(totals.intersection(step.outputs)):
            tail.insert(0, step)
            wanted.update(moving.intersection(step.inputs))
    values = program.values(args)

    def total(parts: dict[int, Array]) -> Array:
        known = values | parts
        for step in tail:
            known.update(zip(step.outputs, step.bind([known[i] for i in step.inputs]), strict=True))
        return known[program.outputs[0]]

    parts = {i: jnp.asarray(values[i]) for i in wanted - totals}
    weighted = (
        weight * jnp.where((weight == 0) & ~jnp.isfinite(parts[i]), 0, parts[i])
        for i, weight in jax.grad(total)(parts).items()
    )
    return jnp.concatenate([each.ravel() for each in weighted])


def summands(program: Program, sources: Iterable[int]) -> set[int]:
    """The values that the output is a linear function of, going as far back as that holds."""
    moving, wanted = varying(program, sources), {program.outputs[0]}
    for step in reversed(program.steps):
        is_linear = _is_linear(step, [i in moving for i in step.inputs])
        if is_linear and not wanted.isdisjoint(step.outputs):
            wanted = wanted.difference(step.outputs) | moving.intersection(step.inputs)
    return wanted


def sample_outline(program: Program, free: Iterable[int], data: Iterable[int]) -> tuple[int, bool]:
    """How many values a log-density scores, and whether it seems to have a dispersion.

    A dispersion shows by a summand that reads `free` parameters and no `data`, as -log(sigma) does.
    A square is taken for a constraint term instead.
    """
    moved, read = varying(program, free), varying(program, data)
    wanted = {program.outputs[0]}
    others = {s.outputs[0] for s in program.steps if s.name in ("square", "integer_pow", "mul")}
    for step in reversed(program.steps):
        if wanted.isdisjoint(step.outputs):
            continue
        moves = [i in moved or i in read for i in step.inputs]
        if step.name == "select_n":  # into both branches; but an intercept there is no dispersion
            moves[0], others = False, others.union(program.inputs)
        if _is_linear(step, moves):
            wanted = wanted.difference(step.outputs).union(compress(step.inputs, moves))
    sizes = [math.prod(program.shapes[i]) for i in wanted & moved & read]
    return max(sizes, default=1), bool(wanted & moved - read - others)


def with_plain_sums(step: Step, operands: list[Array]) -> list[Array] | None:
    """A rule that spells out `a @ b` for vectors, whose terms would otherwise have no value."""
    if step.name != "dot_general" or step.eqn.outvars[0].aval.shape:  # type: ignore[attr-defined]
        return None
    return [jnp.sum(operands[0] * operands[1])] if operands[0].ndim == 1 else None


def _is_linear(step: Step, moves: Sequence[bool]) -> bool:
    moving = [*compress(step.eqn.invars, moves), *step.eqn.outvars]
    if not all(jnp.issubdtype(type_of(each), jnp.floating) for each in moving):
        return False
    if step.name in ("mul", "dot_general"):
        return sum(moves) == 1
    if step.name in ("div", "triangular_solve"):
        return not moves[step.name == "div"]
    return step.name in _ALWAYS_LINEAR
