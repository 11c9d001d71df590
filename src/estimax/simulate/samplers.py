"""Draws from the distributions that JAX and NumPyro sample one value at a time, or by repeating
every draw until the last is accepted. These take small blocks, in arithmetic that vectorises."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from jax.typing import ArrayLike

from estimax.environment import has_doubles
from estimax.model.distributions import unwrapped
from estimax.model.gamma import sine, stirling_tail
from estimax.placement import on_cpu

type Shape = tuple[int, ...]

_BLOCK = 64  # values drawn together; a block repeats until its last one is accepted
_SMALL_MEAN = 30  # below it, counting up is quicker than rejection


def draw(distribution: dist.Distribution, key: Array, shape: Shape | None = None) -> Array:
    """One value for each entry of `shape`, which is by default the distribution's batch shape."""
    shape = distribution.batch_shape if shape is None else shape
    inner = unwrapped(distribution)
    sampler = _SAMPLERS.get(type(inner).sample)
    if sampler is None or not has_doubles() or not math.prod(shape):
        whole = distribution if shape == distribution.batch_shape else distribution.expand(shape)
        return whole.sample(key)
    return sampler(inner, key, shape + distribution.event_shape)


def _in_blocks(
    block: Callable[..., Array], key: Array, shape: Shape, *parameters: ArrayLike
) -> Array:
    """`block(key, *parameters)` for each piece of an array of this `shape`."""
    size = math.prod(shape)
    width = min(size, _BLOCK)
    count = -(-size // width)

    def table(values: ArrayLike) -> Array:
        flat = jnp.broadcast_to(lax.stop_gradient(jnp.asarray(values, float)), shape).ravel()
        return jnp.pad(flat, (0, count * width - size), constant_values=1).reshape(count, -1)

    blocks = jax.random.split(key, count), *map(table, parameters)
    found = lax.map(lambda each: block(*each), blocks, batch_size=None if on_cpu() else 0)
    return found.ravel()[:size].reshape(shape)


def _by_rejection(
    propose: Callable[[Array], tuple[Array, Array]], key: Array, uniforms: int, wanted: Array
) -> Array:
    """The first value from `propose(uniforms)` that it does not reject, where one is `wanted`."""

    def attempt(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        turn, waiting, found = now
        drawn = 1 - jax.random.uniform(jax.random.fold_in(key, turn), (uniforms, len(wanted)))
        value, rejected = propose(drawn)
        return turn + 1, waiting & rejected, jnp.where(waiting, value, found)

    first = jnp.zeros((), np.uint32), wanted, jnp.zeros(wanted.shape)
    return lax.while_loop(lambda now: jnp.any(now[1]), attempt, first)[2]


def _box_muller(uniforms: Array) -> Array:
    return jnp.sqrt(-2 * jnp.log(uniforms[0])) * (np.pi * sine(uniforms[1] - 0.5))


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
def _at_same_quantile(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    log_drawn = _moving_with(*primals)
    drawn = jnp.maximum(jnp.exp(log_drawn), np.finfo(float).tiny)
    return log_drawn, tangents[0] * (lax.random_gamma_grad(primals[0], drawn) / drawn)


def _counts(
    key: Array,
    mean: Array,
    none: Array,
    ratio: Callable[[Array], Array],
    hat: tuple[Array, ...],
    log_chance: Callable[[Array], Array],
) -> Array:
    """Small means by inversion, from the chance of `none` and each next chance's `ratio` to the
    last. Others by Hörmann's transformed rejection, under a `hat` that tops `log_chance`."""
    small, large = (mean >= 0) & (mean < _SMALL_MEAN), (mean >= _SMALL_MEAN) & (mean < 2.0**63)
    a, b, centre, height = hat

    def count_up(now: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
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

    none = jnp.exp(n * jnp.log1p(-p))
    found = _counts(key, n * p, none, lambda k: (n - k) * odds * (1 / (k + 1)), hat, log_chance)
    return jnp.where((chance > 0.5) & (found >= 0), n - found, found)


def _log_gamma(key: Array, shape: Shape, concentration: ArrayLike) -> Array:
    concentration = jnp.broadcast_to(jnp.asarray(concentration, float), shape)
    return _moving_with(concentration, _in_blocks(_log_gamma_block, key, shape, concentration))


def _gamma(d: dist.Gamma, key: Array, shape: Shape) -> Array:
    return jnp.exp(_log_gamma(key, shape, d.concentration)) / jnp.broadcast_to(d.rate, shape)


def _beta(d: dist.Beta, key: Array, shape: Shape) -> Array:
    first, second = jax.random.split(key)
    odds = _log_gamma(first, shape, d.concentration1) - _log_gamma(second, shape, d.concentration0)
    limits = np.finfo(float)  # the ends themselves are outside the support
    return jnp.clip(jax.nn.sigmoid(odds), limits.tiny, 1 - limits.epsneg)


def _student(d: dist.StudentT, key: Array, shape: Shape) -> Array:
    first, second = jax.random.split(key)
    spread = jnp.sqrt(d.df / 2) * jnp.exp(-_log_gamma(second, shape, d.df / 2) / 2)
    return d.loc + d.scale * spread * jax.random.normal(first, shape)


def _poisson(d: dist.Poisson, key: Array, shape: Shape) -> Array:
    return _in_blocks(_poisson_block, key, shape, d.rate).astype(int)


def _gamma_poisson(d: dist.GammaPoisson, key: Array, shape: Shape) -> Array:
    first, second = jax.random.split(key)
    return _in_blocks(_poisson_block, second, shape, _gamma(d, first, shape)).astype(int)


def _binomial(d: dist.BinomialProbs, key: Array, shape: Shape) -> Array:
    return _in_blocks(_binomial_block, key, shape, d.probs, d.total_count).astype(int)


# By the method that they stand in for, so that a subclass with its own way of drawing keeps it.
_SAMPLERS: dict[object, Callable[..., Array]] = {
    dist.Gamma.sample: _gamma,
    dist.Beta.sample: _beta,
    dist.StudentT.sample: _student,
    dist.Poisson.sample: _poisson,
    dist.GammaPoisson.sample: _gamma_poisson,
    dist.BinomialProbs.sample: _binomial,
    dist.BinomialLogits.sample: _binomial,
}
