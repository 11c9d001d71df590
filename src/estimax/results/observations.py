"""Whether two results explain the same observations, without which they cannot be compared."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from estimax.data.columns import describe
from estimax.errors import DifferentDataError, ModelError
from estimax.model.objective import WEIGHTS
from estimax.model.task import Task
from estimax.results.fit import Fit
from estimax.results.posterior import Posterior

_ODD = np.uint64(0x9E3779B97F4A7C15)  # multiplying by it mixes the low bits into the high ones


class Observations(NamedTuple):
    """How many there are, and a checksum of each column that may be the outcome.

    A checksum is a sum over rows, so that it ignores their order and can be added to.
    """

    total: float
    sums: Mapping[str, float]

    @classmethod
    def of(cls, task: Task, in_order: bool = False) -> Observations:
        objective, inputs = task.objective, task.inputs()
        weights = np.asarray(inputs.get(WEIGHTS, np.ones(objective.n_terms)))
        outcome = task.model.outcome
        names = [outcome] if outcome else objective.rows or list(objective.shapes)
        sums = {}
        for name in names:
            values = np.atleast_1d(inputs[name])
            if values.ndim > 1 and len(names) > 1:  # design matrices may differ
                continue
            each = weights if len(values) == len(weights) else 1.0
            sums[name] = checksum(
                values, each * (_scrambled(np.arange(len(values)) + 1) if in_order else 1)
            )
        return cls(float(weights.sum()), sums)

    def difference(self, other: Observations) -> str:
        def agree(one: float, two: float) -> bool:
            return abs(one - two) <= 1e-11 * self.total

        if not agree(self.total, other.total):
            return f"they have {self.total:g} and {other.total:g} observations"
        for name in self.sums.keys() & other.sums.keys():
            if not agree(self.sums[name], other.sums[name]):
                return f"the values or weights of {describe(name)} differ"
        pairs = [agree(one, two) for one in self.sums.values() for two in other.sums.values()]
        return "" if any(pairs) or not pairs else "their observed values differ"


def checksum(values: np.ndarray, weights: np.ndarray | float = 1.0) -> float:
    return float(np.sum(weights * _scrambled(values).reshape(len(values), -1).sum(axis=1)))


def require_same_data(
    one: object, other: object, check: bool = True, in_order: bool = False
) -> None:
    """Of fits, posteriors and results that have `observations`. Others are taken on trust."""
    fits = [each for each in (one, other) if isinstance(each, Fit)]
    if len({frozenset(each.metadata.restricted) for each in fits}) > 1:
        raise ModelError(
            "Restricted likelihoods can only be compared if they have the same coefficients. "
            "Fit both without reml=."
        )
    counts = [each.n_obs for each in fits]
    cause = ""
    if len(counts) == 2 and not np.isclose(counts[0], counts[1], rtol=1e-12, atol=0):
        cause = f"they have {counts[0]} and {counts[1]} observations"
    elif check and (a := _of(one, in_order)) and (b := _of(other, in_order)):
        cause = a.difference(b)
    if cause:
        raise DifferentDataError(
            f"These results are of different data: {cause}. Likelihoods can only be compared on "
            f"the same observations{', in one order' * in_order}, on the same scale; drop "
            "incomplete rows before fitting. If only covariates differ, pass check=False."
        )


def _of(result: object, in_order: bool) -> Observations | None:
    if isinstance(result, Fit | Posterior):
        source = result.source
        return Observations.of(source.fetch(to_run=False), in_order) if source.has_data else None
    return getattr(result, "observations", None)


def _scrambled(values: np.ndarray) -> np.ndarray:
    """Numbers from 0 to 1 that are unrelated for any two different values."""
    bits = (np.asarray(values, float) + 0.0).view(np.uint64)  # adding zero makes -0 into 0
    for _ in range(2):
        bits = (bits ^ (bits >> np.uint64(32))) * _ODD
    return bits / 2.0**64
