"""Replacements for primitives, applied to a program after its derivatives have been taken.

`FAST` gives the same numbers but for rounding, by arithmetic that vectorises.
`repaired` mends derivatives that are NaN only through 0 * inf.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.program.flat import Program, Rules, informed
from estimax.program.sharing import SHARING, sums

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_MOST_COLUMNS = 10  # for more, a library product is faster than a loop of sums
SHIFT = 8  # from here up, the asymptotic series of the gamma functions reach double precision


def polynomial(coefficients: Sequence[float], z: Array) -> Array:
    total: Any = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = total * z + coefficient
    return total


def stirling_tail(r: Array) -> Array:
    """What Stirling's formula lacks of log Γ(1 / r)."""
    return r * polynomial([b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)], r * r)


def _log(x: Array) -> Array:
    """The logarithm in plain arithmetic, which vectorises where XLA calls the C library."""
    if x.dtype != np.float64:
        return lax.log(x)
    bits = lax.bitcast_convert_type(x, np.int64)
    exponent = (bits - np.float64(math.sqrt(0.5)).view(np.int64)) >> 52
    mantissa = lax.bitcast_convert_type(bits - (exponent << 52), np.float64)
    s = (mantissa - 1) / (mantissa + 1)
    atanh = polynomial([2 / k for k in range(1, 21, 2)], s * s) * s
    outside = jnp.where(x == 0, -np.inf, jnp.where(x > 0, np.inf, np.nan))
    return jnp.where((x > 0) & (x < np.inf), exponent * math.log(2) + atanh, outside)


def _log1p(x: Array) -> Array:
    u = 1 + x
    rounding = jnp.where((u > 0) & (u < 2), x - (lax.optimization_barrier(u) - 1), 0)
    return _log(u) + rounding * (2 - jnp.minimum(u, 2))


def _pow(x: Any, y: Any) -> Any:
    """By the logarithm, for an exponent that varies. XLA simplifies the usual constant ones."""
    if not isinstance(y, jax.core.Tracer) or y.dtype != np.float64:
        return NotImplemented
    x, y = jnp.broadcast_arrays(x, y)
    size = jnp.exp(jnp.where((y == 0) | (x == 1), 0, y * _log(jnp.abs(x))))
    sign = jnp.where(y != jnp.floor(y), np.nan, jnp.where(y / 2 == jnp.floor(y / 2), 1, -1))
    return size / jnp.where(x < 0, sign, 1)  # XLA stores a quotient, but redoes a product


def _shifted(x: Array) -> tuple[Array, Array, list[Array]]:
    """`x` is reflected unless it is positive. Whether it then needs shifting up, the shifted
    value, and the factors x, x + 1, ... between."""
    x = jnp.where(x > 0, x, 1 - x)
    small = x < SHIFT
    return small, jnp.where(small, x + SHIFT, x), [x + k for k in range(SHIFT)]


def sine(t: Array) -> Array:
    """sin(πt) / π, for t from -1/2 to 1/2."""
    return t * polynomial(
        [(-(math.pi**2)) ** k / math.factorial(2 * k + 1) for k in range(11)], t * t
    )


def _fraction(x: Array) -> Array:
    return x - jnp.floor(x + 0.5)


def _rising(factors: list[Array]) -> tuple[Array, Array, Array]:
    """The product of the factors, with its first and second derivatives."""
    value, slope, curve = factors[0], jnp.ones_like(factors[0]), jnp.zeros_like(factors[0])
    for factor in factors[1:]:
        value, slope, curve = value * factor, slope * factor + value, curve * factor + 2 * slope
    return value, slope, curve


def _lgamma(x: Array) -> Array:
    small, z, factors = _shifted(x)
    stirling = (
        (z - 0.5) * (_log(z) - 1) + 0.5 * math.log(2 * math.pi / math.e) + stirling_tail(1 / z)
    )
    divisor = jnp.where(x > 0, 1, jnp.abs(sine(_fraction(x))))
    found = stirling - _log(jnp.where(small, _rising(factors)[0], 1) / divisor)
    return jnp.where(x > 0, found, -found)


def _digamma(x: Array) -> Array:
    small, z, factors = _shifted(x)
    r = 1 / z
    tail = r * r * polynomial([b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)], r * r)
    value, slope, _ = _rising(factors)
    t = _fraction(x)
    reflection = jnp.where(x > 0, 0, np.pi * sine(0.5 - jnp.abs(t)) / sine(t))
    return _log(z) - r / 2 - tail - jnp.where(small, slope * (1 / value), 0) - reflection


def _polygamma(order: Any, x: Array) -> Any:
    """XLA's own polygamma takes seconds to compile, and every gamma-like Hessian needs it."""
    if isinstance(order, jax.core.Tracer) or not np.all(np.asarray(order) == 1):
        return NotImplemented
    small, z, factors = _shifted(x := jnp.asarray(x))
    r = 1 / z
    value, slope, curve = _rising(factors)
    below = (slope * (1 / value)) ** 2 - curve * (1 / value)
    found = r + r * r * (0.5 + r * polynomial(_BERNOULLI, r * r)) + jnp.where(small, below, 0)
    return jnp.where(x > 0, found, 1 / sine(_fraction(x)) ** 2 - found)


def _zero_wins(result: Array, *factors: Any) -> Any:
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return NotImplemented
    zero = factors[0] == 0 if len(factors) == 1 else (factors[0] == 0) | (factors[1] == 0)
    return lax.select(jnp.broadcast_to(zero, result.shape), jnp.zeros_like(result), result)


def zero_beats_infinity(a: Any, b: Any) -> Any:
    result = lax.mul(a, b)
    if not jnp.issubdtype(result.dtype, jnp.floating):
        return NotImplemented
    return jnp.where(jnp.isnan(result) & (a == a) & (b == b), 0, result)


@informed
def _constant_slice(
    a: Any, *, start_indices: Any, limit_indices: Any, strides: Any, **_: Any
) -> Any:
    if isinstance(a, jax.core.Tracer) or strides is not None:
        return NotImplemented
    return np.asarray(a)[tuple(map(slice, start_indices, limit_indices, strict=True))]


def _selection(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    """The derivative of `X @ beta` is `X` times some columns of an identity: `X`, with padding."""
    summed, stacked = dimension_numbers[0], dimension_numbers[1][0]
    for side, (units, other) in enumerate([(a, b), (b, a)]):
        if stacked or isinstance(units, jax.core.Tracer) or np.ndim(units) != 2:
            continue
        if tuple(summed[side]) == (1,) and units.dtype == other.dtype:
            (size, count), first = units.shape, int(np.argmax(np.asarray(units)[:, 0]))
            if first + count <= size and np.array_equal(units, np.eye(size, count, -first)):
                rows = jnp.moveaxis(other, summed[1 - side][0], 0)
                rows = jnp.pad(rows, [(first, size - first - count)] + [(0, 0)] * (rows.ndim - 1))
                return jnp.moveaxis(rows, 0, -side)
    return NotImplemented


def _over_rows(a: Any, b: Any, *, dimension_numbers: Any, **_: Any) -> Any:
    """A product along the rows of a few columns, as one loop with a sum for each column."""
    (left, right), (stacked, _) = dimension_numbers
    alike = a.dtype == b.dtype and a.dtype in (np.float32, np.float64)
    if SHARING.get() is None or stacked or tuple(right) != (0,) or not alike:
        return NotImplemented
    if np.ndim(b) != 2 or len(b) < 32 or not 1 < b.shape[1] <= _MOST_COLUMNS:
        return NotImplemented
    a = jnp.moveaxis(a, left[0], -1)
    return jnp.stack(sums([a * b[:, j] for j in range(b.shape[1])], (a.ndim - 1,)), -1)


@informed
def _product(a: Any, b: Any, **params: Any) -> Any:
    found = _selection(a, b, **params)
    return _over_rows(a, b, **params) if found is NotImplemented else found


def _of_array(function: Any) -> Any:
    return lambda x: function(jnp.asarray(x))


QUICK_TO_COMPILE: Rules = {"polygamma": _polygamma}

FAST: Rules = {
    **QUICK_TO_COMPILE,
    "log": _of_array(_log),
    "log1p": _of_array(_log1p),
    "dot_general": _product,
    "pow": _pow,
    "lgamma": _of_array(_lgamma),
    "digamma": _of_array(_digamma),
    "slice": _constant_slice,
}

ZERO_LOG_ZERO: Rules = {**QUICK_TO_COMPILE, "mul": zero_beats_infinity}

_SAFE: Rules = {
    **QUICK_TO_COMPILE,
    "mul": lambda a, b: _zero_wins(lax.mul(a, b), a, b),
    "div": lambda a, b: _zero_wins(lax.div(a, b), a),
}


def repaired(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which returns a value and then its derivatives, with 0 * inf = 0.

    In the derivatives 0 * NaN is 0 too. Not so in the value, where NaN marks parameters
    that the model does not allow.
    """

    def run(*args: Any) -> Any:
        program = Program(function, *args)
        ids = [i for group in program.arguments for i in group]
        known = dict(zip(ids, jax.tree.leaves(args), strict=True))
        steps = program.slice(program.outputs[:1], known)
        looped = program.downstream(i for s in steps if s.name == "scan" for i in s.outputs)
        plain = [i for step in steps for i in step.outputs if i not in looped]
        known.update(zip(plain, program.run(plain, known, ZERO_LOG_ZERO), strict=True))
        return program.finish(known, _SAFE)

    return run
