"""One operation of a traced function, and those nested inside it."""

import os
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import jax
import numpyro
from jax.extend.core import jaxprs_in_params

CUSTOM_CALLS = {"custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_NAMED = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_LIBRARIES = tuple(os.path.join(package.__path__[0], "") for package in (jax, numpyro))


class Step(NamedTuple):
    """One primitive operation, from numbered values to numbered values."""

    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return name_of(self.eqn)


def name_of(eqn: Any) -> str:
    """That of the primitive, or of the library function that it calls, as in "xlogy()".

    A user's function may have the same name. So has a derivative, but its arguments have none.
    """
    if eqn.primitive.name not in _NAMED:
        return eqn.primitive.name
    source = eqn.params[_NAMED[eqn.primitive.name]].jaxpr.debug_info
    known = source.arg_names is not None and (source.func_filename or "").startswith(_LIBRARIES)
    return f"{source.func_name}()" if known else eqn.primitive.name


def nested(eqn: Any, opens: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The operation itself, and all that lie within it."""
    yield eqn
    for jaxpr in jaxprs_in_params(eqn.params) if opens(eqn) else ():
        for inner in jaxpr.eqns:
            yield from nested(inner, opens)


def names_in(eqn: Any, whole: Container[str] = ()) -> set[str]:
    def opens(eqn: Any) -> bool:  # the author of a custom derivative has vouched for it
        return eqn.primitive.name not in CUSTOM_CALLS and name_of(eqn) not in whole

    return set(map(name_of, nested(eqn, opens)))
