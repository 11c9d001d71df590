"""A JAX function as one flat list of steps, which can be inspected and run with changes."""

import copy
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import numpyro
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxpr_as_fun, jaxprs_in_params

from estimax.environment import lenient

type Shape = tuple[int, ...]
type Rule = Callable[[Step, list[Array]], Sequence[Array] | None]
"""Gives a step's results from its operands, or None to leave the step as it is."""

CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
HIGH_LEVEL = "call_hi_primitive"  # such as searchsorted: it has its own rules, and expands later
_BODIES = {"jit": "jaxpr"} | dict.fromkeys(("closed_call", *CUSTOM_CALLS), "call_jaxpr")
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (*jax.__path__, *numpyro.__path__, os.path.dirname(os.path.dirname(__file__)))
)


class Step(NamedTuple):
    """One operation, from numbered values to numbered values."""

    eqn: JaxprEqn
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def written(self) -> tuple[int, ...]:
        """The outputs, and any input that is a mutable reference."""
        pairs = zip(self.inputs, self.eqn.invars, strict=True) if self.eqn.effects else ()
        return *self.outputs, *(i for i, var in pairs if isinstance(var.aval, jax.ref.AbstractRef))

    def bind(self, operands: Sequence[Array], **changes: object) -> list[Array]:
        primitive = self.eqn.primitive
        with self.eqn.ctx.manager:
            found = primitive.bind(
                *operands, **primitive.get_bind_params(self.eqn.params | changes)
            )
        return found if primitive.multiple_results else [found]


def body_of(call: JaxprEqn) -> Jaxpr:
    if call.primitive.name == HIGH_LEVEL:
        (operation,) = call.params.values()
        return jax.make_jaxpr(lambda *args: operation.expand(*args))(*operation.in_avals)
    return call.params[_BODIES[call.primitive.name]]


def type_of(variable: Var | Literal) -> np.dtype:
    return getattr(variable.aval, "dtype", np.dtype(object))


def library_name(eqn: JaxprEqn) -> str | None:
    """The name of the function that `eqn` calls, if JAX, NumPyro or estimax defines it.

    It tells where the call came from, but not what it computes: `vmap` keeps the name.
    """
    if eqn.primitive.name not in _BODIES:
        return None
    source = body_of(eqn).debug_info
    return source.func_name if (source.func_filename or "").startswith(_LIBRARIES) else None


def has_custom_derivative(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in (*CUSTOM_CALLS, HIGH_LEVEL)


def nested(
    eqn: JaxprEqn, whole: Callable[[JaxprEqn], bool] = lambda _: False
) -> Iterator[JaxprEqn]:
    """The operation and all that lie within it, but for the insides of those kept `whole`."""
    yield eqn
    if whole(eqn):
        return
    for jaxpr in (
        [body_of(eqn)] if eqn.primitive.name == HIGH_LEVEL else jaxprs_in_params(eqn.params)
    ):
        for inner in jaxpr.eqns:
            yield from nested(inner, whole)


class Program:
    """`function`, traced at `args`, with its calls inlined unless they are to stay `whole`.

    Inlining a call drops its custom derivative, so a program that will be differentiated must
    keep those whole. Steps with side effects are all kept, in their order.
    """

    @lenient
    def __init__(
        self,
        function: Callable[..., object],
        *args: object,
        whole: Callable[[JaxprEqn], bool] = lambda _: False,
    ):
        # A fresh lambda keeps JAX's trace cache from holding on to `function`.
        jaxpr, result = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
        self._whole, self._result = whole, jax.tree.structure(result)
        self.constants: dict[int, Array] = {}
        self.shapes: list[Shape] = []
        self.steps: list[Step] = []
        self.inputs = self._fresh(jaxpr.invars)
        ids = iter(self.inputs)
        self.arguments = [tuple(next(ids) for _ in jax.tree.leaves(arg)) for arg in args]
        self.outputs = self._inline(jaxpr, self.inputs)
        self.steps = self.upstream(self.outputs)

    def run(
        self, args: object, rule: Rule | None = None, constants: dict[int, Array] | None = None
    ) -> Any:
        """The function's result for `args`, with the steps that `rule` takes replaced."""
        values = self.values(args, rule, constants)
        return jax.tree.unflatten(self._result, [values[i] for i in self.outputs])

    def values(
        self, args: object, rule: Rule | None = None, constants: dict[int, Array] | None = None
    ) -> dict[int, Array]:
        """Every value of that run."""
        values = self.constants | (constants or {})
        values.update(zip(self.inputs, jax.tree.leaves(args), strict=True))
        for step in self.steps:
            operands = [values[i] for i in step.inputs]
            found = rule(step, operands) if rule else None
            values.update(
                zip(step.outputs, step.bind(operands) if found is None else found, strict=True)
            )
        return values

    def partial(self) -> tuple[Program, list[Array]]:
        """Runs the steps that do not depend on the inputs. Gives a program of the other steps, and
        the values that it takes as further inputs, which include any that the caller is tracing."""
        moving, before, after = self.downstream(self.inputs), copy.copy(self), copy.copy(self)
        before.steps = [step for step in self.steps if moving.isdisjoint(step.inputs)]
        after.steps = [step for step in self.steps if not moving.isdisjoint(step.inputs)]
        known = before.values([0.0] * len(self.inputs))
        needed = {i for step in after.steps for i in step.inputs}.union(self.outputs) - moving
        taken = [i for i in sorted(needed) if isinstance(known[i], Array) or self.shapes[i]]
        after.constants = {i: known[i] for i in needed.difference(taken)}
        after.inputs = (*self.inputs, *taken)
        return after, [jax.numpy.asarray(known[i]) for i in taken]

    def throughout(self, rule: Rule) -> Rule:
        """`rule`, applied to the bodies of scans too."""

        def deep(step: Step, operands: list[Array]) -> Sequence[Array] | None:
            if step.name != "scan" or step.eqn.effects:
                return rule(step, operands)
            (body,) = self.within(step)
            changed = jax.make_jaxpr(lambda *args: body.run(args, deep))
            return step.bind(operands, jaxpr=changed(*step.eqn.params["jaxpr"].in_avals))

        return deep

    def within(self, step: Step) -> list[Program]:
        """The body of a loop, the branches of a condition, and the like."""
        return [
            Program(jaxpr_as_fun(jaxpr), *jaxpr.in_avals, whole=self._whole)
            for jaxpr in jaxprs_in_params(step.eqn.params)
        ]

    def upstream(self, wanted: Iterable[int]) -> list[Step]:
        """The steps that lead to the `wanted` values."""
        needed, steps = set(wanted), []
        for step in reversed(self.steps):
            if step.eqn.effects or not needed.isdisjoint(step.outputs):
                steps.append(step)
                needed.update(step.inputs)
        return steps[::-1]

    def downstream(self, sources: Iterable[int], barrier: str = "") -> set[int]:
        """Every value that depends on one of `sources`, other than through a `barrier` step."""
        reached = set(sources)
        for step in self.steps:
            if step.name != barrier and not reached.isdisjoint(step.inputs):
                reached.update(step.written)
        return reached

    def operations(self, on: set[int] | None = None) -> list[JaxprEqn]:
        """All of them, nested ones too; or those that act `on` any of these values."""
        steps = (step for step in self.steps if on is None or not on.isdisjoint(step.inputs))
        return [eqn for step in steps for eqn in nested(step.eqn, self._whole)]

    def _fresh(self, variables: Sequence[Var | Literal]) -> tuple[int, ...]:
        first = len(self.shapes)
        self.shapes += [getattr(each.aval, "shape", ()) for each in variables]
        return tuple(range(first, len(self.shapes)))

    def _inline(self, jaxpr: Jaxpr, inputs: Sequence[int]) -> list[int]:
        def constant(variable: Var | Literal, value: Array) -> int:
            (i,) = self._fresh([variable])
            self.constants[i] = value
            return i

        def read(atom: Var | Literal) -> int:
            return constant(atom, atom.val) if isinstance(atom, Literal) else ids[atom]

        ids = dict(zip(jaxpr.invars, inputs, strict=True))
        ids |= {v: constant(v, c) for v, c in zip(jaxpr.constvars, jaxpr.consts, strict=True)}
        for eqn in jaxpr.eqns:
            operands = tuple(map(read, eqn.invars))
            if eqn.primitive.name in (*_BODIES, HIGH_LEVEL) and not self._whole(eqn):
                results: Sequence[int] = self._inline(body_of(eqn), operands)
            else:
                results = self._fresh(eqn.outvars)
                self.steps.append(Step(eqn, operands, tuple(results)))
            ids.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))
