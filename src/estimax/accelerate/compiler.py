"""Compiler options, by what a program is for."""

import threading
from collections.abc import Callable
from typing import Literal

import jax

from estimax.environment import is_plain, is_traced, lenient, plain
from estimax.placement import brought, on_cpu

type Purpose = Literal["plain", "once", "search", "often", "large"]
type Options = dict[str, int | str]

_WIDE: Options = {"xla_cpu_prefer_vector_width": 512}  # XLA holds back from these unless asked
# For arrays that fit in cache, XLA's own fused loops beat its library calls and its trees of
# partial sums. The first level of optimisation makes them as fast as the others do, and sooner.
_IN_CACHE: Options = _WIDE | {
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_backend_optimization_level": 1,
}
# Two passes copy a loop's body to analyse it. With nested loops that is most of the compile time.
_NESTED_LOOPS: Options = _IN_CACHE | {
    "xla_disable_hlo_passes": (
        "tree_reduction_rewriter,while-loop-invariant-code-motion,simplify-while-loops"
    )
}
CPU_OPTIONS: dict[Purpose, Options] = {
    "plain": {},
    "once": _NESTED_LOOPS | {"xla_backend_optimization_level": 0},
    "search": _NESTED_LOOPS,
    "often": _IN_CACHE,
    "large": _WIDE,
}


def compiled[**P, T](function: Callable[P, T], purpose: Purpose) -> Callable[P, T]:
    """`jax.jit`. If JAX refuses an option, or a rewrite fails, the plain function runs instead."""

    def jitted(options: Options | None = None) -> Callable[P, T]:
        def exact(*args: P.args, **kwargs: P.kwargs) -> T:
            # By default, GPUs round the factors of a float32 product further.
            with jax.default_matmul_precision(jax.default_matmul_precision.value or "highest"):
                return function(*args, **kwargs)

        return jax.jit(exact, compiler_options=options)

    # Options are refused inside a caller's `jit`, and these ones are meant for a CPU.
    as_written, untuned, tuned = jitted(), jitted(), jitted(CPU_OPTIONS[purpose])
    lock, ready, failed = threading.Lock(), threading.Event(), threading.Event()

    def attempt(*args: P.args, **kwargs: P.kwargs) -> T:
        if not (is_plain() or failed.is_set()):
            try:
                return (untuned if is_traced() or not on_cpu() else tuned)(*args, **kwargs)
            except Exception:  # if the fault is the function's own, it is raised again below
                pass
        with plain():
            found = as_written(*args, **kwargs)
        if not is_plain():
            failed.set()
        return found

    @lenient
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        args = args if is_traced() else brought(args)
        if ready.is_set():
            return attempt(*args, **kwargs)
        with lock:  # or every thread would compile its own copy
            found = attempt(*args, **kwargs)
            ready.set()
            return found

    return call
