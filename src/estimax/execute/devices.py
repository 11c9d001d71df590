"""Where code is running: on which kind of device, and whether under a JAX transformation."""

import jax
from jax.extend.core import find_top_trace

with jax.core.eval_context():
    _EAGER = find_top_trace(())


def is_traced() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    return find_top_trace(()) is not _EAGER


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def has_doubles() -> bool:
    """Whether JAX's 64-bit mode is on."""
    return bool(jax.enable_x64.value)
