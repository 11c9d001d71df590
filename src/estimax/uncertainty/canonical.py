"""The exponential family that touches a model at its estimate, given by its canonical parameter.

That is the covariance of the log-likelihood with the score at the estimate, over the score's own
variance. Skovgaard takes these under the fitted model, and Severini over the observed rows. Either
is a weighted sum of terms at some values of the data, which is all that differs here.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from estimax.model.distributions import bounds, ends
from estimax.model.independence import is_independent
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.simulate import simulation
from estimax.solve.derivatives import slopes
from estimax.solve.linalg import invert
from estimax.structure.program import Program
from estimax.uncertainty.nodes import NODES, rough_rule

type Form = Literal["nodes", "draws", "search", "rows"]

_DRAWS = 100  # data sets, beyond one for each parameter
_FEWEST_ROWS = 3  # for each parameter, for the observed ones to show the covariances
_MOST_DRIFT = 0.005  # a true density's squared mean score over its variance, as rough sums give it
# The ranges that a bare density's outcome may have: low, high, whether it is discrete, and whether
# a factor of 1 / y! or 1 / y was left out, as is usual for counts and after taking logarithms.
_RANGES = np.array(
    [
        [0, 1, 1, 0],
        [0, np.inf, 1, 0],
        [-np.inf, np.inf, 0, 0],
        [0, np.inf, 0, 0],
        [0, 1, 0, 0],
        [0, np.inf, 1, 1],
        [0, np.inf, 0, 1],
    ]
)
_MOST_WORK = 2**22  # numbers in the derivatives of all those data sets' terms


class Touching(NamedTuple):
    canonical: Callable[[Array], Array]  # of `x`; zero where it touches, with a unit Jacobian
    information: Array  # the score's variance there
    is_modelled: Array | bool  # whether these are Skovgaard's, rather than Severini's


class _Sample(NamedTuple):
    terms: Callable[[Array], Array]  # of `x`, with a first axis of alternative data
    masses: Array  # of those alternatives, for each term
    is_modelled: Array | bool = True  # or else they are all the observed data


class _Attempt(NamedTuple):
    tries: Array
    is_found: Array
    column: Array
    nodes: Array
    masses: Array


def form(objective: Objective) -> Form | None:
    """How the covariances are taken, if they can be."""
    return objective.cached(form, lambda: _form(objective))


def touching(objective: Objective, inputs: Inputs, top: Array) -> Touching:
    """The family that touches the model at `top`."""
    samples = {"nodes": _at_nodes, "draws": _drawn, "search": _searched, "rows": _observed}
    terms, masses, is_modelled = samples[form(objective) or "rows"](objective, inputs, top)
    heights, scores = objective.repaired(lambda x: (terms(x), slopes(terms, x)))(top)
    weights = _weights(objective, inputs, heights.shape[1:])
    is_used = weights > 0
    scores = jnp.where(is_used, scores, 0)
    scores -= is_modelled * jnp.sum(masses * scores, axis=1, keepdims=True)
    weighted = jnp.where(is_used, scores * weights * masses, 0)
    weighted, scores = (each.reshape(len(top), -1) for each in (weighted, scores))
    projection = invert(information := weighted @ scores.T) @ weighted
    is_enough = is_modelled | (jnp.sum(weights) >= _FEWEST_ROWS * len(top))
    projection = jnp.where(is_enough, projection, np.nan)

    def canonical(x: Array) -> Array:
        return projection @ jnp.where(is_used, terms(x) - heights, 0).ravel()

    return Touching(canonical, information, is_modelled)


def _form(objective: Objective) -> Form | None:
    route, count = simulation.route(objective), objective.space.size
    has_rows = bool(objective.term_shape) and objective.n_terms > count
    best: Form | None = "nodes" if route == "support" else "draws"
    if route == "distribution":
        best = _for_distribution(objective)
    elif route is None:  # a solver or a callback may never return from the values that are tried
        best = (
            "search" if has_rows and _candidates(objective) and not objective.is_unusual else None
        )
    if (
        best
        and objective.size * count * (_DRAWS + count if best == "draws" else NODES) <= _MOST_WORK
    ):
        return best
    return "rows" if has_rows else None


def _candidates(objective: Objective) -> list[str]:
    """The columns that a bare density may be the density of."""
    floats = (name for name, kind in objective.signature.layout if kind is float)
    return [name for name in floats if objective.shapes[name] == objective.term_shape[:1]]


def _for_distribution(objective: Objective) -> Form | None:
    """None if its range moves, since other data would then be impossible for other parameters."""
    events = []

    def limits(p: Namespace, inputs: Inputs) -> tuple[ArrayLike, ArrayLike]:
        events.append((found := objective.evaluate(p, inputs)).event_dim)
        return bounds(found)

    program = Program(limits, objective.model.entries.abstract(), dict(objective.example()))
    if not program.downstream(program.arguments[0]).isdisjoint(program.outputs):
        return None
    return "draws" if events[0] else "nodes"


def _observed(objective: Objective, inputs: Inputs, top: Array) -> _Sample:
    return _Sample(
        lambda x: objective.terms(objective.at(x, inputs), inputs)[None], jnp.ones(()), False
    )


def _drawn(objective: Objective, inputs: Inputs, top: Array) -> _Sample:
    draw = simulation.sampler(objective, objective.at(top, inputs), inputs)
    keys = jax.random.split(jax.random.key(0), _DRAWS + len(top))
    drawn = simulation.as_floats(simulation.each_draw(draw, keys))
    # Terms of different rows do not covary, and leaving those products out removes their noise.
    by_row = objective.signature.weights or (objective.term_shape and is_independent(objective))
    scored = objective.terms if by_row else objective.log_likelihood

    def terms(x: Array) -> Array:
        return jax.vmap(lambda own: scored(objective.at(x, inputs), inputs | own))(drawn)

    return _Sample(terms, jnp.asarray(1 / len(keys)))


def _at_nodes(objective: Objective, inputs: Inputs, top: Array) -> _Sample:
    def log_f(x: Array, y: Array) -> Array:
        own = simulation.elementwise(objective, objective.at(x, inputs), inputs)
        return jax.vmap(own if objective.model.observed is not None else jax.vmap(own))(y)

    seen, rule = inputs[simulation.response(objective)], partial(rough_rule, partial(log_f, top))
    if objective.model.observed is None and objective.model.support:
        nodes, masses = rule(seen, *objective.model.support, False)
    else:
        fitted = objective.evaluate(objective.at(top, inputs), inputs)
        nodes, masses = rule(seen, *ends(fitted), fitted.is_discrete)
    weights = _weights(objective, inputs, seen.shape)
    is_whole = _is_whole(slopes(lambda x: log_f(x, nodes), top), masses, weights)
    return _nodes_or_rows(log_f, nodes, masses, is_whole, seen)


def _weights(objective: Objective, inputs: Inputs, shape: tuple[int, ...]) -> Array:
    ones = jnp.ones(shape)
    return (ones.T * objective.weights(inputs)).T if objective.signature.weights else ones


def _is_whole(scores: Array, masses: Array, weights: Array) -> Array:
    """Whether nodes cover a density, as a mean score of zero shows. They may miss a far mode."""
    means, squares = (jnp.sum(masses * each, axis=1) for each in (scores, scores**2))
    drifts, sizes = (
        jnp.where(weights > 0, weights[None] * each, 0).reshape(len(scores), -1).sum(axis=1)
        for each in (means**2, squares)
    )
    return jnp.all(drifts < _MOST_DRIFT * sizes)


def _nodes_or_rows(
    log_f: Callable[[Array, Array], Array],
    nodes: Array,
    masses: Array,
    is_whole: Array,
    seen: Array,
) -> _Sample:
    nodes, masses = jnp.where(is_whole, nodes, seen), jnp.where(is_whole, masses, 1 / NODES)
    return _Sample(lambda x: log_f(x, nodes), masses, is_whole)


def _searched(objective: Objective, inputs: Inputs, top: Array) -> _Sample:
    """Looks for a column and a range over which each term is a density, but for a constant.

    Beside covariates the observed rows alone do much worse, as each has a mean log-density of its
    own; but they serve if nothing is found.
    """
    names = _candidates(objective)
    columns = jnp.stack([inputs[name] for name in names])
    weights = objective.weights(inputs)
    low, high, is_discrete, _ = _RANGES.T[..., None, None]
    fits = (columns >= low) & (columns <= high) & ((columns % 1 == 0) | (is_discrete == 0))
    possible = jnp.all(fits | (weights == 0), axis=-1).ravel()
    order = jnp.argsort(~possible, stable=True)

    def log_f(x: Array, column: Array, y: Array) -> Array:
        def one(y: Array) -> Array:
            own = {name: jnp.where(column == i, y, inputs[name]) for i, name in enumerate(names)}
            return objective.terms(objective.at(x, inputs), inputs | own)

        return jax.vmap(one)(y)

    def attempt(last: _Attempt) -> _Attempt:
        kind, column = jnp.divmod(order[last.tries], len(names))
        low, high, is_discrete, is_short = jnp.asarray(_RANGES)[kind]

        def whole(y: Array) -> Array:
            log = jnp.log(z := y + is_discrete)
            left_out = jnp.where(is_discrete, (z - 0.5) * log - z + 1 / (12 * z), log)  # Stirling
            return log_f(top, column, y) - jnp.where(is_short, left_out, 0)

        nodes, masses = rough_rule(whole, columns[column], low, high, is_discrete)
        is_found = _is_whole(slopes(lambda x: log_f(x, column, nodes), top), masses, weights)
        return _Attempt(last.tries + 1, is_found, column, nodes, masses)

    zero, blank = jnp.zeros((), int), jnp.zeros((NODES, len(weights)))
    _, is_found, column, nodes, masses = lax.while_loop(
        lambda now: ~now.is_found & (now.tries < possible.sum()),
        attempt,
        _Attempt(zero, zero > 0, zero, blank, blank),
    )
    return _nodes_or_rows(
        lambda x, y: log_f(x, column, y), nodes, masses, is_found, columns[column]
    )
