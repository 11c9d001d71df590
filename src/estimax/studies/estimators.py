"""The estimators of a study, each applied to a block of simulated data sets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from estimax.data.columns import ARRAY
from estimax.errors import ModelError, check_choice, listed
from estimax.estimate.engine import Settings, maximise
from estimax.information.quantity import Of, Quantity, quantity
from estimax.information.synthetic import labelled, nested
from estimax.model.batches import make_task
from estimax.model.entries import Entries
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs
from estimax.model.task import Request, Task
from estimax.results.fit import Fit
from estimax.solve.status import is_valid
from estimax.studies.replicates import refit
from estimax.types import Data, Numbers
from estimax.uncertainty.intervals import fit_limits

type Estimator = str | Model | Callable[[Data], object]


class Estimates(NamedTuple):
    """Of shape (data set, quantity), with NaN for a failure."""

    values: np.ndarray
    covered: np.ndarray | None  # whether the interval held the truth
    given: np.ndarray  # which quantities this estimator estimates at all
    reasons: np.ndarray  # of the fits that failed

    @classmethod
    def joined(cls, blocks: Sequence[Estimates]) -> Estimates:
        values, covered, given, reasons = zip(*blocks, strict=True)
        whole = None if covered[0] is None else np.concatenate(covered)
        return cls(np.concatenate(values), whole, np.any(given, axis=0), np.concatenate(reasons))


def by_name(estimators: object) -> dict[str, Estimator]:
    if isinstance(estimators, str | Model) or callable(estimators):
        estimators = [estimators]
    if not isinstance(estimators, Mapping | Sequence) or not len(estimators):
        raise ModelError('estimators must be a list or a mapping, such as {"MLE": "mle"}.')
    if not isinstance(estimators, Mapping):
        names = [e if isinstance(e, str) else getattr(e, "__name__", "") for e in estimators]
        estimators = {
            name if name.isidentifier() and names.count(name) == 1 else f"estimator {i}": each
            for i, (name, each) in enumerate(zip(names, estimators, strict=True))
        }
    for each in estimators.values():
        if not (isinstance(each, Model) or callable(each)):
            check_choice("estimator", each, ("mle", "map"))
    return dict(estimators)


@dataclass(frozen=True)
class Trial:
    """What is estimated, and how a fit and its interval are made."""

    entries: Entries  # of the model that is true
    of: Of
    wanted: Quantity
    truth: np.ndarray
    level: float
    interval: str | None
    settings: Settings

    def run(self, estimator: Estimator, task: Task, drawn: Inputs) -> Estimates:
        count = len(next(iter(drawn.values())))
        if isinstance(estimator, str):
            target = "likelihood" if estimator == "mle" else "joint"
            return self._of_fits(refit(task.changed(target=target), drawn, self.settings))
        drawn = labelled(task, drawn)
        if isinstance(estimator, Model):
            request = Request(batch=True if ARRAY in drawn else tuple(drawn))
            rival = make_task(estimator, nested(task.table() | drawn), request)
            return self._of_fits(maximise(rival, self.settings))
        layout = task.objective.signature.layout
        shared: Inputs = {n: np.asarray(task.arrays[n], kind) for n, kind in layout}
        values, given = np.full((count, len(self.truth)), np.nan), np.zeros(len(self.truth), bool)
        for i in range(count):
            data = nested(shared | {name: column[i] for name, column in drawn.items()})
            places, found = self._read(estimator(data if ARRAY in drawn else Namespace(data)))
            values[i, places], given[places] = found, True
        return Estimates(values, None, given, np.zeros(0, int))

    def _own(self, fit: Fit) -> tuple[Quantity, list[int], list[int]]:
        """The quantity for this fit's model, and where the two have the same labels."""
        if fit.metadata.entries == self.entries:
            places = list(range(len(self.truth)))
            return self.wanted, places, places
        own = quantity(self.of, fit.metadata.entries)
        names, known = own.shape.names, self.wanted.shape.names
        if not (common := [name for name in names if name in known]):
            raise ModelError(
                f"An estimator's model has none of the parameters under study: {listed(known)}. "
                "Give it the same names, or pass a function of the data that converts them."
            )
        return own, [*map(names.index, common)], [*map(known.index, common)]

    def _of_fits(self, fits: Fit) -> Estimates:
        own, source, places = self._own(fits)
        reasons = fits.optimum.reason
        valid = is_valid(reasons)

        def placed(found: Numbers) -> np.ndarray:
            whole = np.full((len(fits), len(self.truth)), np.nan)
            whole[:, places] = np.where(valid[:, None], found[:, source], np.nan)
            return whole

        covered = None
        if self.interval is not None:
            low, high, *_ = fit_limits(fits, own, self.level, self.interval)
            covered = (placed(low) <= self.truth) & (self.truth <= placed(high))
        given = np.isin(np.arange(len(self.truth)), places)
        return Estimates(placed(own.at(fits.optimum.estimate)), covered, given, reasons[~valid])

    def _read(self, found: Data) -> tuple[list[int] | np.ndarray | slice, ArrayLike]:
        """Which quantities a function's result stands for, and their values."""
        entries = self.wanted.shape.entries
        if isinstance(found, Fit):
            own, source, places = self._own(found)
            values = own.at(found.optimum.estimate)[source]
            return places, values if is_valid(found.optimum.reason) else np.nan
        if isinstance(found, Mapping):
            pairs = [(entries.locate(name)[1].ravel(), np.ravel(found[name])) for name in found]
            if pairs and all(len(where) == len(values) for where, values in pairs):
                where, values = map(np.concatenate, zip(*pairs, strict=True))
                return where, values
        elif np.size(found) == entries.size and found is not None:
            return slice(None), np.ravel(found)
        raise ModelError(
            f"An estimator returned {found!r}, but the study is of {listed(entries.labels)}. "
            "Return a value for each, or a mapping by name; or say what it estimates with of=."
        )
