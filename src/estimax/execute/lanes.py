"""Runs many iterations of unequal length side by side, without waiting for the slowest."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def run_in_lanes(
    start: Callable[[Any], Any],
    advance: Callable[[Any, Any], tuple[Any, Array, Array]],
    seeds: Any,
    stored: Any,
    count: Array,
    lanes: int,
    width: int,
) -> Array:
    """For each of the first `count` members: `state = start(seed)`, then
    `state, done, row = advance(state, stored)` until done. Returns each member's last row.

    A plain `vmap` of the loop would run every member as long as the slowest. Here a lane that
    finishes takes up the next member at once. `count` is not compiled in.
    """
    leaf = jax.tree.leaves(seeds)[0]
    size = len(leaf)

    def take(tree: Any, members: Array) -> Any:
        return jax.tree.map(lambda a: a.at[members].get(mode="clip"), tree)

    def iterate(carry: tuple[Any, Array, Array, Array]) -> tuple[Any, Array, Array, Array]:
        states, members, waiting, rows = carry
        states, done, row = jax.vmap(advance)(states, take(stored, members))
        rows = rows.at[members].set(row, mode="drop", unique_indices=True)
        members = jnp.where(done, waiting + jnp.cumsum(done, dtype=np.int32) - 1, members)
        fresh = jax.vmap(start)(take(seeds, members))
        states = jax.tree.map(
            lambda a, b: jnp.where(done.reshape(-1, *[1] * (a.ndim - 1)), a, b), fresh, states
        )
        return states, members, waiting + jnp.sum(done, dtype=np.int32), rows

    members = jnp.arange(lanes, dtype=np.int32)
    states = jax.vmap(start)(take(seeds, members))
    first = (states, members, jnp.asarray(lanes, np.int32), jnp.zeros((size, width), leaf.dtype))
    return lax.while_loop(lambda carry: jnp.min(carry[1]) < count, iterate, first)[3]
