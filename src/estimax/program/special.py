"""Stand-ins for special functions whose derivatives JAX lacks, or takes long over."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.scipy import special

from estimax.program.flat import Rules
from estimax.program.rules import SHIFT, stirling_tail

# Fourth-order central differences, over a small part of the scale on which a shape acts.
_OFFSETS = np.array([-2.0, -1.0, 1.0, 2.0])
_WEIGHTS = np.array([1.0, -8.0, 8.0, -1.0]) / 12
_STEP = 2e-3


def _differenced(cdf: Callable[..., Array], density: Callable[..., Array]) -> Callable[..., Array]:
    """`cdf(*shapes, x)`, differentiable to any order: exactly in x, by differences in shapes."""
    function = jax.custom_jvp(lambda *args: cdf(*args))

    def partial(args: tuple[Array, ...], which: int) -> Array:
        if which == len(args) - 1:
            return density(*args)
        shape = args[which]
        step = lax.stop_gradient(_STEP * jnp.minimum(shape, jnp.sqrt(shape)))
        moved = shape[..., None] + step[..., None] * _OFFSETS
        stencil = [moved if i == which else arg[..., None] for i, arg in enumerate(args)]
        return function(*jnp.broadcast_arrays(*stencil)) @ _WEIGHTS / step

    def jvp(args: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
        live = [(i, t) for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        return function(*args), sum(partial(args, i) * tangent for i, tangent in live)

    function.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: function(*jnp.broadcast_arrays(*args))


def _gamma_density(a: Array, x: Array) -> Array:
    return jnp.exp(special.xlogy(a - 1, x) - x - special.gammaln(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return jnp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - _betaln(a, b))


def _betaln(a: Array, b: Array) -> Array:
    """Recent versions of JAX spend 600 operations on the last digit, and 2,000 on a Hessian."""
    small, large = jnp.where(a < b, a, b), jnp.where(a < b, b, a)
    far = jnp.minimum(large, small + large) >= SHIFT  # where two gammaln would cancel
    s, z = jnp.where(far, small, 0), jnp.where(far, large, SHIFT)
    stirling = s - (z - 0.5) * jnp.log1p(s / z) - s * jnp.log(z + s)
    stirling += stirling_tail(1 / z) - stirling_tail(1 / (z + s))
    plain = special.gammaln(large) - special.gammaln(small + large)
    return special.gammaln(small) + jnp.where(far, stirling, plain)


def _lesser(x: Array) -> Array:
    """exp(-|x|). With no `abs` or `maximum`, plain derivatives are right at a tie too."""
    return jnp.exp(jnp.where(x > 0, -x, x))


@jax.custom_jvp
def _logaddexp(a: Array, b: Array) -> Array:
    """It and its derivatives share one exponential. Those of JAX take more, and a logarithm."""
    found = jnp.where(a - b > 0, a, b) + jnp.log1p(_lesser(a - b))
    return jnp.where(jnp.isnan(a - b), a + b, found)


def _logaddexp_jvp(args: tuple[Array, Array], tangents: Any) -> tuple[Array, Any]:
    gap = args[0] - args[1]
    live = [
        pair for pair in zip(tangents, (1, -1), strict=True) if type(pair[0]) is not SymbolicZero
    ]
    return _logaddexp(*args), sum(change * _sigmoid(gap, sign) for change, sign in live)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _sigmoid(x: Array, sign: int) -> Array:
    """Of `sign * x`."""
    small = _lesser(x)
    return jnp.where((x > 0) == (sign > 0), 1, small) * (1 / (1 + small))


@_sigmoid.defjvp
def _sigmoid_jvp(sign: int, args: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    small = _lesser(args[0])
    return _sigmoid(args[0], sign), tangents[0] * (sign * small * (1 / (1 + small)) ** 2)


_logaddexp.defjvp(_logaddexp_jvp, symbolic_zeros=True)


def _real_logaddexp(a: Array, b: Array) -> Any:
    return NotImplemented if jnp.iscomplexobj(a) else _logaddexp(*jnp.broadcast_arrays(a, b))


def _xlogy(x: Array, y: Array) -> Any:
    """JAX's has no derivative if `x` is an integer, as it is in its own Gumbel density."""
    return (
        special.xlogy(1.0 * x, y)
        if jnp.issubdtype(jnp.result_type(x), jnp.integer)
        else NotImplemented
    )


DIFFERENCED: Rules = {
    "igamma": _differenced(lax.igamma, _gamma_density),
    "igammac": _differenced(lax.igammac, lambda a, x: -_gamma_density(a, x)),
    "regularized_incomplete_beta": _differenced(lax.betainc, _beta_density),
}
STAND_INS: Rules = {
    **DIFFERENCED,
    "_betaln()": _betaln,
    "xlogy()": _xlogy,
    "logaddexp()": _real_logaddexp,  # which is behind softplus and log_sigmoid
}
