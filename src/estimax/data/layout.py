"""Which columns a model reads, and as what type, found by tracing it once."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from estimax.data import columns, levels
from estimax.data.columns import ARRAY, SEPARATOR, Column, describe
from estimax.data.text import Codebook, code_in, translating
from estimax.errors import DataError, ModelError, explained, listed, unknown
from estimax.types import Data

type Layout = tuple[tuple[str, type], ...]
"""The columns in use, each with `float`, or `int` or `bool` if the model cannot take floats.

Until its labels are known, a column that the model may compare with text has `str`.
"""

_TRACE_ERRORS = (TypeError, ValueError, IndexError, AssertionError, AttributeError)


class Form(NamedTuple):
    """The data, as far as a trace depends on them."""

    layout: Layout
    codebook: Codebook
    shapes: tuple[tuple[int, ...], ...]

    def abstract(self) -> dict[str, jax.ShapeDtypeStruct]:
        pairs = zip(self.layout, self.shapes, strict=True)
        return {name: jax.ShapeDtypeStruct(shape, float) for (name, _), shape in pairs}


class View(Mapping[str, Data]):
    """What a model sees as `data`: it fetches a column when the model asks for it."""

    __slots__ = ("__fetch", "__names", "__prefix")

    def __init__(self, names: tuple[str, ...], fetch: Callable[[str], Array], prefix: str = ""):
        self.__names, self.__fetch, self.__prefix = names, fetch, prefix

    def __getitem__(self, key: object) -> Array | View:
        name = self.__prefix + str(key)
        if name in self.__names:
            return self.__fetch(name)
        if key not in self:
            raise unknown("column", key, self)
        return View(self.__names, self.__fetch, name + SEPARATOR)

    def __getattribute__(self, key: str) -> Any:
        if key.startswith("_") or (key not in self and hasattr(Mapping, key)):
            return object.__getattribute__(self, key)
        return self[key]

    def __contains__(self, key: object) -> bool:
        return str(key) in list(self.__iter__())

    def __iter__(self) -> Iterator[str]:
        own = (n.removeprefix(self.__prefix) for n in self.__names if n.startswith(self.__prefix))
        return iter(dict.fromkeys(name.split(SEPARATOR)[0] for name in own))

    def __len__(self) -> int:
        return sum(1 for _ in self.__iter__())


@contextmanager
def presented(
    layout: Layout, codebook: Codebook, arrays: Mapping[str, ArrayLike]
) -> Iterator[Data]:
    """Float arrays as the model wants to see them, for as long as it runs."""
    types, handed = dict(layout), []

    def fetch(name: str) -> Array:
        handed.append((name, jnp.asarray(arrays[name]).astype(types[name])))
        return handed[-1][1]

    def translate(array: object, text: str, ranked: bool) -> int | None:
        column = next((name for name, each in handed if each is array), None)
        return code_in(codebook, column, text, ranked) if codebook else None

    with translating(translate, codebook):
        yield _view(tuple(types), fetch)


def with_labels(layout: Layout, labels: Mapping[str, levels.Labels]) -> tuple[Layout, Codebook]:
    """Columns of text become codes, and the codebook says what those stand for."""
    compared = [name for name, kind in layout if kind is str]
    codebook = tuple((name, labels.get(name, ())) for name in compared)
    return tuple((name, int if kind is str else kind) for name, kind in layout), codebook


def _view(names: tuple[str, ...], fetch: Callable[[str], Array]) -> Array | View:
    return fetch(ARRAY) if names == (ARRAY,) else View(names, fetch)


class _ComparesText(Exception):
    """Ends a trace, so that JAX keeps nothing of it."""


def discover(
    function: Callable[[Data], object], raws: Mapping[str, Data], batched: Callable[[str], bool]
) -> Layout:
    """Trace `function(data)`. A table is seen as columns or, failing that, as one matrix."""
    tables = [name for name in raws if columns.is_table(raws[name])]
    try:
        return _discover(function, {n: raws[n] for n in raws if n not in tables}, batched)
    except _TRACE_ERRORS as error:
        if not tables:
            raise
        inside = tuple("" if name == ARRAY else name + SEPARATOR for name in tables)
        whole = {n: raws[n] for n in raws if n in tables or not n.startswith(inside)}
        try:
            return _discover(function, whole, batched)
        except _TRACE_ERRORS:
            raise error from error.__cause__


def _discover(
    function: Callable[[Data], object], raws: Mapping[str, Data], batched: Callable[[str], bool]
) -> Layout:
    """Floats come first, because integer arithmetic overflows and truncates without a word."""
    read: dict[str, Column] = {}
    shapes: dict[str, tuple[int, ...]] = {}
    compares = None  # a new object once the model is seen to compare with text

    def trace(choose: Callable[[str], type]) -> dict[str, type]:
        nonlocal compares
        types: dict[str, type] = {}
        handed: list[tuple[str, Array]] = []

        def translate(array: object, text: str, ranked: bool) -> int | None:
            column = next((name for name, each in handed if each is array), None)
            given = [n for n in types if not isinstance(read[n].values, jax.core.Tracer)]
            candidates = [name for name in given if column in (None, name)]
            has_words = any(levels.are_words(read[name].labels) for name in candidates)
            if has_words or (candidates and levels.number(text) is not None):
                if compares is None:
                    raise _ComparesText
                return 0
            return code_in((), column, text, ranked) if column in given else None

        def fetch(name: str) -> Array:
            if name not in read:
                read[name] = columns.read(name, raws[name])
                shapes[name] = tuple(read[name].values.shape[batched(name) :])
                if 0 in shapes[name]:
                    raise DataError(f"The data are empty: {describe(name)} has no values.")
            types[name] = choose(name)
            handed.append((name, jnp.zeros(shapes[name], types[name])))
            return handed[-1][1]

        try:
            with explained("The log-density"), translating(translate, compares):
                jax.eval_shape(lambda: function(_view(tuple(raws), fetch)))
        except _ComparesText:
            compares = object()
            return trace(choose)
        return types

    def attempt(choose: Callable[[str], type]) -> dict[str, type] | None:
        with suppress(*_TRACE_ERRORS):
            return trace(choose)
        return None

    def likely(name: str) -> type:
        return int if _all_in(read[name], np.round) else float

    def native(name: str) -> type:
        return bool if read[name].values.dtype == bool else likely(name)

    types = attempt(lambda _: float) or attempt(likely) or attempt(native) or attempt(lambda _: int)
    if types is None:
        with blaming_shapes(shapes):
            types = trace(likely)
    if not types:
        raise ModelError("The log-density reads none of the data, which is its second argument.")
    for name in [name for name in types if types[name] is not float]:
        binary = _all_in(read[name], lambda values: values != 0)
        for kind in (float, bool) if binary else (float,):
            if attempt({**types, name: kind}.__getitem__):
                types[name] = kind
                break
    if compares:
        coded = (n for n in types if types[n] is int or levels.are_words(read[n].labels))
        types |= dict.fromkeys(coded, str)
    return tuple(sorted(types.items()))


def _all_in(column: Column, project: Callable[[np.ndarray], np.ndarray]) -> bool:
    """Whether `project` leaves a column's first values as they are."""
    values = column.values
    if isinstance(values, jax.core.Tracer):
        values = np.array(2.5).astype(values.dtype)  # unknown, so judge by what the type can hold
    values = np.asarray(values[:1000] if values.shape else values, float)
    return bool(np.all((project(values) == values) | ~np.isfinite(values)))


@contextmanager
def blaming_shapes(shapes: Mapping[str, tuple[int, ...]]) -> Iterator[None]:
    """Turn JAX's complaint about shapes into one that names the columns."""
    try:
        yield
    except ModelError, DataError:
        raise
    except (TypeError, ValueError, IndexError) as error:
        if not re.search("shape|broadcast|dimension|indices|axis", str(error), re.IGNORECASE):
            raise
        sizes = listed((f"{describe(name)} has shape {shapes[name]}" for name in shapes), 12)
        differ = len({shape[0] for shape in shapes.values() if shape}) > 1
        raise (DataError if differ else ModelError)(
            f"The log-density cannot combine its arrays: {str(error).splitlines()[0]}\n"
            f"Here {sizes}. Check these lengths, and each parameter's shape=."
        ) from error
