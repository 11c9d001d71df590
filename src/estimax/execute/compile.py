"""Compiler settings, by what a program is for."""

import threading
from collections.abc import Callable
from typing import Any, Literal

import jax

from estimax.execute.devices import on_cpu
from estimax.execute.fuse import fused

type Purpose = Literal["once", "nested", "latency", "throughput", "large"]

# On a CPU, XLA's own fused loops beat its library calls for arrays that fit in cache, and it
# holds back from 512-bit vectors unless asked.
_FUSED: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
}
# Two passes copy a loop's body to analyse it. With nested loops that is most of the compile time.
_NESTED = _FUSED | {
    "xla_disable_hlo_passes": (
        "tree_reduction_rewriter,while-loop-invariant-code-motion,simplify-while-loops"
    )
}
_CPU_OPTIONS: dict[Purpose, dict[str, Any]] = {
    "once": {**_NESTED, "xla_backend_optimization_level": 0},
    "nested": {**_NESTED, "xla_backend_optimization_level": 1},
    "latency": _FUSED,
    "throughput": {**_FUSED, "xla_backend_optimization_level": 1},  # as fast, and sooner
    "large": {"xla_cpu_prefer_vector_width": 512},
}


def compiled(function: Callable[..., Any], purpose: Purpose) -> Callable[..., Any]:
    """`jax.jit`, for calls from the host only."""

    def witnessed(*args: Any) -> Any:
        return (
            fused(function, *args) if on_cpu() and purpose != "large" else (function(*args), None)
        )

    def exact(*args: Any) -> Any:
        with jax.default_matmul_precision("highest"):  # else GPUs round float32 products further
            return witnessed(*args)

    jitted = jax.jit(exact, compiler_options=_CPU_OPTIONS[purpose] if on_cpu() else None)
    lock, ready = threading.Lock(), threading.Event()

    def call(*args: Any) -> Any:
        if not ready.is_set():
            with lock:  # or every thread would compile its own copy
                result = jitted(*args)
                ready.set()
                return result[0]
        return jitted(*args)[0]

    return call
