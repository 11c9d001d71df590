"""The exceptions and the warning that estimax raises."""

import difflib
import importlib
import sys
import warnings
from collections.abc import Iterable
from types import ModuleType
from typing import Any

_MOST_FOR_HESSIAN = 15_000  # a few copies of this matrix fill 8 GB


class DataError(ValueError):
    """The data cannot be used with this model."""


class ModelError(ValueError):
    """The model, or what was asked of it, is at fault."""


class FitWarning(UserWarning):
    """A result is not `ok`. Its `message` says why."""


class UnknownNameError(ModelError, DataError, KeyError, AttributeError):
    """A parameter or column that does not exist, however it was asked for."""

    def __str__(self) -> str:
        return str(self.args[0])


def unknown(noun: str, name: Any, valid: Iterable[Any]) -> UnknownNameError:
    names = [str(each) for each in valid]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    choices = listed((each if each == each.strip() else repr(each) for each in names), 20)
    return UnknownNameError(f"There is no {noun} {name!r}.{hint} Choose from: {choices}.")


def check_choice(option: str, value: Any, valid: Iterable[Any]) -> None:
    if value not in (valid := list(valid)):
        raise ModelError(
            f"{option}={value!r} is not known. Choose from: {listed(map(repr, valid))}."
        )


def check_count(option: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ModelError(f"{option} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_dense(size: int) -> None:
    if size > _MOST_FOR_HESSIAN:
        raise ModelError(
            f"A dense Hessian of {size:,} parameters would take {8e-9 * size**2:,.0f} GB; the "
            f"limit is {_MOST_FOR_HESSIAN:,}. The default method (L-BFGS) needs none. "
            "For errors, use ex.sample or ex.variational, or hold most parameters with fixed=."
        )


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise ModelError(f"level must lie between 0 and 1, such as 0.95, not {level!r}.")


def listed(items: Iterable[Any], most: int = 6) -> str:
    items = [str(item) for item in items]
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def warn(message: str) -> None:
    """Raise a `FitWarning` at the first line outside estimax."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == "estimax":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FitWarning, stacklevel=level)


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'This needs {module}: pip install "estimax[{extra}]".') from error
