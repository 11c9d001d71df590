"""Newton's method for the members of a batch, a chunk of them in each compiled call."""

from dataclasses import dataclass

import jax
import numpy as np
from jax import Array

from estimax.estimate import kernels
from estimax.model.objective import Inputs, Objective, loaded
from estimax.model.task import Part, Task
from estimax.parallel.chunks import chunk_size
from estimax.parallel.kernels import kernel_for
from estimax.parallel.lanes import run_in_lanes
from estimax.parallel.members import collect
from estimax.placement import on_cpu
from estimax.results.fit import Optimum
from estimax.solve import newton
from estimax.solve.derivatives import Quadratic

_LANES, _CHUNK = 2**15, 2**22  # numbers: the lanes together should fit in cache
_MOST_LANES, _MOST_MEMBERS = 128, 4096
_TURNS_ON_A_CARD = 4  # members for each lane
_LOOP_LANES = 64  # numbers: XLA runs a loop's body several times faster if no array has more


def sizes(objective: Objective) -> tuple[int, int]:
    """How many lanes, and how many members in a chunk, on a core."""
    count = objective.space.size
    work = (objective.size + count**2) * (1 if objective.space.scalar else max(count // 4, 1))
    lanes = chunk_size(work, _LANES, _MOST_LANES)
    if objective.looped:  # forward mode has a number for each pair of parameters
        lanes = min(lanes, chunk_size(count * (count + 1) // 2, _LOOP_LANES, _MOST_LANES))
    lanes = 2 ** (lanes.bit_length() - 1)
    return lanes, max(chunk_size(work, _CHUNK, _MOST_MEMBERS), lanes)


def fit(task: Task, float32: bool) -> Optimum:
    def run(part: Part, size: int, start: int, stop: int) -> Optimum:
        own, kernel = (
            loaded(part.chunk(start, stop), size),
            kernel_for(part.objective, _InLanes(float32)),
        )
        return kernel(own, loaded(part.shared), np.int32(stop - start))

    return collect(task, run, lambda objective: sizes(objective)[1], " fits")


@dataclass(frozen=True)
class _InLanes:
    float32: bool

    def __call__(self, objective: Objective, own: Inputs, shared: Inputs, count: Array) -> Optimum:
        def advance(state: newton.State, own: Inputs) -> newton.State:
            found = kernels.evaluator(objective, own | shared, self.float32)(state.trial)
            return newton.step(state, found, objective.space.ends, newton.QUICK_STEPS)

        def result(state: newton.State) -> tuple[Array, Quadratic, Array]:
            return state.x, state.here, state.outcome

        x = jax.vmap(lambda own: kernels.usable_start(objective, own | shared, self.float32))(own)
        lanes = sizes(objective)[0] if on_cpu() else max(len(x) // _TURNS_ON_A_CARD, 1)
        ends = run_in_lanes(newton.start, advance, newton.is_climbing, result, x, own, count, lanes)
        return jax.vmap(lambda own, end: kernels.conclude(objective, own | shared, *end))(own, ends)
