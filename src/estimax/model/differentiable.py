"""Derivatives of every order and mode, for a function that JAX can differentiate only once, or
only one way: a `custom_vjp` has no forward mode, and a `while_loop` no reverse mode."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn

from estimax.environment import lenient
from estimax.errors import ModelError
from estimax.model.entries import Entries
from estimax.model.namespace import Namespace
from estimax.model.space import Space
from estimax.solve.derivatives import UNSUPPORTED, differences, expand, expand_forward
from estimax.structure.primitives import ORDINARY
from estimax.structure.program import library_name

type Function = Callable[..., Array]
type ModelFunction = Callable[[Namespace, dict[str, Array]], Array]

_TRANSPARENT = {"jit", "closed_call", "scan", "cond", "remat2", "custom_linear_solve"}


def is_ordinary(eqn: JaxprEqn) -> bool:
    """Whether an operation is known, without trying, to have all its derivatives."""
    name = eqn.primitive.name
    is_known = name == "custom_jvp_call" and library_name(eqn) is not None
    return is_known or name in ORDINARY or (name in _TRANSPARENT and not eqn.effects)


def has_all_derivatives(total: Function, *args: object) -> bool:
    """Whether JAX itself can do what the solvers ask of a scalar function of a first argument."""

    def by(mode: Callable[..., object]) -> Function:
        return _batched(lambda x, *rest: mode(lambda x: total(x, *rest), x))

    return _works(by(expand), *args) and _works(by(expand_forward), *args)


class Completed:
    """A function of the parameters and the data, made `Differentiable`."""

    def __init__(self, function: ModelFunction, space: Space, twice: bool):
        self._function, self._space, self._twice = function, space, twice
        self._by_columns: dict[tuple[str, ...], Differentiable] = {}

    def __call__(self, p: Namespace, data: dict[str, Array]) -> Array:
        return self._flat(tuple(data))(*self._arguments(p, data))

    def lacks_hessian(self, p: Namespace, data: dict[str, Array]) -> bool:
        args = jax.eval_shape(self._arguments, p, data)
        return self._flat(tuple(data)).jacobian(0, args).jacobian(0, args).is_differenced

    def _arguments(self, p: Namespace, data: dict[str, Array]) -> list[Array]:
        """The free parameters go together, so that one Jacobian serves them all."""
        free = jnp.concatenate([jnp.ravel(p[name]) for name in p if self._space.varies(name)])
        held = (p[name] for name in p if not self._space.varies(name))
        return [free, *held, *(data[name] for name in sorted(data))]

    def _flat(self, columns: tuple[str, ...]) -> Differentiable:
        def function(free: Array, *others: Array) -> Array:
            shapes, rest = self._space.entries.shapes, iter(others)
            moving = Entries(tuple(pair for pair in shapes if self._space.varies(pair[0]))).split(
                free
            )
            p = Namespace({n: moving[n] if n in vars(moving) else next(rest) for n, _ in shapes})
            return self._function(p, dict(zip(sorted(columns), rest, strict=True)))

        return self._by_columns.setdefault(
            tuple(sorted(columns)), Differentiable(function, self._twice)
        )


class Differentiable:
    """A function of arrays whose tangent is its whole Jacobian times a direction.

    JAX can run that product forwards or backwards. Each Jacobian is found in whichever mode JAX
    has, or else by differences, and is such a function in its turn.

    Unless `twice`, JAX is not asked for second derivatives. A `custom_vjp` defines only the first:
    differentiating its rule again can succeed, and miss whatever the rule treats as constant.
    """

    def __init__(self, function: Function, twice: bool, order: int = 0):
        self._function, self._twice, self._order = function, twice, order
        self._jacobians: dict[int, Differentiable] = {}
        self.is_differenced = False

        @jax.jit
        def evaluate(*args: Array) -> Array:
            # A callback may refuse `vmap`, and so may a reference.
            return (function if _works(_batched(function), *args) else sequential_vmap(function))(
                *args
            )

        self._call = jax.custom_jvp(evaluate)
        self._call.defjvp(self._tangent, symbolic_zeros=True)

    def __call__(self, *args: Array) -> Array:
        return self._call(*args)

    def jacobian(self, which: int, args: Sequence[object]) -> Differentiable:
        if which not in self._jacobians:
            self._jacobians[which] = self._differentiated(which, args)
        return self._jacobians[which]

    @lenient
    def _tangent(self, args: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        value = self(*args)
        change = jnp.zeros_like(value)
        for which, tangent in enumerate(tangents):
            if not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.float0:
                change += jnp.tensordot(self.jacobian(which, args)(*args), tangent, tangent.ndim)
        return value, change

    def _differentiated(self, which: int, args: Sequence[object]) -> Differentiable:
        function, order = self._function, self._order + 1
        is_total = jax.eval_shape(function, *args).shape == ()
        modes = [jax.grad] * is_total + [jax.jacfwd] * (self._twice or order == 1)
        for mode in () if self.is_differenced else modes:
            if _works(derivative := mode(function, which), *args):
                return Differentiable(derivative, self._twice, order)
        if is_total and order == 1:
            try:
                jax.eval_shape(jax.grad(function, which), *args)
            except UNSUPPORTED as error:
                raise ModelError(
                    "JAX cannot differentiate the model in either mode: "
                    f"{str(error).splitlines()[0]} "
                    "Give that step a derivative, with jax.custom_jvp or jax.custom_vjp."
                ) from error
        found = Differentiable(partial(self._by_differences, which), self._twice, order)
        found.is_differenced = True
        return found

    def _by_differences(self, which: int, *args: Array) -> Array:
        def moved(flat: Array) -> Array:
            return self(*args[:which], flat.reshape(args[which].shape), *args[which + 1 :])

        found = jnp.moveaxis(differences(moved, args[which].ravel(), self._order == 1), 0, -1)
        return found.reshape(found.shape[:-1] + args[which].shape)


def _batched(function: Callable[..., Any]) -> Function:
    return lambda first, *rest: jax.vmap(lambda x: function(x, *rest))(jnp.stack([first, first]))


def _works(function: Function, *args: object) -> bool:
    try:
        jax.eval_shape(function, *args)
    except UNSUPPORTED:
        return False
    return True
