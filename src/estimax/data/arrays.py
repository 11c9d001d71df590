"""Pieces of arrays that may be lazy, ragged or on a device, at one compiled shape."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from estimax.environment import has_doubles, on_cpu
from estimax.types import Data, Numbers, Sliceable


def is_on_device(values: object) -> bool:
    """Whether `values` are traced or on an accelerator, where NumPy must not read them."""
    return isinstance(values, jax.core.Tracer) or (isinstance(values, jax.Array) and not on_cpu())


def floats(values: Data) -> Numbers:
    """An array of the working precision, copied only if it must be."""
    dtype = np.float64 if has_doubles() else np.float32
    return values.astype(dtype) if is_on_device(values) else np.asarray(values, dtype)


def cut(values: Sliceable, start: int, stop: int) -> Numbers:
    """`values[start:stop]`, read into memory."""
    if is_on_device(values):
        return jnp.take(values, np.arange(start, min(stop, len(values))), axis=0)
    if isinstance(values, jax.Array):  # JAX would compile a kernel for the slice
        values = np.asarray(values)
    found = values[start:stop]
    return found if is_on_device(found) else np.asarray(found)


def pick(values: Sliceable, rows: np.ndarray) -> Numbers:
    """`values[rows]`. Lazy arrays accept only increasing indices."""
    if is_on_device(values):
        return values[rows]
    if isinstance(values, np.ndarray | jax.Array):
        return np.asarray(values)[rows]
    distinct, back = np.unique(rows, return_inverse=True)
    return np.asarray(values[distinct])[back.reshape(rows.shape)]


def padded(values: Numbers, size: int) -> Numbers:
    """`values` with the last row repeated up to `size`, since zeros might not be valid data."""
    return values[np.minimum(np.arange(size), len(values) - 1)] if len(values) < size else values


@dataclass(frozen=True)
class Picked:
    """Some rows of an array, which are read only when sliced."""

    values: Sliceable
    rows: np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.values.shape[1:])

    def __getitem__(self, index: slice | np.ndarray) -> Numbers:
        return pick(self.values, self.sources(index))

    def sources(self, index: slice | np.ndarray) -> np.ndarray:
        """The rows of `values` that lie behind these."""
        return self.rows[index]


@dataclass(frozen=True)
class Ragged:
    """Runs of rows of unequal length, which read as one array padded to `width`."""

    values: Sliceable  # None stands for ones
    rows: np.ndarray | None  # the order of the rows, if it is not that of `values`
    starts: np.ndarray
    lengths: np.ndarray
    width: int
    zero_padded: bool = False  # else the last row is repeated

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.starts), self.width, *np.shape(self.values)[1:])

    def __getitem__(self, members: slice | np.ndarray) -> np.ndarray:
        place, lengths = np.arange(self.width), self.lengths[members, None]
        real = place < lengths
        if self.values is None:
            return real
        index = self.starts[members, None] + np.minimum(place, lengths - 1)
        found = self.values[index if self.rows is None else self.rows[index]]
        return np.where(real, found, 0) if self.zero_padded else found

    def run(self, member: int) -> np.ndarray:
        """One member's rows, without padding."""
        return self.values[self.sources(np.array([member]))]

    def sources(self, members: np.ndarray) -> np.ndarray:
        """The rows of `values` that lie behind these members."""
        index = np.concatenate([self.starts[i] + np.arange(self.lengths[i]) for i in members])
        return index if self.rows is None else self.rows[index]
