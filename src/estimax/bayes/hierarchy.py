"""Coordinates in which a hierarchy has no funnel.

Given the other parameters, the effects are roughly Gaussian, with the mean and the curvature that
one Newton step from a guess gives. NUTS moves their standardised values instead. The map is
invertible and its Jacobian is kept, so the draws are exact however rough that Gaussian is.

The guess is the effects' mode, continued in a straight line from where the Laplace approximation
to the other parameters' posterior has its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.bayes.metric import root_of
from estimax.bayes.modes import MOST_DENSE, Modes, heaviest, laplace_modes
from estimax.errors import ModelError
from estimax.latent import checks, laplace
from estimax.latent.effects import Effects
from estimax.latent.integrand import Integrand
from estimax.latent.plan import Options, Plan, Planner
from estimax.latent.small import times
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, Inputs, Objective, loaded
from estimax.model.parameters import Interval
from estimax.model.space import Point, Space
from estimax.model.task import Part, Task
from estimax.parallel.members import each_member, for_one_pass
from estimax.solve.newton import off_round_numbers
from estimax.structure.program import Program
from estimax.structure.terms import summands

_CENTRE, _AXES = "<centre>", "<axes>"  # that line: every coordinate, and its slopes in the others
_FEWEST = 3  # entries, for a parameter to count as effects
_MOST_WORK = 100  # of a factorisation, in evaluations of the model
_FAR = 5.0  # standard errors, at which the curvature is tried


class _Recast(Objective):
    """A `plain` objective in other coordinates. Its effects are the parameters `names`."""

    def __init__(self, plain: Objective, names: tuple[str, ...], plan: Plan):
        vars(self).update(vars(plain), _memo={}, is_unusual=True, looped=False)
        self.plain, self.names, self.plan = plain, names, plan
        self.size, self.is_effect = max(plain.size, plan.work), np.isin(plain.space.owners, names)

    def variant(self, **changes: object) -> Objective:
        return _recast(type(self), self.plain.variant(**changes), self.names, self.plan)


class _Integrated(_Recast):
    """Of the other parameters alone, by Laplace's approximation."""

    def __init__(self, plain: Objective, names: tuple[str, ...], plan: Plan):
        super().__init__(plain, names, plan)
        kinds, entries, fixed = plain.space.kinds, plain.space.entries, plain.space.fixed.copy()
        for name in names:
            fixed[entries.slices[name]] = True
        self.space = Space(kinds, entries, fixed)

    def __call__(self, x: Point, inputs: Inputs) -> Array:
        return self.plan.log_integral(*self.peak(jnp.asarray(x), inputs))

    def peak(self, x: Array, inputs: Inputs) -> tuple[Integrand, laplace.Peak]:
        start = off_round_numbers(self.plain.start(inputs))
        function = _integrand(self.plain, self.names, start.at[~self.is_effect].set(x), inputs)
        return function, laplace.peak(self.plan.system, function, start[self.is_effect])


class _Standardised(_Recast):
    """Every coordinate is roughly standard normal."""

    def __call__(self, x: Point, inputs: Inputs) -> Array:
        point, function, log_det = self.mapped(jnp.asarray(x), inputs)
        return function(point[self.is_effect]) - log_det / 2

    def declared(self, x: Array, inputs: Inputs) -> Array:
        return self.plain.declared(self.mapped(x, inputs)[0], inputs)

    def mapped(self, x: Array, inputs: Inputs) -> tuple[Array, Integrand, Array]:
        """The plain coordinates; the density of the effects there; its log-determinant."""
        point = inputs[_CENTRE] + times(inputs[_AXES], x[~self.is_effect])
        system, guess = self.plan.system, point[self.is_effect]
        function = _integrand(self.plain, self.names, point, inputs)
        factor = system.factor(system.entries(function, guess))
        move = system.solve(factor, jax.grad(function)(guess), x[self.is_effect])
        return point.at[self.is_effect].add(move), function, factor.log_det


def others(objective: Objective) -> np.ndarray:
    """Which coordinates the modes are of: all but standardised effects."""
    is_recast = isinstance(objective, _Standardised)
    return ~objective.is_effect if is_recast else np.ones(objective.space.size, bool)  # type: ignore[attr-defined]


def standardised(task: Task, stay: bool) -> tuple[Task, Modes] | None:
    """The task in those coordinates, and the modes of its other parameters in them; or None if it
    has no effects, or if the coordinates do not exist or would be slow."""
    if (integrated := _integrated(task)) is None:
        return None
    modes = laplace_modes(integrated)
    centre, cov, log_mass = heaviest(modes, stay)
    is_alive = ~np.isnan(modes.x[:, 0, 0])
    if not (is_alive.any() and np.isfinite(log_mass[is_alive]).all()):
        return None
    root = root_of(np.where(is_alive[:, None, None], cov, np.eye(cov.shape[-1])))
    line, suits = each_member(
        integrated, _line, (centre, root), most=16, purpose=for_one_pass(task)
    )
    if not suits[is_alive].all():
        return None

    def moved(part: Part) -> Part:
        old = part.objective
        assert isinstance(old, _Recast)
        part = part._replace(objective=_recast(_Standardised, old.plain, old.names, old.plan))
        if task.count is None:
            return part._replace(shared=part.shared | {name: line[name][0] for name in line})
        return part._replace(own=part.own | {name: line[name][part.members] for name in line})

    whiten = np.linalg.inv(root)[:, None]
    modes = modes._replace(
        x=(whiten @ (modes.x - centre[:, None])[..., None])[..., 0],
        cov=whiten @ modes.cov @ whiten.mT,
        scale=np.ones_like(modes.scale),
    )
    return replace(task, parts=tuple(map(moved, integrated.parts))), modes


def _integrated(task: Task) -> Task | None:
    parts = []
    for objective, own, shared, members in task.parts:
        names = objective.cached(_effects_of, partial(_effects_of, objective))
        abstract = {name: jax.ShapeDtypeStruct(own[name].shape[1:], float) for name in own}
        if not names or (plan := _plan(objective, names, loaded(shared) | abstract)) is None:
            return None
        parts.append(Part(_recast(_Integrated, objective, names, plan), own, shared, members))
    is_small = 0 < parts[0].objective.space.size <= MOST_DENSE
    return replace(task, parts=tuple(parts)) if is_small else None


def _line(objective: Objective, inputs: Inputs, x: Array, root: Array) -> tuple[Inputs, Array]:
    """And whether the map suits: the effects have one mode, and their curvature stays positive."""
    assert isinstance(objective, _Integrated)
    is_effect, plain, names = objective.is_effect, objective.plain, objective.names

    def whole(x: Array) -> tuple[Array, Array]:
        found = jnp.zeros(len(is_effect)).at[~is_effect].set(x)
        return (found := found.at[is_effect].set(objective.peak(x, inputs)[1].at)), found

    def is_concave(point: Array) -> Array:
        function, system = _integrand(plain, names, point, inputs), objective.plan.system
        log_det = system.factor(system.entries(function, point[is_effect])).log_det
        return jnp.isfinite(log_det) | ~jnp.isfinite(function(point[is_effect]))

    slopes, centre = jax.jacfwd(whole, has_aux=True)(x)
    axes = slopes @ root
    tried = jax.lax.map(is_concave, centre + _FAR * jnp.vstack([axes.T, -axes.T]))
    has_others = checks.has_other_modes(objective.plan.system, *objective.peak(x, inputs))
    return {_CENTRE: centre, _AXES: axes}, jnp.all(tried) & jnp.isfinite(axes).all() & ~has_others


def _recast[T: _Recast](kind: type[T], plain: Objective, names: tuple[str, ...], plan: Plan) -> T:
    return plain.cached((kind.__name__, names, plan), lambda: kind(plain, names, plan))


def _integrand(objective: Objective, names: Sequence[str], x: Array, inputs: Inputs) -> Integrand:
    """The objective as a function of the effects' coordinates, with the others as in `x`."""
    blocks = objective.space.by_name(x)
    sizes = [len(blocks[name]) for name in names]

    def function(u: Array) -> Array:
        effects = dict(zip(names, jnp.split(u, np.cumsum(sizes)[:-1]), strict=True))
        return objective(blocks | effects, inputs)

    return Integrand.of(function, jax.ShapeDtypeStruct((sum(sizes),), float))


def _plan(objective: Objective, names: tuple[str, ...], inputs: Inputs) -> Plan | None:
    keys = list(objective.example())

    def setup(args: Sequence[Array]) -> tuple[Integrand, Array]:
        x, given = 0.3 * jnp.cos(args[-1]), dict(zip(keys, args, strict=False))
        return _integrand(objective, names, x, given), x[np.isin(objective.space.owners, names)]

    def planner() -> Planner:
        effects = Effects(objective.model, names)
        return Planner(setup, args, effects.groups, 0, Options(nodes=1), effects.fewest)

    args = [*(inputs[name] for name in keys), jax.ShapeDtypeStruct((objective.space.size,), float)]
    args[keys.index(GIVEN)] = jax.ShapeDtypeStruct(inputs[GIVEN].shape, float)
    try:
        found = objective.cached(Planner, planner).plan(args)
    except ModelError:  # the factor is too large
        return None
    return found if found.work <= _MOST_WORK * objective.size else None


def _effects_of(objective: Objective) -> tuple[str, ...]:
    """Arrays whose prior reads other parameters. It may be a term that reads no data."""
    model, space = objective.model, objective.space
    if model.integral or objective.is_unusual:
        return ()

    def density(p: Namespace, data: Mapping[str, Array]) -> Array:
        with model.running():
            prior = jnp.asarray(model.prior.log_prob(p), float)
        return prior if model.observed else prior + jnp.sum(objective.outline(p, dict(data)))

    data = objective.data(dict(objective.example()))
    program = Program(density, model.entries.abstract(), data)
    sources = dict(zip(model.params, program.arguments[0], strict=True))
    reach = {name: program.downstream([i]) for name, i in sources.items() if space.varies(name)}
    sizes = {name: space.owners.count(name) for name in reach}
    found = set()
    for term in summands(program, sources.values()) - program.downstream(program.arguments[1]):
        if len(read := [name for name in reach if term in reach[name]]) > 1:
            # Where a scale has as many entries as its effects, it is the one with a bound.
            found.add(
                max(
                    read,
                    key=lambda name: (sizes[name], not any(map(np.any, space.kinds[name].ends()))),
                )
            )

    def suits(name: str) -> bool:
        is_whole = not space.fixed[model.entries.slices[name]].any()
        return is_whole and sizes[name] >= _FEWEST and isinstance(space.kinds[name], Interval)

    return tuple(name for name in reach if name in found and suits(name))
