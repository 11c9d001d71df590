"""Derivatives that JAX lacks: those of the incomplete gamma and beta functions in their shapes."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.scipy import special

from estimax.model.gamma import log_beta
from estimax.structure.program import Program, Step, body_of, has_custom_derivative, library_name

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

    def jvp(args: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
        live = [(i, t) for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        return function(*args), jnp.asarray(sum(partial(args, i) * tangent for i, tangent in live))

    function.defjvp(jvp, symbolic_zeros=True)
    return lambda *args: function(*jnp.broadcast_arrays(*args))


def _gamma_density(a: Array, x: Array) -> Array:
    return jnp.exp(special.xlogy(a - 1, x) - x - special.gammaln(a))


def _beta_density(a: Array, b: Array, x: Array) -> Array:
    return jnp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - log_beta(a, b))


_DIFFERENCED = {
    "igamma": _differenced(lax.igamma, _gamma_density),
    "igammac": _differenced(lax.igammac, lambda a, x: -_gamma_density(a, x)),
    "regularized_incomplete_beta": _differenced(lax.betainc, _beta_density),
}


def is_differenced(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _DIFFERENCED


def lacks_derivative(eqn: JaxprEqn) -> bool:
    return is_differenced(eqn) or _is_integer_xlogy(eqn)


def with_derivatives[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """`function`, with the same values, and the derivatives that JAX lacks supplied."""

    def supply(step: Step, operands: list[Array]) -> list[Array] | None:
        return [_DIFFERENCED[step.name](*operands)] if is_differenced(step.eqn) else None

    def run(*args: P.args, **_: P.kwargs) -> T:
        program = Program(function, *args, whole=_keeps_its_derivative)
        return program.run(args, program.throughout(supply))

    return run


def _is_integer_xlogy(eqn: JaxprEqn) -> bool:
    """Its own derivative fails on an integer, as in JAX's Gumbel density. Its body's works."""
    is_xlogy = library_name(eqn) in ("xlogy", "xlog1py")
    return is_xlogy and jnp.issubdtype(body_of(eqn).in_avals[0].dtype, jnp.integer)


def _keeps_its_derivative(eqn: JaxprEqn) -> bool:
    return has_custom_derivative(eqn) and not _is_integer_xlogy(eqn)
