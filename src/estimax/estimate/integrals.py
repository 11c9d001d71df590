"""One fit of a model with effects integrated out, from gradients alone.

Such a model's Hessian costs as much as several gradients, and takes longer to compile. A gradient
is cheap, since its search for the effects' peak starts from the one that the last step found.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.accelerate import faster
from estimax.environment import has_doubles, is_plain
from estimax.estimate import kernels
from estimax.model.integral import Peak
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.chunks import in_chunks, progress_bar
from estimax.parallel.kernels import kernel_for
from estimax.results.fit import Optimum
from estimax.solve import secant

_LEAST_TO_SHARE = 2000  # numbers in an evaluation, for it to be worth handing to another thread


def suits(task: Task) -> bool:
    return bool(task.model.integral) and task.count is None and has_doubles() and not is_plain()


def fit(task: Task) -> Optimum:
    objective, inputs = task.objective, jax.device_put(task.inputs())
    start = np.asarray(kernel_for(objective, kernels.usable_start, "once")(inputs))
    with progress_bar(None, " gradients") as bar:
        evaluate = _Gradients(objective, inputs, bar.update)
        x, here, outcome = secant.maximise(evaluate, start, objective.space.ends.logarithmic)
    conclude = kernel_for(objective, kernels.conclude, "once")
    return conclude(inputs, x, here, np.int32(outcome))


class _Gradients:
    """A `secant.Evaluate` that remembers the peak at the highest trial so far."""

    def __init__(self, objective: Objective, inputs: Inputs, count: Callable[[int], object]):
        self._kernel, self._inputs, self._count = (
            kernel_for(objective, _slope, "search"),
            inputs,
            count,
        )
        self._is_heavy = objective.size > _LEAST_TO_SHARE
        plan = objective.signature.plan
        self._highest, self._near = -np.inf, plan.no_peak if plan else None

    def __call__(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        def run(start: int, stop: int) -> list[np.ndarray]:
            return [np.asarray(self._at(x)[0]) for x in points[start:stop]]

        if len(points) == 1:
            slope, peak = self._at(points[0])
            if (found := np.asarray(slope)[None])[0, 0] > self._highest:
                self._highest, self._near = found[0, 0], peak
        else:
            size = 1 if self._is_heavy else len(points)
            found = np.vstack(list(in_chunks(run, len(points), size)))
        self._count(len(points))
        return found[:, 0], found[:, 1:]

    def _at(self, x: np.ndarray) -> tuple[Array, Peak]:
        return self._kernel(self._inputs, x, self._near)


def _slope(objective: Objective, inputs: Inputs, x: Array, near: Peak) -> tuple[Array, Peak]:
    """The value and the gradient end to end, and the peak."""
    target = faster(lambda x: objective.from_near(lambda: objective(x, inputs), near))
    (value, peak), gradient = objective.repaired(jax.value_and_grad(target, has_aux=True))(x)
    return jnp.append(value, gradient), peak
