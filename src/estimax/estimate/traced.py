"""A fit inside a caller's `jit`, `vmap` or `grad`, differentiable in everything it depends on."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import is_plain, lenient, plain
from estimax.estimate import kernels
from estimax.model.objective import Inputs, Objective
from estimax.parallel import guard
from estimax.results.fit import Optimum
from estimax.solve.lbfgs import curvature_product
from estimax.solve.linalg import invert
from estimax.solve.status import Reason
from estimax.solve.surface import when
from estimax.structure.program import Program, has_custom_derivative


def fit_dense(objective: Objective, inputs: Inputs) -> Optimum:
    return _fit(objective, inputs, dense=True)


def fit_sparse(objective: Objective, inputs: Inputs) -> Optimum:
    """By L-BFGS, without a covariance."""
    return _fit(objective, inputs, dense=False)


def _fit(objective: Objective, inputs: Inputs, dense: bool) -> Optimum:
    def solve(inputs: Inputs) -> Optimum:
        if not objective.space.size:
            return kernels.fit_nothing(objective, inputs)
        found = (kernels.fit_newton if dense else kernels.fit_lbfgs)(objective, inputs)
        if not kernels.can_diagnose(objective):
            return found

        def finish() -> Optimum:
            with plain():
                finished = kernels.fit_carefully(objective, inputs, found.x)
            return finished if dense else finished._replace(cov=found.cov)

        # There is no host to go back to, so the guard hands its doubts to the careful solver too.
        is_sure = is_plain() or guard.holds(
            objective, partial(objective, inputs=inputs), kernels.claim(found)
        )
        return when((found.reason == Reason.UNDECIDED) | ~jnp.asarray(is_sure), finish, found)

    def describe(x: Array, inputs: Inputs) -> Optimum:
        return kernels.describe_sound(objective, inputs, x, dense)

    if not objective.space.size:
        return solve(inputs)
    # The model may close over traced values, which a custom derivative must take as arguments.
    x = jax.ShapeDtypeStruct((objective.space.size,), float)
    solver, solver_values = _open(solve, inputs)
    target, target_values = _open(objective, x, inputs)
    describer, describer_values = _open(describe, x, inputs)

    @jax.custom_jvp
    def fit(inputs: Inputs, values: Any) -> Optimum:
        return solver(values[0], inputs)

    @fit.defjvp
    @lenient
    def implicit(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Optimum, Optimum]:
        """The gradient stays zero as the inputs move: the implicit function theorem."""
        found = fit(*primals)
        gradient = jax.grad(lambda x, inputs, values: target(values[1], x, inputs))
        push = jax.jvp(lambda *given: gradient(found.x, *given), primals, tangents)[1]
        product = curvature_product(lambda x: target(primals[1][1], x, primals[0]), found.x)[1]
        if dense:
            move = invert(jax.vmap(product)(jnp.eye(len(push)))) @ push
        else:
            move = jax.scipy.sparse.linalg.cg(product, push, tol=1e-10)[0]
        change = jax.jvp(
            lambda x, inputs, values: describer(values[2], x, inputs),
            (found.x, *primals),
            (move, *tangents),
        )[1]
        valid = jnp.where(found.reason == Reason.SOUND, 1.0, np.nan)
        return found, Optimum(*(t if t.dtype == jax.float0 else t * valid for t in change))

    return fit(inputs, (solver_values, target_values, describer_values))


def _open[T](function: Callable[..., T], *args: object) -> tuple[Callable[..., T], list[Array]]:
    """`function` with the traced values that it closes over as a first argument, and those."""
    program = Program(function, *args, whole=has_custom_derivative)
    traced = {i: v for i, v in program.constants.items() if isinstance(v, jax.core.Tracer)}

    def opened(values: list[Array], *args: object) -> T:
        return program.run(args, constants=dict(zip(traced, values, strict=True)))

    return opened, list(traced.values())
