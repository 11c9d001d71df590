"""Finds the root of an adjusted score, which in general is not the slope of any function.

Fisher scoring alone swings about the root where the adjustment changes as fast as the score, as it
does under separation. So each step is scaled by the curvature that the last one showed (Barzilai
and Borwein), and shortened until it does not descend with the adjustment held still.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_MOST_STEPS = 200
_MOST_STALLS = 8  # steps near the root that come no nearer. A few are normal for this method
_SHORTEST, _LONGEST = 0.05, 10.0  # as multiples of a step of Fisher scoring
_MOST_FALL = 0.1  # of log-likelihood in one step
_MOST_HALVINGS = 60
_MOST_DRIFT = 0.05  # of a logarithm. On the way to a bound, each step moves it by about 1


class Score(NamedTuple):
    """At one point."""

    value: Array  # of the log-likelihood
    shift: Array  # the adjustment
    total: Array  # the score with the adjustment
    step: Array  # of Fisher scoring: the inverse of the information, times `total`

    @property
    def distance(self) -> Array:
        """From the root, squared, in standard errors."""
        return self.total @ self.step


class State[T](NamedTuple):
    x: Array
    here: Score
    extra: T
    move: Array  # the step to take next
    is_done: Array
    stalls: Array
    steps: Array


def find_root[T](
    evaluate: Callable[[Array], tuple[Score, T]],
    log_likelihood: Callable[[Array], Array],
    first: tuple[Array, T],
    logarithmic: np.ndarray,
    noise: float,
) -> tuple[Array, T, Array]:
    """The root, whatever else `evaluate` gave there, and whether it is one.

    `first` is the start and a stand-in for that extra. A squared distance below `noise` is close
    enough, once steps no longer shorten it.
    """

    def advance(state: State[T]) -> State[T]:
        x, last, _, move, _, stalls, steps = state
        move = _shortened(log_likelihood, x, last, move)
        here, extra = evaluate(x + move)
        # The last move was along `last.step`, so this is how far along that the root lay.
        length = (move @ last.total) ** 2 / (move @ (last.total - here.total) * last.distance)
        length = jnp.where(length > 0, jnp.clip(length, _SHORTEST, _LONGEST), 1)
        stalls += (here.distance >= last.distance) & (here.distance < noise)
        is_done = (stalls > _MOST_STALLS) | ~(here.distance > noise**2)
        return State(x + move, here, extra, length * here.step, is_done, stalls, steps + 1)

    start, zeros = first[0], jnp.zeros_like(first[0])
    nothing = Score(jnp.asarray(-np.inf, float), zeros, zeros, zeros)
    end = lax.while_loop(
        lambda state: ~state.is_done & (state.steps < _MOST_STEPS),
        advance,
        State(start, nothing, first[1], zeros, jnp.asarray(False), jnp.asarray(0), jnp.asarray(0)),
    )
    drifts = jnp.any(logarithmic & (jnp.abs(end.here.step) > _MOST_DRIFT))
    return end.x, end.extra, (end.here.distance < noise) & ~drifts


def _shortened(
    log_likelihood: Callable[[Array], Array], x: Array, here: Score, move: Array
) -> Array:
    def descends(halvings: Array) -> Array:
        step = move * 0.5**halvings
        gain = log_likelihood(x + step) + here.shift @ step - here.value
        return ~(gain > -_MOST_FALL) & (halvings < _MOST_HALVINGS)

    return move * 0.5 ** lax.while_loop(descends, lambda halvings: halvings + 1, jnp.zeros(()))
