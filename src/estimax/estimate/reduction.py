"""Moves a maximum likelihood fit to the estimate that has no bias of order 1/n."""

import math
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import is_traced
from estimax.errors import ModelError, check_dense
from estimax.information import adjustments, kernels
from estimax.information.adjustments import Adjuster, Binary, Simulated
from estimax.information.closed_forms import has_mean_features
from estimax.information.kernels import MonteCarlo, Point
from estimax.model.distributions import unwrapped
from estimax.model.independence import is_independent, require_independent, require_terms
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import each_member, for_one_pass
from estimax.results.context import Metadata, Source
from estimax.results.fit import Fit, Optimum
from estimax.results.messages import ADJUSTED
from estimax.simulate import simulation
from estimax.simulate.seeds import Seed, as_key
from estimax.solve.adjusted import Score, find_root
from estimax.solve.derivatives import slopes
from estimax.solve.linalg import invert
from estimax.solve.newton import off_round_numbers
from estimax.solve.status import Reason

_MOST_NODES = 2**25  # of all rows together, held at once. With more, the rows are evidence enough
_SIMULATED_TERMS, _FEWEST_DRAWS = 100_000, 100  # for independent rows
_DRAWS = 10_000  # of whole data sets, which leaves an error of about 0.02 standard errors
_SIMULATION_NOISE = 1e-4  # squared, in standard errors: simulated counts move in jumps
_ASIDE = 0.1  # from the start, on the unconstrained scale
_ROUND_TRIP = 1e-6  # the relative error with which a value in range is constrained again
_MAY_HAVE_ROOT = Reason.SOUND, Reason.BOUND, Reason.ASYMPTOTE  # as verdicts on the maximum


def check(task: Task) -> None:
    """Refuse what cannot be reduced, before any time goes into fitting it."""
    objective, purpose = task.objective, "reduce_bias=True"
    if is_traced():
        raise ModelError(f"{purpose} cannot run inside jit, vmap or grad. Fit with batch=True.")
    if task.model.integral or objective.is_approximate:
        raise ModelError(f"{purpose} is not for models with effects integrated out. Use reml=.")
    if task.model.stochastic:
        raise ModelError(f"{purpose} needs a likelihood, which a log-density with a key is not.")
    check_dense(task.model.entries.size)
    is_bare = simulation.route(objective) is None
    if is_bare:
        purpose = "Reducing the bias of a model that cannot simulate (see observed= and simulate=)"
    if is_bare or (task.request.weighting and not kernels.has_independent_draws(objective)):
        require_terms(objective, purpose)
        require_independent(objective, purpose)


def reduced(task: Task, fit: Fit, seed: Seed) -> Fit:
    """A member that is not OK afterwards keeps its maximum likelihood estimate."""
    optimum, adjuster, how = fit.optimum, None, "nothing, as every parameter is fixed"
    if task.objective.space.size:
        optimum = optimum._replace(cov=fit.cov)  # which L-BFGS leaves until it is asked for
        before = Optimum(*(np.array(a if task.count else a[None]) for a in optimum))
        adjuster, how = _choose(task)
        after = _reduce(task, before, adjuster, seed)
        optimum = after if task.count else Optimum(*(array[0, ...] for array in after))
    note = "Only a fit that is OK has its" if optimum.reason.any() else "The estimate has its"
    has_recovered = fit.optimum.reason.any() and not optimum.reason.any()
    earlier = Metadata.of(task).notes if has_recovered else fit.metadata.notes  # those on bounds
    notes = f"{note} first-order bias removed, by {how}.", *earlier
    return replace(
        fit,
        optimum=optimum,
        metadata=replace(fit.metadata, notes=notes, has_reduced_errors=adjuster is not None),
        cov_kind="sandwich" if fit.cov_kind == "sandwich" else "reduced",
        source=Source.of(task),
    )


def _choose(task: Task) -> tuple[Adjuster | None, str]:
    """The best adjustment that the model allows, or None for the empirical one; and its name."""
    objective, firth = task.objective, "Firth's adjusted score"
    empirical = None, "the empirical adjustment, with the errors of the maximum"
    if task.request.weighting == "sampling":  # the model does not say how rows were sampled
        return empirical
    if simulation.route(objective) is None:
        columns = [name for name in objective.rows if objective.shapes[name] == (objective.n_rows,)]
        for adjuster in map(Binary, columns):
            if each_member(task, _IsOutcome(adjuster.column), purpose=for_one_pass(task)).any():
                return adjuster, firth
        return empirical
    nodes = objective.cached(_nodes, partial(_nodes, objective))
    if nodes is None:
        independent = kernels.has_independent_draws(objective)
        draws = max(_SIMULATED_TERMS // objective.n_terms, _FEWEST_DRAWS) if independent else _DRAWS
        return Simulated(MonteCarlo(draws, independent)), f"{firth}, from simulated data"
    if nodes > _MOST_NODES and is_independent(objective):
        return empirical
    return adjustments.quadrature if nodes else adjustments.closed_form, firth


def _nodes(objective: Objective) -> int | None:
    """How many values the expectations visit: 0 for a closed form, and None if no rule serves."""

    def rule(inputs: Inputs) -> Array | None:
        p = objective.given(inputs)
        if simulation.route(objective) == "distribution" and has_mean_features(
            unwrapped(simulation.distribution(objective, p, inputs))
        ):
            return jnp.zeros(0)
        found = simulation.rule(objective, p, inputs)
        return None if found is None else found.nodes

    nodes = jax.eval_shape(rule, dict(objective.example()))
    return None if nodes is None else math.prod(nodes.shape)


@dataclass(frozen=True)
class _IsOutcome:
    """Whether each term is the log-chance of 0 or 1 in this column. The adjustment checks that
    again wherever it is taken."""

    column: str

    def __call__(self, objective: Objective, inputs: Inputs) -> Array:
        # With coefficients of zero each chance is a half, and a covariate would pass as well.
        aside = _ASIDE * np.cos(np.arange(objective.space.size))
        p, seen = objective.at(objective.start(inputs) + aside, inputs), inputs[self.column]
        both = (inputs | {self.column: jnp.full_like(seen, y)} for y in (0, 1))
        total = jnp.logaddexp(*(objective.terms(p, data) for data in both))
        is_whole = jnp.abs(total) < math.sqrt(jnp.finfo(total.dtype).eps)
        return jnp.all(is_whole & ((seen == 0) | (seen == 1)))


def _reduce(task: Task, found: Optimum, adjuster: Adjuster | None, seed: Seed) -> Optimum:
    hopeful = (Reason.SOUND,) if adjuster is None else _MAY_HAVE_ROOT
    found.flags[np.isin(found.reason, _MAY_HAVE_ROOT)] |= ADJUSTED
    if not len(members := np.flatnonzero(np.isin(found.reason, hopeful))):
        return found
    is_sound = found.reason[members] == Reason.SOUND
    each, some = (found.x[members], is_sound), task.subset(members)
    if adjuster is None:
        x, estimate, value, is_root = each_member(some, _step, each[:1])
        cov = found.cov[members]
    else:
        # Members share a call only if their expectations take little memory.
        most = 256 if adjuster is adjustments.closed_form or isinstance(adjuster, Binary) else 1
        solved = each_member(some, _Solve(adjuster), each, (as_key(seed),), most=most)
        x, estimate, value, is_root, cov = solved
    moved, lost = members[is_root], members[is_sound & ~is_root]
    new = {"x": x, "estimate": estimate, "cov": cov, "value": value, "log_likelihood": value}
    for name, values in new.items():
        getattr(found, name)[moved] = values[is_root]
    found.reason[moved], found.flags[moved], found.axis[moved] = Reason.SOUND, ADJUSTED, 0
    free = ~task.objective.space.fixed
    found.reason[lost] = Reason.STALLED
    found.cov[lost] = np.where(free[:, None] & free, np.nan, 0)
    return found


def _point(objective: Objective, inputs: Inputs, x: Array) -> Point:
    return Point(objective, inputs | {GIVEN: objective.declared(off_round_numbers(x), inputs)})


def _step(objective: Objective, inputs: Inputs, x: Array) -> tuple[Array, ...]:
    """One step from the maximum. The root of the empirical adjustment is further from unbiased:
    for a normal variance from six values, by about 7% rather than 3%."""
    space, point = objective.space, _point(objective, inputs, x)
    step = adjustments.empirical_step(point)
    estimate = space.entries.join(point.at(point.values + step), jnp)
    x = space.unconstrain(estimate)
    # A value out of range does not survive the round trip.
    missed = (objective.declared(x, inputs) - estimate)[space.independent()]
    is_inside = jnp.all(jnp.abs(missed) <= _ROUND_TRIP * (jnp.abs(point.values) + jnp.abs(step)))
    value = objective(x, inputs)
    return x, estimate, value, is_inside & jnp.isfinite(value)


@dataclass(frozen=True)
class _Solve:
    adjuster: Adjuster

    def __call__(
        self, objective: Objective, inputs: Inputs, x: Array, is_sound: Array, key: Array
    ) -> tuple[Array, ...]:
        space, log_likelihood = objective.space, partial(objective, inputs=inputs)

        def evaluate(x: Array) -> tuple[Score, Array]:
            """Carries the adjustment from the declared scale to the solver's."""
            point = _point(objective, inputs, x)
            shift, information = self.adjuster(point, key)
            carry = slopes(lambda x: objective.declared(x, inputs)[space.independent()], x)
            cov = invert(carry @ information.matrix @ carry.T)
            shift = jnp.where(jnp.any(information.irregular), np.nan, carry @ shift)
            value, score = jax.value_and_grad(log_likelihood)(off_round_numbers(x))
            return Score(value, shift, score + shift, cov @ (score + shift)), cov

        # Far out, where a fit that ran away has stopped, the information is only rounding.
        first = jnp.where(is_sound, x, objective.start(inputs)), jnp.zeros((len(x), len(x)))
        is_random = isinstance(self.adjuster, Simulated)
        noise = _SIMULATION_NOISE if is_random else math.sqrt(jnp.finfo(x.dtype).eps)
        x, cov, is_root = find_root(evaluate, log_likelihood, first, space.ends.logarithmic, noise)
        cov = space.declared_cov(x, inputs[GIVEN], cov)
        return x, objective.declared(x, inputs), log_likelihood(x), is_root, cov
