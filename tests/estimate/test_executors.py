"""Executors of the standard library, and forks."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from support import close

import estimax as ex

Y = np.random.default_rng(0).normal(size=(50, 6))


def test_threads_and_processes():
    shift = [1.0]
    model = ex.Model(lambda p, y: -((y - p.m - shift[0]) ** 2), {"m": ex.Real()})
    spawn = multiprocessing.get_context("spawn")
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(1, spawn)):
        with executor:
            for shift[0] in (1.0, 2.0):
                fits = ex.mle(model, Y, batch=True, executor=executor)
                close(fits.params.m, Y.mean(axis=1) - shift[0])


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_fork_after_a_fit_is_refused():
    program = """
import multiprocessing, estimax as ex
def rate(y): return ex.mle(ex.families.poisson(), y).params.rate
rate([1, 2])
with multiprocessing.get_context("fork").Pool(1) as pool: pool.map(rate, [[1, 2, 3]])
"""
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=120
    )
    assert "RuntimeError: This process was forked" in done.stderr
    assert 'get_context("spawn")' in done.stderr
