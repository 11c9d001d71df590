"""Finds indices that are out of range, which JAX would clamp without a word."""

from collections.abc import Callable, Sequence

from jax import Array
from jax.custom_batching import sequential_vmap
from jax.experimental import checkify

from estimax.structure.primitives import INDEXING
from estimax.structure.program import Program, Step, nested


def index_checks(
    program: Program, codes: Sequence[int]
) -> Callable[..., list[checkify.Error]] | None:
    """A function of the program's arguments that gives an error, perhaps empty, for each step
    that indexes; or None if none does. `codes` are the inputs that the data give as integers.

    Solvers of differential equations and the like overrun their own buffers on purpose, so a
    `while_loop` is checked only if it reads such codes.
    """
    coded, checked = program.downstream(codes), {}
    for step in program.steps:
        names = {eqn.primitive.name for eqn in nested(step.eqn)}
        is_solver = "while" in names and coded.isdisjoint(step.inputs)
        if not (names.isdisjoint(INDEXING) or is_solver or step.eqn.effects):
            checked[step.outputs] = "while" in names

    def errors(*args: object) -> list[checkify.Error]:
        found = []

        def check(step: Step, operands: list[Array]) -> None:
            def error(*operands: Array) -> checkify.Error:
                return checkify.checkify(lambda: step.bind(operands), checkify.index_checks)()[0]

            if step.outputs in checked:
                # A `while_loop` that `checkify` has been through fails under `vmap`.
                found.append(
                    (sequential_vmap(error) if checked[step.outputs] else error)(*operands)
                )

        program.run(args, check)
        return found

    return errors if checked else None
