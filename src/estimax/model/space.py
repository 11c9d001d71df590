"""The map between a solver's flat vector and the declared parameters, some of them fixed."""

import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.data.index import by_level
from estimax.data.levels import Labels
from estimax.errors import ModelError
from estimax.model.entries import Entries
from estimax.model.namespace import Namespace, Values
from estimax.model.parameters import Interval, Parameter, as_numbers
from estimax.solve.status import Ends
from estimax.types import Data, Numbers

type Point = Array | list[Array] | dict[str, Array]  # a vector, its scalars, or its parts by name

# On the unconstrained scale: where a start on a bound is put, and how far out any start may be.
_JUST_INSIDE, _FURTHEST_START = 5, 200


class Space:
    """`fixed` marks entries whose values come from `given`, a flat vector on the declared scale.

    The other entries of `given` are the start, or NaN to take the parameter's own.
    """

    def __init__(self, kinds: Mapping[str, Parameter], entries: Entries, fixed: np.ndarray):
        self.kinds, self.entries, self.fixed = dict(kinds), entries, fixed
        self._free: dict[str, np.ndarray] = {}  # which of a parameter's free coordinates vary
        for name, kind in self.kinds.items():
            held = fixed[entries.slices[name]]
            if isinstance(kind, Interval):
                self._free[name] = ~held
            else:
                self._free[name] = np.full(math.prod(kind.free_shape), not held.any())
        self.size = sum(int(free.sum()) for free in self._free.values())
        self.owners = [name for name, free in self._free.items() for _ in range(free.sum())]
        self._moving = sum(getattr(kind, "limits", None) is not None for kind in kinds.values())
        self.scalar = all(kind.shape == () for kind in self.kinds.values())
        ends = [
            [np.broadcast_to(end, kind.free_shape).ravel()[self._free[name]] for end in kind.ends()]
            for name, kind in self.kinds.items()
        ]
        self.ends = Ends(*(np.concatenate(each).astype(bool) for each in zip(*ends, strict=True)))

    @cached_property
    def edges(self) -> np.ndarray:
        """How far down, and how far up, each entry is known to be able to go."""
        edges = np.empty((2, self.entries.size))
        for name, kind in self.kinds.items():
            own = [np.broadcast_to(edge, kind.shape).ravel() for edge in kind.edges()]
            edges[:, self.entries.slices[name]] = own
        return edges

    def varies(self, name: str) -> bool:
        return bool(self._free[name].any())

    def constrain(self, x: Point, given: Array) -> Namespace:
        """The parameters at `x`."""
        values = dict(vars(self.entries.split(jnp.ones_like(given)))) if self._moving else {}
        # A range may move with parameters whose own ranges move, in any declared order.
        for _ in range(self._moving + 1):
            for name, kind, u in self._blocks(x):
                where = self.entries.slices[name]
                held = self.fixed[where].reshape(kind.shape)
                value = given[where].reshape(kind.shape)
                if u is not None:
                    free = kind.at(Namespace(values)).constrain(u)
                    value = jnp.where(held, value, free) if held.any() else free
                values[name] = value
        return Namespace(values)

    def by_name(self, x: Array) -> dict[str, Array]:
        """Apart, so that a trace shows which parameter each step reads."""
        ends = np.cumsum([free.sum() for free in self._free.values()])
        return dict(zip(self._free, jnp.split(x, ends[:-1]), strict=True))

    def declared(self, x: Array, given: Array) -> Array:
        return self.entries.join(self.constrain(x, given), jnp)

    def declared_cov(self, x: Array, given: Array, cov: Array) -> Array:
        """The covariance of `declared(x)`, from that of `x`, without forming the Jacobian."""
        times = jax.vmap(lambda column: self.push(x, given, column), 1, 1)
        cov = times(times(cov).T)
        return (cov + cov.T) / 2

    def push(self, x: Array, given: Array, direction: Array) -> Array:
        return jax.jvp(lambda x: self.declared(x, given), (x,), (direction,))[1]

    def log_jacobian(self, x: Point, p: Namespace) -> Array | float:
        total: Array | float = 0.0
        for name, kind, u in self._blocks(x):
            kind = kind.at(p)
            if u is not None and isinstance(kind, Interval) and not self._free[name].all():
                total += jnp.ravel(kind.log_jacobians(u)) @ self._free[name]
            elif u is not None:
                total += kind.log_jacobian(u)
        return total

    def unconstrain(self, given: Array, data: Data = None) -> Array:
        """The start: `given` where it is not NaN, else the parameter's `init`, else its middle."""
        parts, values = [], {}
        for name, kind in self.kinds.items():
            value = given[self.entries.slices[name]].reshape(kind.shape)
            if kind.init is not None and not (callable(kind.init) and data is None):
                own = kind.init(data) if callable(kind.init) else kind.init
                value = jnp.where(jnp.isnan(value), jnp.broadcast_to(own, kind.shape), value)
            values[name] = value
        for name, kind in self.kinds.items():
            u = jnp.ravel(kind.at(Namespace(values)).unconstrain(values[name]))
            parts.append(u if self._free[name].all() else u[np.flatnonzero(self._free[name])])
        x = jnp.concatenate(parts)
        clipped = jnp.clip(x, -_FURTHEST_START, _FURTHEST_START)
        inside = jnp.where(jnp.isinf(x), _JUST_INSIDE * jnp.sign(x), clipped)
        return jnp.where(jnp.isnan(x), 0, jnp.where(self.ends.logarithmic, inside, x))

    def on_bound(self, estimate: Array, moved: Array, pinned: Array) -> Array:
        named = list(map(self.entries.split, (estimate, moved, pinned)))
        found = {n: kind.on_bound(*(each[n] for each in named)) for n, kind in self.kinds.items()}
        return self.entries.join(found, jnp)

    def independent(self) -> np.ndarray:
        """The entries that are free and not determined by others: one for each dimension."""
        masks = {n: np.broadcast_to(k.independent(), k.shape) for n, k in self.kinds.items()}
        return self.entries.join(masks) & ~self.fixed

    def complete(self, values: Array, given: Array) -> Namespace:
        """The parameters whose `independent` entries are `values`."""
        if not (own := self.independent()).all():
            values = jnp.where(own, values[np.maximum(np.cumsum(own) - 1, 0)], given)
        named = self.entries.split(values)
        return Namespace({name: kind.complete(named[name]) for name, kind in self.kinds.items()})

    def _blocks(self, x: Point) -> Iterator[tuple[str, Parameter, Array | None]]:
        start = 0
        for name, kind in self.kinds.items():
            free = self._free[name]
            stop = start + int(free.sum())
            if stop == start:
                u = None
            elif isinstance(x, list):  # of scalar parameters only
                u = x[start]
            else:
                u = x[name] if isinstance(x, dict) else x[start:stop]
                if not free.all():
                    u = jnp.zeros(len(free), u.dtype).at[np.flatnonzero(free)].set(u)
                u = u.reshape(kind.free_shape)
            yield name, kind, u
            start = stop


def assign(
    kinds: Mapping[str, Parameter],
    entries: Entries,
    options: Mapping[str, Values | None],
    count: int | None = None,
    codings: Collection[Labels] = (),
) -> tuple[Numbers, np.ndarray]:
    """`given` and `fixed` for a `Space`, from options such as `init`. The last one is `fixed`.

    If any value has a leading axis of `count` members, so has `given`. A Series pairs by label
    with a parameter's levels, or with the `codings` of the data.
    """
    given: Numbers = np.full(entries.size, np.nan)
    fixed = np.zeros(entries.size, bool)
    for option, values in options.items():
        fixed[:] = False
        if values is None:
            continue
        if not isinstance(values, Mapping):
            example = f"{option}={{{next(iter(kinds))!r}: 1.0}}"
            raise ModelError(f"{option} must map names to values, such as {example}.")
        for label in values:
            name, where = entries.locate(label)
            kind = kinds[name]
            value = values[label]
            if label == name and kind.shape and getattr(value, "ndim", 0) == len(kind.shape):
                value = by_level(f"{option}[{label!r}]", value, kind.levels, codings)
            value = as_numbers(value)
            if label != name:
                kind = _entry_kind(kind, name, int(where) - entries.slices[name].start)
            lead = (count,) if count is not None and value.ndim > len(kind.shape) else ()
            value = kind.checked(value, f"{option}[{label!r}]", lead)
            if lead and given.ndim == 1:
                given = given + np.zeros((*lead, 1))
            if isinstance(value, np.ndarray) and isinstance(given, np.ndarray):
                given[..., where] = value
            else:
                given = jnp.asarray(given).at[..., where].set(value)
            fixed[where] = True
    return given, fixed


def _entry_kind(kind: Parameter, name: str, position: int) -> Interval:
    if not isinstance(kind, Interval):
        raise ModelError(
            f"The entries of {name!r} depend on each other, so give all of them at once. "
            "To fix one, declare it as a parameter of its own."
        )
    return Interval(*(np.broadcast_to(e, kind.shape).flat[position] for e in (kind.low, kind.high)))
