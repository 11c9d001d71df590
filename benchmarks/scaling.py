"""How time and memory grow, and what hopeless members and the verdict cost."""

import threading
import warnings
from functools import partial
from unittest import mock

import jax.numpy as jnp
import numpy as np
import psutil
from harness import heading, race, row
from workloads import GAMMA, LOGISTIC, SPOT, STUDENT

import estimax as ex
from estimax.solve import newton
from estimax.solve.linalg import invert
from estimax.solve.status import Solution


def extra_memory(function):
    """The peak rise in resident memory, less the result, in GB."""
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch():
        while not done.wait(0.01):
            samples.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    fit = function()
    done.set()
    return (max(samples) - samples[0] - sum(array.nbytes for array in fit.optimum)) / 1e9


def growth(rng):
    heading(
        "Ten times the work",
        "Work",
        "Seconds at a tenth",
        "Seconds",
        "×",
        "GB beyond input and output",
    )
    spots, rows = np.tile(SPOT.simulate(rng, 100_000), (10, 1)), rng.gamma(3, 2, 10**8)
    for name, fit, data in (
        ("10⁶ spots", partial(ex.mle, SPOT.model, batch=True), spots),
        ("10⁸ gamma rows", partial(ex.mle, GAMMA.model), rows),
    ):
        memory = extra_memory(partial(fit, data))
        small, large = race(partial(fit, data[: len(data) // 10]), partial(fit, data), repeats=2)[0]
        row(name, small, large, large / small, max(memory, 0.0))


def hopeless(rng):
    heading("1% hopeless members", "Workload", "Those members", "× the clean time")

    def separate(data):
        return data | {
            "y": np.where(
                np.arange(len(data["y"]))[:, None] % 100, data["y"], data["X"][..., 0] > 0
            )
        }

    def replaced(make):
        return lambda data: np.where(np.arange(len(data))[:, None] % 100, data, make(data.shape))

    for workload, kind, spoil in (
        (SPOT, "missing values", replaced(lambda shape: np.nan)),
        (SPOT, "no counts", replaced(np.zeros)),
        (SPOT, "background only", replaced(partial(rng.poisson, 10))),
        (GAMMA, "constant", replaced(lambda shape: rng.gamma(3, 2, (shape[0], 1)))),
        (STUDENT, "light tails", replaced(rng.random)),
        (LOGISTIC, "separated", separate),
    ):
        data = workload.simulate(rng, workload.count)
        fit = partial(ex.mle, workload.model, batch=True)
        clean, dirty = race(partial(fit, data), partial(fit, spoil(data)), repeats=3)[0]
        row(workload.name, kind, dirty / clean)


def verdict(rng):
    """Against the same solver with its verdict cut out: it trusts any stop, and only inverts."""

    def trusting(x, here, outcome, ends):
        return Solution(
            x, here.value, invert(here.curvature), 0 * outcome, x != x, jnp.zeros_like(x)
        )

    def unguarded(state, found, ends, limit, step=newton.step):
        after = step(state, found, ends, limit)
        done = (after.predicted < 1e-14) | (after.steps > limit)
        return after._replace(outcome=done.astype(np.int32), idle=state.idle, pivots=state.pivots)

    heading("Cost of the verdict on sound fits", "Workload", "× the time without it")
    for workload in (SPOT, GAMMA, LOGISTIC):
        data, bare = workload.simulate(rng, workload.count), workload.model.replace()
        with mock.patch.multiple(newton, conclude=trusting, step=unguarded):
            ex.mle(bare, data, batch=True)
        judged, trusted = race(
            *(partial(ex.mle, m, data, batch=True) for m in (workload.model, bare)), repeats=9
        )[0]
        row(workload.name, judged / trusted)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ex.FitWarning)
    for part in (growth, hopeless, verdict):
        part(np.random.default_rng(0))
