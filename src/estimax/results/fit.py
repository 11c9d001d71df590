"""The result of maximising: one fit, or a batch of them."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from estimax.errors import DataError, ModelError
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import map_members
from estimax.results.context import Metadata, Source
from estimax.results.freedom import Leverages
from estimax.results.messages import explain, summarise
from estimax.results.quick import Quick
from estimax.results.table import Cells, Table, Tabular, digits_for, frame
from estimax.solve.status import Status, status_of
from estimax.types import Data, Numbers

if TYPE_CHECKING:
    from pandas import DataFrame

type _Leaves = tuple[Optimum, Leverages | None]
type _Static = tuple[Metadata, str, Model | None]

_COV_KINDS = {
    "observed": "the observed information",
    "posterior": "the Hessian of the log-posterior",
    "sandwich": "the sandwich estimator",
    "reduced": "the Fisher information",
}


class Optimum[A = Any](NamedTuple):
    """The numbers of a fit, as NumPy's arrays or JAX's. The last two are unconstrained."""

    estimate: A
    cov: A  # empty when it is left until asked for
    flags: A  # for each entry, the bits `SUSPECT` and `ON_BOUND`
    log_likelihood: A
    value: A  # of what was maximised
    n_obs: A
    reason: A  # a `Reason`
    x: A  # the point that the solver reached
    axis: A  # a step from `x` that is one standard error long; zero unless the fit is sound


def array_module(array: object) -> ModuleType:
    return jnp if isinstance(array, jax.Array) else np


@jax.tree_util.register_pytree_node_class
@dataclass(frozen=True, eq=False, repr=False)
class Fit(Tabular):
    """An estimate, its covariance and a verdict. In a batch, each has a leading axis.

    Attributes:
        cov_kind: `"observed"`, `"posterior"` (for a MAP estimate) or `"sandwich"`.
        modes: With `starts=`, the distinct valid maxima that were found, best first.
    """

    optimum: Optimum
    metadata: Metadata
    cov_kind: str
    source: Source
    modes: tuple[Fit, ...] = ()
    deferred: Callable[[Fit], Numbers] | None = None  # computes an empty `optimum.cov`
    leverages: Leverages | None = field(default=None, kw_only=True)  # of a bias-reduced sandwich

    @cached_property
    def params(self) -> Namespace:
        """The estimates, by name."""
        return self.metadata.entries.split(self.optimum.estimate)

    @cached_property
    def stderr(self) -> Namespace:
        """Standard errors by name: zero if fixed, and NaN where none exists."""
        return self.metadata.entries.split(self.errors)

    @property
    def names(self) -> list[str]:
        """Flat labels such as `beta[0]`, in declared order."""
        return list(self.metadata.entries.labels)

    @cached_property
    def cov(self) -> Numbers:
        """The covariance of the estimate, in the order of `names`."""
        if self._has_cov:
            return self.optimum.cov
        if self.deferred is None:
            raise ModelError("This fit's covariance was never computed. Refit from its params.")
        return self.deferred(self)

    @property
    def errors(self) -> Numbers:
        """`stderr` as one flat array, in the order of `names`."""
        xp = array_module(self.cov)
        variances = xp.diagonal(self.cov, axis1=-2, axis2=-1)
        fixed = self.metadata.is_fixed  # their variance is zero, where sqrt has no derivative
        return xp.where(fixed, 0, xp.sqrt(xp.where(fixed, 1, variances)))

    def freedom(self, jacobian: Numbers | None = None) -> Numbers:
        """Satterthwaite's degrees of freedom for the errors of `ex.robust`; otherwise infinite.

        Args:
            jacobian: For functions of the parameters, their slopes, with a row for each function
                and a column for each of `names`. By default the result is for `names` themselves.
        """
        if self.leverages is not None:
            return self.leverages.freedom(jacobian)
        *batch, count = self.optimum.estimate.shape
        rows = (count,) if jacobian is None else jacobian.shape[:-1]
        return np.full(np.broadcast_shapes((*batch, 1), rows), np.inf)

    @property
    def log_likelihood(self) -> Any:
        """At the estimate, without any prior."""
        return self.optimum.log_likelihood[()]

    @property
    def n_obs(self) -> Any:
        """The number of observations, or the sum of the frequency weights."""
        count = self.optimum.n_obs
        if self._traced or np.any(np.asarray(count) % 1):
            return count[()]
        return count.astype(int) if count.ndim else int(count)

    @property
    def aic(self) -> Any:
        """Akaike's criterion, counting free dimensions."""
        return 2 * self.metadata.dimensions - 2 * self.log_likelihood

    @property
    def bic(self) -> Any:
        """The Bayesian information criterion, counting free dimensions."""
        xp, count = array_module(self.optimum.n_obs), self.optimum.n_obs
        return self.metadata.dimensions * xp.log(xp.maximum(count, 1)) - 2 * self.log_likelihood

    @property
    def status(self) -> Any:
        """An `ex.Status`, or for a batch an array of their values."""
        status = status_of(self.optimum.reason)
        return status if self.batched or self._traced else Status(int(status))

    @property
    def ok(self) -> Any:
        """Whether `status` is `OK`."""
        return self.status == Status.OK

    @property
    def message(self) -> str:
        """The verdict in words, with the parameters concerned and the remedy."""
        reason, flags = np.asarray(self.optimum.reason), np.asarray(self.optimum.flags)
        labels = self.metadata.entries.labels
        verdict = summarise(reason) if self.batched else explain(int(reason), flags, labels)
        return " ".join([verdict, *self.metadata.notes])

    @property
    def model(self) -> Model:
        return self.source.the_model(None)

    @property
    def groups(self) -> Namespace:
        """With `by=`, the value of each grouping column for each member."""
        return Namespace(self.source.groups)

    @property
    def batched(self) -> bool:
        return np.ndim(self.optimum.reason) > 0

    def task(self, model: Model | None = None, data: Data = None) -> Task:
        """For follow-up verbs: the fit's own data and model, started from the estimate."""
        task = self.task_for(model, data)
        if data is not None and not self._traced:
            found, own = map_members(task, _log_likelihood), self.optimum.log_likelihood
            if np.any(self.ok & ~np.isclose(found, own, rtol=1e-5, atol=1e-2)):
                raise DataError(
                    "These are not the data, or not the model, that gave this fit: its "
                    "log-likelihood differs on them. To use other data, fit them."
                )
        return task

    def task_for(self, model: Model | None, data: Data) -> Task:
        """Like `task`, but the data may be other than the fit's, such as a new design."""
        return self.source.task(self.metadata, self.optimum.estimate, model, data)

    def __len__(self) -> int:
        if not self.batched:
            raise TypeError("This is one fit, not a batch. Its estimates are in fit.params.")
        return len(self.optimum.reason)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Fit]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Fit:
        """One member of a batch; or several, by a slice, a mask or an array of positions."""
        count = len(self)
        if isinstance(index, slice) or np.ndim(index):
            source = self.source.members(index, count)
        else:
            index = range(count)[operator.index(index)]
            source = self.source.member(index)
        optimum, leverages = jax.tree.map(lambda a: a[index], (self.optimum, self.leverages))
        return replace(self, optimum=optimum, source=source, leverages=leverages)

    def to_frame(self) -> DataFrame:
        """A pandas data frame with a row for each parameter, or for each fit of a batch."""
        estimate, errors = np.asarray(self.optimum.estimate), np.asarray(self.errors)
        if not self.batched:
            quick = self._quick(errors)
            own = {"estimate": estimate, "stderr": errors, "low": quick.low, "high": quick.high}
            table = frame({"parameter": self.names} | own | self._tests(quick, "statistic"))
            table.attrs["intervals"] = quick.note(self._remedy)
            return table
        statuses = np.array([status.name for status in Status], object)
        columns = {"log_likelihood": self.log_likelihood, "n_obs": self.n_obs}
        columns = {name: np.asarray(values) for name, values in columns.items()}
        spread = {"stderr": errors} | ({} if self.leverages is None else {"df": self.freedom()})
        return batch_frame(
            self.source.groups,
            dict(zip(self.names, estimate.T, strict=True)),
            {
                f"{name}_{what}": column
                for what, values in spread.items()
                for name, column in zip(self.names, np.asarray(values).T, strict=True)
            },
            columns | {"status": statuses[np.asarray(self.status)]},
        )

    def table(self) -> Table:
        is_mle = self.metadata.target == "likelihood"
        what = "Maximum likelihood" if is_mle else "Maximum a posteriori"
        what = "Restricted maximum likelihood" if self.metadata.restricted else what
        what = "Bias-reduced" if self.cov_kind == "reduced" else what
        if self._traced:
            return Table(f"{what} fit, being traced", {"parameter": self.names})
        estimate = np.asarray(self.optimum.estimate)
        shown = self._has_cov or "cov" in vars(self)
        errors = np.asarray(self.errors) if shown else np.full(estimate.shape, np.nan)
        basis = f"Standard errors from {_COV_KINDS[self.cov_kind]}."
        basis = basis if shown else "Standard errors are computed when you ask for fit.stderr."
        if self.batched:
            return self._batch_table(what, estimate, errors, basis)
        fixed = self.metadata.is_fixed
        quick = self._quick(np.where(fixed, np.nan, errors))
        columns: dict[str, Cells] = {
            "parameter": self.names,
            "estimate": estimate,
            "std. error": ["fixed" if f else e for f, e in zip(fixed, errors, strict=True)],
            "95% low": quick.low,
            "95% high": quick.high,
        }
        tests = self._tests(quick, "t" if np.isfinite(quick.freedom).any() else "z")
        columns |= {name: [_brief(each) for each in values] for name, values in tests.items()}
        scores = (
            f"Log-likelihood {self.log_likelihood:.4f}, AIC {self.aic:.2f}, BIC {self.bic:.2f}."
        )
        modes = ", ".join(f"{mode.optimum.value:.4f}" for mode in self.modes[:6])
        modes = f"The starts found {len(self.modes)} modes, at {modes}." * (len(self.modes) > 1)
        basis = f"{basis} {quick.note(self._remedy)}" if shown else basis
        notes = [scores, basis, modes, self.message]
        title = f"{what} fit to {self.n_obs:,} observation{'s' * (self.n_obs != 1)}"
        return Table(title, columns, notes, digits_for(estimate, errors))

    @property
    def _remedy(self) -> str:
        return "ex.bootstrap" if self.cov_kind == "reduced" else "ex.interval"

    def _quick(self, errors: np.ndarray) -> Quick:
        own = np.asarray(self.freedom()) if self.cov_kind == "sandwich" else None
        return Quick.of(self.metadata, np.asarray(self.optimum.estimate), errors, self.n_obs, own)

    def _tests(self, quick: Quick, heading: str) -> dict[str, np.ndarray]:
        tests = {heading: quick.statistic, "p_value": quick.p_value}
        return quick.own_freedom | (tests if self.metadata.is_tested.any() else {})

    def _batch_table(
        self, what: str, estimate: np.ndarray, errors: np.ndarray, basis: str
    ) -> Table:
        ok = np.asarray(self.ok)
        columns: dict[str, Cells] = {"parameter": self.names}
        if ok.any():
            low, median, high = np.quantile(estimate[ok], [0.05, 0.5, 0.95], axis=0)
            typical = np.median(errors[ok], axis=0)
            columns |= {"median": median, "5%": low, "95%": high, "median error": typical}
        notes = [f"Over the OK fits. {basis}", self.message]
        return Table(f"{what} fits to {ok.size:,} data sets", columns, notes)

    @property
    def _has_cov(self) -> bool:
        return self.optimum.cov.shape[-1] > 0

    @property
    def _traced(self) -> bool:
        return isinstance(self.optimum.reason, jax.core.Tracer)

    def tree_flatten(self) -> tuple[_Leaves, _Static]:
        return (self.optimum, self.leverages), (self.metadata, self.cov_kind, self.source.model)

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: _Leaves) -> Fit:
        metadata, cov_kind, model = static
        return cls(leaves[0], metadata, cov_kind, Source(model=model), leverages=leaves[1])

    def __reduce__(self) -> tuple[type[Fit], tuple[object, ...], dict[str, object]]:
        cov = vars(self).get("cov", self.optimum.cov)  # a deferred one, if it has been computed
        optimum = Optimum(*map(np.asarray, self.optimum._replace(cov=cov)))
        own = {each.name: getattr(self, each.name) for each in fields(self) if not each.kw_only}
        # Pickles hold the arguments by position, a subclass's last, so later fields go by name.
        named = {"leverages": jax.tree.map(np.asarray, self.leverages)}
        return type(self), tuple((own | {"optimum": optimum, "deferred": None}).values()), named


def _brief(value: float) -> str:
    return "-" if np.isnan(value) else f"{value:.3g}"


def _log_likelihood(objective: Objective, inputs: Inputs) -> jax.Array:
    return objective.log_likelihood(objective.given(inputs), inputs)


def batch_frame(groups: Mapping[str, Cells], *blocks: Mapping[str, Cells]) -> DataFrame:
    """A row for each member. A heading that is taken already gains an underscore."""
    columns = dict(groups)
    for block in blocks:
        for name, values in block.items():
            while name in columns:
                name += "_"
            columns[name] = values
    return frame(columns, len(groups))
