"""Chooses how to integrate, from which effects meet in a term for the data at hand."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from scipy import sparse
from xxhash import xxh3_128

from estimax.errors import ModelError
from estimax.latent import checks, laplace, ordering
from estimax.latent.integrand import Integrand
from estimax.latent.quadrature import MOST_NODES, Rules
from estimax.latent.sparse import Sparse
from estimax.latent.systems import MOST_COLOURS, Blocks, Bordered, System
from estimax.structure import links
from estimax.structure.program import Program
from estimax.types import Numbers

type Argument = Numbers | jax.ShapeDtypeStruct
type Setup = Callable[[Sequence[Array]], tuple[Integrand, Array]]  # gives the start too

_MOST_DENSE = 3000  # effects; the derivatives of a larger Hessian would not fit in memory
_MOST_IN_A_BLOCK = 8  # beyond this a group's own sparsity is worth finding
_MOST_FOR_QUADRATURE = 3  # effects in a group, unless the nodes are given
_WITHIN_ANY_RULE = 3  # standard deviations, in which quadrature would notice another mode
_MOST_LINKS = 2 * 10**7
_REMEMBERED = 4  # plans for one shape of data


class Options(NamedTuple):
    nodes: int | None = None
    dense: bool = False


@dataclass(frozen=True)
class Plan:
    """Equal plans compile alike."""

    system: System = field(compare=False)
    key: object
    rules: Rules | None
    is_exact: bool
    is_audited: bool  # whether its error is to be estimated
    work: int  # numbers in one evaluation

    @property
    def note(self) -> str:
        how = "exactly" if self.is_exact else "by Laplace's approximation"
        if self.rules is not None:
            nodes = f" with {self.rules.counts[0]} nodes" * (len(self.rules.counts) == 1)
            how = f"by adaptive Gauss-Hermite quadrature{nodes}"
        return f"The effects are integrated out {how}."

    @cached_property
    def no_peak(self) -> laplace.Peak:
        return laplace.no_peak(self.system)

    def log_integral(self, function: Integrand, found: laplace.Peak) -> Array:
        entries = self.system.entries(function, found.at)
        value = laplace.log_integral(self.system, function, found, entries)
        return (
            value + self.rules.correction(function, found.at, entries)[0] if self.rules else value
        )

    def error(self, function: Integrand, found: laplace.Peak) -> Array:
        """An estimate of what `log_integral` misses."""
        if self.rules is None:
            return checks.error(self.system, function, found)
        return self.rules.correction(function, found.at, self.system.entries(function, found.at))[1]

    def doubt(self, function: Integrand, found: laplace.Peak) -> Array:
        """1 if there is more to the function than its shape near the peak shows."""
        seen = _WITHIN_ANY_RULE if self.rules else 0
        has_others = checks.has_other_modes(self.system, function, found, seen)
        return 1.0 * (has_others | checks.has_jumps(self.system, function, found))


class Planner:
    """For arguments of one shape. `groups` are the blocks that the effects' own shapes suggest.

    The effects are followed by a `border` of coordinates that any term may read. Codes that index
    them are below `bound`.
    """

    def __init__(
        self,
        setup: Setup,
        like: Sequence[Argument],
        groups: Blocks,
        border: int,
        options: Options,
        bound: int,
    ):
        self._setup, self._groups, self._options, self._bound = setup, groups, options, bound
        self._size, self._border = groups.groups * groups.width, border
        self._plans: dict[bytes, Plan] = {}

        def linked(args: Sequence[Array], u: Array) -> list[links.Link]:
            function = setup(args)[0]
            self._is_gaussian = function.is_gaussian
            return function.links(u)

        shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like]
        self._program = Program(linked, shapes, jax.ShapeDtypeStruct((self._size + border,), float))
        used = {i for step in self._program.steps for i in step.inputs}.union(self._program.outputs)
        *self._used, self._moves = (i in used for i in self._program.inputs)
        self._links = jax.jit(lambda *args: self._program.run(args))

    def plan(self, args: Sequence[Argument]) -> Plan:
        """Arguments whose values are not known, being traced or abstract, may have any."""
        checksum = xxh3_128()
        for each, is_used in zip(args, self._used, strict=True):
            known = is_used and _is_known(each)
            checksum.update(np.ascontiguousarray(each).view(np.uint8).data if known else b"?")
        key = checksum.digest()
        if (found := self._plans.pop(key, None)) is None:
            with jax.core.eval_context():
                found = self._chosen(args)
        self._plans = dict([*self._plans.items(), (key, found)][-_REMEMBERED:])
        return found

    def _chosen(self, args: Sequence[Argument]) -> Plan:
        if self._options.dense:
            return self._dense()
        rng = np.random.default_rng(0)
        # Random codes stand in for unknown ones: if those leave the groups apart, so will any.
        tried = [
            np.asarray(each, each.dtype)
            if _is_known(each)
            else rng.integers(self._bound, size=each.shape).astype(each.dtype)
            for each in args
        ]
        chain = jax.device_get(self._links(*tried, np.zeros(self._size + self._border)))
        reads = links.reads(
            chain,
            sparse.eye_array(self._size + self._border, self._size, dtype=bool, format="csr"),
            _MOST_LINKS,
        )
        pairs = zip(args, self._used, strict=True)
        is_certain = not self._moves and all(_is_known(each) for each, used in pairs if used)
        groups = self._groups
        is_grouped = reads is not None and _keeps_apart(reads, groups)
        if is_grouped and groups.width <= _MOST_IN_A_BLOCK:
            return self._in_blocks(groups, is_separable=True)
        if reads is not None and is_certain and (found := self._sparse(reads)):
            return found
        if is_grouped or (groups.groups > 1 and self._passes_for_grouped(tried)):
            return self._in_blocks(groups, is_grouped)
        return self._dense(is_certain)

    def _passes_for_grouped(self, tried: list[np.ndarray]) -> bool:
        """Links are lost in a loop, or in a product with a matrix of zeros and ones, so try it."""

        def holds(args: Sequence[Array]) -> Array:
            function, start = self._setup(args)
            u, system = start + 0.1 * laplace.irregular(len(start)), self._bordered(self._groups)
            return laplace.has_pattern(system, function, u, system.entries(function, u))

        return self._groups.width <= _MOST_DENSE and bool(jax.jit(holds)(tried))

    def _sparse(self, reads: sparse.csr_array) -> Plan | None:
        if np.diff(reads.indptr).max() > MOST_COLOURS:
            return None
        pattern = sparse.csr_array(reads.T @ reads + sparse.eye_array(self._size, dtype=bool))
        if (colours := ordering.colours(pattern)).max() >= MOST_COLOURS:
            return None
        ordering.require_room(reads.shape[0] * (colours.max() + 1) ** 2 / 2)
        system = Sparse(reads, pattern, colours)
        key = xxh3_128(np.r_[reads.indptr, reads.indices].data).digest()
        return self._planned(system, key, system.work, None)

    def _dense(self, is_certain: bool = True) -> Plan:
        if self._size > _MOST_DENSE:
            cause = (
                "Some term reads many of them at once, as a loop or a product with a full matrix "
                "does. Write it with slices or indices."
                if is_certain
                else "Their sparsity is unknown, because the columns that index them are traced or "
                "differ between the members of a batch. Close over those columns, or share them."
            )
            raise ModelError(
                f"{self._size:,} effects are too many to take as dense; the limit is "
                f"{_MOST_DENSE:,}. {'Leave dense= out.' if self._options.dense else cause}"
            )
        return self._in_blocks(Blocks(1, (self._size,)), is_separable=True)

    def _in_blocks(self, blocks: Blocks, is_separable: bool) -> Plan:
        nodes, rules, is_separable = self._options.nodes, None, is_separable and not self._border
        if is_separable and nodes is None and blocks.width <= _MOST_FOR_QUADRATURE:
            rules = Rules.adaptive(blocks)
        elif is_separable and nodes and nodes > 1 and nodes**blocks.width <= MOST_NODES:
            rules = Rules(blocks, (nodes,))
        return self._planned(blocks, blocks, self._size * blocks.width, rules)

    def _planned(self, system: System, key: object, work: int, rules: Rules | None) -> Plan:
        nodes, is_exact = self._options.nodes, self._is_gaussian
        if nodes and nodes > 1 and rules is None and not is_exact:
            raise ModelError(
                f"nodes={nodes} needs effects in independent groups along their first axis, at "
                f"most {MOST_NODES:,} nodes for a group in all, and no reml=. Leave it out."
            )
        is_audited = nodes is None and not is_exact
        rules = None if is_exact else rules
        return Plan(self._bordered(system), key, rules, is_exact, is_audited, work)

    def _bordered(self, system: System) -> System:
        return Bordered(system, self._border) if self._border else system


def _is_known(values: Argument) -> bool:
    return not isinstance(values, jax.core.Tracer | jax.ShapeDtypeStruct)


def _keeps_apart(reads: sparse.csr_array, blocks: Blocks) -> bool:
    groups, counts = blocks.places()[0][reads.indices], np.diff(reads.indptr)
    return bool(np.all(groups == groups[np.repeat(reads.indptr[:-1], counts)]))
