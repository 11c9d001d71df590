"""One step of EM for any family, on the parameters as a flat vector on the declared scale."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.accelerate import faster
from estimax.data.arrays import floats
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.kernels import kernel_for
from estimax.solve import newton
from estimax.solve.derivatives import expand
from estimax.types import Numbers

THINNEST = 1e-10  # a component this narrow, beside its own size or place, has collapsed


class Step(NamedTuple):
    value: float  # the log-likelihood before the step
    after: np.ndarray
    collapsed: bool

    @property
    def usable(self) -> bool:
        return not self.collapsed and bool(np.isfinite(self.value + self.after.sum()))


def log_parts(objective: Objective, p: Namespace, inputs: Inputs) -> Array:
    """The joint log-density of each observation and each component, in that order."""
    with objective.viewing(inputs) as view:
        parts = objective.model.log_density(p, view).log_parts(objective.model.response(view))
    return jnp.stack(jnp.broadcast_arrays(*parts), axis=-1)


class Numerical:
    def __init__(self, task: Task) -> None:
        self.objective, self.inputs = task.objective, jax.device_put(task.inputs())

    def begin(self, shares: np.ndarray) -> np.ndarray:
        """The parameters that best suit these responsibilities."""
        return np.asarray(self._run(self.inputs[GIVEN], shares, True)[1])

    def step(self, estimate: np.ndarray) -> Step:
        k = self.objective.model.params["weights"].shape[-1]
        unused = np.zeros((self.objective.n_rows, k))
        value, after, collapsed = self._run(estimate, unused, False)
        return Step(float(value), np.asarray(after), bool(collapsed))

    def _run(
        self, estimate: Numbers, shares: np.ndarray, first: bool
    ) -> tuple[Array, Array, Array]:
        kernel = kernel_for(self.objective, _numerical_step)
        return kernel(self.inputs, np.asarray(estimate), floats(shares), np.asarray(first))


def _numerical_step(
    objective: Objective, inputs: Inputs, estimate: Array, shares: Array, first: Array
) -> tuple[Array, Array, Array]:
    space, counts, raw = objective.space, objective.weights(inputs), partial(log_parts, objective)

    def parts(x: Array) -> Array:
        return objective.with_derivatives(raw)(space.constrain(x, estimate), objective.data(inputs))

    x = objective.start(inputs, estimate)
    logs = parts(x)
    terms = jax.nn.logsumexp(logs, axis=1)
    shares = jnp.where(first, shares * (logs > -np.inf), jnp.exp(logs - terms[:, None]))
    shares = jnp.where(counts[:, None] > 0, shares * counts[:, None], 0)

    def expected(x: Array) -> Array:
        return jnp.sum(shares * jnp.where(shares > 0, parts(x), 0))

    # Any rise in the expected log-likelihood is a rise in the observed one, so a few steps do.
    # `faster` needs no check here, since the fit that finishes EM is checked.
    evaluate = partial(expand, faster(expected))
    state = newton.climb(evaluate, newton.start(x), space.ends, jnp.where(first, 30, 4))
    rose = state.here.value >= jnp.sum(shares * jnp.where(shares > 0, logs, 0))
    after = space.declared(jnp.where(rose, state.x, x), estimate)

    collapsed = ~jnp.isfinite(state.here.value)
    if not objective.evaluate(space.constrain(x, estimate), inputs).is_discrete:
        y = inputs[objective.model.outcome or ""].reshape(objective.n_rows, -1, 1)
        weights = (shares / jnp.sum(shares, axis=0, keepdims=True))[:, None]
        centre = jnp.sum(weights * y, axis=0, keepdims=True)
        spread = jnp.sum(weights * (y - centre) ** 2, axis=0)
        collapsed |= jnp.any(spread <= (THINNEST * centre[0]) ** 2) & ~first
    return jnp.sum(jnp.where(counts > 0, counts * terms, 0)), after, collapsed
