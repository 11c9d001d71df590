"""The kinds of parameter, each a smooth map from unconstrained numbers to its declared range."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import biject_to, constraints

from estimax.errors import ModelError, check_count
from estimax.model.namespace import Namespace
from estimax.types import Data, Numbers

type Shape = int | Sequence[int] | None
type Init = npt.ArrayLike | Callable[[Data], ArrayLike] | None
type Limits = Callable[[Namespace], tuple[ArrayLike, ArrayLike]]
type EndFlags = tuple[bool | np.ndarray, ...]

SINGULAR = "is on a bound, where the covariance is singular. A simpler one would fit as well"


class Parameter:
    """A stack, of shape `stack`, of values that each have the shape `event`."""

    event: tuple[int, ...] = ()
    free_event: tuple[int, ...] = ()
    range: str
    init: Numbers | Callable[[Data], ArrayLike] | None
    levels: tuple[str, ...] = ()  # names for the entries along the first axis
    columns: tuple[str, ...] = ()  # and along the second
    at_bound = ""  # what it means to lie on one

    def __init__(self, *, init: Init = None, shape: Shape = None):
        self.init = init if init is None or callable(init) else as_numbers(init)
        given = self.init.shape if isinstance(self.init, np.ndarray | Array) else ()
        stack = given[: max(len(given) - len(self.event), 0)] if shape is None else shape
        self.stack = tuple(check_count("shape", size) for size in np.ravel(stack).tolist())
        self.shape = self.stack + self.event
        self.free_shape = self.stack + self.free_event
        if isinstance(self.init, np.ndarray):
            self.init = self.checked(self.init, "init")

    def checked(self, value: npt.ArrayLike, what: str, batch: tuple[int, ...] = ()) -> Numbers:
        """`value`, broadcast to this parameter's shape and known to lie in its range."""
        value = as_numbers(value)
        xp = np if isinstance(value, np.ndarray) else jnp
        try:
            if value.shape != batch + self.shape:
                value = xp.broadcast_to(value, batch + self.shape)
        except ValueError:
            shapes = f"has shape {value.shape}, but the parameter has shape {self.shape}"
            raise ModelError(f"{what} {shapes}. Change it, or declare shape=.") from None
        if not isinstance(value, np.ndarray):  # a traced value has no numbers to check
            return value
        if not (np.isfinite(value).all() and self.contains(value).all()):
            shown = np.array2string(value, threshold=12)
            raise ModelError(f"{what} is {shown}, outside its range. Give {self.range}.")
        return value

    def constrain(self, u: Array) -> Array:
        raise NotImplementedError

    def unconstrain(self, value: Array) -> Array:
        raise NotImplementedError

    def log_jacobian(self, u: Array) -> Array:
        """The log-determinant of the map from `u` to the `independent` entries, over the stack."""
        raise NotImplementedError

    def contains(self, value: np.ndarray) -> np.ndarray:
        """Whether values lie in the range, bounds included."""
        raise NotImplementedError

    def edges(self) -> tuple[ArrayLike, ArrayLike]:
        """How far down, and how far up, each entry can go."""
        raise NotImplementedError

    def ends(self) -> EndFlags:
        """Whether each free coordinate is logarithmic, and whether each end is a finite bound."""
        raise NotImplementedError

    def at(self, p: Namespace) -> Parameter:
        """This kind, given the values `p` of the other parameters."""
        return self

    def on_bound(self, value: Array, moved: Array, pinned: Array) -> Array:
        """Which entries lie on a bound. `moved` marks those that depend on a coordinate that has
        run to its end, and `pinned` those among them that depend on no other coordinate."""
        return pinned

    def independent(self) -> np.ndarray:
        """Which entries of one value determine all of it."""
        return np.ones(self.event, bool)

    def complete(self, value: Array) -> Array:
        """`value`, with the other entries worked out from the independent ones."""
        return value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.range}, shape {self.shape})"


def as_numbers(value: npt.ArrayLike) -> Numbers:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
        return jnp.asarray(value, float)
    try:
        return np.asarray(value, float)
    except TypeError, ValueError:
        raise ModelError(f"Expected a number or an array of numbers, not {value!r}.") from None


class Interval(Parameter):
    """A number between `low` and `high`. Either end may be infinite.

    Args:
        low: The lower bound; an array gives each entry its own.
        high: The upper bound.
        init: Where fitting starts: a value, or a function of the data that returns one.
        shape: For an array of such numbers. By default, the shape of `init`.
    """

    limits: Limits | None = None  # of a range that moves with `p`

    def __init__(
        self, low: npt.ArrayLike, high: npt.ArrayLike, *, init: Init = None, shape: Shape = None
    ):
        self._set_bounds(low, high)
        super().__init__(init=init, shape=shape)

    def _set_bounds(self, low: npt.ArrayLike, high: npt.ArrayLike) -> None:
        self.low, self.high = np.asarray(low, float), np.asarray(high, float)
        if not np.all(self.low < self.high):
            raise ModelError(
                f"The range from {low!s} to {high!s} is empty: low must be below high."
            )
        if any(np.ptp(1 * np.isfinite(end)) for end in (self.low, self.high)):
            raise ModelError("A bound must be finite for all entries or none. Split the parameter.")
        self._below, self._above = (bool(np.isfinite(e).all()) for e in (self.low, self.high))
        self._from_zero = not self.low.any()
        self.range = f"a finite value from {self.low} to {self.high}"

    def within(self, low: npt.ArrayLike, high: npt.ArrayLike) -> Interval:
        narrowed = copy.copy(self)
        narrowed._set_bounds(np.maximum(self.low, low), np.minimum(self.high, high))
        if isinstance(self.init, np.ndarray) and not narrowed.contains(self.init).all():
            narrowed.init = None
        return narrowed

    def on_bound(self, value: Array, moved: Array, pinned: Array) -> Array:
        return pinned if self.limits is None else moved

    def moving(self, limits: Limits, below: bool, above: bool) -> Interval:
        """Narrowed further by `limits(p)`, which is finite `below` and `above` as these say."""
        kind = copy.copy(self)
        kind.limits, kind._below, kind._above = limits, self._below or below, self._above or above
        return kind

    def at(self, p: Namespace) -> Interval:
        if self.limits is None:
            return self
        kind: Any = copy.copy(self)
        low, high = self.limits(p)
        kind.low, kind.high = jnp.maximum(self.low, low), jnp.minimum(self.high, high)
        kind._from_zero = False
        return kind

    def constrain(self, u: Array) -> Array:
        if self._below and self._above:  # exact at both ends
            return jax.nn.sigmoid(u) * self.high + jax.nn.sigmoid(-u) * self.low
        if self._below:
            return jnp.exp(u) if self._from_zero else jnp.exp(u) + self.low
        return jnp.subtract(self.high, jnp.exp(u)) if self._above else u

    def unconstrain(self, value: Array) -> Array:
        if self._below and self._above:
            return jnp.log(value - self.low) - jnp.log(self.high - value)
        if self._below:
            return jnp.log(value - self.low)
        return jnp.log(self.high - value) if self._above else value

    def log_jacobians(self, u: Array) -> Array:
        if self._below and self._above:
            return jnp.log(self.high - self.low) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
        return u if self._below or self._above else jnp.zeros_like(u)

    def log_jacobian(self, u: Array) -> Array:
        return jnp.sum(self.log_jacobians(u))

    def contains(self, value: np.ndarray) -> np.ndarray:
        return (value >= self.low) & (value <= self.high)

    def edges(self) -> tuple[ArrayLike, ArrayLike]:
        return self.low, self.high

    def ends(self) -> EndFlags:
        return (self._below or self._above,) * 2 + (self._below and self._above,)


class Real(Interval):
    """Any real number. It starts at 0 unless given `init`; see `Interval` for the arguments."""

    def __init__(self, *, init: Init = None, shape: Shape = None):
        super().__init__(-np.inf, np.inf, init=init, shape=shape)


class Positive(Interval):
    """A number from 0 up. It starts at 1 unless given `init`; see `Interval` for the arguments."""

    def __init__(self, *, init: Init = None, shape: Shape = None):
        super().__init__(0, np.inf, init=init, shape=shape)


class Simplex(Parameter):
    """`k` probabilities that sum to one. `shape` makes a stack, such as a transition matrix."""

    range = "non-negative values that sum to 1"

    def __init__(self, k: int, *, init: Init = None, shape: Shape = None):
        self.event, self.free_event = (check_count("k", k, 2),), (k - 1,)
        self._even = np.log(np.arange(k - 1, 0, -1))  # shifts u = 0 to equal probabilities
        super().__init__(init=init, shape=shape)

    def _log_parts(self, u: Array) -> Array:
        """Stick-breaking, in logarithms and unclipped, so that a bound is met exactly."""
        u, pad = u - self._even, [(0, 0)] * len(self.stack)
        left = jnp.cumsum(jax.nn.log_sigmoid(-u), axis=-1)
        return jnp.pad(jax.nn.log_sigmoid(u), [*pad, (0, 1)]) + jnp.pad(left, [*pad, (1, 0)])

    def constrain(self, u: Array) -> Array:
        return jnp.exp(self._log_parts(u))

    def unconstrain(self, value: Array) -> Array:
        rest = jnp.cumsum(value[..., :0:-1], axis=-1)[..., ::-1]
        return jnp.log(value[..., :-1]) - jnp.log(rest) + self._even

    def log_jacobian(self, u: Array) -> Array:
        return jnp.sum(self._log_parts(u))

    def contains(self, value: np.ndarray) -> np.ndarray:
        return (value >= 0).all(axis=-1) & (np.abs(value.sum(axis=-1) - 1) < 1e-6)

    def edges(self) -> tuple[ArrayLike, ArrayLike]:
        return 0, 1

    def ends(self) -> EndFlags:
        return True, True, True

    def independent(self) -> np.ndarray:
        return np.arange(self.event[0]) < self.free_event[0]

    def complete(self, value: Array) -> Array:
        return value.at[..., -1].set(1 - jnp.sum(value[..., :-1], axis=-1))


class Ordered(Parameter):
    """`k` increasing numbers, all above `low` if it is given."""

    def __init__(self, k: int, *, low: float | None = None, init: Init = None, shape: Shape = None):
        self.event = self.free_event = (check_count("k", k),)
        self.low, self.high = -math.inf if low is None else float(low), math.inf
        self.range = f"increasing values above {self.low}"
        self._gaps = (np.arange(k) > 0) | math.isfinite(self.low)
        self._base = self.low if math.isfinite(self.low) else 0.0
        super().__init__(init=init, shape=shape)

    def constrain(self, u: Array) -> Array:
        steps = jnp.where(self._gaps, jnp.exp(jnp.where(self._gaps, u, 0)), u)
        return self._base + jnp.cumsum(steps, axis=-1)

    def unconstrain(self, value: Array) -> Array:
        steps = jnp.diff(value, axis=-1, prepend=self._base)
        return jnp.where(self._gaps, jnp.log(steps), steps)

    def log_jacobian(self, u: Array) -> Array:
        return jnp.sum(u * self._gaps)

    def contains(self, value: np.ndarray) -> np.ndarray:
        return np.diff(value, axis=-1, prepend=self.low) >= 0

    def edges(self) -> tuple[ArrayLike, ArrayLike]:
        return self.low, self.high

    def ends(self) -> EndFlags:
        return self._gaps, self._gaps, False

    def on_bound(self, value: Array, moved: Array, pinned: Array) -> Array:
        gaps = jnp.diff(value, axis=-1, prepend=self.low, append=self.high)
        return ((gaps[..., :-1] == 0) | (gaps[..., 1:] == 0)) & jnp.any(moved)


class _Matrix(Parameter):
    at_bound = SINGULAR
    _constraint: constraints.Constraint
    _offset: int  # the highest diagonal with free entries: 0 is the main one, -1 below it

    def __init__(self, d: int, *, init: Init = None, shape: Shape = None):
        self.event = (check_count("d", d, 1 - self._offset),) * 2
        self.free_event = (int(self.independent().sum()),)
        super().__init__(init=init, shape=shape)

    def constrain(self, u: Array) -> Array:
        return biject_to(self._constraint)(u)

    def unconstrain(self, value: Array) -> Array:
        return biject_to(self._constraint).inv(value)

    def log_jacobian(self, u: Array) -> Array:
        return jnp.sum(biject_to(self._constraint).log_abs_det_jacobian(u, self.constrain(u)))

    def contains(self, value: np.ndarray) -> np.ndarray:
        symmetric = np.isclose(value, value.swapaxes(-1, -2), atol=0).all(axis=(-1, -2))
        return symmetric & (np.linalg.eigvalsh(value)[..., 0] > 0)

    def independent(self) -> np.ndarray:
        return np.tri(self.event[0], k=self._offset, dtype=bool)

    def on_bound(self, value: Array, moved: Array, pinned: Array) -> Array:
        return moved

    def complete(self, value: Array) -> Array:
        return jnp.tril(value) + jnp.tril(value, -1).swapaxes(-1, -2)


class Covariance(_Matrix):
    """A symmetric positive definite `d` by `d` matrix. It starts at the identity."""

    range = "a symmetric positive definite matrix"
    _constraint, _offset = constraints.positive_definite, 0

    def edges(self) -> tuple[ArrayLike, ArrayLike]:
        return np.where(np.eye(self.event[0]), 0, -np.inf), np.inf

    def ends(self) -> EndFlags:
        diagonal = np.arange(self.free_event[0]) >= self.free_event[0] - self.event[0]
        return diagonal, diagonal, False


class Correlation(_Matrix):
    """A `d` by `d` correlation matrix. It starts at the identity."""

    range = "a symmetric positive definite matrix with ones on its diagonal"
    _constraint, _offset = constraints.corr_matrix, -1

    def constrain(self, u: Array) -> Array:
        return jnp.where(np.eye(self.event[0], dtype=bool), 1, super().constrain(u))

    def contains(self, value: np.ndarray) -> np.ndarray:
        unit = np.isclose(np.diagonal(value, axis1=-1, axis2=-2), 1).all(axis=-1)
        return unit & super().contains(value)

    def edges(self) -> tuple[ArrayLike, ArrayLike]:
        return -1, 1

    def ends(self) -> EndFlags:
        return True, True, True
