"""Stand-ins for the special functions whose derivatives JAX is slow to run or to compile.

`benchmarks/rewrites.py` measures what each of them gains.
"""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.scipy import special

from estimax.environment import is_plain
from estimax.model import gamma
from estimax.placement import on_cpu
from estimax.structure.program import (
    Program,
    Step,
    body_of,
    has_custom_derivative,
    library_name,
    type_of,
)

type Function = Callable[..., Array]


def faster[T](function: Callable[..., T]) -> Callable[..., T]:
    """`function`, of one argument, with the stand-ins in place, ready to be differentiated."""
    if is_plain() or not on_cpu():
        return function
    programs: dict[object, Program | None] = {}  # traced once, however often it is differentiated

    def run(x: Array | list[Array]) -> T:
        if (form := jax.tree.structure(x)) not in programs:
            program = Program(function, x, whole=_stays_whole)
            programs[form] = program if _suits(program.operations()) else None
        if (known := programs[form]) is None:
            return function(x)
        return known.run(x, known.throughout(_replaced))

    return run


def _stays_whole(eqn: JaxprEqn) -> bool:
    return has_custom_derivative(eqn) or _stand_in(eqn) is not None


def _suits(operations: list[JaxprEqn]) -> bool:
    # A user's custom derivative may close over values that exist only while its function is traced.
    foreign = any(has_custom_derivative(eqn) and not library_name(eqn) for eqn in operations)
    return (
        not foreign
        and not any(eqn.effects for eqn in operations)
        and any(map(_stand_in, operations))
    )


def _replaced(step: Step, operands: list[Array]) -> list[Array] | None:
    if (stand_in := _stand_in(step.eqn)) is None:
        return None
    if step.name == "pow" and not isinstance(operands[1], jax.core.Tracer):
        return None  # XLA simplifies the usual constant exponents
    return [stand_in(*map(jnp.asarray, operands))]


def _stand_in(eqn: JaxprEqn) -> Function | None:
    name = library_name(eqn) or eqn.primitive.name
    if name not in STAND_INS or any(type_of(var) != np.float64 for var in eqn.invars):
        return None
    if name in _CALLED and not _is_call_of(_CALLED[name], eqn):
        return None
    return STAND_INS[name] if (name in _CALLED) == (name != eqn.primitive.name) else None


def _is_call_of(function: Function, eqn: JaxprEqn) -> bool:
    """Whether calling `function` on such operands does the very same. A name does not prove it:
    under `vmap` a call keeps its name, but pairs the axes of its operands in another way."""
    body = body_of(eqn)
    try:
        calls = jax.make_jaxpr(function)(*body.in_avals).eqns
    except TypeError, ValueError:
        return False
    own = body_of(calls[-1])
    return own is body or str(own) == str(body)


def _with_partials(function: Function, partials: Sequence[Function]) -> Function:
    """`function`, with the given derivative in each of its arguments."""
    custom = jax.custom_jvp(lambda *args: function(*args))

    def tangent(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        value, pairs = custom(*args), zip(partials, tangents, strict=True)
        changes = [slope(*args) * t for slope, t in pairs if not isinstance(t, SymbolicZero)]
        return value, jnp.broadcast_to(sum(changes[1:], changes[0]), value.shape)

    custom.defjvp(tangent, symbolic_zeros=True)
    return custom


def _when_differentiated(exact: Function, quick: Function) -> Function:
    """`quick` only for what varies with the parameters. Data do lie on thresholds, as in
    `10.0**k >= 1000`, and there the last digit counts."""
    custom = jax.custom_jvp(lambda *args: exact(*args))

    def tangent(args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        live = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]

        def moved(*values: Array) -> Array:
            changed = dict(zip(live, values, strict=True))
            return quick(*(changed.get(i, arg) for i, arg in enumerate(args)))

        return jax.jvp(moved, [args[i] for i in live], [tangents[i] for i in live])

    custom.defjvp(tangent, symbolic_zeros=True)
    return custom


_digamma = _with_partials(gamma.digamma, [gamma.trigamma])
_lgamma = _with_partials(lax.lgamma, [_digamma])


def _power_by_logarithm(x: Array, y: Array) -> Array:
    """The C library's `pow` takes one number at a time."""
    size = jnp.exp(jnp.where((y == 0) | (x == 1), 0, y * jnp.log(jnp.abs(x))))
    sign = jnp.where(y != jnp.floor(y), np.nan, jnp.where(y / 2 == jnp.floor(y / 2), 1, -1))
    return size / jnp.where(x < 0, sign, 1)  # XLA stores a quotient, but would redo a product


_power: Function = _with_partials(
    _power_by_logarithm,
    [
        lambda x, y: y * _power(x, y - 1),
        lambda x, y: jnp.log(jnp.where(x == 0, 1, x)) * _power(x, y),
    ],
)


# JAX divides anew for each derivative, and XLA stores every quotient. These divide once.
_reciprocal: Function = _with_partials(lambda x: 1 / x, [lambda x: -jnp.square(_reciprocal(x))])
_divide: Function = _with_partials(
    lax.div, [lambda _, b: _reciprocal(b), lambda a, b: -(a * _reciprocal(b)) * _reciprocal(b)]
)


def _lesser(x: Array) -> Array:
    """exp(-|x|). With no `abs` or `maximum`, its derivatives are right at 0 too."""
    return jnp.exp(jnp.where(x > 0, -x, x))


def _sigmoid_of(sign: int) -> Function:
    def value(x: Array) -> Array:
        return jnp.where((x > 0) == (sign > 0), 1, _lesser(x)) * (1 / (1 + _lesser(x)))

    return _with_partials(value, [lambda x: sign * _lesser(x) * (1 / (1 + _lesser(x))) ** 2])


def _log_sum(a: Array, b: Array) -> Array:
    found = jnp.where(a - b > 0, a, b) + jnp.log1p(_lesser(a - b))
    return jnp.where(jnp.isnan(a - b), a + b, found)


_rising, _falling = _sigmoid_of(1), _sigmoid_of(-1)
# It and its derivatives share one exponential, where JAX's take several and a logarithm.
_logaddexp = _with_partials(_log_sum, [lambda a, b: _rising(a - b), lambda a, b: _falling(a - b)])


def _betaln(a: Array, b: Array) -> Array:
    """JAX's spends 600 operations on the last digit, and 2,000 on a Hessian."""
    return faster(lambda pair: gamma.log_beta(*pair))([a, b])


_CALLED: dict[str, Function] = {"logaddexp": jnp.logaddexp, "_betaln": special.betaln}
STAND_INS: dict[str, Function] = {
    "div": _divide,
    "log": _with_partials(lax.log, [_reciprocal]),
    "log1p": _with_partials(lax.log1p, [lambda x: _reciprocal(1 + x)]),
    "lgamma": _lgamma,
    "digamma": _when_differentiated(lax.digamma, _digamma),
    "pow": _when_differentiated(lax.pow, _power),
    "logaddexp": _when_differentiated(jnp.logaddexp, _logaddexp),  # behind softplus and log_sigmoid
    "_betaln": _betaln,
}
