"""Gives like sums one loop. XLA would give each its own, and work out their common parts again."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from jax import lax

from estimax.program.steps import Step

SHARING: ContextVar[Callable[[Any], bool] | None] = ContextVar("sharing", default=None)
"""If set, sums share loops in any program all of whose operations pass this test."""

_LENGTHS = range(8, 2**17)  # a longer sum keeps more digits in XLA's own tree of partial sums


def is_allowed(steps: list[Step], replaced: Container[str]) -> bool:
    allowed = SHARING.get()
    return allowed is not None and all(allowed(s.eqn) for s in steps if s.name not in replaced)


def grouped(steps: list[Step]) -> list[list[Step]]:
    """The steps in order, each alone but for the sums that can share a loop."""
    depths: dict[int, int] = defaultdict(int)  # how many such sums lead to each value
    groups: dict[tuple[int, bool, Any], list[Step]] = defaultdict(list)
    for step in steps:
        depth, kind = max((depths[i] for i in step.inputs), default=0), _kind_of_sum(step)
        depths.update((i, depth + bool(kind)) for i in step.outputs)
        groups[depth, bool(kind), kind or step.outputs].append(step)
    return [groups[key] for key in sorted(groups, key=lambda key: key[:2])]


def sums(arrays: list[Any], axes: Sequence[int]) -> Sequence[Any]:
    """The sum of each array, in one loop."""
    zeros = [np.zeros((), array.dtype) for array in arrays]
    return lax.reduce(arrays, zeros, lambda a, b: list(map(lax.add, a, b, strict=True)), axes)


def _kind_of_sum(step: Step) -> Any:
    if step.name != "reduce_sum":
        return None
    summed, axes = step.eqn.invars[0].aval, step.eqn.params["axes"]
    length = math.prod(summed.shape[axis] for axis in axes)
    return (summed.shape, summed.dtype, axes) if length in _LENGTHS else None
