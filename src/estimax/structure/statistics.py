"""Finds the values that a traced function computes from whole columns: means, scales, knots.

A prediction must take those from the fitted rows. Tracing with two numbers of rows shows which
values have rows. A statistic is a value without them that is made from data with them.
"""

from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from estimax.errors import ModelError
from estimax.structure import primitives
from estimax.structure.codes import carried
from estimax.structure.program import Program, Step, type_of
from estimax.structure.rows import distinctive_length, keeps_rows_apart

_TRIED = 200  # rows
_SUMS = ("reduce_sum", "dot_general")


class Statistics(NamedTuple):
    program: Program  # for a distinctive number of rows
    held: frozenset[int]  # its values that must come from the fitted rows
    is_rowwise: bool  # whether, with those held, each row's result reads that row alone
    is_grouped: bool  # whether rows share totals by group, which belong to those rows

    def suits(self, other: Program) -> bool:
        """Whether the program for another number of rows numbers its values alike."""
        return _same_steps(self.program, other) and all(
            self.program.shapes[i] == other.shapes[i] for i in self.held
        )


def statistics(
    trace: Callable[[int], Program], sizes: Collection[int], counts: bool
) -> Statistics | None:
    """`trace(rows)` is of a function of parameters, columns of rows, and other data, in that order.
    Its other axes are in `sizes`. The result is None if its steps depend on the number of rows.

    That number is itself a statistic if it `counts`.
    """
    length = distinctive_length(sizes)
    try:
        program, other = trace(length), trace(distinctive_length({*sizes, length}))
    except Exception:  # the function is tied to one length, and may say so in any way
        return None
    if not _same_steps(program, other):
        return None
    flow = _Flow(program, other, program.arguments[0], program.arguments[1])
    if flow.data.isdisjoint(program.outputs):  # as for a model without covariates
        return Statistics(program, frozenset(), True, False)
    inner = list(flow.within())
    if any(each.summaries(has_rows=False) for each in inner):
        raise ModelError(
            "The model computes a statistic of a whole column inside a loop, a branch or a "
            "function such as softmax, where it cannot be held at its "
            "value for the fitted data. Compute it beforehand, as a column or a constant."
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
        if keeps_rows_apart(program, length, rowless):
            is_needed = flow.roots or (counts and flow.reads_length())
            return Statistics(program, frozenset(rowless if is_needed else ()), True, False)
    return Statistics(program, frozenset(flow.summaries(has_rows)), False, is_grouped)


def depends_on_other_rows(evaluate: Callable[[np.ndarray], np.ndarray], count: int) -> bool:
    """Whether a column of `evaluate(rows)` ignores the order of the rows but not which there are.

    One that follows their order, as a lag does, has its meaning within any series. This is a trial,
    on some of `count` rows, for what a program does not show.
    """
    rows = np.linspace(0, count - 1, min(count, _TRIED)).astype(int)
    order = np.random.default_rng(0).permutation(len(rows))
    half, whole, shuffled = order[: -(-len(rows) // 2)], evaluate(rows), evaluate(rows[order])
    rounding = 1e-9 * np.max(np.abs(whole), axis=0, initial=0, where=np.isfinite(whole))

    def agree(found: np.ndarray, expected: np.ndarray) -> np.ndarray:
        return np.isclose(found, expected, 1e-6, rounding, equal_nan=True).all(axis=0)

    mirrored = shuffled + whole[order]  # constant, if a factorisation has only turned a sign
    is_unordered = agree(shuffled, whole[order]) | agree(mirrored, mirrored[:1])
    is_trend = agree(shuffled, whole)  # of the position alone
    return bool(np.any(is_unordered & ~is_trend & ~agree(evaluate(rows[half]), whole[half])))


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

    def reads_length(self) -> bool:
        """Whether a number in the program differs with the number of rows, other than an index."""
        one, other = self.program.constants, self.other.constants
        numbers = (
            i
            for i in one
            if isinstance(one[i], int | float | np.generic | np.ndarray) and i not in self.with_rows
        )
        changed = [
            i for i in numbers if not np.array_equal(one[i], other.get(i, 0), equal_nan=True)
        ]
        return any(not carried(self.program, i).isdisjoint(self.program.outputs) for i in changed)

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
