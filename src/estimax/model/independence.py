"""Decides whether each term depends on its own row alone, by evaluating parts of the data."""

from contextlib import suppress
from typing import Any

import jax
import numpy as np

from estimax.errors import ModelError
from estimax.execute.chunks import cut, pick
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.solve.terrain import scatter

_ROWS, _LOOK = 23, 5000  # rows evaluated, and rows from which they are chosen
_PARTS = [np.arange(_ROWS), np.arange(_ROWS)[::-2], np.arange(_ROWS)[-2::-2]]


def is_independent(objective: Objective, inputs: Inputs, unknown: bool = True) -> bool:
    """The answer is kept for each model and set of columns, once the data could tell.

    It is `unknown` if the log-density is finite nowhere that was tried.
    """
    model = objective.model
    if model.independent is not None:
        return model.independent
    if objective.n_terms != objective.n_rows or not objective.rows:
        return False
    if model.stochastic:  # its noise differs between pieces, so it cannot be probed
        return True
    others = tuple(s for name, s in objective.shapes.items() if name not in objective.rows)
    answers: list[bool] = model.cached(("independent", objective.form.layout, others), list)
    if not answers:
        answer, telling = False, True
        with suppress(TypeError, ValueError, IndexError):  # it cannot take fewer rows at all
            answer, telling = _probe(objective, inputs, unknown)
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


def _whole_and_halves(objective: Objective, sample: Inputs) -> Any:
    start = objective.start(sample) + 0.1 * np.cos(np.arange(objective.space.size))
    points = jax.numpy.vstack([start, scatter(start, objective.space.ends, 15)])

    def terms(x: jax.Array) -> list[jax.Array]:
        p = objective.space.constrain(x, sample[GIVEN])
        return [
            objective.terms(p, sample | {name: sample[name][part] for name in objective.rows})
            for part in _PARTS
        ]

    return jax.lax.map(terms, points)


def _probe(objective: Objective, inputs: Inputs, unknown: bool) -> tuple[bool, bool]:
    """Whether two halves, each reversed, give the terms of the whole; and whether that tells."""
    looked = _varied_rows([inputs[name] for name in objective.rows], objective.n_rows)
    head = {name: np.asarray(pick(inputs[name], looked), float) for name in objective.rows}
    table = np.hstack([_some_columns(values) for values in head.values()])
    good = np.flatnonzero(
        np.all([np.isfinite(v).reshape(len(v), -1).all(axis=1) for v in head.values()], axis=0)
    )
    if not len(good):
        return unknown, False
    extremes = good[np.r_[table[good].argmax(axis=0), table[good].argmin(axis=0)]]
    rows = np.r_[extremes[: _ROWS // 2], np.random.default_rng(0).choice(good, _ROWS)][:_ROWS]
    rest = {
        name: np.asarray(inputs[name], float)
        for name in (*objective.shapes, GIVEN)
        if name not in head
    }
    sample = rest | {name: values[rows] for name, values in head.items()}
    with jax.core.eval_context():
        whole, *halves = map(np.asarray, objective.kernel(_whole_and_halves, "once")(sample))
    if objective.term_shape:
        if [each.shape[1] for each in (whole, *halves)] != list(map(len, _PARTS)):
            return False, True
        whole, pieced = whole[:, np.concatenate(_PARTS[1:])], np.hstack(halves)
    else:
        whole, pieced = whole[:, None], np.add(*halves)[:, None]
    usable = np.flatnonzero(np.isfinite(whole).any(axis=1))[:3]
    if not len(usable):
        return unknown, False
    tolerance = 1e4 * np.finfo(whole.dtype).eps
    same = np.allclose(whole[usable], pieced[usable], tolerance, tolerance, equal_nan=True)
    telling = bool(np.ptp(table[rows], axis=0).all())
    return bool(same), telling or not same
