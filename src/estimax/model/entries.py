"""Named parameters laid out as one flat vector of labelled entries."""

import math
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import jax
import numpy as np

from estimax.errors import unknown
from estimax.model.namespace import Namespace, Values
from estimax.types import Numbers


@dataclass(frozen=True)
class Entries:
    """Plain data, so that a result can be read without its model."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]
    levels: tuple[tuple[tuple[str, int], tuple[str, ...]], ...] = ()  # names along (name, axis)

    @cached_property
    def slices(self) -> dict[str, slice]:
        stops = np.cumsum([math.prod(shape) for _, shape in self.shapes]).tolist()
        return {
            name: slice(stop - math.prod(shape), stop)
            for (name, shape), stop in zip(self.shapes, stops, strict=True)
        }

    @cached_property
    def size(self) -> int:
        return sum(math.prod(shape) for _, shape in self.shapes)

    @cached_property
    def labels(self) -> tuple[str, ...]:
        levels = dict(self.levels)

        def label(name: str, index: tuple[int, ...]) -> str:
            named = (levels[name, a][i] if (name, a) in levels else i for a, i in enumerate(index))
            return f"{name}[{','.join(map(str, named))}]" if index else name

        return tuple(label(name, i) for name, shape in self.shapes for i in np.ndindex(shape))

    def split(self, flat: Numbers) -> Namespace:
        """The last axis of `flat`, as named arrays."""
        lead = flat.shape[:-1]
        return Namespace(
            {n: flat[..., self.slices[n]].reshape(lead + shape)[()] for n, shape in self.shapes}
        )

    def abstract(self) -> Namespace:
        """The parameters, as shapes to trace with."""
        return Namespace({name: jax.ShapeDtypeStruct(shape, float) for name, shape in self.shapes})

    def locate(self, label: str) -> tuple[str, np.ndarray]:
        """The parameter that a name or label belongs to, and its positions in the flat vector."""
        if label in self.slices:
            where = self.slices[label]
            return label, np.arange(where.start, where.stop).reshape(dict(self.shapes)[label])
        for spelling in (label, str(label).replace(" ", "")):
            if spelling in self.labels:
                position = self.labels.index(spelling)
                name = next(n for n, where in self.slices.items() if position < where.stop)
                return name, np.array(position)
        raise unknown("parameter", label, dict.fromkeys([*self.slices, *self.labels]))

    def join(self, named: Values, xp: ModuleType = np, lead: tuple[int, ...] = ()) -> Any:
        """The inverse of `split`, as an array of the library `xp`."""
        parts = [xp.reshape(named[n], (*lead, math.prod(shape))) for n, shape in self.shapes]
        return xp.concatenate(parts, axis=-1)
