"""Runs a function in single precision, whatever types its author wrote into it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import is_plain
from estimax.structure.primitives import ORDINARY
from estimax.structure.program import Program, Step, type_of


def in_float32[T](function: Callable[[Array], T]) -> Callable[[Array], T]:
    """`function` from float32 to float32. On the plain path only its ends are rounded.

    The result is not to be differentiated.
    """

    def run(x: Array) -> T:
        x = x.astype(float)
        found = function(x) if is_plain() else Program(function, x).run(x, _narrowed_step)
        return jax.tree.map(_narrowed, found)

    return run


def _narrowed_step(step: Step, operands: list[Array]) -> list[Array]:
    if step.name not in ORDINARY:  # a loop or a callback has its types built in
        typed = zip(operands, step.eqn.invars, strict=True)
        return step.bind([_as_traced(value, type_of(var)) for value, var in typed])
    types = {key: value for key, value in step.eqn.params.items() if isinstance(value, np.dtype)}
    changes = {key: np.dtype(np.float32) for key, value in types.items() if value == np.float64}
    return step.bind(list(map(_narrowed, operands)), **changes)


def _narrowed(value: Array) -> Array:
    is_double = jax.typeof(value).dtype == np.float64
    return jax.lax.convert_element_type(value, np.float32) if is_double else value


def _as_traced(value: Array, dtype: np.dtype) -> Array:
    return value if jax.typeof(value).dtype == dtype else jnp.asarray(value, dtype)
