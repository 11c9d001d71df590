"""Censoring, where values beyond a limit are counted, and truncation, where they are lost."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from estimax.data import columns, levels
from estimax.errors import DataError, ModelError, listed
from estimax.families import tails
from estimax.families.base import (
    built_on,
    number_or_column,
    remembered,
    require_distribution,
    response,
    started_on,
    with_response,
)
from estimax.families.design import raw_columns
from estimax.families.tails import Tailed, guarded_log_prob
from estimax.model.distributions import ends, unwrapped
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.tails import Tails, interior, log_between, log_tails
from estimax.simulate.quadrature import HEAVY_TAIL, Panels, far, integrate
from estimax.simulate.samplers import draw
from estimax.types import Data

type Limit = float | str


class _Limited(Tailed):
    pytree_data_fields = ("base", "low", "high")

    @constraints.dependent_property(event_dim=0)
    def support(self) -> constraints.Constraint:
        low, high = ends(self.base)
        low, high = tails.either("maximum", low, self.low), tails.either("minimum", high, self.high)
        return tails.span(low, high, self.base.support.is_discrete)

    def _atoms(self) -> list[tuple[ArrayLike, Array]]:
        return []

    @property
    def mean(self) -> Array:
        """By quadrature; NaN if that misses some of the mass, or the tails are too heavy."""
        if self.base.support.is_discrete:
            raise NotImplementedError  # a plain sum over the support serves
        rule = Panels(self.log_prob, *ends(self), self.batch_shape).rule()
        mass, first, size, tail = integrate(
            rule, self.log_prob, lambda y, m: (m, m * y, m * abs(y), far(m) * abs(y))
        )
        for place, log_chance in self._atoms():
            mass += jnp.exp(log_chance)
            first += jnp.exp(log_chance) * jnp.where(jnp.isinf(place), 0, place)
        return jnp.where((jnp.abs(mass - 1) > 1e-6) | (tail > HEAVY_TAIL * size), np.nan, first)


class Truncated(_Limited):
    def _ends(self) -> tuple[Tails, Tails]:
        start = tails.just_below(self.base, self.low)
        return log_tails(self.base, start), log_tails(self.base, self.high)

    def log_prob(self, value: Array) -> Array:
        mass = log_between(*self._ends())
        found = guarded_log_prob(self.base, value) - jnp.where(mass == -np.inf, np.nan, mass)
        return jnp.where(self.support(value), found, -np.inf)

    def log_bins(self, edges: Array) -> Array:
        """From one look at the base's tails, which is far quicker to compile than three."""
        inside = jnp.clip(edges, self.low, self.high)
        logs = tails.log_bins(self.base, jnp.hstack([self.low, inside, self.high]))
        return logs[1:-1] - jax.nn.logsumexp(logs)

    def icdf(self, q: Array) -> Array:
        """By the base's own, if it has one and enough of its mass is kept to leave it digits."""
        q = jnp.broadcast_to(q, jnp.broadcast_shapes(jnp.shape(q), self.batch_shape))
        search, ends = partial(super().icdf, q), self._ends()
        below, mass = jnp.exp(ends[0][0]), jnp.exp(log_between(*ends))
        if self.base.support.is_discrete or isinstance(self.base, Tailed):
            return search()
        try:
            found = unwrapped(self.base).icdf(jnp.minimum(below + q * mass, 1 - 1e-16))
        except NotImplementedError, ImportError:
            return search()
        found = jax.lax.stop_gradient(jnp.clip(found, self.low, self.high))
        return jax.lax.cond(jnp.all(mass > 1e12 * jnp.finfo(mass.dtype).eps), lambda: found, search)

    def log_tails(self, x: Array) -> Tails:
        (start, stop), here = self._ends(), log_tails(self.base, x)
        mass = log_between(start, stop)
        return log_between(start, here) - mass, log_between(here, stop) - mass


class Censored(_Limited):
    """The base distribution, with all that lies beyond each limit moved onto it."""

    def _atoms(self) -> list[tuple[ArrayLike, Array]]:
        right = log_tails(self.base, tails.just_below(self.base, self.high))[1]
        return [(self.low, log_tails(self.base, self.low)[0]), (self.high, right)]

    def log_prob(self, value: Array) -> Array:
        (_, left), (_, right) = self._atoms()
        found = jnp.where(value == self.high, right, guarded_log_prob(self.base, value))
        return jnp.where(self.support(value), jnp.where(value == self.low, left, found), -np.inf)

    def log_tails(self, x: Array) -> Tails:
        return log_tails(self.base, x)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        drawn = draw(self.base, key, self.shape(sample_shape))
        return jnp.clip(drawn, self.low, self.high)


def _limited(kind: type[_Limited], model: Model, low: Limit, high: Limit) -> Model:
    if not isinstance(low, str) and not isinstance(high, str):
        if not low < high:
            raise ModelError(f"low must be below high, but they are {low} and {high}.")
        if np.isinf(low) and np.isinf(high):
            raise ModelError("Give a limit, as low= or high=.")

    def distribution(p: Namespace, data: Data) -> _Limited:
        limits = (number_or_column(limit, data) for limit in (low, high))
        return kind(model.log_density(p, data), *limits)

    return built_on(model, distribution)


def _with_marks(model: Model, marks: Sequence[str], data: Data) -> Data:
    data = model.prepare(data)
    if not marks or list(columns.split(data)) == [columns.ARRAY]:
        return data
    raws = raw_columns(data)
    for name in set(raws).intersection(marks):
        if levels.are_words(labels := columns.read(name, raws[name]).labels):
            raise DataError(
                f"The column {name!r} must be 1 for a censored row and 0 for others, but it "
                f"holds {listed(map(repr, labels or ()))}. Compare it with the label that you mean."
            )
    return raws


@remembered
def truncated(model: Model, low: Limit = -np.inf, high: Limit = np.inf) -> Model:
    """`model`, for data in which values outside `[low, high]` are never seen.

    Args:
        model: A family, a regression, or any model of single numbers with `observed=`.
        low: A number, or a column with a limit for each row, such as an age at entry. Limits
            are included, so counts that cannot be zero have `low=1`.
        high: Likewise.
    """
    require_distribution(model, "Truncation")
    return _limited(Truncated, model, low, high)


@remembered
def censored(
    model: Model,
    low: Limit = -np.inf,
    high: Limit = np.inf,
    *,
    left: str | None = None,
    right: str | None = None,
    until: str | None = None,
) -> Model:
    """`model`, for data in which some values are known only to lie beyond a point.

    Give either the limits, or columns that mark the censored rows. Only a model with limits can
    simulate, since marks do not say where the other rows would have been censored.

    Args:
        model: A family, a regression, or any model of single numbers with `observed=`.
        low: A number or a column. Anything at or below it is recorded as `low`.
        high: Anything at or above it is recorded as `high`.
        left: A column that is 1 where the true value is at most the recorded one, else 0.
        right: A column that is 1 where the true value exceeds the recorded one, else 0.
        until: A column of upper ends: the true value is above the recorded one and at most
            this. It may be infinite. Where the two are equal, the value is exact.
    """
    require_distribution(model, "Censoring")
    if left is None and right is None and until is None:
        return _limited(Censored, model, low, high)
    if (low, high) != (-np.inf, np.inf):
        raise ModelError("Give either limits (low, high) or columns (left, right, until).")
    if not all(isinstance(name, str | None) for name in (left, right, until)):
        raise ModelError("left, right and until name columns. For a fixed limit use low or high.")

    def log_density(p: Namespace, data: Data) -> Array:
        marks = [number_or_column(name or 0, data) for name in (left, right)]
        base, y = model.log_density(p, data), response(model.observed, data)
        end, here = number_or_column(until, data), log_tails(base, y)
        is_exact = (marks[0] != 1) & (marks[1] != 1) & (True if until is None else end == y)
        # The density is not wanted at a censored value, and may have no slope there, as at zero.
        found = guarded_log_prob(base, jnp.where(is_exact, y, interior(base)))
        if until is not None:
            found = jnp.where(end == y, found, log_between(here, log_tails(base, end)))
        for name, mark, tail in zip((left, right), marks, here, strict=True):
            if name:  # a mark that is neither 0 nor 1 makes its row impossible
                found = jnp.where(mark == 1, tail, jnp.where(mark == 0, found, -np.inf))
        return jnp.where(marks[0] * marks[1] == 1, -np.inf, found)

    def typical(data: Data) -> Data:
        """For the starts, since an end may be infinite, or zero under a logarithm."""
        y, end = response(model.observed, data), number_or_column(until, data)
        middle = jnp.where(jnp.isinf(end), y, jnp.where(jnp.isinf(y), end, (y + end) / 2))
        return with_response(model.observed, data, middle)

    return built_on(
        model,
        log_density,
        params=model.params if until is None else started_on(model.params, typical),
        observed=None,
        centre=None,
        prepare=partial(_with_marks, model, [name for name in (left, right) if name]),
        inner=model,
    )
