"""What is asked about: parameters by name, or any function of them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.errors import ModelError, explained
from estimax.model.entries import Entries
from estimax.model.namespace import Namespace
from estimax.structure.program import Program, has_custom_derivative
from estimax.types import Numbers

type Of = str | Sequence[str] | Callable[[Namespace], object] | None


@dataclass(frozen=True)
class _Recipe:
    """A traced function without its constants. Functions that do the same steps are equal."""

    key: Hashable
    program: Program = field(compare=False)
    slots: tuple[int, ...]


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False)
class Formula:
    """From all entries to a flat vector: those entries themselves, if there is no recipe.

    It is an argument of compiled code, and its constants are data. So a lambda that is written
    anew for each call, or that closes over other numbers, compiles nothing.
    """

    recipe: _Recipe | None = None
    constants: Sequence[Array] = ()

    def __call__(self, flat: Array) -> Array:
        if self.recipe is None:
            return flat
        constants = dict(zip(self.recipe.slots, self.constants, strict=True))
        return self.recipe.program.run(flat, constants=constants)

    def tree_flatten(self) -> tuple[Sequence[Array], _Recipe | None]:
        return self.constants, self.recipe

    @classmethod
    def tree_unflatten(cls, recipe: _Recipe | None, constants: Sequence[Array]) -> Formula:
        return cls(recipe, constants)


@dataclass(frozen=True)
class Shape:
    """How a quantity's flat values are labelled and handed back."""

    entries: Entries
    bare: bool  # one array, rather than a mapping of them

    @property
    def names(self) -> list[str]:
        return list(self.entries.labels)

    def restore(self, flat: Numbers) -> Any:
        named = self.entries.split(flat)
        return named[next(iter(named))] if self.bare else named


@dataclass(frozen=True, eq=False)
class Quantity:
    formula: Formula
    places: np.ndarray  # of the values that are wanted, among the formula's
    size: int  # of all the formula's values
    shape: Shape

    def at(self, entries: Numbers) -> np.ndarray:
        """The flat values for parameters with any leading axes."""
        if self.formula.recipe is None:
            return np.asarray(entries)[..., self.places]
        return np.asarray(_everywhere(self.formula, entries))


@jax.jit
def _everywhere(formula: Formula, entries: Array) -> Array:
    return jnp.vectorize(formula.__call__, signature="(e)->(k)")(entries)


def quantity(of: Of, entries: Entries) -> Quantity:
    if callable(of):
        return _traced(of, entries)
    if not (of is None or isinstance(of, Sequence)) or (of is not None and not len(of)):
        raise ModelError(f"Expected a parameter's name or a function of p, not {of!r}.")
    return _named(of, entries)


def _named(of: str | Sequence[str] | None, entries: Entries) -> Quantity:
    labels = entries.slices if of is None else [of] if isinstance(of, str) else of
    places = {label: entries.locate(label)[1] for label in labels}
    levels = tuple(each for each in entries.levels if each[0][0] in places)
    shape = Entries(tuple((label, where.shape) for label, where in places.items()), levels)
    flat = np.concatenate([where.ravel() for where in places.values()])
    return Quantity(Formula(), flat, entries.size, Shape(shape, isinstance(of, str)))


def _traced(function: Callable[[Namespace], object], entries: Entries) -> Quantity:
    name = getattr(function, "__name__", "")
    name = name if name.isidentifier() else "value"
    shapes = []

    def flattened(flat: Array) -> Array:
        found = function(entries.split(flat))
        named = found if isinstance(found, Mapping) else {name: found}
        try:
            arrays = {str(key): jnp.asarray(named[key], float) for key in named}
        except TypeError, ValueError:
            arrays = {}
        if not arrays or any(named[key] is None for key in named):
            raise ModelError("A function of p must return an array, or a mapping of arrays.")
        own = Entries(tuple((key, values.shape) for key, values in arrays.items()))
        shapes.append(Shape(own, named is not found))
        return own.join(arrays, jnp)

    with explained("The function of p"):
        flat = jax.ShapeDtypeStruct((entries.size,), float)
        program = Program(flattened, flat, whole=has_custom_derivative)
    constants, program.constants = program.constants, {}
    steps = tuple((s.eqn.primitive, s.inputs, *s.eqn.params.items()) for s in program.steps)
    key = steps, tuple(step.outputs for step in program.steps), tuple(program.outputs)
    recipe = _Recipe(key, program, tuple(constants))
    size = shapes[0].entries.size
    return Quantity(Formula(recipe, tuple(constants.values())), np.arange(size), size, shapes[0])
