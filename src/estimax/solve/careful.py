"""Finishes a fit that Newton's method could not clear, in rounds of climbing and looking round.

A round that finds higher ground is followed by another. The last one gives the verdict.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.solve import newton, nonsmooth, scan
from estimax.solve.bounds import ends_reached
from estimax.solve.status import Reason, Solution, is_valid
from estimax.solve.surface import Surface, coarseness, scatter, when
from estimax.solve.verdict import Findings, has_collapsed, is_stationary, judge
from estimax.solve.whitening import Whitening, measure, probe

_ROUNDS, _STEPS = 24, 2500


class _Round(NamedTuple):
    solution: Solution
    basis: Array  # to climb along; zero columns hold a coordinate or an axis still
    budget: Array  # Newton steps left
    number: Array
    again: Array
    blind: Array  # coordinates that have no effect here


def settle(surface: Surface, origin: Array, x: Array) -> Solution:
    """Carry on from `x`, where a climb from `origin` stopped."""
    zeros, none = jnp.zeros_like(x), jnp.zeros((), int)
    impossible = jnp.asarray(Reason.IMPOSSIBLE, np.int32)
    nothing = Solution(x, zeros[0] - np.inf, jnp.diag(zeros), impossible, zeros > 0, zeros)
    budget = none + int(np.clip(2e9 / (surface.size * len(x)), newton.QUICK_STEPS, 20_000))

    def attempt(
        carry: tuple[Solution, Array, Array, Array],
    ) -> tuple[Solution, Array, Array, Array]:
        best, start, _, number = carry
        first = _Round(
            nothing._replace(x=start), jnp.eye(len(x)), budget, none, none == 0, zeros > 0
        )
        last = lax.while_loop(lambda r: r.again, lambda r: _round(surface, origin, r), first)
        found = last.solution
        better = (number == 0) | (is_valid(found.reason) & (found.value > best.value + 1e-3))
        # A location that never reached the data, as of an emptied mixture component, is put on
        # the data for one more attempt, with whatever had run to its end set back.
        lost = last.blind & ~surface.ends.logarithmic
        again = (number == 0) & jnp.any(lost) & (jnp.ptp(surface.landmarks) > 0)
        reset = jnp.where((found.side != 0) | last.blind, origin, found.x)
        start = when(again, lambda: _best(surface, _landed(surface, reset, lost))[0], start)
        return newton.choose(better, found, best), start, again, number + 1

    return lax.while_loop(lambda carry: carry[2], attempt, (nothing, x, none == 0, none))[0]


def _round(surface: Surface, origin: Array, last: _Round) -> _Round:
    state = newton.start(last.solution.x, cautious=True)._replace(origin=origin)
    # The first round only looks. Later ones look up now and then, in case the axes have aged.
    limit = jnp.where(last.number == 0, 0, jnp.minimum(last.budget, _STEPS))
    state = newton.climb(
        lambda x: surface.expand(x, last.basis), state, surface.ends, limit, last.basis
    )
    x, budget = state.x, last.budget - state.steps
    side, correction = ends_reached(surface, origin, x)
    free = side == 0
    local = measure(surface, x, free)
    sound, grainy, asymptote = probe(surface, x, local)
    local = local._replace(slopes=jnp.where(grainy, 0, local.slopes))
    stationary, collapsed = is_stationary(local), has_collapsed(surface, x, local)
    collapsed &= (last.number > 0) | (jnp.max(jnp.abs(x - origin)) > 15)  # else a wild start
    asymptote &= stationary
    doubtful = free & ~(sound & stationary)

    # Newton's method gets another turn while it gains, or has fewer axes to climb along.
    rough = local.decrement > 1e-13 + jnp.minimum(4 * jnp.sum(local.rounding), 1e-2)
    changed = (last.number == 0) | jnp.any(side != last.solution.side)
    gain = local.value - last.solution.value - local.noise
    gained = gain > jnp.where(local.skewed, 1e-9, 1e-4)
    retry = rough & ~asymptote & (budget > 0) & (changed | gained)

    look = jnp.any(doubtful) & ~collapsed & ~retry
    seen = when(look, lambda: scan.scan(surface, x, local, doubtful), scan.blank(x, local))
    start_failed = ~jnp.isfinite(local.value)
    blind = look & stationary & free & (local.stiffness * (1 + x**2) < 1e-7)
    best = seen.x, jnp.where(start_failed, -np.inf, seen.value)
    leap = when(
        start_failed | jnp.any(blind), lambda: _best(surface, scatter(origin, surface.ends)), best
    )
    best = newton.choose(leap[1] > best[1], leap, best)
    base = jnp.where(start_failed, -np.inf, local.value + coarseness(local.value))
    higher = best[1] > base + jnp.where(stationary, 1e-6, 1e-8)

    searched = verified = jnp.zeros((), bool)
    if surface.kinked:
        searched = look & ~stationary & ~start_failed
        polished = when(searched, lambda: _polish(surface, local, seen, last.number), best)
        confirmed = jnp.abs(polished[1] - local.value) < 1e-7 + coarseness(local.value)
        best = newton.choose(polished[1] > best[1], polished, best)
        higher |= searched & (best[1] > base + 1e-8)
        verified = searched & confirmed & ~higher

    findings = Findings(local, side, sound, asymptote, seen, verified)
    solution = judge(surface, origin, x, findings)
    again = (retry | higher | (searched & ~verified)) & ~collapsed & (last.number < _ROUNDS)
    unfinished = higher & ~again
    solution = solution._replace(
        x=jnp.where(again, jnp.where(higher, best[0], x), solution.x),
        value=solution.value + jnp.where(again, 0, correction),
        reason=jnp.where(unfinished, Reason.STALLED, solution.reason).astype(np.int32),
    )
    flat = (local.sign == 0) & (local.stiffness > 0)
    whitened = jnp.where(flat | grainy, 0, local.axes)
    basis = jnp.where(local.skewed & ~higher, whitened, jnp.diag((free & ~grainy | higher) * 1.0))
    return _Round(solution, basis, jnp.maximum(budget, 0), last.number + 1, again, blind)


def _landed(surface: Surface, x: Array, lost: Array) -> Array:
    """Points that put most of the `lost` coordinates on one of the data's values."""
    moved = np.random.default_rng(0).random((len(surface.landmarks), len(x))) < 0.8
    return jnp.where(moved & lost, surface.landmarks[:, None], x)


def _best(surface: Surface, points: Array) -> tuple[Array, Array]:
    values = surface.values(points)
    return points[jnp.argmax(values)], jnp.max(values)


def _polish(
    surface: Surface, local: Whitening, seen: scan.Scan, number: Array
) -> tuple[Array, Array]:
    """One search for a kinked maximum, set off differently each round so that it is a check."""
    size = len(seen.x)
    axes = local.axes * seen.reach
    rng = np.random.default_rng(0)
    kick = jnp.asarray(rng.normal(size=(_ROUNDS + 1, size)))[number]

    def at_kink() -> tuple[Array, Array]:
        return nonsmooth.bfgs(surface, seen.x + axes @ kick, 30 * axes)

    if size > nonsmooth.MOST_AT_A_CLIFF:
        return at_kink()
    cliff = jnp.any(seen.wall)
    found = when(~cliff, at_kink, (seen.x, seen.value))
    return when(cliff, lambda: nonsmooth.swarm(surface, seen.x, axes, number), found)
