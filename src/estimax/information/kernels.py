"""The Fisher information as pure functions, over the independent entries on the declared scale."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.distributions import Distribution

from estimax.information.closed_forms import features_of
from estimax.model.distributions import bounds, log_prob, unwrapped
from estimax.model.independence import is_independent
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.simulate import simulation
from estimax.simulate.quadrature import LEAK, LogDensity, Rule, integrate
from estimax.solve.derivatives import expand, slopes
from estimax.solve.newton import off_round_numbers
from estimax.types import Numbers

type Terms = Callable[[Namespace], Array]

# A regular model has a mean score of zero. It is taken to differ from zero beyond these limits.
_EXACT_DRIFT = 1e-7  # its square as a share of the score's variance, which quadrature may leave
_RANDOM_DRIFT = 6  # Monte Carlo errors


class Measured(NamedTuple):
    matrix: Numbers
    error: Numbers  # the Monte Carlo error of each element
    mass: Numbers  # what the density integrates to, where that is furthest from one
    irregular: Numbers  # for each entry: the support moves with it, or its mean score is not zero


class Point:
    """Functions of the parameters, differentiated at the given values."""

    def __init__(self, objective: Objective, inputs: Inputs) -> None:
        self.objective, self.inputs, given = objective, inputs, inputs[GIVEN]
        exact = given[np.flatnonzero(objective.space.independent())]
        # Derivatives can be wrong at an exact zero. Other values stay, as they may be on a bound.
        self.values = jnp.where(exact == 0, off_round_numbers(exact), exact)
        self.p = self.at(self.values)

    def at(self, values: Array) -> Namespace:
        return self.objective.space.complete(values, self.inputs[GIVEN])

    def slopes(self, function: Callable[[Namespace], Array]) -> Array:
        return jnp.moveaxis(slopes(lambda values: function(self.at(values)), self.values), 0, -1)

    def distribution(self, p: Namespace) -> Distribution:
        return simulation.distribution(self.objective, p, self.inputs)

    def weights(self, shape: tuple[int, ...]) -> Array:
        """Each row's weight, spread over an array with that first axis; or else their sum."""
        if not shape:
            return self.objective.n_obs(self.inputs)
        if WEIGHTS not in self.inputs:
            return jnp.ones(shape)
        weights = self.objective.weights(self.inputs)
        return jnp.broadcast_to(weights.reshape(-1, *[1] * (len(shape) - 1)), shape)

    def moves_support(self) -> Array:
        if self.objective.model.observed is None:
            return jnp.zeros(len(self.values), bool)

        def ends(p: Namespace) -> Array:
            found = self.objective.evaluate(p, self.inputs)
            return jnp.concatenate([jnp.ravel(end).astype(float) for end in bounds(found)])

        return jnp.any(jnp.abs(self.slopes(ends)) > 0, axis=0)

    def exact(self, matrix: Array) -> Measured:
        matrix = (matrix + matrix.T) / 2
        return Measured(matrix, jnp.zeros_like(matrix), jnp.ones(()), self.moves_support())


def _outer(scores: Array, weights: Array) -> Array:
    scores, weights = scores.reshape(-1, scores.shape[-1]), weights.reshape(-1, 1)
    return (weights * scores).T @ scores


@dataclass(frozen=True)
class OfBlock:
    """What a block of rows adds to a matrix, to each entry's irregularity, and to lost mass."""

    kernel: Callable[[Objective, Inputs], Measured]

    def __call__(self, block: Objective, inputs: Inputs) -> tuple[Numbers, Numbers, Array]:
        found = self.kernel(block, inputs)
        leaks = ~(jnp.abs(found.mass - 1) <= LEAK)
        return found.matrix, 1 * found.irregular, 1.0 * leaks


def observed(objective: Objective, inputs: Inputs) -> Measured:
    point = Point(objective, inputs)

    def total(values: Array) -> Array:
        return objective.log_likelihood(point.at(values), inputs)

    found = expand(total, point.values)
    return point.exact(jnp.where(jnp.isfinite(found.value), found.curvature, np.nan))


def score(objective: Objective, inputs: Inputs) -> Array:
    return Point(objective, inputs).slopes(lambda p: objective.log_likelihood(p, inputs))


def outer_product(objective: Objective, inputs: Inputs) -> Measured:
    point = Point(objective, inputs)
    scores = point.slopes(lambda p: objective.terms(p, inputs))
    possible = jnp.isfinite(objective.log_likelihood(point.p, inputs))
    weights = point.weights(scores.shape[:1])
    matrix = _outer(jnp.where(weights[:, None] > 0, scores, 0), weights)
    return point.exact(jnp.where(possible, matrix, np.nan))


def closed_form(objective: Objective, inputs: Inputs) -> Measured:
    point = Point(objective, inputs)
    whole = point.distribution(point.p)
    here = unwrapped(whole)
    features = features_of(here)
    assert features is not None
    changes = point.slopes(lambda p: features(unwrapped(point.distribution(p)), here))
    shape = (*whole.shape()[: len(whole.shape()) - here.event_dim], changes.shape[-2])
    matrix = _outer(jnp.broadcast_to(changes, (*shape, len(point.values))), point.weights(shape))
    some = whole.support.feasible_like(jnp.zeros(whole.shape()))
    allowed = ~jnp.any(jnp.isnan(log_prob(whole, some.astype(int) if whole.is_discrete else some)))
    return point.exact(jnp.where(allowed, matrix, np.nan))


def quadrature(objective: Objective, inputs: Inputs) -> Measured:
    """By a sum for counts and an integral otherwise."""
    point = Point(objective, inputs)
    rule = simulation.rule(objective, point.p, inputs)
    assert rule is not None
    return by_rule(point, rule, lambda p: simulation.elementwise(objective, p, inputs))


def by_rule(point: Point, rule: Rule, density: Callable[[Namespace], LogDensity]) -> Measured:
    shape = rule.nodes.shape[2:]
    weights, log_f = point.weights(shape), density(point.p)
    # A density given with support= may be unnormalised, so divide by its peak against overflow.
    offset = 0.0 if shape else lax.stop_gradient(jnp.nanmax(_finite(log_f, rule)))

    def moments(y: Array, mass: Array) -> tuple[Array, Array, Array]:
        scores = point.slopes(lambda p: density(p)(y))
        mean = jnp.tensordot(mass * weights, scores, mass.ndim)
        return mass, mean, _outer(scores, mass * weights)

    mass, mean, matrix = integrate(rule, lambda y: log_f(y) - offset, moments)
    if not shape:
        mean, matrix, mass = mean / mass, matrix / mass, mass * jnp.exp(offset)
    found = point.exact(matrix)
    drifts = mean**2 > _EXACT_DRIFT * jnp.diag(matrix) * jnp.sum(weights)
    worst = jnp.ravel(mass)[jnp.argmax(jnp.abs(mass - 1))]
    return found._replace(mass=worst, irregular=found.irregular | drifts)


def _finite(log_f: LogDensity, rule: Rule) -> Array:
    heights = jax.vmap(log_f)(rule.nodes.ravel()) + rule.log_weights.ravel()
    return jnp.where(jnp.isfinite(heights), heights, np.nan)


@dataclass(frozen=True)
class MonteCarlo:
    """The variance of the score over simulated data; row by row, if those are `independent`."""

    draws: int
    independent: bool

    def __call__(self, objective: Objective, inputs: Inputs, key: Array) -> Measured:
        point = Point(objective, inputs)

        def one(terms: Terms) -> tuple[Array, Array]:
            scores, log_density = point.slopes(terms), terms(point.p)
            # A factor of one, which carries the derivative of the data's own probability.
            weights = jnp.exp(log_density - lax.stop_gradient(log_density))
            weights *= point.weights(weights.shape) if self.independent else 1
            return weights @ scores, _outer(scores, weights)

        means, matrices = self.each(point, key, one)
        found = point.exact(jnp.mean(matrices, axis=0))
        variances = jnp.diag(found.matrix)
        drifts = jnp.mean(means, axis=0) ** 2 > _RANDOM_DRIFT**2 * variances / self.draws
        error = jnp.std(lax.stop_gradient(matrices), axis=0, ddof=1) / np.sqrt(self.draws)
        return found._replace(error=error, irregular=found.irregular | drifts)

    def each[T](self, point: Point, key: Array, function: Callable[[Terms], T]) -> T:
        """`function` of the independent log-densities of each simulated data set."""
        objective, inputs = point.objective, point.inputs
        draw = simulation.sampler(objective, *lax.stop_gradient((point.p, inputs)))

        def one(key: Array) -> T:
            data = inputs | simulation.as_floats(draw(key))
            if self.independent:
                return function(lambda p: objective.terms(p, data))
            return function(lambda p: objective.log_likelihood(p, data)[None])

        width = int(np.clip(2**18 // (objective.size * len(point.values)), 1, self.draws))
        return lax.map(one, jax.random.split(key, self.draws), batch_size=width)


def has_independent_draws(objective: Objective) -> bool:
    is_given = simulation.route(objective) == "distribution"  # which draws rows independently
    return bool(objective.term_shape) and (is_given or is_independent(objective))


def best_method(objective: Objective) -> str:
    """How the expected information of a model that can simulate is found."""
    route = simulation.route(objective)
    if route != "distribution":
        return "quadrature" if route == "support" else "Monte Carlo"
    methods = []

    def look(inputs: Inputs) -> None:
        found = simulation.distribution(objective, Point(objective, inputs).p, inputs)
        scalar = "sum" if found.is_discrete else "quadrature"
        known = features_of(unwrapped(found))
        methods.append("closed form" if known else "Monte Carlo" if found.event_dim else scalar)

    jax.eval_shape(look, dict(objective.example()))
    return methods[0]
