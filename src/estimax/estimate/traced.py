"""A fit inside a caller's `jit`, `vmap` or `grad`, differentiable in everything it depends on."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.estimate import kernels
from estimax.model.objective import Inputs, Objective
from estimax.program.flat import Program
from estimax.results.fit import Report
from estimax.solve.lbfgs import curvature_product
from estimax.solve.status import Reason
from estimax.solve.terrain import when
from estimax.solve.whiten import invert


def fit_dense(objective: Objective, inputs: Inputs) -> Report:
    return _fit(objective, inputs, dense=True)


def fit_sparse(objective: Objective, inputs: Inputs) -> Report:
    """By L-BFGS, without a covariance."""
    return _fit(objective, inputs, dense=False)


def _fit(objective: Objective, inputs: Inputs, dense: bool) -> Report:
    def solve(inputs: Inputs) -> Report:
        if not objective.space.size:
            return kernels.fit_nothing(objective, inputs)
        found = (kernels.fit_newton if dense else kernels.fit_lbfgs)(objective, inputs)
        if not kernels.can_diagnose(objective):
            return found

        def finish() -> Report:
            finished = kernels.fit_carefully(objective, inputs, found.x)
            return finished if dense else finished._replace(cov=found.cov)

        return when(found.reason == Reason.UNDECIDED, finish, found)

    def describe(x: Array, inputs: Inputs) -> Report:
        return kernels.report_sound(objective, inputs, x, dense)

    if not objective.space.size:
        return solve(inputs)
    # The model may close over traced values, which a custom derivative must take as arguments.
    x = jax.ShapeDtypeStruct((objective.space.size,), float)
    solver, solver_values = _open(solve, inputs)
    target, target_values = _open(objective, x, inputs)
    describer, describer_values = _open(describe, x, inputs)

    @jax.custom_jvp
    def fit(inputs: Inputs, values: Any) -> Report:
        return solver(values[0], inputs)

    @fit.defjvp
    def implicit(primals: tuple[Any, Any], tangents: tuple[Any, Any]) -> tuple[Report, Report]:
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
        return found, Report(*(t if t.dtype == jax.float0 else t * valid for t in change))

    return fit(inputs, (solver_values, target_values, describer_values))


def _open(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], list[Any]]:
    """`function` with the traced values that it closes over as a first argument, and those."""
    program = Program(function, *args, differentiable=True)
    traced = {i: v for i, v in program.constants.items() if isinstance(v, jax.core.Tracer)}
    ids = [*traced, *(i for group in program.arguments for i in group)]

    def opened(values: list[Any], *args: Any) -> Any:
        return program.finish(dict(zip(ids, [*values, *jax.tree.leaves(args)], strict=True)), {})

    return opened, list(traced.values())
