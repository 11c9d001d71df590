"""The logarithm of what is integrated, as a traced function of a flat vector of effects."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
from jax import Array

from estimax.structure.links import Link, links
from estimax.structure.program import Program, has_custom_derivative
from estimax.structure.terms import degree, terms, with_plain_sums


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Integrand:
    """Whatever does not depend on the effects is worked out once, as the `context`.

    So it stays out of every loop, and a custom derivative can take it as an argument.
    """

    context: list[Array]
    program: Program = field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[[Array], Array], u: Array | jax.ShapeDtypeStruct) -> Integrand:
        first = Program(function, u, whole=has_custom_derivative)
        program = Program(lambda u: first.run([u], with_plain_sums), u, whole=has_custom_derivative)
        rest, context = program.partial()
        return cls(context, rest)

    def __call__(self, u: Array) -> Array:
        return self.program.run([u, *self.context])

    @property
    def is_gaussian(self) -> bool:
        return degree(self.program) <= 2

    def terms(self, u: Array) -> Array:
        return terms(self.program, [u, *self.context])

    def links(self, u: Array) -> list[Link]:
        """From the effects to the terms."""
        return links(Program(self.terms, u), [u])
