"""Adaptive Gauss-Hermite quadrature, for effects in small independent groups.

Each group's nodes are centred on its mode and scaled by its curvature. All groups visit a node at
once, and the terms are then added up by the group that they read.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from scipy import special

from estimax.latent.integrand import Integrand
from estimax.latent.laplace import irregular
from estimax.latent.small import inverted, root, times
from estimax.latent.systems import Blocks
from estimax.structure.links import greatest

MOST_NODES = 5000  # for one group, in all its dimensions
_LADDER = (3, 5, 9, 15, 25, 41, 67, 109, 177, 289)  # nodes in each dimension
_TOLERANCE = 1e-3  # of the last change in the log-likelihood; the finer rule is far closer
_NEGLIGIBLE = -60.0  # a node's log share of its group's integral


def gauss_hermite(count: int, dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and log-weights for a standard normal vector, with `count` in each dimension."""
    nodes, weights = special.roots_hermitenorm(count)
    chosen = np.array(list(itertools.product(range(count), repeat=dimensions)), int)
    with np.errstate(divide="ignore"):
        return nodes[chosen], np.log(weights / weights.sum())[chosen].sum(axis=1)


class _Groups(NamedTuple):
    function: Integrand
    modes: Array  # a row for each group
    roots: Array  # of their covariances
    owners: Array  # each term's group, from 1; or 0 if it reads no effect
    heights: Array  # the terms at the modes


type _Summed = tuple[_Groups, Array, Array]  # with the level of a rule, and each group's correction
type _Leaves = dict[int, Array]


@dataclass(frozen=True)
class Rules:
    """Gauss-Hermite rules for these `blocks`, with `counts` nodes in each dimension.

    If there are several, they are tried in turn until two agree.
    """

    blocks: Blocks
    counts: Sequence[int]

    @classmethod
    def adaptive(cls, blocks: Blocks) -> Rules:
        return cls(blocks, tuple(n for n in _LADDER if n**blocks.width <= MOST_NODES))

    def correction(self, function: Integrand, at: Array, entries: Array) -> tuple[Array, Array]:
        """What to add to Laplace's approximation; and the last change, if no two rules agreed."""
        blocks = self.blocks
        owners = greatest(function.links(at), jnp.asarray(blocks.places()[0] + 1, np.int32))
        roots, heights = root(inverted(entries)[0]), function.terms(at)
        groups = _Groups(function, blocks.by_group(at), roots, owners, heights)
        frozen = lax.stop_gradient(groups)
        level, sums, change = self._refined(frozen)
        total = _total(self, groups, level, sums)
        return jnp.where(self._are_apart(frozen), total, np.nan), change

    def shares(self, groups: _Groups, node: Array, is_used: Array | bool = True) -> Array:
        """The log of what one node adds to each group's integral, relative to Laplace's."""
        points, log_weights = (jnp.asarray(each)[node] for each in self._table[:2])
        return self._rises(groups, jnp.where(is_used, points[:, None], 0).T) + log_weights

    def over_nodes[T](self, level: Array, add: Callable[[Array, T], T], first: T) -> T:
        ends = self._table[2]
        if len(self.counts) == 1:  # fixed bounds allow reverse mode
            return lax.fori_loop(0, int(ends[1]), add, first)
        return lax.fori_loop(jnp.asarray(ends)[level], jnp.asarray(ends)[level + 1], add, first)

    def _rises(self, groups: _Groups, points: Array) -> Array:
        u = self.blocks.flat(groups.modes + times(groups.roots, points))
        rises = groups.function.terms(u) - groups.heights
        return jax.ops.segment_sum(rises, groups.owners, self.blocks.groups + 1)[1:]

    def _are_apart(self, groups: _Groups) -> Array:
        """Whether one group's rise is its own, whatever the others do."""
        points = irregular(groups.modes.size).reshape(groups.modes.shape) / 4
        is_moved = irregular(len(points)) > 0
        both = jnp.stack([points, points * is_moved[:, None]])
        every, some = jax.vmap(partial(self._rises, groups))(both)
        return ~jnp.any(jnp.abs(every * is_moved - some) > jnp.finfo(some.dtype).eps ** 0.25)

    def _refined(self, groups: _Groups) -> tuple[Array, Array, Array]:
        """The level that is fine enough, each group's correction by it, and any change left."""

        def add(node: Array, sums: Array) -> Array:
            shares = self.shares(groups, node)  # NaN where the model has no density
            return jnp.logaddexp(sums, jnp.where(jnp.isnan(shares), -np.inf, shares))

        def refine(now: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            level, before, _ = now
            sums = self.over_nodes(level + 1, add, jnp.full_like(before, -np.inf))
            return level + 1, sums, sums - before

        def is_rough(now: tuple[Array, Array, Array]) -> Array:
            return jnp.sum(jnp.abs(now[2])) > _TOLERANCE

        unknown = jnp.full(self.blocks.groups, np.inf)
        level, sums, changes = last = lax.while_loop(
            lambda now: is_rough(now) & (now[0] + 1 < len(self.counts)),
            refine,
            (jnp.asarray(-1), unknown, unknown),
        )
        return level, sums, jnp.where(is_rough(last), jnp.sum(changes), 0)

    @cached_property
    def _table(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every rule's nodes, end to end; their log-weights over a Gaussian's; and the ends."""
        rules = [gauss_hermite(count, self.blocks.width) for count in self.counts]
        points, log_weights = (np.concatenate(each) for each in zip(*rules, strict=True))
        ends = np.cumsum([0, *(len(nodes) for nodes, _ in rules)])
        return points, log_weights + np.sum(points**2, axis=1) / 2, ends


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _total(rules: Rules, groups: _Groups, level: Array, sums: Array) -> Array:
    """The sum of the corrections `sums`. JAX cannot run a loop of unknown length backwards, so the
    gradient is added up node by node, and that may then be differentiated forwards."""
    return jnp.sum(sums)


@partial(_total.defjvp, symbolic_zeros=True)
def _total_moves(rules: Rules, primals: _Summed, tangents: _Summed) -> tuple[Array, Array]:
    masses, moving, changes = _masses(rules, primals, tangents[0])
    ones = _ones(rules, *primals)

    def add(node: Array, slopes: _Leaves) -> _Leaves:
        more = jax.grad(lambda moving: jnp.sum(masses(moving, node) / ones))(moving)
        return jax.tree.map(jnp.add, slopes, more)

    slopes = rules.over_nodes(primals[1], add, jax.tree.map(jnp.zeros_like, moving))
    change = sum((jnp.vdot(slopes[i], changes[i]) for i in moving), jnp.zeros((), ones.dtype))
    return _total(rules, *primals), change


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _ones(rules: Rules, groups: _Groups, level: Array, sums: Array) -> Array:
    """The sum of each group's masses. Only a Hessian, which needs its derivative, adds them up."""
    return jnp.ones_like(sums)


@partial(_ones.defjvp, symbolic_zeros=True)
def _ones_move(rules: Rules, primals: _Summed, tangents: _Summed) -> tuple[Array, Array]:
    masses, moving, changes = _masses(rules, primals, tangents[0])

    def total(moving: _Leaves) -> Array:
        first = jnp.zeros_like(primals[2])
        return rules.over_nodes(primals[1], lambda node, s: s + masses(moving, node), first)

    return jax.jvp(total, (moving,), (changes,))


def _masses(
    rules: Rules, primals: _Summed, tangents: _Groups
) -> tuple[Callable[[_Leaves, Array], Array], _Leaves, _Leaves]:
    """A node's share of each group's integral, as a function of the leaves of the groups that
    move; those leaves; and their changes."""
    (leaves, tree), (frozen, _, known) = jax.tree.flatten(primals[0]), lax.stop_gradient(primals)
    every = enumerate(jax.tree.leaves(tangents, lambda each: isinstance(each, SymbolicZero)))
    changes = {i: each for i, each in every if not isinstance(each, SymbolicZero)}

    def masses(moving: _Leaves, node: Array) -> Array:
        # Far nodes may overflow, which would spoil derivatives even with no weight.
        is_used = rules.shares(frozen, node) - known > _NEGLIGIBLE
        own = jax.tree.unflatten(tree, [moving.get(i, leaf) for i, leaf in enumerate(leaves)])
        return jnp.exp(jnp.where(is_used, rules.shares(own, node, is_used) - known, -np.inf))

    return masses, {i: leaves[i] for i in changes}, changes
