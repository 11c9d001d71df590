"""The caller's JAX: its settings, and whether it is tracing."""

import functools
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from typing import Protocol

import jax
from jax._src.xla_bridge import backends_are_initialized
from jax.extend.core import get_opaque_trace_state

from estimax.placement import on_host


class Setting(Protocol):
    """One of JAX's options. Calling it gives a context that holds for the present thread only."""

    @property
    def value(self) -> object: ...

    def __call__(self, value: object, /) -> AbstractContextManager[object]: ...


type Values = Mapping[Setting, object]

# As a JAX context it is part of every `jit`'s key, so a caller's own `jit` sees it change.
_PLAIN = jax.make_user_context(False)
_SETTINGS: list[Setting] = [
    _PLAIN,
    *(s for s in vars(jax).values() if type(s) is type(jax.enable_x64)),
]

# Our kernels broadcast, mix types, mark failures with NaN and take NumPy arrays. The settings
# that forbid those are meant for the caller's code, so they apply to the log-density alone.
_LENIENT: Values = {
    jax.numpy_rank_promotion: "allow",
    jax.numpy_dtype_promotion: "standard",
    jax.debug_nans: False,
    jax.debug_infs: False,
    jax.debug_key_reuse: False,
    jax.transfer_guard_host_to_device: None,
    jax.transfer_guard_device_to_device: None,
    jax.transfer_guard_device_to_host: None,
}
_SUSPENDED: ContextVar[Values | None] = ContextVar("suspended", default=None)

with ThreadPoolExecutor() as _thread:  # on which nothing is being traced, wherever we are imported
    _EAGER = _thread.submit(get_opaque_trace_state).result()


class _Fork:
    """Whether this process is a fork of one in which JAX was running."""

    had_started = is_stranded = False

    @classmethod
    def before(cls) -> None:
        cls.had_started = backends_are_initialized()  # it takes a lock, so the child must not ask

    @classmethod
    def in_child(cls) -> None:
        cls.is_stranded = cls.had_started


if sys.platform != "win32":
    os.register_at_fork(before=_Fork.before, after_in_child=_Fork.in_child)


def is_traced() -> bool:
    """Whether the caller is inside `jit`, `vmap`, `grad` or the like."""
    return get_opaque_trace_state() != _EAGER


def has_doubles() -> bool:
    """Whether JAX's 64-bit mode is on."""
    return bool(jax.enable_x64.value)


@contextmanager
def plain() -> Iterator[None]:
    """Run the plain path only: the log-density as written, with no rewrite or compiler option.

    The plain path defines every answer, and is slower. Setting the environment variable
    `ESTIMAX_PLAIN=1` does the same for a whole program.

    Example:
        >>> with ex.plain():
        ...     fit = ex.mle(ex.families.poisson(), [2, 4, 3])
        >>> print(f"{fit.params.rate:.2f}")
        3.00
    """
    with _PLAIN(True):
        yield


def is_plain() -> bool:
    return bool(_PLAIN.value) or os.environ.get("ESTIMAX_PLAIN", "") not in ("", "0")


def lenient[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """For every way into estimax: runs `function` on the host, with strict settings suspended."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _Fork.is_stranded:
            raise RuntimeError(
                "This process was forked after JAX had started, whose threads do not survive a "
                'fork, so it would hang. Use multiprocessing.get_context("spawn") or "forkserver". '
                "For many data sets, batch=True uses every core already."
            )
        strict = {each: each.value for each, value in _LENIENT.items() if each.value != value}
        with nullcontext() if is_traced() else on_host():
            if not strict:
                return function(*args, **kwargs)
            with _SUSPENDED.set(strict), _applied(_LENIENT):
                return function(*args, **kwargs)

    return run


def suspended() -> Values:
    """The caller's strict settings, from inside a `lenient` function."""
    return _SUSPENDED.get() or {}


def callers_settings() -> AbstractContextManager[object]:
    """Restore those settings, around the caller's own function."""
    return _applied(suspended())


def inheriting[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function` under this thread's settings, on whichever thread calls it."""
    values, context = {each: each.value for each in _SETTINGS}, copy_context()

    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        with _applied(values):
            return context.copy().run(function, *args, **kwargs)

    return run


def _applied(values: Values) -> ExitStack:
    stack = ExitStack()
    for setting, value in values.items():
        if setting.value != value:
            stack.enter_context(setting(value))
    return stack
