"""An answer is for the model and the data as they are at the call."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from support import LINE, NORMAL, close, compilations

import estimax as ex

Y = np.array([1.0, 2.0, 6.0])
penalty = 0.0
settings = types.ModuleType("settings")


def shrunk(p, y, weight):
    return -((y - p.m) ** 2) / 2 - weight * p.m**2 / 2


def from_global(p, y):
    return shrunk(p, y, penalty)


@jax.jit
def jitted_helper(m):
    return penalty * m**2 / 2


class Ridge:
    weight = 0.0

    def __call__(self, p, y):
        return shrunk(p, y, self.weight)


def set_global(value):
    globals()["penalty"] = value


def readers(tmp_path):
    """Ways to read a changing value, each with the way to change it."""
    array, table, ridge, cell = np.zeros(1), pd.DataFrame({"w": [0.0]}), Ridge(), 0.0
    file = tmp_path / "weight"

    def set_cell(value):
        nonlocal cell
        cell = value

    def set_entry(value):
        table.loc[0, "w"] = value

    return {
        "global": (from_global, set_global),
        "jit": (lambda p, y: shrunk(p, y, 0) - jitted_helper(p.m), set_global),
        "closure": (lambda p, y: shrunk(p, y, cell), set_cell),
        "array": (functools.partial(shrunk, weight=array), array.fill),
        "frame": (lambda p, y: shrunk(p, y, table.w.to_numpy()), set_entry),
        "attribute": (ridge, functools.partial(setattr, ridge, "weight")),
        "class": (Ridge().__call__, functools.partial(setattr, Ridge, "weight")),
        "module": (
            lambda p, y: shrunk(p, y, settings.w),
            functools.partial(setattr, settings, "w"),
        ),
        "file": (
            lambda p, y: shrunk(p, y, float(file.read_text())),
            lambda value: file.write_text(str(value)),
        ),
    }


@pytest.mark.parametrize(
    "way", "global jit closure array frame attribute class module file".split()
)
def test_what_the_function_reads_may_change(way, tmp_path):
    function, change = readers(tmp_path)[way]
    model = ex.Model(function, {"m": ex.Real()})
    for weight in (0.0, 1.0, 9.0) if way == "global" else (0.0, 9.0):
        change(weight)
        close(ex.mle(model, Y).params.m, Y.mean() / (1 + weight))
    with compilations() as seen:
        close(ex.mle(model, Y + 1).params.m, 0.4)
    assert not seen


def test_a_new_model_does_not_inherit_the_trace_of_a_loop():
    def step(total, y):
        return total, y - penalty

    def shifted(p, y):
        return -((jax.lax.scan(step, 0.0, y)[1] - p.m) ** 2)

    for weight in (0.0, 2.0):
        set_global(weight)
        close(ex.mle(ex.Model(shifted, {"m": ex.Real()}), Y).params.m, 3 - weight)


def test_a_change_that_leaves_the_program_alone_compiles_nothing():
    calls = []

    def counting(p, y):
        calls.append(len(calls))
        return shrunk(p, y, 1.0)

    model = ex.Model(counting, {"m": ex.Real()})
    fit = ex.mle(model, Y)
    with compilations() as seen:
        ex.mle(model, Y)
    assert not seen
    assert ex.robust(fit).ok


def test_an_earlier_fit_never_meets_a_later_model():
    known = {"sd": 1.0}
    model = ex.Model(lambda p, y: dist.Normal(p.m, known["sd"]), {"m": ex.Real()}, observed=True)
    fit = ex.mle(model, Y)
    later = ex.predict(fit)
    known["sd"] = 2.0
    verbs = ex.interval, ex.robust, ex.predict, ex.simulate, lambda _: later.interval
    for verb in (*verbs, lambda fit: ex.predict(fit, Y), lambda fit: ex.simulate(fit, data=Y)):
        with pytest.raises(ex.ModelError, match="model has changed"):
            verb(fit)
    close(ex.mle(model, Y).stderr.m, 2 / np.sqrt(3))
    known["sd"] = 1.0
    close(later.interval.high, 3 + 1.959964 * np.sqrt(4 / 3))


def test_priors_starts_and_simulators_are_read_afresh():
    known = {"top": 10.0, "shift": 0.0}
    model = ex.Model(
        lambda p, y: -((y - p.m) ** 2) / 2,
        {"m": ex.Real()},
        priors={"m": lambda p: dist.Normal(0, known["top"])},
        simulate=lambda key, p, y: 0 * y + p.m + known["shift"],
    )
    fit = ex.mle(model, Y)
    close(ex.map_estimate(model, Y).params.m, 9 / 3.01)
    close(ex.simulate(fit), [3, 3, 3])
    known.update(top=1.0, shift=1.0)
    close(ex.map_estimate(model, Y).params.m, 9 / 4)
    close(model.log_prior({"m": 0.0}), -np.log(2 * np.pi) / 2)
    close(ex.simulate(fit), [4, 4, 4])  # the fit rests on neither


def test_a_family_sees_a_change_in_its_mean_function():
    power = [1]
    model = ex.families.linear_regression(
        lambda p, d: p.b * d.x ** power[0], params={"b": ex.Real()}
    )
    x = np.array([1.0, 2.0, 3.0])
    for power[0] in (1, 2):
        z = x ** power[0]
        close(ex.mle(model, {"x": x, "y": Y}).params.b, z @ Y / (z @ z))


def test_a_fit_keeps_small_data():
    y = np.random.default_rng(0).normal(size=5000)
    fit, expected = ex.mle(NORMAL, y), y.std() / np.sqrt(5000)
    y[1234] = 1e3
    close(ex.robust(fit).stderr.mu, expected)


def test_a_fit_notices_one_cell_of_large_data():
    y = np.random.default_rng(0).normal(size=(3000, 100))
    fits = ex.mle(NORMAL, y, batch=True)
    y[2900, 17] += 1e-9
    close(ex.robust(fits[5]).stderr.mu, y[5].std(ddof=1) / 10)
    for result in (fits, fits[2900], fits[2000:][900]):
        with pytest.raises(ex.DataError, match="changed in place"):
            ex.robust(result)


def test_a_prediction_keeps_its_rows():
    fit = ex.mle(LINE, {"x": [0.0, 1.0, 2.0], "y": Y})
    buffer, found = np.zeros(2), []
    for x in (1.0, 5.0):
        buffer[:] = x
        found.append(ex.predict(fit, {"x": buffer}))
    close([each.mean[0] for each in found], [3, 13])


def test_a_constant_array_may_be_replaced():
    held = {"offset": jnp.zeros(3)}
    model = ex.Model(lambda p, y: shrunk(p, y - held["offset"], 0), {"m": ex.Real()})
    for offset in (0.0, 2.0):
        held["offset"] = jnp.full(3, offset)
        close(ex.mle(model, Y).params.m, 3 - offset)
