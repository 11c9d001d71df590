"""What to add to the score so that its root has no bias of order 1/n, as pure functions.

Firth's adjustment is `E[U tr(V (U U' + H))] / 2`, for the score `U`, its derivative `H` and the
inverse `V` of the expected information. Independent values each add their own share. Derivatives
are in the declared parameters, since bias depends on the scale.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from estimax.information import kernels
from estimax.information.closed_forms import features_of
from estimax.information.kernels import Measured, MonteCarlo, Point, Terms
from estimax.model.distributions import unwrapped
from estimax.model.namespace import Namespace
from estimax.simulate import simulation
from estimax.simulate.quadrature import LEAK, LogDensity, Rule, integrate
from estimax.solve.derivatives import along_line, expand, slopes
from estimax.solve.linalg import eliminate, invert


class Adjustment(NamedTuple):
    shift: Array  # of the score
    information: Measured


type Adjuster = Callable[[Point, Array], Adjustment]  # the array is a random key


def closed_form(point: Point, _: Array) -> Adjustment:
    """An exponential family's score is linear in its statistics, so only the curvature of their
    means in the parameters adds anything (Kosmidis and Firth 2009)."""
    information = kernels.closed_form(point.objective, point.inputs)
    whole = point.distribution(point.p)
    here: Distribution = unwrapped(whole)
    features = features_of(here)
    assert features is not None

    def means(p: Namespace) -> Array:
        return features(unwrapped(point.distribution(p)), here)

    weights = point.weights(whole.shape()[: len(whole.shape()) - here.event_dim])[..., None]
    bend = weights * _laplacian(point, means, _axes(information))
    return Adjustment(_total(bend, point.slopes(means)) / 2, information)


def quadrature(point: Point, _: Array) -> Adjustment:
    """By a sum for counts and an integral otherwise."""
    objective, inputs = point.objective, point.inputs
    rule = simulation.rule(objective, point.p, inputs)
    assert rule is not None
    return _by_rule(point, rule, lambda p: simulation.elementwise(objective, p, inputs))


@dataclass(frozen=True)
class Binary:
    """For a bare log-density whose terms are the log-chances of a `column` of 0 and 1."""

    column: str

    def __call__(self, point: Point, _: Array) -> Adjustment:
        nodes = jnp.zeros((1, 2, point.objective.n_terms)).at[:, 1].set(1)

        def density(p: Namespace) -> LogDensity:
            return lambda y: point.objective.terms(p, point.inputs | {self.column: y})

        return _by_rule(point, Rule(nodes, jnp.zeros_like(nodes)), density)


@dataclass(frozen=True)
class Simulated:
    """With one key for every point, so that the adjustment changes smoothly between them."""

    method: MonteCarlo

    def __call__(self, point: Point, key: Array) -> Adjustment:
        information = self.method(point.objective, point.inputs, key)
        axes = _axes(information)
        weights = point.weights(point.objective.term_shape[:1]) if self.method.independent else 1.0
        shifts = self.method.each(point, key, lambda terms: _share(point, terms, axes, weights))
        return Adjustment(jnp.mean(shifts, axis=0), information)


def empirical_step(point: Point) -> Array:
    """Minus the bias of the maximum at `point`, as its independent rows show it.

    It is `inv(J)` times the slope of `-tr(inv(J) B) / 2`, for the observed information `J` and the
    sum `B` of the outer products of the rows' scores (Kosmidis and Lunardon 2024).
    """
    objective, inputs = point.objective, point.inputs
    weights = objective.weights(inputs)
    weights = weights**2 if objective.signature.weights == "sampling" else weights

    def penalty(values: Array) -> tuple[Array, Array]:
        total = expand(lambda v: objective.log_likelihood(point.at(v), inputs), values)
        scores = slopes(lambda v: objective.terms(point.at(v), inputs), values)
        scores, cov = jnp.where(weights > 0, scores, 0), invert(total.curvature)
        return -jnp.sum(weights * scores * (cov @ scores)) / 2, cov

    def along(unit: Array) -> tuple[Array, Array]:
        return jax.jvp(penalty, (point.values,), (unit,), has_aux=True)[1:]

    shift, covs = jax.lax.map(along, jnp.eye(len(point.values)))
    return covs[0] @ shift


def _by_rule(point: Point, rule: Rule, density: Callable[[Namespace], LogDensity]) -> Adjustment:
    information = kernels.by_rule(point, rule, density)
    axes, shape = _axes(information), rule.nodes.shape[2:]

    def share(y: Array, mass: Array) -> Array:
        return _share(point, lambda p: density(p)(y), axes, mass * point.weights(shape))

    shift = integrate(rule, density(point.p), share)
    if not shape:  # a density that is given with support= may lack a constant factor
        return Adjustment(shift / information.mass, information)
    return Adjustment(jnp.where(jnp.abs(information.mass - 1) <= LEAK, shift, np.nan), information)


def _share(point: Point, terms: Terms, axes: Array, weights: Array | float) -> Array:
    """`U tr(V (U U' + H)) / 2` for each of these log-densities, weighted and summed."""
    scores = point.slopes(terms)
    trace = jnp.sum((scores @ axes.T) ** 2, axis=-1) + _laplacian(point, terms, axes)
    return _total(weights * trace, scores) / 2


def _total(factors: Array, vectors: Array) -> Array:
    return jnp.sum((factors[..., None] * vectors).reshape(-1, vectors.shape[-1]), axis=0)


def _axes(information: Measured) -> Array:
    """Rows whose outer products add up to the inverse of the information."""
    matrix = jnp.asarray(information.matrix)
    axes, pivots = eliminate(matrix, 0.0, jnp.zeros(len(matrix)))
    return (axes / jnp.sqrt(pivots)).T


def _laplacian(point: Point, function: Terms, axes: Array) -> Array:
    """`tr(V H)` for the Hessian `H` of each value of `function`, which is never formed."""

    def second(axis: Array) -> Array:
        return -along_line(lambda values: function(point.at(values)), point.values, axis).curvature

    return jnp.sum(jax.vmap(second)(axes), axis=0)
