"""Exact quantiles of scalar distributions, where NumPyro has none."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike
from scipy import special

from estimax.model.distributions import log_prob, unwrapped
from estimax.simulate.simulation import ends

_MOST_COUNTED = 4000  # integers that are tried in turn before a discrete quantile is given up


def quantile(distribution: dist.Distribution, q: Array) -> Array:
    """At each of the levels `q`, along a first axis; NaN for a count that is too large to reach.

    Raises `NotImplementedError` or `ImportError` if there is no formula.
    """
    if distribution.event_dim or (distribution.is_discrete and q.dtype != np.float64):
        raise NotImplementedError
    shape = distribution.shape()
    q = jnp.broadcast_to(q.reshape(-1, *[1] * len(shape)), (len(q), *shape))
    if distribution.is_discrete:
        return _by_counting(distribution, q)
    return _continuous(unwrapped(distribution), q)


def _continuous(d: dist.Distribution, q: Array) -> Array:
    def each(values: ArrayLike) -> Array:
        return jnp.broadcast_to(values, q.shape)

    if isinstance(d, dist.Gamma):
        return _on_host(special.gammaincinv, d.concentration, q) / each(d.rate)
    if isinstance(d, dist.Beta):
        return _on_host(special.betaincinv, d.concentration1, d.concentration0, q)
    if isinstance(d, dist.StudentT):
        return each(d.loc) + each(d.scale) * _on_host(special.stdtrit, d.df, q)
    return jax.vmap(lambda q: jnp.broadcast_to(d.icdf(q), q.shape))(q)


def _on_host(function: Callable[..., np.ndarray], *arguments: Array) -> Array:
    q = arguments[-1]
    like = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return jax.pure_callback(
        lambda *a: function(*map(np.asarray, a)).astype(q.dtype), like, *arguments
    )


def _by_counting(distribution: dist.Distribution, q: Array) -> Array:
    low = jnp.broadcast_to(jnp.asarray(ends(distribution)[0], float), distribution.shape())

    def chance(count: Array) -> Array:
        return jnp.exp(log_prob(distribution, (low + count).astype(int)))

    def add(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, below, short = now
        below = below + chance(count)
        return count + 1, below, short + (below[None] < q)

    def unfinished(now: tuple[Array, Array, Array]) -> Array:
        return jnp.any(now[1][None] < q) & (now[0] < _MOST_COUNTED)

    first = jnp.zeros(()), jnp.zeros_like(low), jnp.zeros_like(q)
    _, below, short = lax.while_loop(unfinished, add, first)
    return jnp.where((below[None] >= q) & (low % 1 == 0)[None], low[None] + short, np.nan)
