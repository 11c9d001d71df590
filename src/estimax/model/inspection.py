"""Reads a model's traced program for what may make it hard, or a mistake."""

from collections.abc import Mapping

import numpy as np
from jax.extend.core import JaxprEqn

from estimax.data.columns import describe
from estimax.errors import DataError
from estimax.model.parameters import Parameter
from estimax.model.validity import is_sign_check
from estimax.structure import codes, signs
from estimax.structure.program import Program, Shape, has_custom_derivative, library_name

_SMOOTH = {"logaddexp", "_betaln", "xlogy", "xlog1py"}  # despite the comparisons inside them


def is_smooth(eqn: JaxprEqn) -> bool:
    return library_name(eqn) in _SMOOTH


def is_opaque(eqn: JaxprEqn) -> bool:
    """Whether a call is to be read as one step."""
    is_test = codes.asks_if_infinite(eqn) or is_sign_check(eqn)
    return has_custom_derivative(eqn) or is_smooth(eqn) or is_test


def acting_on_parameters(program: Program, kinds: Mapping[str, Parameter]) -> list[JaxprEqn]:
    """Without the checks that cannot fail, so that those do not pass for cliffs."""
    moving = program.downstream(program.arguments[0], barrier="stop_gradient")
    lows = zip(
        program.arguments[0], (getattr(kind, "low", -1) for kind in kinds.values()), strict=True
    )
    safe = signs.nonnegative(program, (i for i, low in lows if np.all(np.greater_equal(low, 0))))
    steps = (s for s in program.steps if not (is_sign_check(s.eqn) and s.inputs[0] in safe))
    return [step.eqn for step in steps if not moving.isdisjoint(step.inputs)]


def refuse_outer_broadcast(program: Program, shapes: Mapping[str, Shape], n: int) -> None:
    """Catch a column of shape (n, 1) that meets one of shape (n,) and makes n * n terms."""
    ids, term_shape = (
        dict(zip(sorted(shapes), program.arguments[1], strict=True)),
        program.shapes[program.outputs[0]],
    )
    square = any(s[:2] == (n, n) for s in shapes.values())
    wide = any(n in program.shapes[i] for i in program.arguments[0])
    guilty = n > 1 and term_shape[:2] == (n, n) and not (square or wide)
    upright = [name for name, shape in shapes.items() if shape == (n, 1) and n > 1]
    for name in upright if not term_shape else ():
        own = program.downstream([ids[name]])
        for step in program.steps:
            found = {(program.shapes[i], i in own) for i in step.inputs}
            guilty |= {((n, 1), True), ((1, n), False)} <= found
    if guilty:
        cause = f"{describe(upright[0])} has shape ({n}, 1) and" if upright else "A column vector"
        raise DataError(
            f"The log-density makes {n * n} terms for {n} observations: {cause} broadcasts "
            f"against shape ({n},). Flatten it with .ravel()."
        )
