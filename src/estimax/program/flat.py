"""A JAX function as one flat list of steps, which can be inspected, rewritten and run in part."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, jaxpr_as_fun, jaxprs_in_params

from estimax.program import sharing, thresholds
from estimax.program.steps import CUSTOM_CALLS, Step, name_of, names_in

type Rules = Mapping[str, Callable[..., Any]]
"""Replacements by name: of a primitive, or of a library's function, as in "xlogy()". A rule may
decline by returning `NotImplemented`."""

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr"}
_ROUNDED = {"log", "log1p", "pow", "lgamma", "digamma"}  # their rules may change the last digit


def informed(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a rule that also takes the operation's parameters, and its result's type as `out`."""
    vars(rule)["informed"] = True
    return rule


class Program:
    """`function`, traced at `args`, with nested calls inlined and repeated steps merged.

    Unless `differentiable`, functions with custom derivatives are inlined too, which is right
    only for a program whose derivatives have all been taken. If `single`, it is traced in double
    precision, as its author wrote it, but runs in single precision. Calls named in `whole` stay
    single steps. The arguments at the places `varying` are the parameters; the others are data.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *args: Any,
        differentiable: bool = False,
        single: bool = False,
        whole: Container[str] = (),
        varying: Container[int] = (0,),
    ):
        if single:
            args = jax.tree.map(_widened, args)
        # A fresh lambda keeps JAX's trace cache from holding on to `function`.
        closed, shape = jax.make_jaxpr(lambda *a: function(*a), return_shape=True)(*args)
        self._differentiable, self._single, self._whole = differentiable, single, whole
        self._seen: dict[Any, Any] = {}
        self._tree: Any = jax.tree.structure(shape)
        self._count = 0
        self.constants: dict[int, Any] = {}
        self.shapes: dict[int, tuple[int, ...]] = {}
        self.steps: list[Step] = []
        self.arguments = [self._fresh(len(jax.tree.leaves(arg))) for arg in args]
        self._sources = [i for at, ids in enumerate(self.arguments) if at in varying for i in ids]
        self.outputs = self._inline(closed, [i for ids in self.arguments for i in ids])
        self.steps = self.slice(self.outputs, ())
        del self._seen

    def __call__(self, *args: Any, rules: Rules) -> Any:
        ids = [i for group in self.arguments for i in group]
        return self.finish(dict(zip(ids, jax.tree.leaves(args), strict=True)), rules)

    def finish(self, known: Mapping[int, Any], rules: Rules) -> Any:
        """The function's result, from whichever of its intermediate values are `known`."""
        return self._tree.unflatten(self.run(self.outputs, known, rules))

    def run(self, wanted: Sequence[int], known: Mapping[int, Any], rules: Rules) -> list[Any]:
        values = {**self.constants, **known}
        if self._single:
            values = {i: _narrowed(value) for i, value in values.items()}
        steps = self.slice(wanted, known)
        shared = not self._differentiable and sharing.is_allowed(steps, rules)
        for group in sharing.grouped(steps) if shared else ([step] for step in steps):
            operands = [values[i] for step in group for i in step.inputs]
            if len(group) == 1:
                results = self.apply(group[0], operands, rules)
            else:
                results = sharing.sums(operands, group[0].eqn.params["axes"])
            values.update(zip([i for step in group for i in step.outputs], results, strict=True))
        return [values[i] for i in wanted]

    def slice(self, wanted: Iterable[int], known: Iterable[int]) -> list[Step]:
        """The steps that lead from the `known` values to the `wanted` ones."""
        known = set(known)
        needed, steps = set(wanted) - known, []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                steps.append(step)
                needed.update(i for i in step.inputs if i not in known)
        return steps[::-1]

    def downstream(self, sources: Iterable[int]) -> set[int]:
        """Every value that depends on one of `sources`."""
        reached = set(sources)
        for step in self.steps:
            if reached.intersection(step.inputs):
                reached.update(step.outputs)
        return reached

    def primitives(self, of: Iterable[int] | None = None) -> set[str]:
        """The names of the operations in use, or of those that depend on the values `of`."""
        reached = None if of is None else self.downstream(of)
        steps = (s for s in self.steps if reached is None or reached.intersection(s.inputs))
        return {name for step in steps for name in names_in(step.eqn, self._whole)}

    @cached_property
    def _varying(self) -> set[int]:
        return self.downstream(self._sources)

    @cached_property
    def _delicate(self) -> set[int]:
        return thresholds.delicate(self.steps, self._varying, self.constants)

    def _fresh(self, count: int) -> tuple[int, ...]:
        self._count += count
        return tuple(range(self._count - count, self._count))

    def _constant(self, value: Any, key: Any) -> int:
        if key not in self._seen:
            (self._seen[key],) = self._fresh(1)
            self.constants[self._seen[key]] = value
        return self._seen[key]

    def _inline(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        ids = dict(zip(jaxpr.invars, inputs, strict=True))
        for var, value in zip(jaxpr.constvars, closed.consts, strict=True):
            ids[var] = self._constant(value, id(value))

        def read(atom: Any) -> int:
            if isinstance(atom, Literal):
                i = self._constant(atom.val, (atom.aval, np.asarray(atom.val).tobytes()))
                self.shapes[i] = np.shape(atom.val)
                return i
            return ids[atom]

        calls = _CALLS if self._differentiable else _CALLS | CUSTOM_CALLS
        for eqn in jaxpr.eqns:
            operands = tuple(map(read, eqn.invars))
            if eqn.primitive.name in calls and name_of(eqn) not in self._whole:
                results = self._inline(eqn.params[calls[eqn.primitive.name]], operands)
            else:
                key = (eqn.primitive, operands, tuple(eqn.params.items()))
                if key not in self._seen:
                    self._seen[key] = self._fresh(len(eqn.outvars))
                    self.steps.append(Step(eqn, operands, self._seen[key]))
                results = self._seen[key]
            ids.update(zip(eqn.outvars, results, strict=True))
        outputs = [read(atom) for atom in jaxpr.outvars]
        self.shapes.update((i, getattr(var.aval, "shape", ())) for var, i in ids.items())
        return outputs

    def apply(self, step: Step, operands: list[Any], rules: Rules) -> Sequence[Any]:
        eqn, primitive, params = step.eqn, step.eqn.primitive, step.eqn.params
        rule = rules.get(step.name)
        if rule and not (step.name in _ROUNDED and step.outputs[0] in self._delicate):
            more = {**params, "out": eqn.outvars[0].aval} if hasattr(rule, "informed") else {}
            result = rule(*operands, **more)
            if result is not NotImplemented:
                return [result]
        if self._single and any(True for _ in jaxprs_in_params(params)):  # loops stay as they are
            typed = zip(operands, eqn.invars, strict=True)
            operands = [jax.numpy.asarray(value, var.aval.dtype) for value, var in typed]
        elif self._single:
            params = {name: _narrowed_type(value) for name, value in params.items()}
        if primitive.name == "scan" and rules:
            body = params["jaxpr"]
            inner = Program(
                jaxpr_as_fun(body),
                *body.in_avals,
                differentiable=self._differentiable,
                whole=rules,
                varying={place for place, i in enumerate(step.inputs) if i in self._varying},
            )
            params = {
                **params,
                "jaxpr": jax.make_jaxpr(partial(inner, rules=rules))(*body.in_avals),
            }
        result = primitive.bind(*operands, **primitive.get_bind_params(params))
        results = result if primitive.multiple_results else [result]
        return list(map(_narrowed, results)) if self._single else results


def _widened(array: Any) -> Any:
    return jax.ShapeDtypeStruct(array.shape, float if array.dtype == np.float32 else array.dtype)


def _narrowed(value: Any) -> Any:
    if jax.typeof(value).dtype != np.float64:
        return value
    if isinstance(value, jax.Array):
        return value.astype(np.float32)
    with np.errstate(over="ignore", under="ignore"):
        return np.asarray(value, np.float32)


def _narrowed_type(param: Any) -> Any:
    return np.dtype(np.float32) if isinstance(param, np.dtype) and param == np.float64 else param


def is_single(tree: Any) -> bool:
    return all(leaf.dtype == np.float32 for leaf in jax.tree.leaves(tree))


def rewrite(
    function: Callable[..., Any],
    rules: Rules,
    differentiable: bool = False,
    varying: Container[int] = (0,),
) -> Callable[..., Any]:
    """`function` with the primitives named in `rules` replaced.

    Unless `differentiable`, it runs in the precision of its first argument.
    """

    def rewritten(*args: Any) -> Any:
        single = not differentiable and is_single(args[0])
        program = Program(
            function,
            *args,
            differentiable=differentiable,
            single=single,
            whole=rules,
            varying=varying,
        )
        return program(*args, rules=rules)

    return rewritten
