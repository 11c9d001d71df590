"""Mends values and derivatives that are NaN only through 0 * inf, as `0 * log(0)` is."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

from estimax.structure.program import Program, Step, type_of


def repaired[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, which returns a value and then any derivatives of it, with 0 * inf = 0.

    In the derivatives 0 * NaN is 0 too. Not so in the value, where NaN marks parameters that the
    model does not allow. The result is not to be differentiated again.
    """

    def run(*args: P.args, **_: P.kwargs) -> T:
        program = Program(function, *args)
        in_value, in_derivative = map(program.throughout, (_zero_beats_infinity, _zero_beats_all))
        valued = {step.outputs for step in program.upstream(program.outputs[:1])}
        has_derivatives = len(program.outputs) > 1

        def mend(step: Step, operands: list[Array]) -> Sequence[Array] | None:
            # One scan makes a value and its forward derivatives together.
            is_value = step.outputs in valued and not (has_derivatives and step.name == "scan")
            return (in_value if is_value else in_derivative)(step, operands)

        return program.run(args, mend)

    return run


def _zero_beats_infinity(step: Step, operands: list[Array]) -> list[Array] | None:
    if step.name != "mul" or not _is_real(step):
        return None
    (a, b), (product,) = operands, step.bind(operands)
    return [jnp.where(jnp.isnan(product) & (a == a) & (b == b), 0, product)]


def _zero_beats_all(step: Step, operands: list[Array]) -> list[Array] | None:
    if step.name not in ("mul", "div") or not _is_real(step):
        return None
    (a, b), (result,) = operands, step.bind(operands)
    return [jnp.where((a == 0) | (b == 0) if step.name == "mul" else a == 0, 0, result)]


def _is_real(step: Step) -> bool:
    return jnp.issubdtype(type_of(step.eqn.outvars[0]), jnp.floating)
