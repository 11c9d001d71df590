"""Tells quickly, without tracing, that nothing which a function can reach has changed.

Python's pickler does the walk. It is taught to follow a function into its closure and the globals
that it names, and to stop at libraries. Where it cannot vouch for something, the snapshot equals
no other, and the caller traces again.
"""

import copyreg
import pickle
import re
import sys
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
from xxhash import xxh3_128

from estimax.data.arrays import is_on_device

# Their own globals and classes hold nothing that a user sets.
_LIBRARIES = frozenset(
    """estimax jax jaxlib numpy scipy numpyro optax diffrax equinox pandas polars pyarrow narwhals
    xarray formulaic math""".split()
)
_READS_ELSEWHERE = re.compile(
    r"getenv|globals|eval|exec|(open|read|load)(_\w+|txt|mat|lines?)?|genfromtxt|fromfile|memmap"
)
# Beyond these, tracing again is quicker than looking further.
_MOST_OBJECTS, _MOST_PICKLED, _MOST_IN_ARRAYS = 3000, 2**18, 2**26


@dataclass(frozen=True)
class Snapshot:
    checksum: object  # a new object, equal to no other, if something could not be looked into
    has_helpers: bool  # whether the user's functions call others, whose traces JAX may have kept
    # What the checksum knows by address alone is kept alive, so that no address is used again.
    pinned: list[object] = field(compare=False)


def snapshot(root: object) -> Snapshot:
    walker = _Walker(sink := _Sink())
    try:
        walker.dump(root)
    except Exception:  # an open file, say; objects may refuse the pickler in any way
        return Snapshot(object(), True, [])
    checksum = sink.checksum.intdigest() if sink.is_complete else object()
    return Snapshot(checksum, walker.functions > 1, walker.pinned)


class _Sink:
    def __init__(self) -> None:
        self.checksum, self.is_complete = xxh3_128(), True
        self._pickled = self._in_arrays = 0

    def write(self, pickled: bytes) -> None:
        self._pickled += len(pickled)
        if self._pickled > _MOST_PICKLED:
            raise pickle.PicklingError
        self.checksum.update(pickled)

    def add_array(self, buffer: pickle.PickleBuffer) -> None:
        self._in_arrays += buffer.raw().nbytes
        self.is_complete &= self._in_arrays <= _MOST_IN_ARRAYS
        self.checksum.update(buffer.raw() if self.is_complete else b"")


class _Walker(pickle.Pickler):
    def __init__(self, sink: _Sink) -> None:
        super().__init__(sink, protocol=5, buffer_callback=sink.add_array)
        self.sink, self.functions = sink, 0
        self.pinned: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if len(self.pinned) > _MOST_OBJECTS:
            raise pickle.PicklingError
        if kind is FunctionType:
            return NotImplemented if value is copyreg.__newobj__ else self._function(value)  # type: ignore[attr-defined]
        if isinstance(value, type):
            if value.__module__ == "builtins":
                return NotImplemented
            return self._known(value, None if _is_library(value.__module__) else _members(value))
        if kind is ModuleType and _package(value.__name__) in _LIBRARIES:
            return self._known(value)
        if kind is property:
            return self._known(value, value.fget)
        if hasattr(kind, "declaration"):  # a model, without what it has compiled
            return self._known(kind, value.declaration())
        if isinstance(value, jax.Ref) or is_on_device(value):
            return self._known(value)
        is_wrapper = kind.__module__ in ("builtins", "functools", "jaxlib._jax")
        if is_wrapper and (inner := getattr(value, "__wrapped__", None)):
            self.functions += not _is_library(getattr(inner, "__module__", ""))
            return self._known(kind, inner)
        return NotImplemented

    def _known(self, identity: object, state: object = None) -> tuple[object, ...]:
        """`state` is pickled after the object is memoised, so it may lead back to that."""
        self.pinned.append(identity)
        return int, (id(identity),), state

    def _function(self, function: FunctionType) -> tuple[object, ...]:
        cells = [_contents(cell) for cell in function.__closure__ or ()]
        if _is_library(function.__globals__.get("__name__", "")):
            return self._known(function.__code__, cells or None)
        names, space = _names(function.__code__), function.__globals__
        self.functions += 1
        self.sink.is_complete &= not any(map(_READS_ELSEWHERE.fullmatch, names))
        named = [space.get(name, sys.modules.get(name)) for name in names]  # it may import them
        reached = [_through(value, names) for value in (*cells, *named)]
        defaults = function.__defaults__, function.__kwdefaults__, vars(function)
        return self._known(function.__code__, (reached, defaults))


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_library(module: str) -> bool:
    return (package := _package(module)) in _LIBRARIES or package in sys.stdlib_module_names


def _contents(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return None


def _members(kind: type) -> object:
    """The bases, methods and class attributes, without Python's own bookkeeping."""
    own = vars(kind).items()
    wanted = [(n, v) for n, v in own if type(v) is FunctionType or not n.startswith(("__", "_abc"))]
    return kind.__bases__, wanted


@lru_cache(maxsize=1024)
def _names(code: CodeType) -> tuple[str, ...]:
    """The globals and attributes that some code names, with those of the functions inside it."""
    inner = (name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _through(value: object, names: Collection[str], seen: tuple[object, ...] = ()) -> object:
    """A module of the user's, as those of its attributes that a function names."""
    if type(value) is not ModuleType or _package(value.__name__) in _LIBRARIES:
        return value
    if "getattr" in names or "vars" in names:
        raise pickle.PicklingError
    space = {} if value in seen else vars(value)
    return [(name, _through(space[name], names, (*seen, value))) for name in names if name in space]
