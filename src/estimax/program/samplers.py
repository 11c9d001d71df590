"""Stand-ins for random samplers that draw one value at a time, or repeat every draw until the
last is accepted. These take small blocks, in arithmetic that vectorises."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.program.flat import Rules, informed, rewrite
from estimax.program.rules import FAST, sine, stirling_tail

_BLOCK = 64
_SMALL_MEAN = 30  # below it, counting up is quicker than rejection


def _in_blocks(draw: Callable[..., Array], key: Array, out: Any, *parameters: Any) -> Any:
    """`draw(key, *parameters)` for each block of an array like `out`."""
    if key.shape or not out.size or out.dtype.itemsize < 8:
        return NotImplemented
    width = min(out.size, _BLOCK)
    count = -(-out.size // width)

    def table(values: Any) -> Array:
        flat = jnp.broadcast_to(lax.stop_gradient(jnp.asarray(values, float)), out.shape).ravel()
        return jnp.pad(flat, (0, count * width - out.size), constant_values=1).reshape(count, -1)

    blocks = jax.random.split(key, count), *map(table, parameters)
    at_once = 0 if jax.default_backend() != "cpu" else None
    found = lax.map(lambda block: draw(*block), blocks, batch_size=at_once)
    return found.ravel()[: out.size].reshape(out.shape).astype(out.dtype)


def _by_rejection(propose: Callable[..., Any], key: Array, uniforms: int, wanted: Array) -> Array:
    """The first value from `propose(uniforms)` that it does not reject, where one is `wanted`."""

    def attempt(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, waiting, found = now
        drawn = 1 - jax.random.uniform(jax.random.fold_in(key, turn), (uniforms, len(wanted)))
        value, rejected = rewrite(propose, FAST)(drawn)
        return turn + 1, waiting & rejected, jnp.where(waiting, value, found)

    first = jnp.zeros((), np.uint32), wanted, jnp.zeros(wanted.shape)
    return lax.while_loop(lambda now: jnp.any(now[1]), attempt, first)[2]


def _box_muller(uniforms: Array) -> Array:
    return jnp.sqrt(-2 * jnp.log(uniforms[0])) * (np.pi * sine(uniforms[1] - 0.5))


def _normal_block(key: Array, like: Array) -> Array:
    return rewrite(_box_muller, FAST)(1 - jax.random.uniform(key, (2, len(like))))


def _log_gamma_block(key: Array, shape: Array) -> Array:
    """By Marsaglia and Tsang's method. A shape below one is raised by one, and then corrected."""
    d = jnp.where(shape < 1, shape + 1, shape) - 1 / 3

    def propose(uniforms: Array) -> tuple[Array, Array]:
        z = _box_muller(uniforms)
        v = (1 + z * lax.rsqrt(9 * d)) ** 3
        log_v = jnp.log(v)
        # Given acceptance this gap is exponential, so it serves the correction too.
        gap = z * z / 2 + d * (1 - v + log_v) - jnp.log(uniforms[2])
        return jnp.log(d) + log_v - jnp.where(shape < 1, gap / shape, 0), (v <= 0) | (gap <= 0)

    return jnp.where(shape >= 0, _by_rejection(propose, key, 3, shape >= 0), np.nan)


@jax.custom_jvp
def _moving_with(shape: Array, log_drawn: Array) -> Array:
    return log_drawn


@_moving_with.defjvp
def _at_same_quantile(primals: Any, tangents: Any) -> tuple[Array, Array]:
    log_drawn = _moving_with(*primals)
    drawn = jnp.maximum(jnp.exp(log_drawn), np.finfo(float).tiny)
    return log_drawn, tangents[0] * (lax.random_gamma_grad(primals[0], drawn) / drawn)


def _counts(
    key: Array, mean: Array, none: Array, ratio: Callable[[Any], Array], hat: Any, log_chance: Any
) -> Array:
    """Small means by inversion, from the chance of `none` and each next chance's `ratio` to the
    last. Others by Hörmann's transformed rejection, under a `hat` that tops `log_chance`."""
    small, large = (mean >= 0) & (mean < _SMALL_MEAN), (mean >= _SMALL_MEAN) & (mean < 2.0**63)
    a, b, centre, height = hat

    def count_up(now: Any) -> Any:
        k, chance, left, count = now
        return k + 1, chance * ratio(k), left - chance, count + (left > chance)

    def propose(uniforms: Array) -> tuple[Array, Array]:
        u = uniforms[0] - 0.5
        edge = 1 / (0.5 - jnp.abs(u))
        k = jnp.floor((2 * a * edge + b) * u + centre)
        return k, ~(jnp.log(uniforms[1] * height / (a * edge**2 + b)) <= log_chance(k))

    first, second = jax.random.split(key)
    share = jax.random.uniform(first, mean.shape, maxval=1 - 1e-13)  # the chances' sum is rounded
    start = jnp.zeros(()), none, small * share, jnp.zeros_like(mean)
    counted = lax.while_loop(lambda now: jnp.any((now[2] > 0) & (now[1] > 0)), count_up, start)[-1]
    return jnp.where(small, counted, jnp.where(large, _by_rejection(propose, second, 2, large), -1))


def _log_poisson(k: Array, rate: Array) -> Array:
    """For a large rate, at which the usual formula cancels. NaN unless `k` is positive."""
    deviance = k * jnp.log1p((k - rate) / rate) - (k - rate)
    return -deviance - jnp.log(2 * np.pi * k) / 2 - stirling_tail(1 / k)


def _poisson_block(key: Array, rate: Array) -> Array:
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    hat = 0.02483 * b - 0.059, b, rate + 0.43, 1.1239 + 1.1328 / (b - 3.4)
    log_chance = partial(_log_poisson, rate=rate)
    return _counts(key, rate, jnp.exp(-rate), lambda k: rate * (1 / (k + 1)), hat, log_chance)


def _binomial_block(key: Array, chance: Array, n: Array) -> Array:
    p = jnp.minimum(chance, 1 - chance)  # of the rarer outcome
    spread, odds, mode = jnp.sqrt(n * p * (1 - p)), p / (1 - p), jnp.floor((n + 1) * p)
    b = 1.15 + 2.53 * spread
    hat = 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5, (2.83 + 5.1 / b) * spread

    def log_chance(k: Array) -> Array:  # over that of the mode
        own, most = (_log_poisson(j, n * p) + _log_poisson(n - j, n - n * p) for j in (k, mode))
        return own - most

    none = rewrite(lambda p: jnp.exp(n * jnp.log1p(-p)), FAST)(p)
    found = _counts(key, n * p, none, lambda k: (n - k) * odds * (1 / (k + 1)), hat, log_chance)
    return jnp.where((chance > 0.5) & (found >= 0), n - found, found)


@informed
def _gamma(key: Array, shape: Array, *, out: Any, log_space: bool, **_: Any) -> Any:
    if (found := _in_blocks(_log_gamma_block, key, out, shape)) is NotImplemented:
        return found
    found = _moving_with(shape, found)
    return found if log_space else jnp.exp(found)


@informed
def _normal(key: Array, *, out: Any, **_: Any) -> Any:
    return _in_blocks(_normal_block, key, out, 0) if out.dtype == float else NotImplemented


@informed
def _poisson(key: Array, rate: Array, *, out: Any, **_: Any) -> Any:
    return _in_blocks(_poisson_block, key, out, rate)


@informed
def _binomial(key: Array, chance: Array, n: Array, *, out: Any, **_: Any) -> Any:
    """NumPyro's. That of JAX, which has other arguments, returns floats."""
    return _in_blocks(_binomial_block, key, out, chance, n) if out.dtype == int else NotImplemented


SAMPLERS: Rules = {
    "random_gamma": _gamma,
    "_normal()": _normal,
    "_poisson()": _poisson,
    "_binomial()": _binomial,
}
