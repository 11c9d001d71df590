"""Drives the chains of a group of members: warm-up in windows, then the draws.

Between windows the host pools the chains to refine the metric. A near-Gaussian posterior is
ready after 200 steps. Others get more windows, and smaller steps if they diverge.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from estimax.bayes import metric as metrics
from estimax.bayes.nuts import MOST_DEPTH, STATS, Chain, Orders, Record
from estimax.results.trust import MOST_DIVERGENT

_FIRST = ((25, 5), (35, 6), (60, 8))  # the length and the greatest tree depth of early windows
_LATER, _LAST = (150, 150, 200, 200), 80  # further windows, and the one that tunes the step size
_RUNAWAY = 1e100  # draws or gradients beyond this would overflow in a covariance
_HARD_EDGE = 0.1  # this share of divergences means a wall, which smaller steps do not help
_STEP, _DIVERGING = STATS.index("step_size"), STATS.index("diverging")


class Controls(NamedTuple):
    chains: int
    draws: int
    warmup: int | None
    target_accept: float | None
    max_tree_depth: int


class Chains:
    """Arrays have leading axes of members and chains. Members that are not `alive` stand still."""

    def __init__(
        self,
        advance: Callable[[Orders, Chain], Record],
        length: int,
        x: np.ndarray,
        metric: metrics.Metric,
        alive: np.ndarray,
        controls: Controls,
        rng: np.random.Generator,
    ):
        self._advance, self._length, self._controls, self._rng = advance, length, controls, rng
        self._metric, self._alive = metric, alive
        self._x = np.repeat(x[:, None], controls.chains, axis=1)
        # Twice the posterior's own spread, so that R-hat can tell whether chains have met.
        self._kick = 2 * np.clip(rng.normal(size=self._x.shape), -2, 2)
        self._step_size = np.full(self._x.shape[:2], x.shape[-1] ** -0.25)
        self._target = np.full(len(x), controls.target_accept or 0.8)

    def warm_up(self) -> None:
        windows = [*_FIRST, *((steps, MOST_DEPTH) for steps in _LATER)]
        asked = self._controls.warmup
        share = 1 if asked is None else asked / (sum(steps for steps, _ in windows) + _LAST)
        busy = self._alive
        for number, (steps, depth) in enumerate(windows):
            steps = max(round(share * steps), 8)
            if busy.any():
                record = self._run(steps, busy, depth, rate=1.5 if number < len(_FIRST) else 1.0)
                unsettled = self._learn(record, busy, late=number >= len(_FIRST))
                busy = busy & (unsettled | (number < len(_FIRST) - 1) | (asked is not None))
        self._tune(max(round(share * _LAST), 8), self._alive)

    def sample(self) -> Record:
        """The draws. A member that diverges takes smaller steps and draws afresh, if it may."""
        record = self._run(self._controls.draws, self._alive, MOST_DEPTH, rate=0.0)
        while self._controls.target_accept is None:
            share = record.stats[..., _DIVERGING].mean(axis=(1, 2))
            diverged = (share > MOST_DIVERGENT) & (share < _HARD_EDGE)
            if not (again := diverged & (self._target < 0.975)).any():
                break
            stricter = 1 - np.maximum((1 - self._target) / 3, 0.01)
            self._target = np.where(again, stricter, self._target)
            self._step_size[again] *= 0.6
            self._tune(_LAST, again)
            redrawn = self._run(self._controls.draws, again, MOST_DEPTH, rate=0.0)
            for old, new in zip(record, redrawn, strict=True):
                old[again] = new[again]
        return record

    def _tune(self, length: int, moving: np.ndarray) -> None:
        """Settle on one step size for all of a member's chains."""
        record = self._run(length, moving, MOST_DEPTH, rate=0.7)
        steps = np.log(np.maximum(record.stats[:, :, record.stats.shape[2] // 4 :, _STEP], 1e-300))
        typical = np.exp(np.median(steps.mean(axis=2), axis=1, keepdims=True))
        self._step_size[moving] = typical[moving]

    def _run(self, steps: int, moving: np.ndarray, depth: int, rate: float) -> Record:
        pieces, each = [], np.ones(len(moving))
        depths = np.full(len(moving), min(depth, self._controls.max_tree_depth))
        for done in range(0, steps, self._length):
            count = min(self._length, steps - done)
            keys = self._rng.integers(2**32, size=(*self._step_size.shape, 2), dtype=np.uint32)
            rates = rate * each / (1 + done / 8)
            orders = Orders(self._metric, count * moving, depths, self._target, rates)
            record = self._advance(orders, Chain(self._x, self._kick, self._step_size, keys))
            pieces.append(Record(*(array[:, :, :count] for array in record)))
            self._x = np.where(moving[:, None, None], pieces[-1].x[:, :, -1], self._x)
            last_step = pieces[-1].stats[:, :, -1, _STEP]
            self._step_size = np.where(moving[:, None], last_step, self._step_size)
            self._kick = np.zeros_like(self._kick)
        return Record(*(np.concatenate(parts, axis=2) for parts in zip(*pieces, strict=True)))

    def _learn(self, record: Record, busy: np.ndarray, late: bool) -> np.ndarray:
        """Update the metric and the target. Returns which members need another window."""
        x, gradient, _, stats = (array[:, :, array.shape[2] // 4 :] for array in record)
        largest = np.maximum(np.abs(x), np.abs(gradient)).max(axis=(1, 2, 3))
        chosen = np.flatnonzero(busy & (largest < _RUNAWAY))
        unsettled = np.zeros(len(busy), bool)
        if not len(chosen):
            return unsettled

        def centred(array: np.ndarray) -> np.ndarray:
            array = array[chosen]
            array = array - array.mean(axis=2, keepdims=True)
            return array.reshape(len(chosen), -1, array.shape[-1])

        old = jax.tree.map(lambda array: array[chosen], self._metric)
        new, change, mismatch = metrics.refine(old, centred(x), centred(gradient))
        self._metric = jax.tree.map(
            lambda whole, part: _with_rows(whole, chosen, part), self._metric, new
        )
        # Once the step has settled, a divergence is the posterior's doing.
        share = stats[chosen, :, stats.shape[2] // 4 :, _DIVERGING].mean(axis=(1, 2))
        diverged = (share > 0) & (share < _HARD_EDGE) & late
        if self._controls.target_accept is None:
            # The further from Gaussian, the more the curvature varies from place to place.
            caution = np.minimum(0.4 * mismatch, 0.12) * (late & (share < _HARD_EDGE))
            target = np.maximum(self._target[chosen], 0.8 + caution)
            diverged &= target < 0.93
            target = np.where(diverged, (1 + target) / 2, target)
            self._target = _with_rows(self._target, chosen, target)
        unsettled[chosen] = (change > 0.5) | diverged | ((mismatch > 0.1) & (not late))
        return unsettled


def _with_rows(whole: np.ndarray, rows: np.ndarray, part: np.ndarray) -> np.ndarray:
    whole = whole.copy()
    whole[rows] = part
    return whole
