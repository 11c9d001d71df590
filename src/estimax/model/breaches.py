"""Names the rules on distributions' arguments that a point is about to break."""

import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from estimax.model.objective import Inputs, Objective, loaded
from estimax.model.validity import checking
from estimax.types import Numbers

_HAIR = 1e-6  # a step on the unconstrained scale, far longer than a solver's last one


def breaches(objective: Objective, inputs: Inputs, x: Numbers) -> set[str]:
    """Such as "the rate of a Poisson must be at least 0", if that fails within a hair of `x`."""
    return objective.cached(_Probe, lambda: _Probe(objective))(loaded(inputs), x)


class _Probe:
    def __init__(self, objective: Objective):
        self._found: set[str] = set()
        self._lock = threading.Lock()

        def density(inputs: Inputs, x: jax.Array) -> jax.Array:
            p = objective.at(x, inputs)
            return jnp.sum(objective.outline(p, objective.data(inputs))) + objective.penalty(x, p)

        def visit(inputs: Inputs, x: jax.Array) -> jax.Array:
            # Of two opposite steps in a general direction, one crosses any edge that is this near.
            step = _HAIR * np.cos(1 + 2.4 * np.arange(len(x))) * (0.1 + jnp.abs(x))
            with checking(self._report):
                return jax.lax.map(partial(density, inputs), jnp.stack([x - step, x + step]))

        self._kernel = jax.jit(visit)

    def __call__(self, inputs: Inputs, x: Numbers) -> set[str]:
        with self._lock:
            self._found = set()
            jax.block_until_ready(self._kernel(inputs, x))
            jax.effects_barrier()
            return self._found

    def _report(self, rule: str) -> None:
        self._found.add(rule)
