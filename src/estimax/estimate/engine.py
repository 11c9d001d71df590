"""Checks the options, tries each start, and turns what the drivers find into a `Fit`."""

from collections.abc import Iterable, Sequence
from concurrent import futures
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from estimax.data.columns import rows_named
from estimax.environment import has_doubles, is_traced, lenient
from estimax.errors import (
    DataError,
    ModelError,
    check_choice,
    check_count,
    check_dense,
    listed,
    warn,
)
from estimax.estimate import cluster, drivers, kernels, multistart, reduction, stochastic, traced
from estimax.estimate.audit import audited, needs_audit
from estimax.estimate.precision import refuse_blurred
from estimax.estimate.support import UNSUPPORTED, lacks_errors
from estimax.model import diagnose
from estimax.model.breaches import breaches
from estimax.model.namespace import Values
from estimax.model.space import assign
from estimax.model.task import Task
from estimax.parallel.chunks import meanwhile
from estimax.parallel.kernels import kernel_for
from estimax.parallel.members import map_members
from estimax.results.context import Metadata, Source
from estimax.results.fit import Fit, Optimum
from estimax.results.messages import ON_BOUND
from estimax.simulate.seeds import Seed, as_key
from estimax.solve.status import Reason
from estimax.types import Numbers

if TYPE_CHECKING:
    from distributed import Client

# An alias is evaluated only on demand, so `inspect.signature(mle)` imports neither library.
type Method = str | stochastic.Optimiser | None
type Executor = futures.Executor | Client | None


class Settings(NamedTuple):
    """The options that say how to maximise, rather than what."""

    starts: int | Sequence[Values] = 1
    seed: Seed = 0
    method: Method = None
    steps: int | None = None
    batch_size: int | None = None
    dtype: DTypeLike | None = None
    executor: Executor = None

    @property
    def optax(self) -> bool:
        return hasattr(self.method, "init") and hasattr(self.method, "update")

    def check(self, task: Task) -> None:
        if not self.optax:
            check_choice("method", self.method, (None, "newton", "lbfgs"))
            wanted = "an optax method, such as optax.adam(0.01)"
            if task.model.stochastic:
                raise ModelError(f"A log-density with a key needs {wanted}.")
            if self.batch_size is not None or self.steps is not None:
                raise ModelError(f"batch_size= and steps= need {wanted}.")
        if self.dtype is not None:
            check_choice("dtype", np.dtype(self.dtype).name, ("float32", "float64"))
        for option in ("steps", "batch_size"):
            if getattr(self, option) is not None:
                check_count(option, getattr(self, option))
        if self.batch_size is not None and (task.count is not None or is_traced()):
            raise ModelError("batch_size= is for one large data set, outside jit and vmap.")
        if self.executor is not None and (task.count is None or is_traced()):
            raise ModelError("executor= spreads the members of a batch, outside jit and vmap.")
        if self.float32 and is_traced():
            raise ModelError("dtype= cannot change precision inside jit, vmap or grad.")
        if self.method == "newton" or needs_audit(task):
            check_dense(task.model.entries.size)

    @property
    def float32(self) -> bool:
        return self.dtype is not None and np.dtype(self.dtype) == np.float32


def estimate(task: Task, settings: Settings) -> Fit:
    """Fit, raise for one data set that cannot be used, and warn once for what is not OK."""
    settings.check(task)
    if is_traced():
        return _audited(task, maximise(task, settings))
    if not has_doubles():
        refuse_blurred(task)
        if settings.dtype is not None and not settings.float32:
            raise ModelError("Double precision needs JAX's 64-bit mode: set JAX_ENABLE_X64=1.")
        settings = settings._replace(dtype=None)
    if task.model.integral and task.count is None:
        task.objective.cached(_rehearse, lambda: meanwhile(partial(_rehearse, task)))
    fit = _audited(task, maximise(task, settings))
    if task.count is None:
        raise_for_data(task, fit.optimum)
    if fit.optimum.reason.any() or UNSUPPORTED in fit.metadata.notes:
        warn(fit.message)
    return fit


def _rehearse(task: Task) -> None:
    """Compiles the checks of an integral, which take nearly as long as its fit, by a run on NaN."""
    count, size = task.model.entries.size, task.objective.space.size
    shapes = Optimum((count,), (count, count), (count,), (), (), (), (), (size,), (size,))
    nothing = Optimum(*(np.full(shape, np.nan) for shape in shapes))
    nothing = nothing._replace(flags=np.zeros(count, np.int8), reason=np.zeros((), np.int32))
    if size <= kernels.MOST_FOR_NEWTON:
        drivers.is_confirmed(task, Optimum(*(array[None] for array in nothing)))
    if needs_audit(task):
        audited(task, nothing, nothing.cov)


def _audited(task: Task, fit: Fit) -> Fit:
    return replace(fit, optimum=audited(task, fit.optimum, fit.cov)) if needs_audit(task) else fit


def maximise(task: Task, settings: Settings) -> Fit:
    """Fit without raising or warning: the verdict is in `status` alone."""
    if task.request.reduce_bias:
        reduction.check(task)
        unreduced = replace(task, request=task.request._replace(reduce_bias=False))
        return reduction.reduced(task, maximise(unreduced, settings), settings.seed)
    starts = settings.starts
    others: Iterable[Task]
    if isinstance(starts, Sequence) and starts:
        optimum, refitted = _from_start(_restarted(task, starts[0]), settings)
        others = (_restarted(task, start) for start in starts[1:])
    else:
        optimum, refitted = _from_start(task, settings)
        scattered = partial(_scattered, task, optimum, settings.seed)
        others = map(scattered, range(check_count("starts", starts) - 1))
    optima = [optimum]
    for other in others:
        found = _from_start(other, settings)[0]
        optimum = multistart.better(optimum, found)
        optima += [found] * (task.count is None)

    notes = []
    if not is_traced():
        optimum, rules = _at_edges(task, optimum)
        notes += [f"The edge is that {listed(sorted(rules))}."] * bool(rules)
        if task.count is None and optimum.flags.any():
            on_bound, kinds = task.model.entries.split(optimum.flags & ON_BOUND), task.model.params
            names = (name for name in kinds if kinds[name].at_bound and on_bound[name].any())
            notes += [f"{name} {kinds[name].at_bound}." for name in names]
        if task.request.weighting == "sampling" and lacks_errors(optimum.cov, optimum.reason):
            notes.append(UNSUPPORTED)
    if refitted:
        which = "this fit" if task.count is None else f"{refitted:,} of the fits"
        notes.append(f"Single precision was not enough for {which}, so double was used.")
    kind = "observed" if task.objective.signature.target == "likelihood" else "posterior"
    kind = "sandwich" if task.request.weighting == "sampling" else kind
    fit = Fit(optimum, Metadata.of(task, *notes), kind, Source.of(task), deferred=_covariance)
    if starts == 1 or task.count is not None or is_traced():
        return fit
    modes = tuple(replace(fit, optimum=mode) for mode in multistart.distinct_modes(optima))
    return replace(fit, modes=modes)


def _at_edges(task: Task, optimum: Optimum) -> tuple[Optimum, set[str]]:
    """Finds where a climb ended against the range of a distribution's argument, and which."""
    reasons, rules = np.array(optimum.reason, ndmin=1), set[str]()
    stopped = Reason.CLIFF, Reason.UNDECIDED, Reason.STALLED, Reason.NAN_DERIVATIVE
    for i in np.flatnonzero(np.isin(reasons, stopped)).tolist() if reasons.any() else ():
        rules |= (own := breaches(*task.compiled_for(i), np.atleast_2d(optimum.x)[i]))
        if own and reasons[i] == Reason.CLIFF:
            reasons[i] = Reason.EDGE
    return optimum._replace(reason=reasons.reshape(np.shape(optimum.reason))), rules


def raise_for_data(task: Task, optimum: Optimum) -> None:
    objective, reason = task.objective, int(optimum.reason)
    if reason == Reason.BAD_VALUES:
        raise diagnose.bad_values(task)
    if reason == Reason.IMPOSSIBLE or (
        reason == Reason.UNDECIDED and not np.isfinite(optimum.value)
    ):
        raise diagnose.impossible(task)
    if reason == Reason.NAN_DERIVATIVE and objective.term_shape:
        rows = diagnose.undifferentiable_rows(objective, task.inputs(), optimum.x)
        if len(rows):
            names = listed(np.array(task.model.entries.labels)[optimum.flags > 0])
            raise DataError(
                f"In {rows_named(rows if task.kept is None else task.kept[rows])} the log-density "
                f"is finite but its derivative in {names} is not. Keep the input of each sqrt, log "
                "or power valid there, also in the unused branch of a jnp.where."
            )


def _from_start(task: Task, settings: Settings) -> tuple[Optimum, int]:
    size = task.objective.space.size
    dense = settings.method == "newton" or not size
    dense |= settings.method != "lbfgs" and size <= kernels.MOST_FOR_NEWTON
    if settings.optax and size:
        task = task.changed(_ascended(task, settings))
    if task.model.stochastic:
        return Optimum(*map_members(task, kernels.describe_unconfirmed, purpose="large")), 0
    if is_traced():
        return map_members(task, traced.fit_dense if dense else traced.fit_sparse), 0
    if settings.executor is None:
        found, refitted = drivers.solve(task, dense, settings.float32)
    else:
        found, refitted = cluster.solve(task, dense, settings.float32, settings.executor)
    return found if task.count else Optimum(*(array[0, ...] for array in found)), refitted


def _ascended(task: Task, settings: Settings) -> Numbers:
    """Where the users' optimiser gets to. The usual solver then finishes and gives the verdict."""
    ascent = stochastic.Ascent(settings.method, settings.steps or 1000)
    if task.count is None:
        return ascent(task.objective, task.arrays, settings.batch_size, settings.seed)
    return map_members(task, ascent)


def _restarted(task: Task, start: Values) -> Task:
    request, space = task.request, task.objective.space
    options = {"init": request.init, "starts": start, "fixed": request.fixed}
    return task.changed(assign(space.kinds, space.entries, options, task.count)[0])


def _scattered(task: Task, first: Optimum, seed: Seed, number: int) -> Task:
    common = as_key(seed), np.int32(number)
    return task.changed(map_members(task, multistart.another_start, (first,), common))


@lenient
def _covariance(fit: Fit) -> Numbers:
    """The covariance that L-BFGS left until it was asked for."""
    check_dense(fit.metadata.entries.size)
    if fit.batched:
        return np.stack([member.cov for member in fit])
    if not fit.source.has_data:
        raise ModelError("This fit no longer holds its data. Ask for the covariance beforehand.")
    task, optimum = fit.source.fetch(), fit.optimum
    objective, inputs = task.objective, task.inputs()
    if is_traced():
        cov = kernels.describe_sound(objective, inputs, optimum.x).cov
        return jax.numpy.where(fit.ok, cov, np.nan)
    if fit.ok:
        describe = kernel_for(objective, kernels.describe_sound, "large")
        return np.asarray(describe(inputs, optimum.x).cov)
    without_hessian = Reason.STOCHASTIC, Reason.BAD_VALUES, Reason.IMPOSSIBLE
    if kernels.can_diagnose(objective) and optimum.reason not in without_hessian:
        return drivers.carefully(task, optimum.x[None]).cov[0]
    return np.full([len(optimum.estimate)] * 2, np.nan)
