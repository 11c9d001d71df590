"""Finds the values that a traced function computes from whole columns: means, scales, knots.

A prediction must take those from the fitted rows. Tracing with two numbers of rows shows which
values have rows. A statistic is a value without them that is made from data with them.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from estimax.errors import ModelError
from estimax.structure import primitives
from estimax.structure.program import Program, Step, type_of
from estimax.structure.rows import distinctive_length, keeps_rows_apart

_SUMS = ("reduce_sum", "dot_general")


class Statistics(NamedTuple):
    program: Program  # for a distinctive number of rows
    held: frozenset[int]  # its values that must come from the fitted rows
    is_rowwise: bool  # whether, with those held, each row's result reads that row alone

    def suits(self, other: Program) -> bool:
        """Whether the program for another number of rows numbers its values alike."""
        return _same_steps(self.program, other) and all(
            self.program.shapes[i] == other.shapes[i] for i in self.held
        )


def statistics(trace: Callable[[int], Program], sizes: Collection[int]) -> Statistics | None:
    """`trace(rows)` is of a function of parameters, columns of rows, and other data, in that order.
    Its other axes are in `sizes`. The result is None if it has no statistics."""
    length = distinctive_length(sizes)
    try:
        program, other = trace(length), trace(distinctive_length({*sizes, length}))
    except Exception:  # the function is tied to one length, and may say so in any way
        return None
    if not _same_steps(program, other):
        return None
    flow = _Flow(program, other, program.arguments[0], program.arguments[1])
    inner = list(flow.within())
    if any(each.summaries(has_rows=False) for each in inner):
        raise ModelError(
            "The model computes a statistic of a whole column inside a loop or a branch, where it "
            "cannot be held at its value for the fitted data. Compute it from the data beforehand, "
            "as a column or a constant."
        )
    has_rows = not flow.with_rows.isdisjoint(program.outputs)
    # Totals by group that move with the parameters, as over a set of choices, belong to their rows.
    is_grouped = any(s.name in primitives.SCATTERS and flow.moves(s) for s in flow.roots)
    if has_rows and not is_grouped:
        if any(each.normalises(root) for each in (flow, *inner) for root in each.roots):
            raise ModelError(
                "The model divides by a total over all its rows, and it is not clear whether that "
                "should be over the fitted rows or the new ones. For the new ones, pass the model "
                "with params=fit.params. For the fitted ones, predict those rows."
            )
        rowless = set(range(len(program.inputs), len(program.shapes))) - flow.with_rows
        if flow.roots and keeps_rows_apart(program, length, rowless):
            return Statistics(program, frozenset(rowless), True)
    held = flow.summaries(has_rows)
    return Statistics(program, frozenset(held), False) if held else None


class _Flow:
    def __init__(
        self, program: Program, other: Program, parameters: Collection[int], data: Collection[int]
    ):
        self.program, self.other = program, other
        pairs = enumerate(zip(program.shapes, other.shapes, strict=True))
        self.with_rows = {i for i, (one, two) in pairs if one != two}
        self.moving, self.data = program.downstream(parameters), program.downstream(data)
        columns = self.with_rows & self.data
        self.roots = [  # the steps at which rows of data become a value without rows
            step
            for step in program.steps
            if not columns.isdisjoint(step.inputs) and not self.with_rows.issuperset(step.outputs)
        ]

    def moves(self, step: Step) -> bool:
        return not self.moving.isdisjoint(step.inputs)

    def summaries(self, has_rows: bool) -> set[int]:
        """Where rows depend on each other, as in a series, only statistics that ignore both the
        rows' order and the parameters are held. A first value, say, belongs to its own series."""
        program = self.program
        sorts = program.downstream(i for s in program.steps if s.name == "sort" for i in s.outputs)
        held, loose = set[int](), set[int]()
        for step in program.steps:
            if any(step is root for root in self.roots) and self._is_summary(step, sorts):
                # In a total, a sum that bypasses the rows is part of the likelihood of these rows.
                is_term = not has_rows and not self._rowless_from(step).isdisjoint(program.outputs)
                (loose if is_term else held).update(step.outputs)
            elif any(i in loose or (i in self.with_rows and i in self.data) for i in step.inputs):
                loose.update(step.outputs)
            elif not held.isdisjoint(step.inputs):
                held.update(step.outputs)
        return held - self.with_rows

    def normalises(self, root: Step) -> bool:
        """Whether it is a sum that turns what the parameters give each row into a share."""
        if root.name not in _SUMS or not self.moves(root):
            return False
        total = self._rowless_from(
            root, {"broadcast_in_dim", "reshape", "convert_element_type", "abs"}
        )
        users = (step for step in self.program.steps if step.name in ("div", "log"))
        return any(step.inputs[-1] in total for step in users)

    def within(self) -> Iterator[_Flow]:
        """The same for each loop, branch or custom function that is given rows, at any depth."""
        for step, twin in zip(self.program.steps, self.other.steps, strict=True):
            if self.with_rows.isdisjoint(step.inputs) or step.name in primitives.ORDINARY:
                continue
            bodies = list(zip(self.program.within(step), self.other.within(twin), strict=True))
            for body, other in bodies[step.name == "while" :]:  # but not a loop's test
                operands = dict(zip(body.inputs[::-1], step.inputs[::-1], strict=False))
                carried = body.inputs[-len(step.outputs) :] if step.name == "while" else ()
                moving = [i for i in operands if operands[i] in self.moving or i in carried]
                data = [i for i in operands if operands[i] in self.data]
                if _same_steps(body, other):
                    yield (inner := _Flow(body, other, moving, data))
                    yield from inner.within()

    def _is_summary(self, root: Step, sorts: set[int]) -> bool:
        is_test = type_of(root.eqn.outvars[0]) == np.bool_
        is_total = root.name in (*primitives.REDUCTIONS, *_SUMS) or root.inputs[0] in sorts
        return is_total and not (is_test or self.moves(root))

    def _rowless_from(self, root: Step, through: Collection[str] | None = None) -> set[int]:
        reached = set(root.outputs)
        for step in self.program.steps:
            if (through is None or step.name in through) and not reached.isdisjoint(step.inputs):
                reached.update(step.outputs if self.with_rows.isdisjoint(step.inputs) else ())
        return reached


def _same_steps(one: Program, other: Program) -> bool:
    def outline(program: Program) -> object:
        steps = [(step.name, step.inputs, step.outputs) for step in program.steps]
        return steps, program.outputs, len(program.shapes)

    return outline(one) == outline(other)
