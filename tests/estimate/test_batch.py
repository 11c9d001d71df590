import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import zarr
from distributed import Client, LocalCluster
from jax.scipy import stats
from support import GAMMA, LINE, NORMAL, close, compilations, reals

import estimax as ex
from estimax import Status
from estimax.accelerate import compiled

RNG = np.random.default_rng(0)
YS = RNG.normal(RNG.normal(size=(3000, 1)), 2, (3000, 20))
RAGGED = [RNG.normal(3, 2, n) for n in (5, 17, 9, 60, 2)]


def is_exact(fits, datasets, rtol=1e-8):
    means, sds, sizes = (np.array([f(y) for y in datasets]) for f in (np.mean, np.std, len))
    close(fits.params.mu, means, rtol, atol=rtol)
    close([fits.params.s, fits.stderr.mu, fits.n_obs], [sds, sds / np.sqrt(sizes), sizes], rtol)


def run(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )


def test_batch_and_its_members():
    fits = ex.mle(NORMAL, YS, batch=True)
    is_exact(fits, YS)
    assert len(fits) == len(fits.to_frame()) == 3000
    assert fits[-1].status is Status.OK
    close(fits[-1].cov, ex.mle(NORMAL, YS[-1]).cov, 1e-7, atol=1e-9)
    assert len(fits[fits.params.mu > 0]) == np.sum(YS.mean(axis=1) > 0)
    with compilations() as seen:
        is_exact(ex.mle(NORMAL, YS[:7], batch=True), YS[:7])
    assert not seen


def test_shared_columns_with_init_and_fixed_for_each_member():
    x, slopes = np.linspace(0, 1, 20), np.arange(5.0)
    options = {"fixed": {"b": slopes}, "init": {"a": -slopes}}
    fits = ex.mle(LINE, {"x": x, "y": YS[:5]}, batch=("y",), **options)
    close(fits.params.a, np.mean(YS[:5] - slopes[:, None] * x, axis=1), 1e-8)
    assert np.array_equal(fits.params.b, slopes)
    with pytest.raises(ex.DataError, match="shared"):
        ex.mle(LINE, {"x": x, "y": YS[:5]}, batch=True)


def test_unequal_lengths():
    is_exact(ex.mle(NORMAL, RAGGED, batch=True), RAGGED)
    with pytest.warns(ex.FitWarning, match="1 BAD_DATA"):
        fits = ex.mle(NORMAL, [[], *map(list, RAGGED)], batch=True)
    is_exact(fits[1:], RAGGED)


def test_rows_that_depend_on_each_other_are_never_padded():
    model = ex.Model(lambda p, y: stats.norm.logpdf(y - y.mean(), 0, p.s), {"s": ex.Positive()})
    close(ex.mle(model, RAGGED[:2], batch=True).params.s, [y.std() for y in RAGGED[:2]], 1e-8)
    with pytest.raises(ex.ModelError, match="own row"):
        ex.mle(model, [1, 2, np.nan, 4], missing="drop")
    assert ex.mle(model.replace(independent=True), [1, 2, np.nan, 4], missing="drop").n_obs == 3


def test_long_table():
    names = np.repeat(["e", "007", "7", "b"], [5, 17, 9, 60])
    table = pd.DataFrame({"id": names, "x": RNG.normal(size=91), "y": np.concatenate(RAGGED[:4])})
    table = table.sample(frac=1, random_state=0)
    table.iloc[3, 2] = np.nan
    fits = ex.mle(LINE, table, by="id", missing="drop")
    frame = fits.to_frame()
    assert list(frame.index) == ["007", "7", "b", "e"]
    assert "Dropped 1 row" in fits.message
    for name, rows in table.dropna().groupby("id"):
        close(frame.loc[name, ["b", "a"]].astype(float), np.polyfit(rows.x, rows.y, 1), 1e-8)


@pytest.mark.slow
def test_bad_members_leave_the_rest_untouched():
    clean = RNG.gamma(3, 2, (200, 30))
    dirty = clean.copy()
    dirty[3, 4], dirty[50, 0], dirty[70], dirty[199, 1] = np.nan, -1, 2.0, np.inf
    with pytest.warns(ex.FitWarning, match="1 NO_FINITE_OPTIMUM, 3 BAD_DATA"):
        fits = ex.mle(GAMMA, dirty, batch=True)
    assert np.array_equal(fits.cov[fits.ok], ex.mle(GAMMA, clean, batch=True).cov[fits.ok])


def test_dropping_and_weights_in_a_batch():
    gaps = np.where(RNG.random((6, 20)) < 0.2, np.nan, YS[:6])
    is_exact(ex.mle(NORMAL, gaps, batch=True, missing="drop"), [y[y == y] for y in gaps])
    counts = RNG.integers(3, size=(6, 20))
    fits = ex.mle(NORMAL, YS[:6], batch=True, frequency_weights=counts)
    is_exact(fits, list(map(np.repeat, YS[:6], counts, strict=True)))


def test_lazy_and_device_inputs(tmp_path):
    np.save(tmp_path / "y.npy", YS)
    for data in (np.load(tmp_path / "y.npy", mmap_mode="r"), zarr.array(YS), jnp.asarray(YS)):
        is_exact(ex.mle(NORMAL, data, batch=True), YS)


def test_hdf5_input(tmp_path):
    with pytest.importorskip("h5py").File(tmp_path / "y.h5", "w") as file:
        is_exact(ex.mle(NORMAL, file.create_dataset("y", data=YS), batch=True), YS)


@pytest.mark.slow
def test_single_precision_says_when_it_was_not_enough():
    data = np.vstack([YS[:50], YS[50] + 1e7])
    fits = ex.mle(NORMAL, data, batch=True, dtype="float32")
    is_exact(fits, data, 1e-3)
    assert "not enough for 1 of" in fits.message
    assert "not enough" not in ex.mle(NORMAL, data[0], dtype="float32").message
    assert "not enough" in ex.mle(NORMAL, data[-1], dtype="float32").message


def test_one_large_data_set_is_summed_in_blocks(tmp_path):
    y = np.lib.format.open_memmap(tmp_path / "y.npy", "w+", np.float32, (8_000_003,))
    y[:] = RNG.normal(5, 2, len(y))
    mean, sd = y.mean(dtype=float), y.std(dtype=float)
    ex.mle(NORMAL, y[:100_000])
    tracemalloc.start()
    fit = ex.mle(NORMAL, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * len(y) / 2
    close(
        [*fit.params.values(), fit.stderr.mu, fit.n_obs],
        [mean, sd, sd / len(y) ** 0.5, len(y)],
        1e-8,
    )
    y[70_000] = np.nan
    with pytest.raises(ex.DataError, match="row 70000"):
        ex.mle(NORMAL, y[:100_000])


def test_a_long_time_series_is_not_split():
    y = np.cumsum(RNG.normal(size=120_000))
    model = ex.Model(
        lambda p, y: stats.norm.logpdf(jnp.diff(y, prepend=0.0), 0, p.s), {"s": ex.Positive()}
    )
    close(ex.mle(model, y).params.s ** 2, np.mean(np.diff(y, prepend=0) ** 2), 1e-8)


@pytest.mark.slow
def test_cluster_survives_losing_a_worker():
    data = np.tile(YS, (40, 1))
    local = ex.mle(NORMAL, data, batch=True)
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster) as client,
    ):
        victim, killed = next(iter(client.run(os.getpid).values())), threading.Event()

        def kill_once_busy():
            for _ in range(3000):
                if any(client.processing().values()):
                    time.sleep(0.5)
                    os.kill(victim, signal.SIGKILL)
                    return killed.set()
                time.sleep(0.01)

        threading.Thread(target=kill_once_busy).start()
        remote = ex.mle(NORMAL, data, batch=True, executor=client)
        assert killed.is_set()
    assert np.array_equal(remote.cov, local.cov)
    assert np.array_equal(remote.params.mu, local.params.mu)


SCRIPT = """
import jax, numpy as np, estimax as ex
model = ex.Model(lambda p, y: -((y - p.m) ** 2) / 2, {"m": ex.Real()})
y = np.random.default_rng(0).normal(size=(20_000, 10))
"""


@pytest.mark.slow
def test_every_device_is_used():
    code = """
seen = []
def listen(event, duration, **more):
    if "backend_compile" in event:
        seen.append(jax.config.jax_default_device)
jax.monitoring.register_event_duration_secs_listener(listen)
assert np.allclose(ex.mle(model, y, batch=True).params.m, y.mean(axis=1))
assert set(seen) >= set(jax.devices()) and jax.device_count() == 3
assert np.isclose(ex.mle(model, y.ravel()).params.m, y.mean())
"""
    result = run(SCRIPT + code, JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    assert "fits" not in result.stderr  # no progress bar without a terminal


def test_without_64_bit_mode_spoiled_data_are_refused():
    code = "assert np.isclose(ex.mle(model, y[0]).params.m, y[0].mean(), atol=1e-5)\n"
    code += "ex.mle(model, y[0] + 1e9)"
    assert "single precision would blur" in run(SCRIPT + code, JAX_ENABLE_X64="0").stderr


def test_ctrl_c_stops_a_batch():
    class Endless:
        shape, dtype, reads = (10**7, 20), np.dtype(float), 0

        def __getitem__(self, rows):
            self.reads += 1
            if self.reads == 20:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return np.resize(YS, (rows.stop - (rows.start or 0), 20))

    data = Endless()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    with pytest.raises(KeyboardInterrupt):
        ex.mle(NORMAL, data, batch=True)
    assert data.reads < 200


@pytest.mark.slow
@pytest.mark.parametrize("ones", [slice(75_000, None), slice(100_001, 100_009)])
def test_a_centred_covariate_is_noticed_wherever_it_varies(ones):
    model = ex.Model(lambda p, d: -((d.y - p.a - p.b * (d.x - d.x.mean())) ** 2), reals("a", "b"))
    x = np.zeros(150_000)
    x[ones] = 1
    y = x + np.random.default_rng(0).normal(size=len(x))
    close(ex.mle(model, {"x": x, "y": y}).optimum.estimate, [y.mean(), np.polyfit(x, y, 1)[0]])


@pytest.mark.slow
def test_a_batch_that_factorises_matrices_does_not_hang():
    code = """
import numpy as np, estimax as ex
rng = np.random.default_rng(0)
X, y = rng.normal(size=(1024, 300, 20)), rng.normal(size=(1024, 300))
for _ in range(4):
    fits = ex.mle(ex.families.linear_regression(20, intercept=False), {"X": X, "y": y}, batch=True)
assert np.allclose(fits.params.beta[-1], np.linalg.lstsq(X[-1], y[-1])[0])
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_stacks_of_matrices_are_factorised():
    def total(stack):
        solved = jnp.linalg.solve(stack, jnp.linalg.cholesky(stack))
        return jax.lax.fori_loop(
            0, 2, lambda i, s: s + jnp.linalg.eigvalsh(stack)[..., :1], solved[..., 0]
        )

    roots = RNG.normal(size=(2, 3, 4, 4))
    stack = roots @ roots.mT + np.eye(4)
    exact = np.linalg.solve(stack, np.linalg.cholesky(stack))[..., 0]
    close(compiled(total, "often")(stack), exact + 2 * np.linalg.eigvalsh(stack)[..., :1], 1e-10)
