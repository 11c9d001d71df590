"""Runs many iterations of unequal length side by side, without waiting for the slowest."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.execute.devices import on_cpu


class _Lanes(NamedTuple):
    states: Any
    stored: Any
    members: Array
    waiting: Array  # the first member that has not had a lane yet
    results: Any


def run_in_lanes(
    start: Callable[[Any], Any],
    advance: Callable[[Any, Any], tuple[Any, Array]],
    result: Callable[[Any], Any],
    seeds: Array,
    stored: Any,
    count: Array,
    lanes: int,
) -> Any:
    """For each of the first `count` members: `state = start(seed)`, then
    `state, done = advance(state, stored)` until done, then `result(state)`.

    A plain `vmap` of the loop would run every member as long as the slowest. Here a lane that
    finishes takes up the next member at once. `count` is not compiled in.
    """

    size = len(seeds)

    def iterate(now: _Lanes) -> _Lanes:
        states, done = jax.vmap(advance)(now.states, now.stored)
        rank = jnp.cumsum(done, dtype=np.int32)
        arriving = jnp.where(done, now.waiting + rank - 1, now.members)
        # Rows of a lane that is still running, or past the last member, go to a spare place.
        leaving = jnp.where(done, jnp.minimum(now.members, size), size)
        results = _copy_rows(jax.vmap(result)(states), first, now.results, leaving, rank)
        source = jnp.minimum(arriving, size - 1)
        fresh = jax.vmap(start)(seeds[source])
        states = jax.tree.map(lambda a, b: _where_rows(done, a, b), fresh, states)
        data = _copy_rows(stored, source, now.stored, first, rank)
        return _Lanes(states, data, arriving, now.waiting + rank[-1], results)

    first = jnp.arange(lanes, dtype=np.int32)
    blank = jax.vmap(lambda seed: result(start(seed)))(jnp.concatenate([seeds, seeds[:1]]))
    data = jax.tree.map(lambda a: a[:lanes], stored)
    now = _Lanes(jax.vmap(start)(seeds[:lanes]), data, first, first[-1] + 1, blank)
    results = lax.while_loop(lambda now: jnp.min(now.members) < count, iterate, now).results
    return jax.tree.map(lambda a: a[:size], results)


def _where_rows(condition: Array, yes: Array, no: Array) -> Array:
    return jnp.where(condition.reshape(-1, *[1] * (yes.ndim - 1)), yes, no)


def _copy_rows(source: Any, read: Array, target: Any, write: Array, rank: Array) -> Any:
    """`target[write] = source[read]`, which matters only for lanes at which `rank` goes up."""
    if not on_cpu():
        return jax.tree.map(lambda a, b: b.at[write].set(a[read]), source, target)

    def one(k: Array, target: Any) -> Any:  # a loop over those few, which also can be fused
        lane = jnp.sum(rank <= k, dtype=np.int32)

        def copy(a: Array, b: Array) -> Array:
            return lax.dynamic_update_index_in_dim(b, a[read[lane]], write[lane], 0)

        return jax.tree.map(copy, source, target)

    return lax.fori_loop(np.int32(0), rank[-1], one, target)
