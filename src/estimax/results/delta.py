"""The delta method: the covariance of a function of the parameters is `J cov J.T`."""

from typing import NamedTuple

import numpy as np

from estimax.results.fit import array_module
from estimax.types import Numbers


class Linearised(NamedTuple):
    """Values and their Jacobian. A value that depends on an entry with a NaN error has one too."""

    values: Numbers
    jacobian: Numbers | None  # None if the values are those entries
    basis: Numbers  # the covariance of the entries

    def cov(self) -> Numbers:
        if self.jacobian is None:
            return self.basis
        spread, unknown = self._parts(self.jacobian)
        either = unknown[..., :, None] | unknown[..., None, :]
        return array_module(spread).where(either, np.nan, spread @ self.jacobian.mT)

    def errors(self) -> Numbers:
        if self.jacobian is None:
            return array_module(self.basis).abs(self.basis.diagonal(axis1=-2, axis2=-1)) ** 0.5
        spread, unknown = self._parts(self.jacobian)
        xp = array_module(spread)
        variances = xp.maximum(xp.sum(spread * self.jacobian, axis=-1), 0)
        return xp.where(unknown, np.nan, xp.sqrt(variances))

    def _parts(self, jacobian: Numbers) -> tuple[Numbers, Numbers]:
        """`J cov` with unknown covariances as zero, and which values depend on those."""
        xp = array_module(self.basis)
        gaps = xp.isnan(self.basis)
        lacking = xp.diagonal(gaps, axis1=-2, axis2=-1)[..., None, :]
        unknown = xp.any((jacobian != 0) & lacking, axis=-1) | xp.isnan(self.values)
        return jacobian @ xp.where(gaps, 0, self.basis), unknown
