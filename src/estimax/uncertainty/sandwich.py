"""Errors that stay right when the model is wrong, or its observations are dependent."""

from dataclasses import dataclass, replace
from functools import partial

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
from estimax.parallel.members import map_members
from estimax.results.context import Source
from estimax.results.fit import Fit, array_module
from estimax.solve.derivatives import Quadratic, expand
from estimax.solve.linalg import invert
from estimax.solve.newton import off_round_numbers
from estimax.types import Data
from estimax.uncertainty.clusters import cluster_codes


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

    Args:
        fit: A fit, single or batched, whose log-density has a term for each observation.
        cluster: Each row's cluster, as an array or as the name of a column. Rows of one cluster
            may depend on each other in any way.
        lags: For rows in time order, allow for autocorrelation up to this lag (Newey and West).
        correction: Whether to multiply by `G / (G - 1) * (n - 1) / (n - k)`, for `G` clusters or
            rows and `k` free dimensions. By default for clusters only, as statsmodels does.
        model: For a pickled fit.
        data: For a pickled fit.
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
    sandwich = _Sandwich(lags or 0, corrected)
    cov = None if is_traced() else map_members(task, sandwich, (fit.optimum.x,), (codes,))
    # Repairing NaN derivatives costs more, so it is left until needed, unless a trace hides that.
    if cov is None or np.any((cov != cov) & (fit.cov == fit.cov)):
        cov = map_members(task.changed(repair=True), sandwich, (fit.optimum.x,), (codes,))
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
    )
    if is_lacking or not (is_traced() or np.all(fit.ok)):
        warn(found.message)
    return found


@dataclass(frozen=True)
class _Sandwich:
    lags: int
    corrected: bool

    def __call__(
        self, objective: Objective, inputs: Inputs, x: Array, codes: Array | None
    ) -> Array:
        def derivatives(x: Array, inputs: Inputs) -> tuple[Quadratic, Array]:
            expanded = expand(lambda x: objective(x, inputs), x)
            return expanded, kernels.scores(objective, inputs, x)

        expanded, scores = objective.repaired(derivatives)(off_round_numbers(x), inputs)
        counts = objective.counts(inputs)
        n, weights = jnp.sum(counts), jnp.where(counts > 0, objective.weights(inputs), 0)[None]
        scores = jnp.where(weights > 0, scores, 0)
        scores -= jnp.sum(weights * scores, axis=1, keepdims=True) / n  # a prior moves their mean
        repeated = objective.signature.weights == "frequency" and codes is None
        scores, units = (jnp.sqrt(weights) if repeated else weights) * scores, n
        totals, inverse = scores, invert(expanded.curvature)
        if codes is not None:
            summed = partial(jax.ops.segment_sum, segment_ids=codes, num_segments=len(codes))
            totals, units = lax.map(summed, scores), jnp.sum(summed(counts) > 0, dtype=float)
        influence = inverse @ totals
        padded = jnp.pad(influence, [(0, 0), (self.lags, 0)])

        def add_lag(lag: Array, total: Array) -> Array:
            earlier = lax.dynamic_slice_in_dim(padded, self.lags - lag, total.shape[1], axis=1)
            return total + 2 * (1 - lag / (self.lags + 1)) * earlier

        cov = influence @ lax.fori_loop(1, self.lags + 1, add_lag, influence).T
        if self.corrected:
            cov *= units / (units - 1) * (n - 1) / (n - len(x))
        unseen = unsupported(inverse, scores, totals, codes)
        return kernels.declared_sandwich(objective, inputs, x, cov, inverse, unseen)
