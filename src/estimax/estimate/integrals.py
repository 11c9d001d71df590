"""One fit of a model with effects integrated out, from gradients alone.

Such a model's Hessian costs as much as several gradients, and takes longer to compile. A gradient
is cheap, since its search for the effects' peak starts from the one that the last step found.
"""

from collections.abc import Callable, Iterator
from functools import partial

import jax
import numpy as np
from jax import Array

from estimax.accelerate import faster
from estimax.environment import has_doubles, is_plain
from estimax.estimate import kernels
from estimax.model.integral import Peak
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.chunks import in_chunks
from estimax.parallel.kernels import kernel_for
from estimax.results.fit import Optimum
from estimax.solve import secant

_LEAST_TO_SHARE = 2000  # numbers in an evaluation, for it to be worth handing to another thread


def suits(task: Task) -> bool:
    return bool(task.model.integral) and task.count is None and has_doubles() and not is_plain()


def fit(task: Task) -> Optimum:
    objective, inputs = task.objective, jax.device_put(task.inputs())
    start = np.asarray(kernel_for(objective, kernels.usable_start, "once")(inputs))
    run = partial(kernel_for(objective, _climb, "search"), inputs)
    spread = _in_threads if objective.size > _LEAST_TO_SHARE else map
    plan = objective.signature.plan
    x, here, outcome = secant.maximise(run, start, plan.no_peak if plan else None, spread)
    conclude = kernel_for(objective, kernels.conclude, "once")
    return conclude(inputs, x, here, np.int32(outcome))


def _in_threads[T](function: Callable[[np.ndarray], T], points: np.ndarray) -> Iterator[T]:
    return in_chunks(lambda start, _: function(points[start]), len(points), 1)


def _climb(
    objective: Objective, inputs: Inputs, state: secant.State[Peak], budget: Array
) -> secant.State[Peak]:
    def evaluate(x: Array, near: Peak) -> tuple[Array, Array, Peak]:
        target = faster(lambda x: objective.from_near(lambda: objective(x, inputs), near))
        (value, peak), gradient = objective.repaired(jax.value_and_grad(target, has_aux=True))(x)
        return value, gradient, peak

    return secant.climb(evaluate, state, objective.space.ends.logarithmic, budget)
