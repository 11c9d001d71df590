"""Lets a model compare a column with a label, as in `data.arm == "treated"`.

The model sees arrays of codes, and JAX calls any array unequal to any text. So while a model runs,
the text in such a comparison is replaced by its code.
"""

from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial

import jax

from estimax.data import levels
from estimax.data.columns import describe
from estimax.data.levels import InOrder, Labels
from estimax.errors import DataError, listed
from estimax.interception import intercept

type Codebook = tuple[tuple[str, Labels], ...]  # the columns that may be compared, with labels
type Translator = Callable[[object, str, bool], int | None]
"""From an array, some text and whether their order is asked for, to a code; or None to pass."""

_TRANSLATORS: ContextVar[tuple[Translator, ...]] = ContextVar("translators", default=())
_CODES = jax.make_user_context(())  # so that a user's own `jit` traces again for other codes


@contextmanager
def translating(translator: Translator, key: Hashable) -> Iterator[None]:
    """`key` must differ if the codes do. A model inside another falls back on its codes."""
    _install()
    keys = (*_CODES.value, key) if key else _CODES.value
    with _TRANSLATORS.set((translator, *_TRANSLATORS.get())), _CODES(keys):
        yield


def code_in(codebook: Codebook, column: str | None, text: str, ranked: bool) -> int | None:
    """`column` is None for an array that was made from a column, as by a slice or `vmap`.

    There is no code for digits that are compared with a column of numbers.
    """
    chosen = {name: labels for name, labels in codebook if labels and column in (None, name)}
    meanings = {name: list(map(levels.meaning, labels)) for name, labels in chosen.items()}
    exact = {name: labels.index(text) for name, labels in chosen.items() if text in labels}
    meant = levels.meaning(text)
    codes = exact or {name: own.index(meant) for name, own in meanings.items() if meant in own}
    if not codes and levels.number(text) is not None and not (column and chosen):
        return None
    if not chosen:
        subject = "a column" if column is None else describe(column)
        raise DataError(
            f"The model compares {subject} with {text!r}, but it holds numbers. Compare it with a "
            "number."
        )
    if not codes:
        known = (f"{describe(name)} has {listed(map(repr, chosen[name]), 12)}" for name in chosen)
        raise DataError(
            f"The model compares with the label {text!r}, but {listed(known)}. Correct it or, if "
            "these data just lack it, declare it as a category."
        )
    if len(set(codes.values())) > 1:
        raise DataError(
            f"It is not clear whose label {text!r} is: {listed(map(describe, codes))} have it. "
            "Compare the column itself, before any slicing or mapping."
        )
    for name in codes:
        if ranked and not isinstance(chosen[name], InOrder):
            raise DataError(
                f"The model asks which labels of {describe(name)} come before {text!r}, but they "
                f"have no order. {levels.ORDER_ADVICE}."
            )
    return next(iter(codes.values()))


@cache
def _install() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        operator = getattr(jax.core.ShapedArray, f"_{name}")  # which arrays and tracers both call
        intercept(operator, partial(_translate, name not in ("eq", "ne")))


def _translate(ranked: bool, call: MutableMapping[str, object]) -> None:
    if isinstance(text := call["other"], str):
        for translator in _TRANSLATORS.get():
            if (code := translator(call["self"], str(text), ranked)) is not None:
                call["other"] = code
                return
        if _TRANSLATORS.get() and (number := levels.number(text)) is not None:
            call["other"] = number  # text that spells numbers is read as those numbers
