"""Draws from a posterior, or from a batch of them."""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from estimax.data.columns import ARRAY
from estimax.errors import ModelError, optional
from estimax.model.independence import require_terms
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.kernels import kernel_for
from estimax.results.context import Metadata, Source
from estimax.results.fit import batch_frame
from estimax.results.table import Cells, Table, Tabular, digits_for
from estimax.results.trust import Checks, explain, summarise
from estimax.types import Data

if TYPE_CHECKING:
    from pandas import DataFrame
    from xarray import DataTree

type _Leaves = tuple[np.ndarray, dict[str, np.ndarray], Checks]
type _Static = tuple[str, Metadata, Model | None]


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Posterior(Tabular):
    """Draws on the declared scale, with diagnostics. In a batch, each has a leading axis.

    Attributes:
        samples: All entries at once, of shape (chain, draw, entry) in the order of `names`.
        stats: The sampler's record of each draw, under ArviZ's names.
        method: `"NUTS"`, `"Laplace"`, `"mean-field"` or `"full-rank"`.
    """

    samples: np.ndarray
    stats: dict[str, np.ndarray]
    checks: Checks
    method: str
    metadata: Metadata
    source: Source

    @cached_property
    def draws(self) -> Namespace:
        """Arrays of shape (chain, draw, ...), by name."""
        return self.metadata.entries.split(self.samples)

    @cached_property
    def mean(self) -> Namespace:
        """Posterior means, by name."""
        return self.metadata.entries.split(self._pooled.mean(axis=-2))

    @cached_property
    def sd(self) -> Namespace:
        """Posterior standard deviations, by name."""
        return self.metadata.entries.split(self._pooled.std(axis=-2, ddof=1))

    @property
    def rhat(self) -> Namespace:
        """Rank-normalised split R-hat; NaN for a constant, or an approximation."""
        return self.metadata.entries.split(self.checks.rhat)

    @property
    def ess(self) -> Namespace:
        """Bulk effective sample sizes."""
        return self.metadata.entries.split(self.checks.ess)

    @property
    def ess_tail(self) -> Namespace:
        """Effective sample sizes of the 5% and 95% quantiles, whichever is less."""
        return self.metadata.entries.split(self.checks.ess_tail)

    @property
    def divergences(self) -> Any:
        """The number of divergent transitions after warm-up."""
        return self.checks.divergences[()]

    @property
    def pareto_k(self) -> Any:
        """For an approximation, the tail shape of its importance ratios. Below 0.7 is usable."""
        return self.checks.pareto_k[()]

    @property
    def ok(self) -> Any:
        """Whether every diagnostic passed."""
        return self.checks.trouble == 0 if self.batched else not self.checks.trouble

    @property
    def message(self) -> str:
        """What is wrong, if anything, and the remedy."""
        checks = self.checks
        verdict = summarise(checks.trouble) if self.batched else explain(checks, self.names)
        return " ".join([verdict, *self.metadata.notes])

    @property
    def names(self) -> list[str]:
        """Flat labels such as `beta[0]`, in declared order."""
        return list(self.metadata.entries.labels)

    @property
    def model(self) -> Model:
        return self.source.the_model(None)

    @property
    def batched(self) -> bool:
        return self.samples.ndim > 3

    def task(self, model: Model | None = None, data: Data = None) -> Task:
        """For follow-up verbs: the data and the model, started from the first draw."""
        return self.source.task(self.metadata, self.samples[..., 0, 0, :], model, data)

    def pointwise(self, model: Model | None = None, data: Data = None) -> np.ndarray:
        """Each observation's log-likelihood at each draw, of shape (chain, draw, observation)."""
        self.require_one("The pointwise log-likelihood")
        task = self.task(model, data)
        require_terms(task.objective, "The pointwise log-likelihood")
        terms = kernel_for(task.objective, _terms, "large")(task.inputs(), self._pooled)
        return np.asarray(terms).reshape(*self.samples.shape[:2], -1)

    def require_one(self, purpose: str) -> None:
        if self.batched:
            raise ModelError(f"{purpose} is for one posterior. Pick one with posteriors[i].")

    def to_arviz(self, *, log_likelihood: bool = True) -> DataTree:
        """Draws, sample statistics and the pointwise log-likelihood, for ArviZ."""
        self.require_one("to_arviz")
        arviz = optional("arviz", "arviz")
        groups = {"posterior": {name: self.draws[name] for name in self.draws}}
        groups |= {"sample_stats": self.stats} if self.stats else {}
        if log_likelihood and self.source.has_data and self.task().objective.term_shape:
            task, observed = self.task(), self.model.observed
            name = observed if isinstance(observed, str) else "y"
            groups["log_likelihood"] = {name: self.pointwise()}
            if observed:
                values = task.arrays[ARRAY if observed is True else observed]
                groups["observed_data"] = {name: np.asarray(values)}
        axes = {"{}_dim_{}".format(*at): list(names) for at, names in self.metadata.entries.levels}
        return arviz.from_dict(groups, coords=axes)

    def __len__(self) -> int:
        if not self.batched:
            raise TypeError("This is one posterior, not a batch. Its draws are in posterior.draws.")
        return len(self.samples)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Posterior]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Posterior:
        """One member of a batch."""
        index = range(len(self))[operator.index(index)]
        member = jax.tree.map(lambda array: array[index], self)
        return replace(member, source=self.source.member(index))

    def to_frame(self) -> DataFrame:
        """A pandas data frame with a row for each parameter, or for each member of a batch."""
        if not self.batched:
            return super().to_frame()
        columns = {"": self._pooled.mean(axis=-2), "_sd": self._pooled.std(axis=-2, ddof=1)}
        blocks = [
            {name + suffix: column for name, column in zip(self.names, values.T, strict=True)}
            for suffix, values in columns.items()
        ]
        worst = {
            "rhat": np.fmax.reduce(self.checks.rhat, axis=-1),
            "ess": np.fmin.reduce(self.checks.ess, axis=-1),
            "divergences": self.divergences,
            "ok": self.ok,
        }
        return batch_frame(self.source.groups, *blocks, worst)

    def table(self) -> Table:
        chains, draws = self.samples.shape[-3:-1]
        size = f"{chains} chains of {draws:,} draws" if chains > 1 else f"{draws:,} draws"
        mean, sd = self._pooled.mean(axis=-2), self._pooled.std(axis=-2, ddof=1)
        columns: dict[str, Cells] = {"parameter": self.names}
        if self.batched:
            if self.ok.any():
                columns["median mean"] = np.median(mean[self.ok], axis=0)
                columns["median sd"] = np.median(sd[self.ok], axis=0)
            title = f"{len(self):,} posteriors by {self.method}, each with {size}"
            return Table(title, columns, ["Over the ok members.", self.message])
        low, median, high = np.quantile(self._pooled, [0.025, 0.5, 0.975], axis=0)
        columns |= {"mean": mean, "sd": sd, "2.5%": low, "median": median, "97.5%": high}
        note = f"Pareto k {self.pareto_k:.2f}."
        if self.method == "NUTS":
            checks = self.checks
            columns |= {"ess": checks.ess, "ess tail": checks.ess_tail, "rhat": checks.rhat}
            note = f"{self.divergences} divergent transitions."
        title = f"Posterior by {self.method}, {size}"
        return Table(title, columns, [note, self.message], digits_for(mean, sd, least=4))

    @property
    def _pooled(self) -> np.ndarray:
        return self.samples.reshape(*self.samples.shape[:-3], -1, self.samples.shape[-1])

    def tree_flatten(self) -> tuple[_Leaves, _Static]:
        static = self.method, self.metadata, self.source.model
        return (self.samples, self.stats, self.checks), static

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: _Leaves) -> Posterior:
        samples, stats, checks = leaves
        method, metadata, model = static
        return cls(samples, stats, checks, method, metadata, Source(model=model))

    def __reduce__(self) -> tuple[type[Posterior], tuple[object, ...]]:
        leaves = self.samples, self.stats, self.checks
        return Posterior, (*leaves, self.method, self.metadata, self.source)


def _terms(objective: Objective, inputs: Inputs, draws: jax.Array) -> jax.Array:
    def one(draw: jax.Array) -> jax.Array:
        return objective.weighted_terms(objective.space.entries.split(draw), inputs)

    return objective.map(one, draws)
