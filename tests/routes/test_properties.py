"""Every route gives the answer of the plain path, whatever was called before."""

from unittest import mock

import jax
import numpy as np
import pytest
from grammar import SEED, SEEDED, cases, data_of, model_of
from hypothesis import example, given, seed
from hypothesis import strategies as st
from support import close

import estimax as ex
from estimax.parallel import rows

pytestmark = pytest.mark.filterwarnings("ignore::estimax.FitWarning")

LONG, SHORT = 600, 45


def agree(found, expected):
    assert found.status == expected.status
    if expected.ok:
        close((found.optimum.estimate - expected.optimum.estimate) / expected.errors, 0, atol=1e-4)
        close(found.errors, expected.errors, 1e-5)
        close(found.log_likelihood, expected.log_likelihood, 0, 1e-5)


def long_table(sets):
    table = {name: np.concatenate([each[name] for each in sets]) for name in sets[0]}
    return table | {"set": np.repeat(np.arange(len(sets)), [len(each["y"]) for each in sets])}


def in_blocks(model, data):
    with mock.patch.multiple(rows, _LEAST_ROWS=1, _BLOCK=1):
        return ex.mle(model, data)


@pytest.mark.slow
@seed(SEED)
@SEEDED
@given(cases)
def test_every_route_agrees(case):
    model = model_of(case)
    first, second, short = data_of(case, LONG), data_of(case, LONG, 1), data_of(case, SHORT)
    with ex.plain():
        expected = [ex.mle(model, each) for each in (first, second, short)]
    if expected[0].ok:
        close(jax.jit(model.log_likelihood)(expected[0].params, first), expected[0].log_likelihood)

    stacked = {name: np.stack([first[name], second[name]]) for name in first}
    routes = [
        [ex.mle(model, first)],
        [in_blocks(model, first)],
        [jax.device_get(jax.jit(lambda data: ex.mle(model, data))(first))],
        ex.mle(model, stacked, batch=True),
        ex.mle(model, long_table([first, second, short]), by="set"),
    ]
    for fits in routes:
        for found, reference in zip(fits, expected, strict=False):
            agree(found, reference)


def plainly(model, data):
    with ex.plain():
        return ex.mle(model, data)


CALLS = [
    lambda model, sets: ex.mle(model, sets[0]),
    lambda model, sets: plainly(model, sets[0]),
    lambda model, sets: in_blocks(model, sets[0]),
    lambda model, sets: ex.mle(model, sets[0] | {"x": 0 * sets[0]["x"] + 1}, fixed={"b": 0}),
    lambda model, sets: ex.mle(model, sets[0], dtype="float32"),
    lambda model, sets: ex.mle(model, long_table(sets), by="set"),
    lambda model, sets: ex.mle(model, long_table(sets), by="set", fixed={"b": 0}),
]


@pytest.mark.slow
@seed(SEED)
@SEEDED
@given(cases, st.lists(st.sampled_from(range(len(CALLS))), min_size=2, max_size=3, unique=True))
@example(("p.b * (d.x - d.x.mean())", "stats.norm.logpdf(d.y, {}, p.s)", 0.0, 0), [6, 5])
def test_no_order_of_calls_changes_an_answer(case, order):
    sets = [data_of(case, LONG), data_of(case, SHORT)]

    def answers(order):
        model = model_of(case)
        return {call: CALLS[call](model, sets).optimum for call in order}

    forwards, backwards = answers(order), answers(order[::-1])
    jax.tree.map(np.testing.assert_array_equal, forwards, backwards)
