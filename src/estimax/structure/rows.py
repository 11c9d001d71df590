"""Proves, from a traced function alone, that each of its terms reads its own row of the data.

The function is traced with a number of rows that no other axis has, so an axis of that length is
the axis of rows. Every step must then treat the rows alike and keep them apart. Since Python code
can read the length, or branch on it, the proof holds for another length only if that gives the
same program. Nothing is evaluated, so it holds for all parameters and all data.
"""

import math
from collections.abc import Callable, Collection, Iterable
from enum import IntEnum
from itertools import count

import jax
import numpy as np
from jax.extend.core import jaxprs_in_params
from jax.typing import ArrayLike

from estimax.structure import primitives
from estimax.structure.program import CUSTOM_CALLS, Program, Shape, Step

_SIZES = {"shape", "new_sizes", "limit_indices", "slice_sizes", "length"}  # parameters of steps
_AXES = ("axis", "dimension", "dimensions", "axes")  # those that name the axes acted along
_CONTROL = {"scan", "while", "cond", "remat2", "custom_linear_solve", *CUSTOM_CALLS}


class Reads(IntEnum):
    """What a value may depend on. A step reads at least what its operands do."""

    OWN_ROW = 0  # if it has an axis of rows; otherwise no row at all
    TOTALS = 1  # sums or extremes over all rows, in which their order plays no part
    ANYTHING = 2


def distinctive_length(taken: Collection[int], least: int = 37) -> int:
    """A small prime, so that no product of other sizes equals it either."""
    return next(
        n
        for n in count(least)
        if n not in taken and all(n % k for k in range(2, math.isqrt(n) + 1))
    )


class RowProof:
    """`trace(rows)` gives the function's program for that many rows; other axes are in `sizes`.

    Random numbers count as a row's own if the function is `noisy`.
    """

    def __init__(self, trace: Callable[[int], Program], sizes: Collection[int], noisy: bool):
        self._trace, self._length = trace, distinctive_length(sizes)
        self._known: dict[tuple[int, bool], bool] = {}
        second = distinctive_length({*sizes, self._length})
        if (other := self._attempt(second)) and any(self._length in s for s in other.shapes):
            self._length = second  # the function makes an axis of the first length by itself
        self._program = program = other if self._length == second else self._attempt(self._length)
        self.reads, self.has_terms = Reads.ANYTHING, False
        if program is not None:
            self.reads = _Analysis(program, self._length, noisy).result()
            self.has_terms = program.shapes[program.outputs[0]][:1] == (self._length,)

    def is_exchangeable(self, lengths: Iterable[int]) -> bool:
        """Whether rows may be left out or repeated, with the function then run on what is left."""
        most = Reads.OWN_ROW if self.has_terms else Reads.TOTALS
        has_shape = self.has_terms or self.reads == Reads.TOTALS
        return (
            has_shape and self.reads <= most and all(self._holds(n, exactly=False) for n in lengths)
        )

    def separable(self, lengths: Iterable[int]) -> set[int]:
        """Those of the `lengths` at which each term is one and the same function of its row."""
        if self.reads != Reads.OWN_ROW or not self.has_terms:
            return set()
        return {n for n in lengths if self._holds(n, exactly=True)}

    def _holds(self, rows: int, exactly: bool) -> bool:
        """Each length is traced: a symbolic one would pass a test such as `n == 12` unseen."""
        if (rows, exactly) not in self._known:
            assert self._program is not None
            other, match = self._attempt(rows), _Match(self._length, rows, exactly)
            self._known[rows, exactly] = other is not None and match.programs(self._program, other)
        return self._known[rows, exactly]

    def _attempt(self, rows: int) -> Program | None:
        try:
            return self._trace(rows)
        except Exception:  # the function is tied to another length, and may say so in any way
            return None


def keeps_rows_apart(program: Program, length: int, held: Collection[int]) -> bool:
    """Whether it would if the `held` values were constants. Noise counts as a row's own."""
    return _Analysis(program, length, noisy=True).result(held) == Reads.OWN_ROW


class _Analysis:
    def __init__(self, program: Program, length: int, noisy: bool):
        self.program, self.length, self.noisy = program, length, noisy
        self.reads = dict.fromkeys(range(len(program.shapes)), Reads.OWN_ROW)
        self.makers = {i: step for step in program.steps for i in step.outputs}

    def result(self, held: Collection[int] = ()) -> Reads:
        for i, value in self.program.constants.items():
            if self._axis(i) is not None and _each_row(value, self._axis(i)) is None:
                self.reads[i] = Reads.ANYTHING
        for step in self.program.steps:
            self.reads.update(dict.fromkeys(set(step.written).difference(held), self._of(step)))
        return max((self.reads[i] for i in self.program.outputs), default=Reads.OWN_ROW)

    def _axis(self, i: int) -> int | None:
        shape = self.program.shapes[i]
        return shape.index(self.length) if self.length in shape else None

    def _of(self, step: Step) -> Reads:
        if step.name == "gather" and (others := self._picks_by_own_position(step)) is not None:
            return max(self.reads[i] for i in others) and Reads.ANYTHING
        before = max((self.reads[i] for i in step.inputs), default=Reads.OWN_ROW)
        shapes = [self.program.shapes[i] for i in (*step.inputs, *step.outputs)]
        if any(shape.count(self.length) > 1 for shape in shapes):
            return Reads.ANYTHING
        if step.name in _CONTROL and not self._bodies_keep_rows_apart(step):
            return Reads.ANYTHING
        if not any(self.length in shape for shape in shapes):
            counts_rows = step.name == "scan" and step.eqn.params["length"] == self.length
            return Reads.ANYTHING if counts_rows else before
        if before != Reads.OWN_ROW:
            return Reads.ANYTHING
        if all(self._axis(i) is not None for i in step.outputs) or step.name in _CONTROL:
            return Reads.OWN_ROW if self._keeps_rows_apart(step) else Reads.ANYTHING
        is_total = step.name in primitives.REDUCTIONS or step.name == "dot_general"
        return Reads.TOTALS if is_total else Reads.ANYTHING

    def _bodies_keep_rows_apart(self, step: Step) -> bool:
        bodies = (_Analysis(body, self.length, self.noisy) for body in self.program.within(step))
        return not step.eqn.effects and all(body.result() == Reads.OWN_ROW for body in bodies)

    def _keeps_rows_apart(self, step: Step) -> bool:
        """For a step whose results have an axis of rows."""
        name, params, shapes = step.name, step.eqn.params, self.program.shapes
        axes = [self._axis(i) for i in step.inputs]
        if name == "scan" and params["length"] == self.length:
            return self._is_map(step)
        if name in _CONTROL or name in primitives.ELEMENTWISE or name in primitives.FACTORISATIONS:
            return True
        if name == "iota":
            return params["dimension"] != self._axis(step.outputs[0])
        if name == "dot_general":
            return axes[0] not in params["dimension_numbers"][0][0]
        if name.startswith("random_"):
            return self.noisy
        if name == "gather":
            numbers = params["dimension_numbers"]
            is_whole = axes[0] is None or params["slice_sizes"][axes[0]] == self.length
            if is_whole or axes[0] in numbers.operand_batching_dims:
                return axes[0] not in numbers.start_index_map and axes[:2] != [None, None]
            return False
        if name in primitives.SCATTERS:
            numbers = params["dimension_numbers"]
            is_window = axes[1] is None and axes[2] in numbers.update_window_dims
            apart = is_window or axes[0] in numbers.operand_batching_dims
            return apart and axes[0] not in (None, *numbers.scatter_dims_to_operand_dims)
        if name in ("broadcast_in_dim", "transpose", "bitcast_convert_type"):
            return True
        if not axes or axes[0] is None:  # the rows would have been made from something else
            return False
        if name == "reshape":
            ends = (step.inputs[0], step.outputs[0])
            leading = {math.prod(shapes[i][: self._axis(i)]) for i in ends}
            return len(leading) == 1 and params["dimensions"] is None
        if name == "pad":
            return not any(params["padding_config"][axes[0]])
        if name == "dynamic_update_slice":
            return axes[1] == axes[0]
        along = [axis for key in _AXES for axis in np.ravel(params.get(key, ()))]
        is_known = name in primitives.REARRANGEMENTS or name in primitives.REDUCTIONS
        return is_known and (name == "stack" or axes[0] not in along)

    def _is_map(self, scan: Step) -> bool:
        """Whether a scan along the rows carries nothing, and hands its body one row at a time."""
        body = scan.eqn.params["jaxpr"]
        inner = [aval.shape for aval in (*body.in_avals, *body.out_avals)]
        outer = [self.program.shapes[i] for i in scan.outputs]
        stacked = all(shape[:1] == (self.length,) for shape in outer)
        return stacked and not any(self.length in shape for shape in inner)

    def _picks_by_own_position(self, gather: Step) -> list[int] | None:
        """For `table[arange(len(table)), k]`, the values other than the range; else None."""
        table, indices = gather.inputs
        axis, maker = self._axis(table), self.makers.get(indices)
        indexed = gather.eqn.params["dimension_numbers"].start_index_map
        if axis not in indexed or maker is None or maker.name != "concatenate":
            return None
        if any(self.program.shapes[i] != (self.length, 1) for i in maker.inputs):
            return None
        columns = list(maker.inputs)
        is_own = self._is_position(columns.pop(indexed.index(axis)))
        return [table, *columns] if is_own and gather.eqn.params["slice_sizes"][axis] == 1 else None

    def _is_never(self, i: int) -> bool:
        """Whether a condition is false throughout, as `arange(rows) < 0` is."""
        constants, test = self.program.constants, self.makers.get(i)
        if test is None:
            return i in constants and _equal(_each_row(constants[i], 0), np.zeros(1, bool))
        is_sign = test.name == "lt" and _equal(constants.get(test.inputs[1], 1), 0)
        return is_sign and self._is_position(test.inputs[0])

    def _is_position(self, i: int) -> bool:
        """Whether a value is `arange(rows)`, as indexing passes that on."""
        if math.prod(self.program.shapes[i]) != self.length:
            return False
        if i in self.program.constants:
            return _is_range(self.program.constants[i])
        if (step := self.makers.get(i)) is None:
            return False
        if step.name == "select_n":  # which wraps negative indices, and so leaves these alone
            return self._is_never(step.inputs[0]) and self._is_position(step.inputs[1])
        is_copy = step.name in ("convert_element_type", "broadcast_in_dim", "reshape")
        return step.name == "iota" or (is_copy and self._is_position(step.inputs[0]))


class _Match:
    """Whether two programs are the same but for the number of rows.

    Unless `exactly`, their constants may differ, as when a function divides by the length.
    """

    def __init__(self, length: int, other: int, exactly: bool):
        self.length, self.other, self.exactly = length, other, exactly

    def programs(self, a: Program, b: Program) -> bool:
        if a.outputs != b.outputs or len(a.steps) != len(b.steps) or len(a.shapes) != len(b.shapes):
            return False
        # Indexing adds the length to a range of positions, for negative ones that it does not hold.
        ranges = {
            step.outputs[0]
            for step in a.steps
            if step.name == "iota" and a.shapes[step.outputs[0]] == (self.length,)
        }
        ranges |= {
            i
            for i, value in a.constants.items()
            if a.shapes[i] == (self.length,) and _is_range(value)
        }
        steps = (step for step in a.steps if not (step.name == "add" and step.inputs[0] in ranges))
        used = {i for step in steps for i in step.inputs}.union(a.outputs, ranges)
        return all(self._steps(a, b, *pair) for pair in zip(a.steps, b.steps, strict=True)) and all(
            self._sizes(a.shapes[i], b.shapes[i]) and self._constants(a, b, i) for i in used
        )

    def _steps(self, a: Program, b: Program, one: Step, other: Step) -> bool:
        if (one.name, one.inputs, one.outputs) != (other.name, other.inputs, other.outputs):
            return False
        for key, value in one.eqn.params.items():
            theirs = other.eqn.params[key]
            # Each trace makes its own functions, and an exponent is a constant like any other.
            may_differ = not self.exactly and (callable(value) or one.name == "integer_pow")
            is_body = any(True for _ in jaxprs_in_params({key: value}))
            if key in _SIZES:
                if not self._sizes(value, theirs):
                    return False
            elif not (is_body or may_differ or value == theirs or value != value):  # a fill of NaN
                return False
        return all(map(self.programs, a.within(one), b.within(other), strict=True))

    def _sizes(self, one: Shape | int, other: Shape | int) -> bool:
        if isinstance(one, tuple):
            return (
                isinstance(other, tuple)
                and len(one) == len(other)
                and all(map(self._sizes, one, other, strict=True))
            )
        return other == (self.other if one == self.length else one)

    def _constants(self, a: Program, b: Program, i: int) -> bool:
        if i not in a.constants or i not in b.constants:
            return i not in a.constants and i not in b.constants
        one, other = a.constants[i], b.constants[i]
        if self.length not in a.shapes[i]:
            return not self.exactly or one is other or _equal(one, other)
        if _is_range(one) and _is_range(other):
            return True
        mine, theirs = (_each_row(each, a.shapes[i].index(self.length)) for each in (one, other))
        return theirs is not None and (not self.exactly or _equal(mine, theirs))


def _numbers(constant: ArrayLike | None) -> np.ndarray | None:
    """None for a reference, or for a value that the caller is tracing."""
    if constant is None or isinstance(constant, jax.core.Tracer | jax.Ref):
        return None
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(constant) if is_key else constant)


def _equal(one: ArrayLike | None, other: ArrayLike | None) -> bool:
    a, b = _numbers(one), _numbers(other)
    return a is not None and b is not None and np.array_equal(a, b, equal_nan=True)


def _is_range(constant: ArrayLike) -> bool:
    values = _numbers(constant)
    return (
        values is not None
        and values.size > 0
        and np.array_equal(values.ravel(), np.arange(values.size))
    )


def _each_row(constant: ArrayLike, axis: int | None) -> np.ndarray | None:
    """The row that a constant repeats, such as that of `np.ones(len(y))`; None if they differ."""
    if (values := _numbers(constant)) is None:
        return None
    first = values.take([0], axis)
    return first if np.all(values == first) else None
