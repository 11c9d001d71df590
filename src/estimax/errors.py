"""The exceptions and the warning that estimax raises."""

import difflib
import importlib
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

import jax

_MOST_FOR_HESSIAN = 15_000  # a few copies of this matrix fill 8 GB


class DataError(ValueError):
    """The data cannot be used with this model."""


class ModelError(ValueError):
    """The model, or what was asked of it, is at fault."""


class DifferentDataError(DataError, ModelError):
    """Results that are to be compared do not explain the same observations."""


class FitWarning(UserWarning):
    """A result is not `ok`. Its `message` says why."""


class UnknownNameError(ModelError, DataError, KeyError, AttributeError):
    """A parameter or column that does not exist, however it was asked for."""

    def __str__(self) -> str:
        return str(self.args[0])


def unknown(noun: str, name: object, valid: Iterable[object]) -> UnknownNameError:
    names = [str(each) for each in valid]
    close = difflib.get_close_matches(str(name), names, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    choices = listed((each if each == each.strip() else repr(each) for each in names), 20)
    return UnknownNameError(f"There is no {noun} {name!r}.{hint} Choose from: {choices}.")


def check_choice(option: str, value: object, valid: Iterable[object]) -> None:
    if value not in (valid := list(valid)):
        raise ModelError(
            f"{option}={value!r} is not known. Choose from: {listed(map(repr, valid))}."
        )


def check_count(option: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least:
        raise ModelError(f"{option} must be an integer of at least {least}, not {value!r}.")
    return value.__index__()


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


def listed(items: Iterable[object], most: int = 6) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def warn(message: str) -> None:
    """Raise a `FitWarning` at the first line outside estimax."""
    warnings.warn(message, FitWarning, skip_file_prefixes=(os.path.dirname(__file__) + os.sep,))


def optional(module: str, extra: str) -> ModuleType:
    """Import a module that only one of the extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f'This needs {module}: pip install "estimax[{extra}]".') from error


_REMEDIES = {
    jax.errors.TracerArrayConversionError: (
        "passes a traced value to NumPy or SciPy, or indexes a NumPy array with one. Use "
        "jax.numpy and jax.scipy instead: jnp.log for np.log, jnp.asarray(table)[i] for table[i]."
    ),
    jax.errors.TracerBoolConversionError: (
        "uses a traced value in a Python `if`, `and`, `or`, `min` or `max`. Use "
        "jnp.where(condition, a, b), jnp.minimum or jnp.maximum instead."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "selects rows with a boolean mask, whose length JAX cannot know. Use "
        "jnp.where(mask, terms, 0) instead."
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer, such as a list index or a range. Index a "
        "jnp array instead, and keep sizes in ordinary variables outside the data."
    ),
    jax.errors.ConcretizationTypeError: (
        "turns a traced value into a Python number, as float() and the math module do. Use "
        "jax.numpy instead: jnp.log for math.log."
    ),
}


@contextmanager
def explained(subject: str) -> Iterator[None]:
    """Say what to change when a function of the user's cannot be traced."""
    try:
        yield
    except tuple(_REMEDIES) as error:
        remedy = next(text for kind, text in _REMEDIES.items() if isinstance(error, kind))
        raise ModelError(f"{subject} {remedy}") from error
