"""How much of the information each unit holds, and the sandwich's correction for that.

A unit is a cluster or a row. The fit leans towards it by its leverage `P`, its share of the
information, so its score is too small by a factor of `(I - P)^(1/2)`. In a linear regression `P`
has the eigenvalues of the unit's block of the hat matrix, and undoing the factor gives CR2 and HC2.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from numpyro.distributions import Distribution

from estimax.information.closed_forms import features_of
from estimax.information.kernels import best_method
from estimax.model.distributions import unwrapped
from estimax.model.objective import Inputs, Objective
from estimax.results.freedom import ALONE, Leverages
from estimax.simulate import simulation
from estimax.solve.derivatives import expand, slopes

type _Inflation = tuple[Array, Array, Array]

NOTICEABLE = 0.005  # a leverage below this changes the width of an interval by under 1%
HIGH = 0.05  # one below this leaves at least 20 degrees of freedom
_MOST_UNITS = 1024  # that get a matrix each
_CHEAP_NUMBERS, _MOST_NUMBERS = 2**18, 2**22  # in all of those matrices
_ROUNDING = 0.4  # the power of the machine's precision by which a leverage may leave [0, 1]
_CAP = 0.75  # on leverages that are noisy, as Fay and Graubard (2001) chose


def rounded_up(count: int) -> int:
    """To a power of two, so that few different counts need compiling."""
    return 1 << (count - 1).bit_length()


def room_for(units: int, high: int, size: int) -> int:
    """How many units get a matrix: all while that is cheap, and the `high` ones while there is
    memory."""
    wanted = max(min(units, _CHEAP_NUMBERS // size**2), high, 1)
    return min(rounded_up(wanted), _MOST_UNITS, max(_MOST_NUMBERS // size**2, 1))


class Units(NamedTuple):
    """The rows or clusters of one data set, at its estimate `x`."""

    objective: Objective
    inputs: Inputs
    x: Array
    root: Array  # of the inverse curvature: its columns are steps of one standard error
    codes: Array | None  # each row's cluster
    weights: Array  # of each row within its unit
    counts: Array  # how many times each unit occurs

    def screened(self) -> Array:
        """Roughly each unit's greatest leverage, at about the cost of the scores."""

        def along(axis: Array) -> Array:
            def slope(t: Array) -> Array:
                return slopes(lambda t: self._terms(self.x + t[0] * axis), t)[0]

            return jnp.abs(self._summed(-slopes(slope, jnp.zeros(1))[0]))

        def add(found: tuple[Array, Array], axis: Array) -> tuple[tuple[Array, Array], None]:
            share = self.objective.repaired(along)(axis)
            return (found[0] + share, jnp.maximum(found[1], share)), None

        trace, greatest = lax.scan(add, (jnp.zeros_like(self.counts),) * 2, self.root.T)[0]
        if self.codes is None:
            return trace
        rows = jax.ops.segment_sum(1.0 * (self.weights > 0), self.codes, len(self.counts))
        return jnp.maximum(greatest, trace / jnp.clip(rows, 1, len(self.x)))

    def corrected(self, totals: Array, rough: Array, room: int) -> tuple[Array, Leverages]:
        """Each unit's influence on `x`, from its score in `totals`; and the shares behind that.

        The `room` units with the most `rough` leverage get the whole correction, and the others
        a factor: their own for a row, and that of equal shares for a cluster.
        """
        size, count = len(self.x), len(self.counts)
        chosen = lax.top_k(jnp.where(self.counts > 0, rough, -1), min(room, count))[1]
        chosen = jnp.pad(chosen, (0, room - len(chosen)), constant_values=count)
        counts = self.counts.at[chosen].get(mode="fill", fill_value=0)
        shares, whole = self._information(chosen)
        whole += expand(self._penalty, jnp.zeros(size)).curvature
        factor = jnp.linalg.cholesky(whole + ALONE**2 * jnp.eye(size))
        whiten = jax.scipy.linalg.solve_triangular(factor, jnp.eye(size), lower=True)
        inflation, values, vectors = _inflation(whiten @ shares @ whiten.T)

        totals, units = self.root.T @ totals, jnp.sum(self.counts)
        picked = whiten @ totals.at[:, chosen].get(mode="fill", fill_value=0)
        adjusted = factor @ jnp.einsum("gij,jg->ig", inflation, picked)
        typical = jnp.minimum(rough, _CAP)[None] if self.codes is None else 1 / units
        totals = (totals * lax.rsqrt(1 - typical)).at[:, chosen].set(adjusted, mode="drop")
        axes = slopes(lambda x: self.objective.declared(x, self.inputs), self.x).T
        others = jnp.sum(self.counts.at[chosen].set(0, mode="drop"))
        leverages = Leverages(axes @ self.root @ factor, values, vectors, counts, others)
        return self.root @ totals, lax.stop_gradient(leverages)

    def _information(self, chosen: Array) -> tuple[Array, Array]:
        """That of the `chosen` units, and that of all, in the coordinates of `root`.

        It is the expected information if that has a closed form. The observed one also varies
        with the residuals, wherever there is a dispersion or a link that is not canonical.
        """
        column = (
            self._expected() if best_method(self.objective) == "closed form" else self._observed
        )

        def summed(axis: Array) -> tuple[Array, Array]:
            each = jax.vmap(self._summed)(column(axis))
            return each.at[:, chosen].get(mode="fill", fill_value=0), each @ self.counts

        shares, whole = lax.map(summed, jnp.eye(len(self.x)))
        return jnp.moveaxis(shares, -1, 0), whole

    def _expected(self) -> Callable[[Array], Array]:
        def at(x: Array) -> Distribution:
            p = self.objective.at(x, self.inputs)
            return simulation.distribution(self.objective, p, self.inputs)

        whole = at(self.x)
        here = unwrapped(whole)
        features = features_of(here)
        assert features is not None
        shape = whole.shape()[: len(whole.shape()) - here.event_dim]

        @self.objective.with_derivatives
        def by_row(x: Array) -> Array:
            found = features(unwrapped(at(x)), here)
            return jnp.broadcast_to(found, (*shape, found.shape[-1])).reshape(shape[0], -1)

        changes = self.objective.repaired(lambda x: slopes(by_row, x))(self.x)
        changes = jnp.tensordot(self.root.T, changes, 1)
        return lambda axis: jnp.sum(changes * jnp.tensordot(axis, changes, 1)[None], axis=-1)

    def _observed(self, axis: Array) -> Array:
        def scores(t: Array) -> Array:
            start = self.x + t[0] * self.root @ axis
            return slopes(lambda u: self._terms(start + self.root @ u), jnp.zeros_like(start))

        return -self.objective.repaired(lambda t: slopes(scores, t))(jnp.zeros(1))[0]

    def _terms(self, x: Array) -> Array:
        return self.objective.terms(self.objective.at(x, self.inputs), self.inputs)

    def _penalty(self, t: Array) -> Array:
        x = self.x + self.root @ t
        return jnp.asarray(self.objective.penalty(x, self.objective.at(x, self.inputs)))

    def _summed(self, rows: Array) -> Array:
        rows = jnp.where(self.weights > 0, self.weights * rows, 0)
        if self.codes is None:
            return rows
        return jax.ops.segment_sum(rows, self.codes, len(self.counts))


@jax.custom_jvp
def _inflation(shares: Array) -> _Inflation:
    """`(I - P)^(-1/2)` for each share `P`, and the eigenvalues and eigenvectors that it used."""
    values, vectors = jnp.linalg.eigh(shares)
    # Shares of the observed information can be negative, and then another can pass 1 by chance.
    is_noisy = jnp.any(jnp.abs(values - 0.5) > 0.5 + jnp.finfo(values.dtype).eps ** _ROUNDING)
    is_alone = jnp.abs(values - 1) < ALONE
    values = jnp.where(is_noisy & ~is_alone, jnp.minimum(values, _CAP), values)
    return (vectors * _factors(values)[:, None]) @ vectors.mT, values, vectors


@_inflation.defjvp
def _inflation_slope(
    primals: tuple[Array], tangents: tuple[Array]
) -> tuple[_Inflation, _Inflation]:
    """By divided differences, since eigenvectors have no derivative where eigenvalues repeat."""
    found = _, values, vectors = _inflation(*primals)
    factors = jnp.where(values == _CAP, 0, _factors(values))
    a, b = factors[:, None], factors[:, :, None]
    change = vectors.mT @ tangents[0] @ vectors * (a * b) ** 2 / jnp.where(a + b > 0, a + b, 1)
    return found, (vectors @ change @ vectors.mT, jnp.zeros_like(values), jnp.zeros_like(vectors))


def _factors(values: Array) -> Array:
    """Zero where a unit alone determines a direction: its score there is zero too."""
    return jnp.where(values < 1 - ALONE, lax.rsqrt(jnp.maximum(1 - values, ALONE)), 0)
