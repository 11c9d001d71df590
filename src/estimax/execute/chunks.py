"""Pieces of arrays that may be lazy, ragged or on a device, at one compiled shape."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from estimax.execute.devices import has_doubles, on_cpu

_ALIGNMENT = 64  # bytes


def is_on_device(values: Any) -> bool:
    return isinstance(values, jax.core.Tracer) or (isinstance(values, jax.Array) and not on_cpu())


def floats(values: Any, single: bool = False) -> Any:
    """An array of the working precision, copied only if it must be."""
    dtype = np.float64 if has_doubles() and not single else np.float32
    return values.astype(dtype) if is_on_device(values) else np.asarray(values, dtype)


def cut(values: Any, start: int, stop: int) -> Any:
    """`values[start:stop]`, read into memory."""
    if is_on_device(values):
        return jnp.take(values, np.arange(start, min(stop, len(values))), axis=0)
    if isinstance(values, jax.Array):  # slicing it would compile
        values = np.asarray(values)
    return np.asarray(values[start:stop])


class Window(NamedTuple):
    """Rows in a flat array of floats."""

    flat: Any
    offset: Any  # where they begin
    integer: Any = False  # its bits are those of integers: that saves a copy, and a compilation

    def piece(self, number: Any, shape: tuple[int, ...]) -> jax.Array:
        size = math.prod(shape)
        found = jax.lax.dynamic_slice_in_dim(self.flat, self.offset + number * size, size)
        if found.dtype == np.float64:
            found = jnp.where(self.integer, found.view(np.int64).astype(float), found)
        return found.reshape(shape)


def window(values: Any, start: int, count: int, block: int, most: int, single: bool) -> Window:
    """`values[start:]`, in an array with room for `most` rows.

    It holds `count` rows, and valid ones up to a whole `block`. JAX reads host memory in place
    only if that is aligned, so the array is a view that starts a little early, or else a copy.
    """
    dtype, width = floats(0, single).dtype, math.prod(values.shape[1:])
    size, filled = most * width + _ALIGNMENT, -(-count // block) * block
    if is_on_device(values):
        rows = np.minimum(np.arange(start, start + most), start + count - 1)
        return Window(jnp.pad(floats(values[rows], single).ravel(), (0, _ALIGNMENT)), 0)
    values = np.asarray(values) if isinstance(values, jax.Array) else values
    integer = dtype == np.float64 and values.dtype == np.int64
    readable = isinstance(values, np.ndarray) and (integer or values.dtype == dtype)
    if readable and values.flags.c_contiguous:
        first = min(start * width, values.size - size)
        first -= (values.ctypes.data + first * dtype.itemsize) % _ALIGNMENT // dtype.itemsize
        if first >= 0 and (start + filled) * width <= first + size:
            flat = np.asarray(values).reshape(-1)[first : first + size].view(dtype)
            return Window(flat, start * width - first, integer)
    room = np.empty(size + _ALIGNMENT, dtype)
    flat = room[-room.ctypes.data % _ALIGNMENT // dtype.itemsize :][:size]
    table = flat[: filled * width].reshape(filled, *values.shape[1:])
    table[:count] = values[start : start + count]
    table[count:] = table[count - 1]
    return Window(flat, 0)


def pick(values: Any, rows: np.ndarray) -> Any:
    """`values[rows]`. Lazy arrays accept only increasing indices."""
    if is_on_device(values):
        return values[rows]
    if isinstance(values, np.ndarray | jax.Array):
        return np.asarray(values)[rows]
    distinct, back = np.unique(rows, return_inverse=True)
    return np.asarray(values[distinct])[back.reshape(rows.shape)]


def padded(values: Any, size: int) -> Any:
    """`values` with the last row repeated up to `size`, since zeros might not be valid data."""
    return values[np.minimum(np.arange(size), len(values) - 1)] if len(values) < size else values


@dataclass(frozen=True)
class Ragged:
    """Runs of rows of unequal length, which read as one array padded to `width`."""

    values: Any  # None stands for ones
    rows: np.ndarray | None  # the order of the rows, if it is not that of `values`
    starts: np.ndarray
    lengths: np.ndarray
    width: int
    zero_padded: bool = False  # else the last row is repeated

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.starts), self.width, *np.shape(self.values)[1:])

    def __getitem__(self, members: Any) -> np.ndarray:
        place, lengths = np.arange(self.width), self.lengths[members, None]
        real = place < lengths
        if self.values is None:
            return real
        index = self.starts[members, None] + np.minimum(place, lengths - 1)
        found = self.values[index if self.rows is None else self.rows[index]]
        return np.where(real, found, 0) if self.zero_padded else found

    def run(self, member: int) -> np.ndarray:
        """One member's rows, without padding."""
        index = self.starts[member] + np.arange(self.lengths[member])
        return self.values[index if self.rows is None else self.rows[index]]
