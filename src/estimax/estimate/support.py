"""Finds the sandwich errors that do not exist.

A sandwich measures how the scores vary between rows or clusters. If one of them alone determines
some combination of the parameters, the fit makes its score zero, and that variation is unseen.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.solve.status import Reason
from estimax.solve.surface import when
from estimax.types import Numbers

UNSUPPORTED = (
    "Some errors are NaN, since a single row or cluster determines those parameters and shows "
    "nothing of how they vary. Pool such levels, or use the model's own errors."
)
_NOTHING = 1e-10  # as a share of a variance: what the solver's tolerance leaves of a zero score
_NOTICEABLE = 1e-6  # as a share of a variance


def unsupported(cov: Array, scores: Array, totals: Array, codes: Array | None) -> Array:
    """Columns that span the unseen directions, each one standard error long; the rest are zero.

    `cov` is the inverse curvature. `scores` has a column for each row, and `totals` one for each
    cluster that `codes` name; without clusters the two are the same.
    """
    errors = jnp.sqrt(jnp.diag(cov))
    root = errors[:, None] * jnp.linalg.cholesky(cov / errors / errors[:, None])

    def spectrum(columns: Array) -> tuple[Array, Array, Array]:
        values, axes = jnp.linalg.eigh(root.T @ (columns @ columns.T) @ root)
        return values, root @ axes, values <= _NOTHING * values[-1]

    values, axes, is_empty = spectrum(scores)
    if codes is None:
        return axes * is_empty

    def private() -> Array:
        """With a random mark on each cluster, a direction that reaches the rows of one cluster
        alone is an eigenvector of the marks' average, along which the marks do not vary."""
        unit = jnp.where(is_empty, 0, axes / jnp.sqrt(values))
        marks = jnp.asarray(np.random.default_rng(0).uniform(1, 2, len(codes)))[codes]
        shares = unit.T @ scores
        means, directions = jnp.linalg.eigh((shares * marks) @ shares.T)
        spread = jnp.sum((directions.T @ shares * (marks - means[:, None])) ** 2, axis=1)
        length = jnp.sqrt(jnp.where(is_empty, 0, 1 / values) @ directions**2)
        return jnp.where((spread < _NOTHING) & (means > 0.5), unit @ directions / length, 0)

    between = jnp.linalg.eigvalsh(root.T @ (totals @ totals.T) @ root)
    is_singular = between[0] <= _NOTHING * values[-1]
    return jnp.hstack([axes * is_empty, when(is_singular, private, jnp.zeros_like(cov))])


def withheld(sandwich: Array, model: Array, unseen: Array) -> Array:
    """`sandwich`, with NaN for each entry whose variance by the `model` is partly `unseen`."""
    lacking = jnp.diag(unseen) > _NOTICEABLE * jnp.diag(model)
    return jnp.where(lacking[:, None] | lacking, np.nan, sandwich)


def lacks_errors(cov: Numbers, reason: Numbers) -> bool:
    """Whether any sound fit has an error that is NaN."""
    return bool(np.isnan(np.asarray(cov)[np.asarray(reason) == Reason.SOUND]).any())
