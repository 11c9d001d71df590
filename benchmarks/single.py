"""One small fit: the first call in a fresh process, and repeat calls on new data."""

import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import heading, race, row, seconds
from peers import Unconstrained, looped
from workloads import GAMMA, SPOT, STUDENT

import estimax as ex

WORKLOADS = [GAMMA, SPOT, STUDENT]


def first_call(fitter, workload):
    """Imports are left out on both sides."""
    import jax
    import optimistix  # noqa: F401

    data = workload.simulate(np.random.default_rng(0), 1)[0]
    peer = Unconstrained(workload.model)
    jax.block_until_ready(jax.numpy.zeros(1))
    calls = {
        "estimax": lambda: ex.mle(workload.model, data).errors,
        "eager": lambda: peer.optimistix((data, None)),
        "jitted": lambda: jax.jit(peer.optimistix)((data, None)),
    }
    return seconds(calls[fitter])[0]


def fresh(fitter, index):
    command = [sys.executable, Path(__file__), fitter, str(index)]
    return min(float(subprocess.check_output(command)) for _ in range(2))


def main():
    heading(
        "First fit, seconds",
        "Model",
        "estimax",
        "Optimistix + `jax.hessian`",
        "The same under one `jit`",
        "× the faster",
    )
    for index, workload in enumerate(WORKLOADS):
        ours, *theirs = (fresh(fitter, index) for fitter in ("estimax", "eager", "jitted"))
        row(workload.name, ours, *theirs, min(theirs) / ours)

    heading("Repeat fit, microseconds", "Model", "estimax", "iminuit + Numba", "×")
    for workload in WORKLOADS:
        datasets, peer = workload.simulate(np.random.default_rng(1), 200), looped(workload)
        fitters = (lambda y, model=workload.model: ex.mle(model, y).errors, peer)
        ours, theirs = race(
            *(lambda f=f, ys=datasets: list(map(f, ys)) for f in fitters), repeats=9
        )[0]
        row(workload.name, ours * 5e3, theirs * 5e3, theirs / ours)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(first_call(sys.argv[1], WORKLOADS[int(sys.argv[2])]))
    else:
        main()
