"""The degrees of freedom of a bias-reduced sandwich, which differ from one quantity to the next.

Under the model, a sandwich variance is a weighted sum of chi-squared variables. It is matched to
one of them by its first two moments (Satterthwaite), and a covariance matrix to a Wishart
distribution in the same way (Tipton and Pustejovsky, 2015).
"""

import math
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from estimax.types import Numbers

ALONE = 1e-9  # a unit whose leverage is this near to 1 determines that direction by itself
_LEAST_LEFT = 1e-5  # of 1 - leverage in the sums over pairs of units, which cancel below it
_REDUNDANT = 1e-12  # the variance, of a combination of standardised quantities, that is rounding
_MOST_NUMBERS = 2**22  # in any one array of the work


class Leverages(NamedTuple):
    """The share that each unit, a cluster or a row, has of the information.

    The shares are matrices, in coordinates where the whole information is the identity. Only the
    largest are kept, and the other units are taken to share the rest equally.
    """

    axes: Numbers  # (entry, p): the change of each entry along those coordinates
    values: Numbers  # (unit, p): the eigenvalues of each share
    vectors: Numbers  # (unit, p, p): its eigenvectors, as columns
    counts: Numbers  # (unit,): how many units have that share
    others: Numbers  # how many units are left; infinite if none at all has noticeable leverage

    def freedom(self, jacobian: Numbers | None) -> Numbers:
        """For each row of a Jacobian over the entries, or for the entries themselves."""
        rows = self.axes if jacobian is None else jacobian @ self.axes
        xp = _module(rows)
        sizes = xp.linalg.norm(rows, axis=-1, keepdims=True)
        rows = (rows / xp.where(sizes > 0, sizes, 1))[..., None, :]
        each = self.values.size + math.prod(rows.shape[:-3]) * rows.shape[-1] ** 2
        step = max(_MOST_NUMBERS // max(each, 1), 1)
        starts = range(0, rows.shape[-3], step)
        return xp.concatenate([self._matched(rows[..., i : i + step, :, :]) for i in starts], -1)

    def joint_freedom(self, jacobian: np.ndarray) -> float:
        """For the covariance matrix of all the rows at once, in a single fit."""
        rows = jacobian @ np.asarray(self.axes)
        sizes = np.linalg.norm(rows, axis=1, keepdims=True)
        rows = rows / np.where(sizes > 0, sizes, 1)
        spectrum, axes = np.linalg.eigh(self._moments(rows[None])[0][0])
        kept = spectrum > _REDUNDANT
        return float(self._matched(((axes[:, kept] / np.sqrt(spectrum[kept])).T @ rows)[None])[0])

    def _matched(self, rows: Numbers) -> Numbers:
        """For sets of `rows` whose expected sandwich is a multiple of the identity."""
        xp, count = _module(rows), rows.shape[-2]
        mean, variance = self._moments(rows)
        wanted = (xp.linalg.trace(mean) / count) ** 2 * count * (count + 1)
        return xp.where(variance > 0, wanted / xp.where(variance > 0, variance, 1), np.inf)

    def _moments(self, rows: Numbers) -> tuple[Numbers, Numbers]:
        """The mean of the sandwich of each set of `rows`, and the total variance of its entries.

        `rows` has the axes (set, row, p). With `P` a unit's share and `c` a row, that unit's
        adjusted score has the variance `c' P c`. The fit gives two units the covariance
        `-b' b`, where each has its own `b = P (I - P)^(-1/2) c`.
        """
        xp = _module(rows)
        values, vectors = self.values[..., None, :, None, :], self.vectors[..., None, :, :, :]
        counts, others = self.counts[..., None, :, None, None], self.others[..., None, None, None]
        along = rows[..., None, :, :] @ vectors  # (set, unit, row, p)
        seen = xp.where(values < 1 - ALONE, values, 0)
        own = (along * seen) @ along.mT
        links = (along * seen / xp.sqrt(xp.maximum(1 - values, _LEAST_LEFT))) @ vectors.mT
        rest = rows @ rows.mT - xp.sum(counts * ((along * values) @ along.mT), axis=-3)
        rest = xp.where(others > 0, rest, 0)

        def spread(matrix: Numbers) -> Numbers:
            return xp.sum(matrix * matrix.mT, axis=(-2, -1)) + xp.linalg.trace(matrix) ** 2

        variance = spread(rest) / xp.maximum(others[..., 0, 0], 1)
        variance += xp.sum(counts[..., 0, 0] * (spread(own) - spread(links @ links.mT)), axis=-1)
        # The sum over all pairs of units is one over p by p matrices. It pairs each unit with
        # itself too, which the line above has put right.
        weighted = xp.moveaxis(counts * links, -3, -1)
        for row in range(rows.shape[-2]):
            pairs = weighted @ links[..., None, :, row, :]
            variance += xp.sum(pairs * (pairs + pairs.mT), axis=(-3, -2, -1))
        return xp.sum(counts * own, axis=-3) + rest, variance


def _module(rows: Numbers) -> ModuleType:
    return jnp if isinstance(rows, jax.Array) else np
