"""Sees the arguments of a library's function as it is called, and may replace them.

A traced program no longer shows which value was a Poisson rate, or that a column was compared with
text. Python's monitoring events do, without patching the library, however the function was
imported. A handler must do nothing unless estimax is evaluating a model on that thread.
"""

import inspect
import sys
from collections.abc import Callable, MutableMapping
from functools import cache
from types import CodeType

type Handler = Callable[[MutableMapping[str, object]], None]  # takes the call's local variables

_FREE_TOOLS = (3, 4)  # Python reserves the other numbers for debuggers, profilers and the like
_HANDLERS: dict[CodeType, Handler] = {}


def intercept(function: Callable[..., object], handler: Handler) -> None:
    """From now on, run `handler` at the start of every call of `function`."""
    code = inspect.unwrap(function).__code__
    _HANDLERS[code] = handler
    sys.monitoring.set_local_events(_tool(), code, sys.monitoring.events.PY_START)


@cache
def _tool() -> int:
    tool = min(_FREE_TOOLS, key=lambda each: sys.monitoring.get_tool(each) is not None)
    sys.monitoring.use_tool_id(tool, "estimax")
    sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, _on_start)
    return tool


def _on_start(code: CodeType, _: int) -> None:
    _HANDLERS[code](sys._getframe(1).f_locals)
