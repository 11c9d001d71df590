"""Moves work that depends on the data alone, such as `log(y)`, out of an iteration."""

from collections.abc import Callable
from typing import Any

import jax

from estimax.program.flat import Program, Rules, is_single

# Redoing these inside a fused loop costs less than reading their result from memory.
_CHEAP = {
    *("add", "sub", "mul", "neg", "max", "min", "abs", "select_n", "integer_pow", "square"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"),
    *("broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "iota", "copy", "slice"),
}


class Hoisted:
    """`function(x, own, shared)`, split into what can be stored beforehand and the rest.

    In a batch, `own` differs between members and `shared` does not, so they are stored apart.
    """

    def __init__(self, function: Callable[..., Any], x: Any, own: Any, shared: Any, rules: Rules):
        self._program = program = Program(function, x, own, shared, single=is_single(x))
        self._rules = rules
        self._x, self._own, self._shared = program.arguments
        varying, personal = program.downstream(self._x), program.downstream(self._own)
        stored = {*self._own, *self._shared}
        for step in program.steps:
            if step.name not in _CHEAP and varying.isdisjoint(step.outputs):
                stored.update(step.outputs)
        used = {i for step in program.slice(program.outputs, stored) for i in step.inputs}
        stored &= used.union(program.outputs)
        self._stored_own, self._stored_shared = sorted(stored & personal), sorted(stored - personal)

    def store_shared(self, shared: Any) -> list[Any]:
        known = dict(zip(self._shared, jax.tree.leaves(shared), strict=True))
        return self._program.run(self._stored_shared, known, self._rules)

    def store_own(self, own: Any, shared: Any) -> list[Any]:
        known = dict(zip(self._own + self._shared, jax.tree.leaves((own, shared)), strict=True))
        return self._program.run(self._stored_own, known, self._rules)

    def __call__(self, x: Any, own: list[Any], shared: list[Any]) -> Any:
        ids = [*self._x, *self._stored_own, *self._stored_shared]
        known = dict(zip(ids, [*jax.tree.leaves(x), *own, *shared], strict=True))
        return self._program.finish(known, self._rules)
