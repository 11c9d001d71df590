"""Chooses, on the host, the order in which to eliminate the effects of a sparse matrix.

A round takes many effects of low degree that are not neighbours, so they can go all at once.
Effects with the same neighbours go together, as one small dense block. Groups take one round, and a
chain as many as its length has binary digits. Rounds whose blocks are of like size form a stage,
which is one compiled loop. What has filled in at the end is one dense block.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from estimax.errors import ModelError

MOST_ENTRIES = 10**8  # that a factorisation touches; each takes some tens of bytes
_FEW = 64  # effects, which are not worth another stage
_FULL = 10  # once degrees reach one in this many of the effects, the rest is taken as dense
_SLOW = 50  # a stage ends when a round would take under one in this many of the effects
_MERGERS = 1, 4, 12  # how many blocks may be taken as one
_STEP_COST = 2000  # of a turn of a loop, in entries


class Round(NamedTuple):
    """Each row is a block. Both arrays are padded with the number of effects."""

    pivots: np.ndarray
    neighbours: np.ndarray


def stages(pattern: sparse.csr_array, colours: np.ndarray) -> list[Round]:
    """Each with a first axis of steps, whose blocks do not depend on each other."""
    is_first = colours == np.bincount(colours).argmax()
    size, found = pattern.shape[0], []
    for rounds in _rounds(pattern, is_first):
        choices = ([_merged(each, count, size) for each in rounds] for count in _MERGERS)
        found.append(_in_steps(min(choices, key=_cost), size))
    return found


def colours(pattern: sparse.csr_array) -> np.ndarray:
    """A few, such that no two neighbours have the same."""
    found, ends = np.full(pattern.shape[0], -1), pattern.indptr.tolist()
    for i in range(len(found)):
        taken = set(found[pattern.indices[ends[i] : ends[i + 1]]].tolist())
        found[i] = next(colour for colour in range(len(taken) + 1) if colour not in taken)
    return found


def require_room(entries: float) -> None:
    if entries > MOST_ENTRIES:
        raise ModelError(
            f"These effects depend on each other too closely: their factor has over "
            f"{MOST_ENTRIES:,} entries, which would not fit in memory. Use fewer, or ex.sample."
        )


def _rounds(graph: sparse.csr_array, is_first: np.ndarray) -> Iterator[list[Round]]:
    """`graph` is symmetric, and has a full diagonal.

    Effects that are `is_first` are no neighbours, and go before the others. With crossed factors,
    taking both in turn would fill in the rows of both.
    """
    size = graph.shape[0]
    names, marks = np.arange(size), np.random.default_rng(0).integers(2**62, size=size)
    stage, entries, most, width = list[Round](), 0, 0, 1
    while len(names):
        degrees = np.diff(graph.indptr)
        # Twins have the same neighbours, so the same sum of their marks.
        sums = np.add.reduceat(marks[names][graph.indices], graph.indptr[:-1])
        _, twins, counts = np.unique(sums, return_inverse=True, return_counts=True)
        pool = np.flatnonzero(is_first[names])
        if is_late := _SLOW * len(pool) < len(names):
            pool = np.arange(len(names))
        sizes = counts[twins[pool]]
        outer = degrees[pool] - np.minimum(sizes, width)
        is_full = _FULL * degrees.min() >= len(names) and degrees.min() > _FULL
        if not stage or is_full or _SLOW * np.sum(outer <= most) < len(names):
            low = int(np.quantile(degrees[pool] - sizes, 0.25))
            yield from filter(None, [stage])
            if len(names) <= _FEW or _FULL * low >= len(names):
                require_room(entries + len(names) ** 2)
                yield [Round(names[None], np.zeros((1, 0), int))]
                return
            stage, width = [], max(int(np.median(sizes)), is_late * low // 4, 1)
            outer = degrees[pool] - np.minimum(sizes, width)
            most = 2 * max(int(np.quantile(outer, 0.25)), 1)

        leaders = _apart(graph, pool[np.argsort(outer, kind="stable")[: np.sum(outer <= most)]])
        pivots = _packed(sparse.csr_array(_indicator(twins)[twins[leaders]]), len(names))[:, :width]
        rest = np.setdiff1d(np.arange(len(names)), pivots)
        border = graph[leaders][:, rest]
        entries += int(np.sum((np.diff(border.indptr).astype(float) + width) ** 2))
        require_room(entries)
        known, left = np.append(names, size), np.append(names[rest], size)
        stage.append(Round(known[pivots], left[_packed(border, len(rest))]))
        graph, names = sparse.csr_array(graph[rest][:, rest] + border.T @ border), names[rest]
    yield stage


def _apart(graph: sparse.csr_array, candidates: np.ndarray) -> np.ndarray:
    """Those that have no neighbour among the ones taken before them."""
    is_barred, ends, taken = np.zeros(graph.shape[0], bool), graph.indptr.tolist(), []
    for i in candidates.tolist():
        if not is_barred[i]:
            taken.append(i)
            is_barred[graph.indices[ends[i] : ends[i + 1]]] = True
    return np.array(taken)


def _indicator(classes: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(classes), bool), (classes, np.arange(len(classes)))))


def _packed(rows: sparse.csr_array, filling: int) -> np.ndarray:
    """The columns of each row's entries, padded to one length."""
    counts = np.diff(rows.indptr)
    found = np.full((len(counts), counts.max()), filling)
    found[np.arange(counts.max()) < counts[:, None]] = rows.indices
    return found


def _merged(blocks: Round, count: int, size: int) -> Round:
    """With `count` blocks as one, which saves work if they have much the same neighbours."""
    if count == 1 or not blocks.neighbours.size:
        return blocks
    rows = np.arange(len(blocks.pivots)) // count
    order = np.lexsort(np.sort(blocks.neighbours).T[:3][::-1])

    def united(effects: np.ndarray) -> np.ndarray:
        places = np.repeat(rows, effects.shape[1]), effects[order].ravel()
        table = sparse.csr_array((np.ones(effects.size, bool), places), (rows[-1] + 1, size + 1))
        return _packed(table[:, :size], size)

    return Round(*map(united, blocks))


def _cost(rounds: list[Round]) -> int:
    return sum(len(each.pivots) for each in rounds) * int(_widths(rounds).sum()) ** 2


def _widths(rounds: list[Round]) -> np.ndarray:
    return np.max([[array.shape[1] for array in each] for each in rounds], axis=0)


def _in_steps(rounds: list[Round], size: int) -> Round:
    """Rounds shrink, so they are cut into steps of the one length that wastes least."""
    counts = np.array([len(each.pivots) for each in rounds])
    widths = _widths(rounds)
    lengths = np.unique(-(-counts.max() // np.arange(1, 65)))
    steps = -(-counts // lengths[:, None])
    length = lengths[np.argmin(steps.sum(axis=1) * (lengths * widths.sum() ** 2 + _STEP_COST))]

    def padded(array: np.ndarray, width: int) -> np.ndarray:
        room = (0, int(-len(array) % length)), (0, width - array.shape[1])
        return np.pad(array, room, constant_values=size)

    def joined(arrays: tuple[np.ndarray, ...], width: int) -> np.ndarray:
        whole = np.vstack([padded(each, width) for each in arrays])
        return whole.reshape(len(whole) // length, length, width)

    return Round(*map(joined, zip(*rounds, strict=True), widths, strict=True))
