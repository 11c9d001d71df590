"""Runs many iterations of unequal length side by side, without waiting for the slowest."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve.newton import choose

_STRAGGLERS = 4  # lanes are refilled once only one in this many is still running


class _Lanes[S, R](NamedTuple):
    states: S
    members: Array
    waiting: Array  # the first member that has not had a lane yet
    results: R


def run_in_lanes[S, D, R](
    start: Callable[[Array], S],
    advance: Callable[[S, D], S],
    is_running: Callable[[S], Array],
    result: Callable[[S], R],
    seeds: Array,
    data: D,
    count: Array,
    lanes: int,
) -> R:
    """For each of the first `count` members: `state = start(seed)`, then
    `state = advance(state, data)` while it `is_running`, and then `result(state)`.

    A plain `vmap` of the loop would run every member as long as the slowest. Here the lanes that
    have finished take up new members. Between refills the data stand still, so XLA moves work that
    depends on them alone, such as `log(y)`, out of the loop. `count` is not compiled in.
    """

    def stretch(now: _Lanes[S, R]) -> _Lanes[S, R]:
        own = jax.tree.map(lambda a: jnp.take(a, now.members, axis=0, mode="clip"), data)
        tolerated = jnp.where(now.waiting < count, lanes // _STRAGGLERS, 0)

        def running(states: S) -> Array:
            return jax.vmap(is_running)(states) & (now.members < count)

        @jax.vmap
        def step(state: S, own: D) -> S:
            return choose(is_running(state), advance(state, own), state)

        states = lax.while_loop(
            lambda s: jnp.sum(running(s)) > tolerated, lambda s: step(s, own), now.states
        )
        found, done = jax.vmap(result)(states), ~running(states)
        results = jax.tree.map(
            lambda a, b: a.at[now.members].set(b, mode="drop"), now.results, found
        )
        rank = jnp.cumsum(done, dtype=np.int32)
        members = jnp.where(done, now.waiting + rank - 1, now.members)
        fresh = jax.vmap(start)(jnp.take(seeds, members, axis=0, mode="clip"))
        return _Lanes(
            jax.vmap(choose)(done, fresh, states), members, now.waiting + rank[-1], results
        )

    members, blank = jnp.arange(lanes, dtype=np.int32), jax.vmap(lambda x: result(start(x)))(seeds)
    first = _Lanes(jax.vmap(start)(seeds[:lanes]), members, members[-1] + 1, blank)
    return lax.while_loop(lambda now: jnp.min(now.members) < count, stretch, first).results
