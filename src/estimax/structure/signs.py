"""Which values of a traced function can never be negative."""

from collections.abc import Iterable

import numpy as np

from estimax.structure import primitives
from estimax.structure.program import Program

_ALWAYS = frozenset("exp exp2 logistic square sqrt rsqrt abs".split())
_IF_ALL_ARE = frozenset("add mul div integer_pow reduce_sum convert_element_type copy".split())
_IF_FIRST_IS = (
    primitives.REARRANGEMENTS - {"concatenate", "stack", "pad", "dynamic_update_slice"}
) | {"gather", "pow"}


def nonnegative(program: Program, inputs: Iterable[int]) -> set[int]:
    """Given those of its `inputs` that cannot."""
    plain = int | float | np.ndarray | np.generic
    found = {
        *inputs,
        *(
            i
            for i, c in program.constants.items()
            if isinstance(c, plain) and np.all(np.asarray(c) >= 0)
        ),
    }
    for step in program.steps:
        operands = step.inputs[:1] if step.name in _IF_FIRST_IS else step.inputs
        is_kept = step.name in _IF_ALL_ARE | _IF_FIRST_IS and found.issuperset(operands)
        if is_kept or step.name in _ALWAYS:
            found.update(step.outputs)
    return found
