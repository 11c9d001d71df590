"""Work on a machine with a card. Without one, two CPU devices stand in for cards."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from support import LINE, NORMAL, close, compilations

import estimax as ex
from estimax import placement
from estimax.accelerate import compiler

RNG = np.random.default_rng(0)
MANY = RNG.normal(RNG.normal(size=(12_000, 1)), 2, (12_000, 100))
X = RNG.normal(size=1_200_000)
TALL = {"x": X, "y": 1 + 2 * X + RNG.normal(size=len(X))}


class Call(NamedTuple):
    is_on_card: bool
    uploaded: int  # bytes
    length: int  # of the longest argument


@pytest.fixture
def cards(monkeypatch):
    if not placement.cards():
        if jax.local_device_count() < 3:
            pytest.skip("needs a card, or JAX_NUM_CPU_DEVICES=3")
        monkeypatch.setattr(placement, "cards", lambda: jax.local_devices()[1:])
    with jax.default_device(None):
        yield placement.cards()


@pytest.fixture
def calls(cards, monkeypatch):
    """Every call of a compiled kernel."""
    seen = []

    def watched(args):
        arrays = [a for a in jax.tree.leaves(args) if np.ndim(a)]
        sent = sum(a.nbytes for a in arrays if not placement.is_on_card(a))
        seen.append(Call(not placement.on_cpu(), sent, max(map(len, arrays), default=0)))
        return placement.brought(args)

    monkeypatch.setattr(compiler, "brought", watched)
    return seen


def on_card(calls):
    return [call for call in calls if call.is_on_card]


def is_exact(fits, ys):
    spread = ys.std(axis=-1)
    close(fits.params.mu, ys.mean(axis=-1), atol=1e-8)
    close([fits.params.s, fits.stderr.mu], [spread, spread / np.sqrt(ys.shape[-1])])


@pytest.mark.slow
@pytest.mark.skipif(jax.local_device_count() > 1 or jax.default_backend() != "cpu", reason="ran")
def test_all_of_these_with_stand_ins():
    command = [sys.executable, "-m", "pytest", "-n0", "-q", "-m", "gpu", __file__]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "3"}
    found = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert found.returncode == 0 and "skipped" not in found.stdout, found.stdout


@pytest.mark.gpu
def test_small_work_stays_on_the_host_wherever_its_data_lie(cards, calls):
    ys = jax.device_put(MANY[:10], cards[0])
    is_exact(ex.mle(NORMAL, ys, batch=True), MANY[:10])
    is_exact(fit := ex.mle(NORMAL, ys[0]), MANY[0])
    assert ex.interval(fit, method="profile").low.mu < MANY[0].mean()
    close(ex.sample(NORMAL, ys[:2], batch=True).mean.mu, MANY[:2].mean(axis=1), atol=0.03)
    assert calls and not on_card(calls)


@pytest.mark.gpu
def test_a_model_may_hold_arrays_on_a_card(cards):
    shift = jax.device_put(np.arange(100.0), cards[0])
    model = NORMAL.replace(log_density=lambda p, y: dist.Normal(p.mu + shift, p.s))
    is_exact(ex.mle(model, MANY[0]), MANY[0] - np.arange(100))
    is_exact(ex.mle(model, MANY, batch=True), MANY - np.arange(100))


@pytest.mark.gpu
def test_a_large_batch_goes_to_the_card_and_its_hard_members_do_not(calls):
    ys = np.vstack([MANY, np.ones(100)])
    with pytest.warns(ex.FitWarning, match="1 NO_FINITE_OPTIMUM"):
        is_exact(ex.mle(NORMAL, ys, batch=True)[:-1], MANY)
    assert len(ys) <= sum(call.length for call in on_card(calls)) <= 4 * len(ys)
    assert min(call.length for call in on_card(calls)) > 1000


@pytest.mark.gpu
def test_a_nearby_batch_size_compiles_nothing(cards):
    ex.mle(NORMAL, MANY, batch=True)
    with compilations() as seen:
        is_exact(ex.mle(NORMAL, MANY[:11_111], batch=True), MANY[:11_111])
    assert not seen


@pytest.mark.gpu
def test_sharded_data(cards):
    mesh = jax.make_mesh((len(cards),), ("members",), devices=cards)
    ys = jax.device_put(MANY, jax.NamedSharding(mesh, jax.P("members")))
    is_exact(ex.mle(NORMAL, ys, batch=True), MANY)


@pytest.mark.gpu
def test_data_on_a_card_are_used_there(cards, calls):
    ys = jax.device_put(MANY, cards[-1])
    is_exact(fits := ex.mle(NORMAL, ys, batch=True), MANY)
    assert on_card(calls) and sum(call.uploaded for call in calls) < MANY.nbytes / 100
    close(ex.robust(fits[7]).stderr.mu, MANY[7].std(ddof=1) / 10, 0.01)


@pytest.mark.gpu
def test_single_precision_keeps_its_digits_on_a_card(cards):
    ys = MANY + 1e6 * (np.arange(len(MANY)) % 2)[:, None]
    fits = ex.mle(NORMAL, jax.device_put(ys, cards[0]), batch=True, dtype="float32")
    close(fits.params.mu, ys.mean(axis=1), rtol=0, atol=1e-4)
    close(fits.stderr.mu, ys.std(axis=1) / 10, 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("is_there", [False, True])
def test_many_rows_are_uploaded_once(cards, calls, is_there, monkeypatch):
    data, sent, put = jax.device_put(TALL, cards[0]) if is_there else TALL, [], jax.device_put

    def counted(tree, *where):
        sent.extend(a.nbytes for a in jax.tree.leaves(tree) if isinstance(a, np.ndarray))
        return put(tree, *where)

    monkeypatch.setattr(jax, "device_put", counted)
    fit = ex.mle(LINE, data)
    close([fit.params.b, fit.params.a], np.polyfit(X, TALL["y"], 1), 1e-9)
    assert len(on_card(calls)) > 1
    total = sum(sent) + sum(call.uploaded for call in on_card(calls))
    assert total <= 2 * X.nbytes * (0.01 if is_there else 1.5)
    close(ex.fisher_information(LINE, fit.params, data).matrix[0, 0], len(X) / fit.params.s**2)


@pytest.mark.gpu
def test_the_callers_device_overrules(cards, calls):
    with jax.default_device(cards[-1]):
        is_exact(ex.mle(NORMAL, MANY[:10], batch=True), MANY[:10])
        close(ex.sample(NORMAL, jnp.asarray(MANY[0])).mean.mu, MANY[0].mean(), atol=0.03)
    assert on_card(calls) == calls and max(call.length for call in calls) <= 4096
    calls.clear()
    with jax.default_device(jax.devices("cpu")[0]):
        is_exact(ex.mle(NORMAL, MANY, batch=True), MANY)
    assert not on_card(calls)


@pytest.mark.gpu
def test_the_kernels_of_a_card_lower_for_cuda(cards, monkeypatch):
    lowered = set()

    def lowering(function, purpose):
        def call(*args):
            if not placement.on_cpu() and function not in lowered:
                jax.export.export(jax.jit(function), platforms=["cuda"])(*args)
                lowered.add(function)
            return kernel(*args)

        kernel = compiler.compiled(function, purpose)
        return call

    monkeypatch.setattr("estimax.parallel.kernels.compiled", lowering)
    model = NORMAL.replace()
    is_exact(ex.mle(model, MANY, batch=True), MANY)
    close(ex.mle(model, X).params.mu, X.mean())
    with jax.default_device(cards[0]):
        close(ex.sample(model, MANY[:2], batch=True).mean.mu, MANY[:2].mean(axis=1), atol=0.03)
    assert len(lowered) >= 4


@pytest.mark.gpu
def test_workers_choose_their_own_device(calls):
    with ThreadPoolExecutor(2) as executor:
        is_exact(ex.mle(NORMAL, MANY, batch=True, executor=executor), MANY)
    assert on_card(calls)
