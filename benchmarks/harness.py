"""Timing and printing that the benchmarks share."""

import importlib.metadata
import math
import platform
import time

import jax

from estimax.parallel.chunks import worker_count


def seconds(function):
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def race(*functions, repeats=5):
    """The best time and last result of each, after a warm-up. They take turns, to share noise."""
    results = [seconds(function)[1] for function in functions]
    times = [[seconds(function)[0] for function in functions] for _ in range(repeats)]
    return [min(each) for each in zip(*times, strict=True)], results


def geometric_mean(values):
    return math.exp(sum(map(math.log, values)) / len(values))


def heading(title, *columns):
    version = importlib.metadata.version("jax")
    device = jax.devices()[0].device_kind
    print(
        f"\n### {title}\n\nPython {platform.python_version()}, jax {version}, {device}, "
        f"{worker_count()} workers.\n"
    )
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    def shown(cell):
        if isinstance(cell, float):
            return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
        return str(cell)

    print("| " + " | ".join(map(shown, cells)) + " |", flush=True)
