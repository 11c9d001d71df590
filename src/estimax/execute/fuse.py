"""Compiles a whole small program as one native function.

XLA's CPU runtime compiles and dispatches each fused operation separately, which dominates both
the compile time and the run time of a loop over small arrays. It has a one-function path, which
it takes by itself only for tiny loops and which covers only plain operations. A call is sent
down that path by two attributes; a version of XLA that does not know them ignores them.
"""

import math
from collections.abc import Callable
from contextvars import copy_context
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from estimax.program.sharing import SHARING
from estimax.program.steps import nested

_PLAIN = set(
    """abs acos acosh add add_any and argmax argmin asin asinh atan atan2 atanh bessel_i0e
    bessel_i1e bitcast_convert_type broadcast_in_dim cbrt ceil clamp closed_call clz concatenate
    cond convert_element_type copy cos cosh cumlogsumexp cummax cummin cumprod cumsum
    custom_jvp_call custom_vjp_call digamma div dynamic_slice dynamic_update_slice eq erf erf_inv
    erfc exp exp2 expm1 floor gather ge gt igamma igammac integer_pow iota is_finite jit le le_to
    lgamma log log1p logistic lt lt_to max min mul ne neg nextafter not optimization_barrier or pad
    platform_index polygamma population_count pow random_bits random_fold_in random_seed
    random_split random_unwrap random_wrap reduce_and reduce_max reduce_min reduce_or reduce_prod
    reduce reduce_sum regularized_incomplete_beta rem reshape rev round rsqrt scan select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh slice split sqrt square
    squeeze stack stop_gradient sub tan tanh threefry2x32 tile transpose unstack while xor
    cospi log2 one_minus_square polynomial sinpi zeta""".split()
)
_MOST_PRODUCTS = 20_000  # a larger matrix product is faster in XLA's library
_MOST_STACKED = 16**3  # and so is a larger one in a stack of them


def fused(function: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    """`function(*args)`, as one native function if it can be; and a witness.

    XLA aborts if such a call has an argument that it has optimised out of use. The witness uses
    them all, so the enclosing `jit` must return it, and `function` must close over no tracer.
    """

    leaves, tree = jax.tree.flatten(args)

    def witnessed(*full: jax.Array) -> tuple[Any, Any]:
        rest, context = iter(full), copy_context()
        every = [next(rest) if a.size else jax.numpy.zeros(a.shape, a.dtype) for a in leaves]
        context.run(SHARING.set, _is_plain)
        return context.run(function, *jax.tree.unflatten(tree, every)), sum(
            map(_first_number, full)
        )

    jitted, full = jax.jit(witnessed), [leaf for leaf in leaves if leaf.size]
    eqns = jitted.trace(*full).jaxpr.jaxpr.eqns
    if full and all(map(_is_plain, eqns)):
        result, witness = jitted(*full)
        # Marking a result marks the call that made it.
        return result, set_xla_metadata(witness, xla_cpu_small_call="true", inlineable="false")
    # Off that path a loop that sums share is not vectorised, so trace again without any.
    shared = any(eqn.primitive.name == "reduce" for outer in eqns for eqn in nested(outer))
    return (function(*args) if shared else jitted(*full)[0]), None


def _first_number(array: jax.Array) -> jax.Array:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return (jax.random.key_data(array) if is_key else array).ravel()[0].astype(float)


def _is_plain(eqn: Any) -> bool:
    return all(map(_is_plain_step, nested(eqn)))


def _is_plain_step(eqn: Any) -> bool:
    name, shapes = eqn.primitive.name, [getattr(v.aval, "shape", ()) for v in eqn.invars]
    if name in ("scatter", "scatter-add"):  # to one place, it becomes a plain update
        return len(shapes[1]) == 1
    if name == "dot_general":
        (summed, _), (stacked, _) = eqn.params["dimension_numbers"]
        inner, count = (math.prod(shapes[0][i] for i in axes) for axes in (summed, stacked))
        products = inner * math.prod(eqn.outvars[0].aval.shape)
        return products <= max(_MOST_PRODUCTS, _MOST_STACKED * count, *map(math.prod, shapes))
    return name in _PLAIN
