"""Allowing for estimated parameters in the limits for a new observation.

Each limit lies some distance from the centre of the fitted distribution. That distance and the
centre both have errors, and the t interval of a linear regression says what to do about each.
So every model is treated as one, row by row and tail by tail, on a scale that has no bounds.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.polynomial import Chebyshev, Polynomial
from scipy import special

from estimax.model.distributions import unwrapped
from estimax.model.objective import Inputs, Objective
from estimax.results.fit import Fit
from estimax.results.quick import student as in_table
from estimax.simulate import simulation
from estimax.simulate.quantiles import quantile
from estimax.solve.derivatives import slopes
from estimax.solve.newton import off_round_numbers
from estimax.types import Numbers
from estimax.uncertainty import predictive
from estimax.uncertainty.derived import two_sided
from estimax.uncertainty.intervals import central

_DEGREE = 18  # of a polynomial in 1 / freedom, which then gives Student's t to about 7 digits
_FEWEST = 5  # values that a spread is taken to rest on. Student's tails overstate a greater doubt
_STEP = 0.2  # of a difference between simulations, in standard errors
_MOST_DRAWN = 2**22  # numbers in all those simulations together,
_LEAST_DRAWS = 250  # unless that leaves fewer draws than this for each


class Allowance(NamedTuple):
    """All that the widening needs to know about a fit."""

    tails: np.ndarray  # the chances below the low limit, the median and the high limit
    axes: np.ndarray  # rows of independent errors of the estimate: `axes.T @ axes` is `cov`
    multiple: float  # the normal quantile
    student: np.ndarray  # the coefficients of log(t / multiple), as a polynomial in 1 / freedom
    used: float  # the degrees of freedom that fitting took from a spread
    observed: float  # how many values

    @classmethod
    def of(cls, fit: Fit, level: float) -> Allowance:
        tails, multiple = np.array([1 - level, 1, 1 + level]) / 2, two_sided(level)
        student = Chebyshev.interpolate(
            lambda x: np.log(special.stdtrit(1 / x, tails[-1]) / multiple), _DEGREE, (0, 1)
        )
        count = fit.n_obs * fit.metadata.values_per_row
        # Whether there is a spread to correct shows in each row, so ask as if there were.
        stretch = in_table(replace(fit.metadata, has_dispersion=True), fit.n_obs, None)[1]
        used = 0.0 if fit.cov_kind == "reduced" else count * (1 - stretch**-2)
        powers = student.convert(kind=Polynomial).coef[::-1]
        return cls(tails, _axes(np.asarray(fit.cov)), multiple, powers, used, count)


def table_multiple(fit: Fit, level: float) -> float:
    """How many standard errors an interval reaches to each side, as in the fit's table."""
    own = np.asarray(fit.freedom()) if fit.cov_kind == "sandwich" else None
    freedom, stretch = in_table(fit.metadata, fit.n_obs, own)
    return special.stdtrit(np.nanmin(freedom), (1 + level) / 2) * stretch


def _axes(cov: np.ndarray) -> np.ndarray:
    """The symmetric root of the correlations, which no change of units alters. An entry whose
    error does not exist is held still."""
    cov = np.where(np.isfinite(cov), cov, 0)
    errors = np.sqrt(np.abs(np.diag(cov)))
    units = np.where(errors > 0, errors, 1)
    values, vectors = np.linalg.eigh(cov / units / units[:, None])
    return (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T * errors


def exact(
    objective: Objective, inputs: Inputs, point: Array, allowance: Allowance
) -> tuple[Array, Array]:
    """The limits, from the distribution's own quantiles. It raises or is NaN as `quantile` is."""
    split = objective.space.entries.split
    fitted = simulation.distribution(objective, split(point), inputs)

    @objective.with_derivatives
    def marks(point: Array) -> Array:
        found = simulation.distribution(objective, split(point), inputs)
        if not fitted.is_discrete:
            return _smooth_quantiles(found, allowance.tails)
        mean = predictive.mean(objective, split(point), inputs)
        return _moments(mean, jnp.broadcast_to(found.variance, mean.shape))

    values = marks(point := off_round_numbers(point))
    if fitted.is_discrete:
        low, high = quantile(fitted, jnp.asarray(allowance.tails[::2]))
        values = jnp.stack([low, values[0], high])
    moves = _moves(marks, point, allowance.axes)
    return widened(objective, inputs, point, values, moves, allowance)


def simulated(
    draw: Callable[[np.ndarray, int], np.ndarray],
    drawn: np.ndarray,
    fit: Fit,
    allowance: Allowance,
) -> tuple[np.ndarray, np.ndarray]:
    """The `values` and `moves` for `widened`, given what was `drawn` at the estimate.

    `draw(point, count)` must use the same random numbers at every point.
    """
    point, level = np.asarray(fit.optimum.estimate), allowance.tails[2] - allowance.tails[0]
    is_count = drawn.dtype.kind != "f" or not np.any(drawn % 1)

    def limits(draws: np.ndarray) -> np.ndarray:
        low, high = central(draws, level, method="inverted_cdf")
        return np.stack([low, draws.mean(0) if is_count else np.median(draws, axis=0), high])

    def marks(point: np.ndarray) -> np.ndarray:
        draws = draw(point, count)
        return np.asarray(_moments(draws.mean(0), draws.var(0))) if is_count else limits(draws)

    each = _MOST_DRAWN // (drawn[0].size * len(point))
    count = min(max(each, _LEAST_DRAWS), len(drawn))
    room = np.abs(fit.metadata.ranges - point).min(axis=0)
    here = marks(point)
    moves = np.zeros((len(point), *here.shape))
    for i, axis in enumerate(allowance.axes):
        if (moved := axis != 0).any():
            step = _STEP * min(1, np.min(room[moved] / np.abs(axis[moved])))
            moves[i] = (marks(point + step * axis) - here) / step
    return limits(drawn).astype(float), moves


def widened(
    objective: Objective,
    inputs: Inputs,
    point: Array,
    values: Array,
    moves: Array,
    allowance: Allowance,
) -> tuple[Array, Array]:
    """The limits.

    `values` holds the plug-in low limit, the centre and the high limit. `moves` holds how far each
    goes along each axis of the errors; or for counts, how far their `_moments` do.
    """
    low, high = _firm_ends(objective, inputs, point, allowance.axes)
    widen = _of_counts if moves.shape[1] == 2 else _of_measurements
    found = jnp.clip(widen(values, moves, low, high, allowance), low, high)
    return jnp.minimum(found[0], values[0]), jnp.maximum(found[1], values[2])


def _of_measurements(
    values: Array, moves: Array, low: Array, high: Array, allowance: Allowance
) -> Array:
    scale = _Scale.holding(values, low, high)
    values, stretched = jax.jvp(scale.forward, (values,), (jnp.ones_like(values),))
    moves *= stretched
    distance = values[::2] - values[1]
    doubt = jnp.sum((moves[:, ::2] - moves[:, 1:2]) ** 2, axis=0) / distance**2
    band = allowance.multiple * jnp.linalg.norm(moves[:, 1], axis=0)
    return scale.back(_limits(values, band, jnp.where(distance == 0, 0, doubt), allowance))


def _of_counts(values: Array, moves: Array, low: Array, high: Array, allowance: Allowance) -> Array:
    """A count stands for the numbers that round to it, so zero has a place on a log scale."""
    moves = jnp.where(jnp.isfinite(moves), moves, 0)  # a category has no moments
    mean = jnp.where(jnp.isfinite(values[1]), values[1], values[0])
    of_mean, of_spread = moves[:, 0], moves[:, 1]
    variance = jnp.sum(of_mean**2, axis=0)
    # What the mean says about the spread, as it says all of a Poisson's, is in the band already.
    tied = jnp.where(variance > 0, jnp.sum(of_mean * of_spread, axis=0) / variance, 0)
    doubt = jnp.sum((of_spread - tied * of_mean) ** 2, axis=0)
    ends = predictive.around(mean, allowance.multiple * jnp.sqrt(variance), low, high)
    scale = _Scale(low - 0.5, high + 0.5)
    band = scale.forward(jnp.stack(ends)) - scale.forward(mean)
    values = values.at[1].set(jnp.clip(mean, values[0], values[2]))  # a rare count's lies outside
    return jnp.floor(scale.back(_limits(scale.forward(values), band, doubt, allowance)) + 0.5)


def _moments(mean: Numbers, variance: Numbers) -> Array:
    """A count's quantiles move in jumps, so its mean and log-spread are followed instead."""
    return jnp.stack([mean, jnp.log(variance) / 2])


def _limits(values: Array, band: Array, doubt: Array, allowance: Allowance) -> Array:
    """The t interval. `band` is how far the centre's own normal interval reaches, and `doubt` the
    variance of the logarithm of each limit's distance from the centre.

    A normal sample of `size` values would know its spread as well. That is too small by the share
    of them that went into fitting, and has the rest as its degrees of freedom.
    """
    size = jnp.maximum(1 / (2 * doubt), jnp.minimum(_FEWEST, allowance.observed))
    left = 1 - allowance.used / jnp.maximum(size, allowance.observed)
    student = jnp.exp(jnp.polyval(allowance.student, 1 / jnp.maximum(size * left, 1)))
    further = 1 + allowance.multiple**2 * (doubt - 1 / (2 * size))  # for what `size` leaves out
    reach = student * jnp.sqrt((further * (values[::2] - values[1]) ** 2 + band**2) / left)
    return jnp.stack([values[1] - reach[0], values[1] + reach[1]])


class _Scale(NamedTuple):
    """The log or logit scale of a range, or the values' own if it has no ends."""

    low: Array
    high: Array

    @classmethod
    def holding(cls, values: Array, low: Array, high: Array) -> _Scale:
        """An end that one of the `values` lies on, as a censored one can, is left out."""
        is_above, is_below = jnp.all(values > low, axis=0), jnp.all(values < high, axis=0)
        return cls(jnp.where(is_above, low, -np.inf), jnp.where(is_below, high, np.inf))

    def forward(self, y: Array) -> Array:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        ratio = jnp.where(has_low, y - self.low, 1) / jnp.where(has_high, self.high - y, 1)
        return jnp.where(has_low | has_high, jnp.log(ratio), y)

    def back(self, u: Array) -> Array:
        has_low, has_high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        both = self.low + (self.high - self.low) * jax.nn.sigmoid(u)
        one = jnp.where(has_low, self.low + jnp.exp(u), self.high - jnp.exp(-u))
        return jnp.where(has_low & has_high, both, jnp.where(has_low | has_high, one, u))


def _moves(function: Callable[[Array], Array], point: Array, axes: Numbers) -> Array:
    """How far each value goes along each axis. An entry that is held still may have no slope."""
    jacobian = slopes(lambda x: function(x).ravel(), point)
    found = axes @ jnp.where(jnp.any(axes != 0, axis=0)[:, None], jacobian, 0)
    return found.reshape(len(axes), *jax.eval_shape(function, point).shape)


def _firm_ends(objective: Objective, inputs: Inputs, point: Array, axes: Numbers) -> Array:
    """Of the observed values' range. An end that is itself estimated may be crossed."""

    def both(point: Array) -> Array:
        found = predictive.range_of(predictive.mean, objective, inputs, point)
        return jnp.stack(jnp.broadcast_arrays(*found)).astype(float)

    is_free = jnp.any(axes != 0, axis=0) if len(axes) == len(point) else True  # or has effects
    direction = is_free * jnp.sqrt(jnp.arange(2.0, len(point) + 2))  # so that nothing cancels
    ends, slope = both(point), slopes(lambda t: both(point + t * direction), jnp.zeros(1))[0]
    return jnp.where(slope == 0, ends, jnp.full_like(ends, np.inf).at[0].set(-np.inf))


def _smooth_quantiles(found: dist.Distribution, tails: Numbers) -> Array:
    """`quantile`, with derivatives for the distributions that NumPyro has none for."""

    def standard(kind: type[dist.Distribution], *shapes: ArrayLike) -> Array:
        """By a difference in each shape, which is often one number for all the rows."""
        held = [lax.stop_gradient(shape * ones) for shape in shapes]
        step = jnp.finfo(ones.dtype).eps ** 0.4
        values = here = quantile(kind(*held), levels)
        for i, shape in enumerate(shapes):
            there = quantile(kind(*held[:i], held[i] * (1 + step), *held[i + 1 :]), levels)
            values += (there - here) / step * (shape - held[i]) / held[i]
        return values

    inner, levels, ones = unwrapped(found), jnp.asarray(tails), jnp.ones((1,) * len(found.shape()))
    if found.event_dim:
        raise NotImplementedError
    if isinstance(inner, dist.Gamma):
        values = standard(dist.Gamma, inner.concentration) / inner.rate
    elif isinstance(inner, dist.StudentT):
        values = inner.loc + inner.scale * standard(dist.StudentT, inner.df)
    elif isinstance(inner, dist.Beta):
        values = standard(dist.Beta, inner.concentration1, inner.concentration0)
    elif isinstance(inner, dist.Weibull):
        values = inner.scale * quantile(dist.Exponential(ones), levels) ** (1 / inner.concentration)
    else:
        values = quantile(found, levels)
        if not type(inner).icdf.__module__.startswith("numpyro."):
            # A quantile that is found by bisection has no slope. This step of Newton's has no
            # length, but supplies whatever slope is missing.
            chance = jax.vmap(inner.cdf)(values)
            density = lax.stop_gradient(jnp.exp(jax.vmap(inner.log_prob)(values)))
            values -= (chance - lax.stop_gradient(chance)) / density
    return jnp.broadcast_to(values, (len(levels), *found.shape()))
