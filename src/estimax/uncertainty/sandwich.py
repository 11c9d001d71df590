"""Errors that stay right when the model is wrong, or its observations are dependent."""

from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.environment import is_traced, lenient
from estimax.errors import ModelError, check_count, check_dense, warn
from estimax.estimate import kernels
from estimax.estimate.support import UNSUPPORTED, lacks_errors, unsupported
from estimax.model.independence import require_terms
from estimax.model.model import Model
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import map_members
from estimax.results.context import Source
from estimax.results.fit import Fit, array_module
from estimax.results.freedom import Leverages
from estimax.solve.derivatives import Quadratic, expand
from estimax.solve.linalg import invert
from estimax.solve.newton import off_round_numbers
from estimax.types import Data
from estimax.uncertainty.clusters import cluster_codes
from estimax.uncertainty.leverage import HIGH, NOTICEABLE, Units, room_for, rounded_up


@lenient
def robust(
    fit: Fit,
    *,
    cluster: Data = None,
    lags: int | None = None,
    correction: bool | None = None,
    model: Model | None = None,
    data: Data = None,
) -> Fit:
    """The same fit with the sandwich covariance, `inv(H) B inv(H)`.

    `H` is minus the Hessian, and `B` the covariance of the total score as the data show it. The
    result refuses profiles and likelihood-ratio tests, which would ignore the correction.

    By default `B` is the bias-reduced sum of `u u'` over clusters or rows, where
    `u = (I - P)^(-1/2) s` for one that has the score `s` and the share `P` of the information.
    Intervals and tests then use Student's t with Satterthwaite's degrees of freedom, which
    `fit.freedom()` gives. For a linear regression that is CR2, or without clusters HC2. Where no
    share is above about 0.5%, the default is `correction=True` for clusters and `False` for rows.

    Args:
        fit: A fit, single or batched, whose log-density has a term for each observation.
        cluster: Each row's cluster, as an array or as the name of a column. Rows of one cluster
            may depend on each other in any way.
        lags: For rows in time order, allow for autocorrelation up to this lag (Newey and West).
        correction: In place of the default, `False` for the plain sandwich (HC0, CR0), or `True`
            to multiply that by `G / (G - 1) * (n - 1) / (n - k)`, for `G` clusters or rows and `k`
            free dimensions. Both use the normal distribution. With `lags`, `False` is the default.
        model: For a pickled fit.
        data: For a pickled fit.

    Example:
        >>> fit = ex.mle(ex.families.normal(), [1.0, 2, 4, 5, 3, 3, 8, 6])
        >>> clustered = ex.robust(fit, cluster=[0, 0, 1, 1, 2, 2, 3, 3])
        >>> print(f"{clustered.errors[0]:.3f} {clustered.freedom()[0]:.1f}")
        1.173 3.0

    References:
        Bell and McCaffrey (2002), Survey Methodology 28, 169. Pustejovsky and Tipton (2018),
        Journal of Business and Economic Statistics 36, 672.
    """
    if not isinstance(fit, Fit):
        raise ModelError(f"ex.robust needs a fit, not {type(fit).__name__}.")
    if cluster is not None and lags is not None:
        raise ModelError("Give cluster= or lags=, not both.")
    task = fit.task(model, data)
    require_terms(task.objective, "A sandwich covariance")
    check_dense(fit.metadata.entries.size)
    note, codes = "Errors are robust to a wrong model.", None
    if lags is not None:
        note = f"Errors allow for autocorrelation to lag {lags}."
        lags = check_count("lags", lags, 0)
        if task.request.weighting == "frequency" or lags >= task.objective.n_terms:
            raise ModelError("lags= needs more rows than lags, in order, and no frequency weights.")
    if cluster is not None:
        codes = cluster_codes(task, cluster)
        note = f"Errors allow for dependence within {codes.max() + 1:,} clusters."
    corrected = cluster is not None if correction is None else correction
    slots = 0 if codes is None else rounded_up(int(codes.max()) + 1)
    sandwich = _Sandwich(lags or 0, corrected, slots)
    if correction is None and lags is None and task.objective.space.size:
        cov, leverages, *_ = _bias_reduced(fit, task, sandwich, codes)
    else:
        cov, leverages, *_ = _run(fit, task, sandwich, codes)
    if leverages is not None:
        note += " They are bias-reduced."
    xp = array_module(cov)
    cov = xp.where(xp.isnan(fit.cov), np.nan, cov)
    notes = (
        *(n for n in fit.metadata.notes if not n.startswith("Errors ") and n != UNSUPPORTED),
        note,
    )
    is_lacking = not is_traced() and lacks_errors(cov, fit.optimum.reason)
    notes += (UNSUPPORTED,) * is_lacking
    found = replace(
        fit,
        optimum=fit.optimum._replace(cov=cov),
        metadata=replace(fit.metadata, notes=notes),
        cov_kind="sandwich",
        source=fit.source if data is None else Source.of(task),
        leverages=leverages,
    )
    if is_lacking or not (is_traced() or np.all(fit.ok)):
        warn(found.message)
    return found


class _Found(NamedTuple):
    cov: Array
    leverages: Leverages | None
    greatest: Array  # roughly the greatest leverage, if that was looked for
    high: Array  # how many units have a high one


def _bias_reduced(fit: Fit, task: Task, sandwich: _Sandwich, codes: np.ndarray | None) -> _Found:
    """With many units, a cheaper pass first sees whether any has leverage to correct for."""
    size, rows = task.objective.space.size, max(part.objective.n_terms for part in task.parts)
    units = high = rows if codes is None else int(codes.max()) + 1
    is_certain = units * NOTICEABLE <= (size if codes is None else 1)  # by the average leverage
    if not (is_traced() or (is_certain and room_for(units, 0, size) >= units)):
        found = _run(fit, task, replace(sandwich, room=0), codes)
        if not np.any(found.greatest >= NOTICEABLE):
            return found
        high = int(np.max(found.high))
    return _run(fit, task, replace(sandwich, room=room_for(units, high, size)), codes)


def _run(fit: Fit, task: Task, sandwich: _Sandwich, codes: np.ndarray | None) -> _Found:
    # Repairing NaN derivatives costs more, so it is left until needed, unless a trace hides that.
    if not is_traced():
        found = map_members(task, sandwich, (fit.optimum.x,), (codes,))
        if not np.any((found.cov != found.cov) & (fit.cov == fit.cov)):
            return found
    return map_members(task.changed(repair=True), sandwich, (fit.optimum.x,), (codes,))


@dataclass(frozen=True)
class _Sandwich:
    lags: int
    corrected: bool
    slots: int  # at least as many as there are clusters
    room: int | None = None  # for the units' leverages; 0 only looks at them, and None does not

    def __call__(
        self, objective: Objective, inputs: Inputs, x: Array, codes: Array | None
    ) -> _Found:
        def derivatives(x: Array, inputs: Inputs) -> tuple[Quadratic, Array]:
            expanded = expand(lambda x: objective(x, inputs), x)
            return expanded, kernels.scores(objective, inputs, x)

        near = off_round_numbers(x)
        expanded, scores = objective.repaired(derivatives)(near, inputs)
        counts = objective.counts(inputs)
        n, weights = jnp.sum(counts), jnp.where(counts > 0, objective.weights(inputs), 0)[None]
        scores = jnp.where(weights > 0, scores, 0)
        scores -= jnp.sum(weights * scores, axis=1, keepdims=True) / n  # a prior moves their mean
        repeated = objective.signature.weights == "frequency" and codes is None
        scores = (jnp.sqrt(weights) if repeated else weights) * scores
        totals, inverse = scores, invert(expanded.curvature)
        if codes is not None:
            summed = partial(jax.ops.segment_sum, segment_ids=codes, num_segments=self.slots)
            totals, counts = lax.map(summed, scores), 1.0 * (summed(counts) > 0)
        influence = inverse @ totals
        padded = jnp.pad(influence, [(0, 0), (self.lags, 0)])

        def add_lag(lag: Array, total: Array) -> Array:
            earlier = lax.dynamic_slice_in_dim(padded, self.lags - lag, total.shape[1], axis=1)
            return total + 2 * (1 - lag / (self.lags + 1)) * earlier

        cov = influence @ lax.fori_loop(1, self.lags + 1, add_lag, influence).T
        if self.corrected:
            cov *= counts.sum() / (counts.sum() - 1) * (n - 1) / (n - len(x))
        leverages, rough = None, jnp.zeros(1)
        if self.room is not None:
            errors = jnp.sqrt(jnp.diag(inverse))
            root = errors[:, None] * jnp.linalg.cholesky(inverse / errors / errors[:, None])
            within = 1.0 * (weights[0] > 0) if repeated else weights[0]
            units = Units(objective, inputs, near, root, codes, within, counts)
            rough = units.screened()
        # A member of a batch that has no errors must not make work for the others.
        greatest = jnp.where(jnp.isnan(cov).all(), 0, jnp.max(jnp.nan_to_num(rough, nan=1.0)))
        if self.room:
            influence, leverages = units.corrected(totals, rough, self.room)
            # A member of a batch gets what it would alone, whatever the others need.
            matters = greatest >= NOTICEABLE
            cov = jnp.where(matters, influence @ influence.T, cov)
            leverages = leverages._replace(
                counts=matters * leverages.counts,
                others=jnp.where(matters, leverages.others, np.inf),
            )
        unseen = unsupported(inverse, scores, totals, codes)
        cov = kernels.declared_sandwich(objective, inputs, x, cov, inverse, unseen)
        return _Found(cov, leverages, greatest, jnp.sum(rough >= HIGH))
