"""Where the last digit counts, as in `10.0**k >= 1000`. Data do lie on thresholds."""

from collections.abc import Container, Mapping
from typing import Any

import jax
import numpy as np

from estimax.program.steps import Step, names_in

_THRESHOLDS = set("eq ne lt le gt ge lt_to le_to floor ceil round rem sign".split())
_COPIES = {"convert_element_type", "broadcast_in_dim"}
_LOOPS = {"scan", "while", "cond"}


def delicate(steps: list[Step], varying: Container[int], constants: Mapping[int, Any]) -> set[int]:
    """The values that go on to be compared or rounded, without the `varying` ones having a say."""
    infinite = {i for i, value in constants.items() if _is_infinite(value)}
    for step in steps:
        if step.name in _COPIES and step.inputs[0] in infinite:
            infinite.update(step.outputs)
    found: set[int] = set()
    for step in reversed(steps):
        # NumPyro's supports ask if a value is finite by comparing it with itself and with infinity.
        harmless = step.name in ("eq", "ne", "lt", "gt") and len(set(step.inputs) - infinite) < 2
        steady = step.name in _LOOPS or step.outputs[0] not in varying
        if found.intersection(step.outputs) or (steady and not harmless and _is_threshold(step)):
            typed = zip(step.inputs, step.eqn.invars, strict=True)
            found.update(i for i, var in typed if i not in varying and _is_real(var.aval.dtype))
    return found


def _is_infinite(value: Any) -> bool:
    scalar = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
    return scalar and _is_real(jax.typeof(value).dtype) and bool(np.isinf(value))


def _is_real(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, np.inexact)


def _is_threshold(step: Step) -> bool:
    if step.name == "convert_element_type":
        return not _is_real(step.eqn.params["new_dtype"])
    return not _THRESHOLDS.isdisjoint(names_in(step.eqn))
