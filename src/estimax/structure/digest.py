"""A checksum of what a function computes, which is the same in any process."""

import re
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxprs_in_params
from xxhash import xxh3_128

from estimax.environment import lenient
from estimax.structure.program import HIGH_LEVEL, body_of


@lenient
def digest(function: Callable[..., object], *args: object) -> tuple[bytes, list[object]]:
    """Of the program at `args`, constants included; and the Python callbacks that it runs."""
    callbacks: list[object] = []
    checksum = xxh3_128()
    # A fresh lambda keeps JAX from reusing an earlier trace of `function`.
    for piece in _pieces(jax.make_jaxpr(lambda *a: function(*a))(*args), callbacks):
        checksum.update(piece)
    return checksum.digest(), callbacks


def _pieces(jaxpr: Jaxpr, callbacks: list[object]) -> Iterator[bytes | memoryview]:
    places = {var: place for place, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atoms(variables: list) -> Iterator[bytes | memoryview]:
        for each in variables:
            yield _contents(each.val) if isinstance(each, Literal) else b"v%d" % places[each]

    yield from map(_contents, jaxpr.consts)
    for eqn in jaxpr.eqns:
        yield _outline(eqn).encode()
        yield from atoms(eqn.invars)
        places |= {var: len(places) + place for place, var in enumerate(eqn.outvars)}
        if eqn.primitive.name == "pure_callback":
            callbacks.append(eqn.params["callback"].callback_func)
        is_high_level = eqn.primitive.name == HIGH_LEVEL
        for body in [body_of(eqn)] if is_high_level else jaxprs_in_params(eqn.params):
            yield from _pieces(body, callbacks)
    yield from atoms(jaxpr.outvars)


def _outline(eqn: JaxprEqn) -> str:
    """Its name, types and plain settings. The functions among those are made anew by each trace."""
    settings = [
        (key, value)
        for key, value in eqn.params.items()
        if not (callable(value) or any(True for _ in jaxprs_in_params({key: value})))
    ]
    text = repr((eqn.primitive.name, settings, [var.aval for var in eqn.outvars]))
    return re.sub("0x[0-9a-f]+", "", text)


def _contents(constant: jax.Array) -> bytes | memoryview:
    if isinstance(constant, jax.core.Tracer | jax.Ref):  # these have no values of their own
        return b"@%d" % id(constant)
    is_key = jax.dtypes.issubdtype(jax.typeof(constant).dtype, jax.dtypes.prng_key)
    values = np.asarray(jax.random.key_data(constant) if is_key else constant)
    return values.ravel().view(np.uint8).data
