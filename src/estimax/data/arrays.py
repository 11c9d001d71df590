"""Pieces of arrays that may be lazy, ragged or on a device, at one compiled shape."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from estimax.environment import has_doubles
from estimax.placement import FILLS_A_CARD, is_on_card, on_cpu
from estimax.types import Data, Numbers, Sliceable


def is_on_device(values: object) -> bool:
    """Whether `values` are traced or on a card, where NumPy must not read them."""
    return isinstance(values, jax.core.Tracer) or is_on_card(values)


def floats(values: Data) -> Numbers:
    """An array of the working precision, copied only if it must be."""
    dtype = np.float64 if has_doubles() else np.float32
    return values.astype(dtype) if is_on_device(values) else np.asarray(values, dtype)


def where_needed(values: Sliceable) -> Sliceable:
    """An array on one card stays there, unless it is so small that the host will do its work."""
    if not is_on_card(values):
        return values
    if len(values.devices()) > 1 or (values.size < FILLS_A_CARD and on_cpu()):
        return np.asarray(values)
    # This copies nothing. It commits the array, which JAX would else move to the default device.
    return jax.device_put(values, *values.devices())


def cut(values: Sliceable, start: int, stop: int) -> Numbers:
    """`values[start:stop]`, read into memory."""
    if is_on_device(values):
        return where_needed(lax.dynamic_slice_in_dim(values, start, min(stop, len(values)) - start))
    if isinstance(values, jax.Array):  # JAX would compile a kernel for the slice
        values = np.asarray(values)
    found = values[start:stop]
    return found if is_on_device(found) else np.asarray(found)


def pick(values: Sliceable, rows: np.ndarray) -> Numbers:
    """`values[rows]`. Lazy arrays accept only increasing indices."""
    if is_on_device(values):
        return where_needed(jnp.take(values, rows, axis=0))
    if isinstance(values, np.ndarray | jax.Array):
        return np.asarray(values)[rows]
    distinct, back = np.unique(rows, return_inverse=True)
    return np.asarray(values[distinct])[back.reshape(rows.shape)]


def padded(values: Numbers, size: int) -> Numbers:
    """`values` with the last row repeated up to `size`, since zeros might not be valid data."""
    if len(values) >= size:
        return values
    xp = jnp if is_on_device(values) else np
    filling = xp.broadcast_to(values[-1:], (size - len(values), *values.shape[1:]))
    return xp.concatenate([values, filling])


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
