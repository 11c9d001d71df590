"""Sums and integrals over one-dimensional densities, for a whole array of them at once.

A `log_f` takes one value for each density and returns their log-densities. Where the nodes lie
is not differentiated: the integrand alone carries the derivative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.types import Numbers

type LogDensity = Callable[[Array], Array]

_GAUSS = np.polynomial.legendre.leggauss(8)
# A second rule to check the first. It includes the ends, so it sees any jump.
_LEGENDRE = np.polynomial.Legendre.basis(6)
_INNER = np.r_[-1, _LEGENDRE.deriv().roots().real, 1]
_LOBATTO = _INNER, 2 / (42 * _LEGENDRE(_INNER) ** 2)
_EDGES = np.sinh(np.linspace(-4.1, 4.1, 129))  # a second sinh takes them to 1e13 widths
_SPLITS = 96  # how many times the least certain panel is halved
_REACH = 40  # standard deviations about the mean that a sum over integers covers
_NEGLIGIBLE = 200  # a node whose log-mass is this far below the greatest counts for nothing
HEAVY_TAIL = 1e-3  # if the `far` nodes give this share of an integral, it does not converge
LEAK = 1e-5  # how far from one a density may integrate: some special functions err by 1e-6
_EVERY, _SPACED = 2048, 1024  # integers that are summed one by one, and then by strides


class Rule(NamedTuple):
    """Nodes and the logarithms of their weights, in groups: shape (group, node, *densities)."""

    nodes: Array
    log_weights: Array


def over_integers(
    low: Numbers | float, high: Numbers | float, mean: Array, spread: Array, shape: tuple[int, ...]
) -> Rule:
    """Every integer that matters, or for a very wide distribution evenly spaced ones."""
    count = _EVERY + _SPACED
    if not any(isinstance(end, jax.core.Tracer) for end in (low, high)):
        count = int(min(16 * np.ceil((np.max(high) - np.min(low) + 1) / 16), count))
        count = count if count <= _EVERY else _EVERY + _SPACED
    low, high, mean, spread = (
        jnp.broadcast_to(lax.stop_gradient(jnp.asarray(each, float)), shape)
        for each in (low, high, mean, spread)
    )
    first = jnp.maximum(low, jnp.floor(mean - _REACH * spread))
    left = jnp.minimum(high, mean + _REACH * spread) - first - _EVERY
    stride = 2 * jnp.floor(jnp.maximum(left, 0) / (2 * _SPACED) + 0.5) + 1
    k = _leading(np.arange(count), shape)
    nodes = first + jnp.where(k < _EVERY, k, _EVERY + (k - _EVERY + 0.5) * stride - 0.5)
    weights = jnp.where(nodes <= high, jnp.where(k < _EVERY, 0, jnp.log(stride)), -np.inf)
    return Rule(*(a.reshape(-1, 16, *shape) for a in (jnp.minimum(nodes, high), weights)))


class Panels:
    """Cuts `(low, high)` into panels, and halves those whose integral is least certain.

    The panels lie on a stretched axis, on which a pole at an end or a heavy tail is a gentle
    slope, and which is centred on the mode so that the data's units do not matter.
    """

    def __init__(
        self,
        log_f: LogDensity,
        low: Numbers | float,
        high: Numbers | float,
        shape: tuple[int, ...] = (),
    ) -> None:
        self._log_f, self._shape = lambda y: lax.stop_gradient(log_f(y)), shape
        self._low, self._high = (
            jnp.broadcast_to(lax.stop_gradient(jnp.asarray(end, float)), shape)
            for end in (low, high)
        )
        self._centre, self._width, self._peak = self._locate()
        self.left, self.right = self._refine()

    def rule(self) -> Rule:
        return Rule(*jax.vmap(self._nodes)(self.left, self.right))

    def quantile_function(self) -> Callable[[Array], Array]:
        """For one density, normalised. Within each of 64 slices of a panel it is a cubic."""
        order = jnp.argsort(self.left)
        left, right = self.left[order, None], self.right[order, None]
        edges = jnp.append(left + (right - left) * np.arange(64) / 64, right[-1])
        mass = jax.vmap(self._mass)(edges[:-1], edges[1:])
        height = jax.vmap(lambda t: jnp.exp(self._log_height(*self._stretch(t))))(edges)
        cdf = jnp.cumsum(mass)

        def quantile(u: Array) -> Array:
            i = jnp.minimum(jnp.searchsorted(cdf, u * cdf[-1]), len(mass) - 1)
            v, span = 1 - (cdf[i] - u * cdf[-1]) / mass[i], edges[i + 1] - edges[i]
            a, b = (jnp.minimum(mass[i] / (span * height[j]), 3) for j in (i, i + 1))
            share = v + v * (1 - v) * ((a - 1) * (1 - v) - (b - 1) * v)
            return self._stretch(edges[i] + span * jnp.clip(share, 0, 1))[0]

        return quantile

    def _place(self, u: Array) -> tuple[Array, Array]:
        """A point of the support and the log of its slope, which is -inf on an end."""
        low, high = self._low, self._high
        below, above = jnp.isfinite(low), jnp.isfinite(high)
        both = high * jax.nn.sigmoid(u) + low * jax.nn.sigmoid(-u)
        slope = jnp.log(high - low) + jax.nn.log_sigmoid(u) + jax.nn.log_sigmoid(-u)
        one = jnp.where(below, low + jnp.exp(u), high - jnp.exp(-u))
        y = jnp.where(below & above, both, jnp.where(below | above, one, u))
        slope = jnp.where(below & above, slope, jnp.where(below, u, jnp.where(above, -u, 0)))
        return y, jnp.where((y > low) & (y < high), slope, -np.inf)

    def _stretch(self, t: Array) -> tuple[Array, Array]:
        y, slope = self._place(self._centre + self._width * jnp.sinh(t))
        return y, slope + jnp.log(self._width * jnp.cosh(t))

    def _log_height(self, y: Array, log_weight: Array, peak: float | None = None) -> Array:
        found = self._log_f(y) + log_weight - (self._peak if peak is None else peak)
        return jnp.where(jnp.isfinite(found), found, -np.inf)

    def _locate(self) -> tuple[Array, Array, Array]:
        """The mode, by zooming in; the distance at which the density has fallen; its height."""
        heights = jax.vmap(lambda u: self._log_height(*self._place(u), 0.0))

        def zoom(_: int, ends: tuple[Array, Array]) -> tuple[Array, Array]:
            grid = ends[0] + (ends[1] - ends[0]) * _leading(np.linspace(0, 1, 65), self._shape)
            return around(grid)

        def around(grid: Array) -> tuple[Array, Array]:
            best = jnp.argmax(heights(grid), axis=0)
            before, after = jnp.maximum(best - 1, 0), jnp.minimum(best + 1, len(grid) - 1)
            return _at(grid, before), _at(grid, after)

        far = 10.0 ** np.arange(-16, 20, 0.125)
        grid = _leading(np.r_[-far[::-1], 0, far], self._shape) + jnp.zeros(self._shape)
        centre = sum(lax.fori_loop(0, 10, zoom, around(grid))) / 2
        reach = _leading(far[::2], self._shape) + jnp.zeros(self._shape)
        sides = jnp.maximum(*(heights(centre + sign * reach) for sign in (-1, 1)))
        width = _at(reach, jnp.argmax(sides < sides[0] - 0.5, axis=0))
        return jnp.asarray(centre), width, jnp.max(sides, axis=0) + jnp.log(width)

    def _nodes(
        self, left: Array, right: Array, rule: tuple[np.ndarray, ...] = _GAUSS
    ) -> tuple[Array, Array]:
        points, weights = (_leading(each, self._shape) for each in rule)
        half = (right - left) / 2
        y, slope = self._stretch(left + half * (points + 1))
        return y, slope + jnp.log(weights * half)

    def _mass(self, left: Array, right: Array, rule: tuple[np.ndarray, ...] = _GAUSS) -> Array:
        return jnp.sum(jnp.exp(jax.vmap(self._log_height)(*self._nodes(left, right, rule))), 0)

    def _refine(self) -> tuple[Array, Array]:
        @jax.vmap
        def doubt(left: Array, right: Array) -> Array:
            return jnp.abs(self._mass(left, right) - self._mass(left, right, _LOBATTO))

        def split(new: int, panels: tuple[Array, ...]) -> tuple[Array, ...]:
            worst = jnp.argmax(panels[2], axis=0)
            left, right = _at(panels[0], worst), _at(panels[1], worst)
            ends = jnp.stack([left, (left + right) / 2, right])
            halves = ends[:2], ends[1:], doubt(ends[:2], ends[1:])
            chosen = _leading(np.arange(len(panels[0])), self._shape) == worst
            return tuple(
                jnp.where(chosen, half[0], whole).at[new].set(half[1])
                for whole, half in zip(panels, halves, strict=True)
            )

        edges = _leading(_EDGES, self._shape) + jnp.zeros(self._shape)
        spare = jnp.zeros((_SPLITS, *self._shape))
        first = edges[:-1], edges[1:], doubt(edges[:-1], edges[1:])
        panels = tuple(jnp.concatenate([each, spare]) for each in first)
        left, right, _ = lax.fori_loop(len(edges) - 1, len(panels[0]), split, panels)
        return left, right


def integrate[T](rule: Rule, log_f: LogDensity, total: Callable[[Array, Array], T]) -> T:
    """The sum over all nodes of `total(y, mass)`, a group at a time to bound the memory.

    A node with no mass is moved to the heaviest one, where every derivative is finite.
    """
    rule = lax.stop_gradient(rule)
    flat = Rule(*(a.reshape(-1, *a.shape[2:]) for a in rule))
    heights = lax.stop_gradient(jax.vmap(log_f)(flat.nodes)) + flat.log_weights
    heights = jnp.where(jnp.isfinite(heights), heights, -np.inf)
    counts = (heights > jnp.max(heights, axis=0) - _NEGLIGIBLE).reshape(rule.nodes.shape)
    nodes = jnp.where(counts, rule.nodes, _at(flat.nodes, jnp.argmax(heights, axis=0)))

    def node(y: Array, log_weight: Array) -> T:
        return total(y, jnp.exp(log_f(y) + log_weight))

    def group(each: tuple[Array, Array]) -> T:
        return jax.tree.map(lambda a: jnp.sum(a, axis=0), jax.vmap(node)(*each))

    sums = lax.map(group, (nodes, jnp.where(counts, rule.log_weights, -np.inf)))
    return jax.tree.map(lambda a: jnp.sum(a, axis=0), sums)


def far(mass: Array) -> Array:
    """The mass of nodes far out in the tails. If those matter, the integral does not converge."""
    return jnp.where(mass < 1e-12, mass, 0)


def _leading(values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return values.reshape(-1, *[1] * len(shape))


def _at(values: Array, index: Array) -> Array:
    return jnp.take_along_axis(values, index[None], axis=0)[0]
