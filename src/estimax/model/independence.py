"""Decides whether each term depends on its own row alone, by evaluating parts of the data."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from estimax.errors import ModelError
from estimax.execute.chunks import cut, pick
from estimax.model.model import Model
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.solve.terrain import scatter

_ROWS, _LOOK = 23, 5000  # rows evaluated, and rows from which they are chosen
_MOST_NUMBERS = 2**23  # in the longest piece
_PARTS = [np.arange(_ROWS), np.arange(_ROWS)[::-2], np.arange(_ROWS)[-2::-2]]


def is_independent(objective: Objective, inputs: Inputs, strict: bool = False) -> bool:
    """The answer is kept for each model and set of columns, once the data could tell.

    If `strict`, neither a user's word nor a log-density that is finite nowhere counts for it.
    """
    model = objective.model
    doubted = strict and model.independent and type(model) is Model
    if model.independent is not None and not doubted:
        return model.independent
    if objective.n_terms != objective.n_rows or not objective.rows:
        return False
    if model.stochastic:  # its noise differs between pieces, so it cannot be probed
        return True
    others = tuple(s for name, s in objective.shapes.items() if name not in objective.rows)
    key = "independent", objective.form.layout, others, (copies := _copies_needed(objective))
    answers: list[bool] = model.cached(key, list)
    if not answers:
        answer: bool | None = False
        telling = True
        with suppress(TypeError, ValueError, IndexError):  # it cannot take fewer rows at all
            answer, telling = _probe(objective, inputs, copies)
        if answer is None:
            return not strict
        if not telling:
            return answer
        answers.append(answer)
    return answers[0]


def require_terms(objective: Objective, purpose: str) -> None:
    if not objective.term_shape:
        raise ModelError(
            f"{purpose} needs one term for each observation, but the log-density returns a total. "
            "Return the terms without summing them."
        )


def require_independent(objective: Objective, inputs: Inputs, purpose: str) -> None:
    if not is_independent(objective, inputs):
        raise ModelError(
            f"{purpose} needs each term to depend on its own row alone, and this model's do not "
            "(it may be a time series, or use something like x.mean()). Do that step on the data "
            "beforehand, or declare independent=True if changing the rows is what you mean."
        )


def _some_columns(values: Any) -> np.ndarray:
    return np.asarray(values).reshape(len(values), -1)[:, :4]


def _varied_rows(arrays: list[Any], n: int) -> np.ndarray:
    """Rows from all over the data, with any that differ in a column where those are all alike."""
    rows = [np.linspace(0, n - 1, min(n, _LOOK)).astype(int)]
    for values in arrays if n > _LOOK else ():
        sample = _some_columns(pick(values, rows[0]))
        for column in np.flatnonzero((sample == sample[0]).all(axis=0)):
            for start in range(0, n, 2**18):
                piece = _some_columns(cut(values, start, start + 2**18))[:, column]
                rows.append(start + np.flatnonzero(piece != sample[0, column])[:1])
    return np.unique(np.concatenate(rows))


def _copies_needed(objective: Objective) -> int:
    """How many copies of the sample reach past the last row, if a position could matter."""
    if not objective.may_count_rows:
        return 0
    copies = 4 ** math.ceil(math.log(max(objective.n_rows / _ROWS, 4), 4))  # few lengths in all
    return min(copies, max(_MOST_NUMBERS * objective.n_rows // (objective.size * _ROWS), 1))


@dataclass(frozen=True)
class _WholeAndPieces:
    """At each of some points: the sample's terms, those of its halves, and of each row alone.
    At one of them: those of many `copies` of it, end to end."""

    copies: int

    def __call__(self, objective: Objective, sample: Inputs) -> Any:
        start = objective.start(sample) + 0.1 * np.cos(np.arange(objective.space.size))
        points = jnp.vstack([start, scatter(start, objective.space.ends, 15)])

        def terms(x: jax.Array, rows: Any) -> jax.Array:
            p = objective.space.constrain(x, sample[GIVEN])
            return objective.terms(
                p, sample | {name: sample[name][rows] for name in objective.rows}
            )

        def near(x: jax.Array) -> list[jax.Array]:
            thrice = np.repeat(_PARTS[0][:, None], 3, axis=1)  # one row might be squeezed away
            return [*(terms(x, part) for part in _PARTS), jax.lax.map(partial(terms, x), thrice)]

        found = jax.lax.map(near, points)
        finite = jnp.isfinite(found[0]).reshape(len(points), -1).any(axis=1)
        rows = jnp.arange(self.copies * _ROWS) % _ROWS
        return finite, found, terms(points[jnp.argmax(finite)], rows) if self.copies else None


def _probe(objective: Objective, inputs: Inputs, copies: int) -> tuple[bool | None, bool]:
    """Whether the pieces give the terms of the whole, or None if none is finite; and whether
    the data vary enough for that to hold of others."""
    looked = _varied_rows([inputs[name] for name in objective.rows], objective.n_rows)
    head = {name: np.asarray(pick(inputs[name], looked), float) for name in objective.rows}
    table = np.hstack([_some_columns(values) for values in head.values()])
    good = np.flatnonzero(
        np.all([np.isfinite(v).reshape(len(v), -1).all(axis=1) for v in head.values()], axis=0)
    )
    if not len(good):
        return None, False
    extremes = good[np.r_[table[good].argmax(axis=0), table[good].argmin(axis=0)]]
    rows = np.r_[extremes[: _ROWS // 2], np.random.default_rng(0).choice(good, _ROWS)][:_ROWS]
    rest = {
        name: np.asarray(inputs[name], float)
        for name in (*objective.shapes, GIVEN)
        if name not in head
    }
    sample = rest | {name: values[rows] for name, values in head.items()}
    with jax.core.eval_context():
        kernel = objective.kernel(_WholeAndPieces(copies), "once")
        finite, near, far = jax.device_get(kernel(sample))
    if not finite.any():
        return None, False
    whole, *pieces = (each[np.flatnonzero(finite)[:3]] for each in near)
    same = _agree(whole, *pieces)
    if copies and objective.term_shape:
        same = same and _close(np.tile(whole[0], copies), far)
    elif copies:  # a long sum gathers rounding
        same = same and _close(whole[0], far / copies, slack=copies)
    return same, not same or bool(np.ptp(table[rows], axis=0).all())


def _agree(whole: np.ndarray, first: np.ndarray, second: np.ndarray, alone: np.ndarray) -> bool:
    if whole.ndim == 1:  # totals
        return _close(whole, first + second) and _close(whole, alone.sum(axis=1) / 3)
    if [each.shape[-1] for each in (whole, first, second, alone)] != [*map(len, _PARTS), 3]:
        return False
    halves = whole[:, np.concatenate(_PARTS[1:])], np.hstack([first, second])
    return _close(*halves) and _close(whole[..., None], alone)


def _close(a: np.ndarray, b: np.ndarray, slack: int = 1) -> bool:
    tolerance = 1e4 * np.finfo(a.dtype).eps * slack
    return np.allclose(a, b, tolerance, tolerance, equal_nan=True)
