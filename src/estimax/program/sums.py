"""Finds sufficient statistics: it writes each term as `sum(coefficient(p) * feature(row))`.

If that works, the rows need summing only once, however many points are then evaluated.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.program.flat import Program
from estimax.program.rules import zero_beats_infinity
from estimax.program.steps import Step

_MOST_FEATURES = 32
_RESHAPES = {"broadcast_in_dim", "reshape", "squeeze", "reduce_sum", "copy"}
_OF_ONE_SIDE = {"div": jnp.reciprocal, "xlogy()": jnp.log, "xlog1py()": jnp.log1p}


class _Parabola(NamedTuple):
    """The product of two straight lines in `x`, each given by its level and slope."""

    x: Array
    lines: list[tuple[Any, Any]]


class _Product(NamedTuple):
    coefficient: Any
    feature: Any
    mask: Any = True  # where the feature applies; it is zero elsewhere
    parabola: _Parabola | None = None  # a further factor


class _Branch(NamedTuple):
    """The name of a feature that a `where` has confined to some rows."""

    choice: int
    side: int
    name: Hashable


type _Sum = dict[Hashable, _Product]  # by a name for the feature; `None` is the constant one


class Separated(NamedTuple):
    """For each centre, the last features are a weight times the powers 0, 1 and 2 about it."""

    coefficients: Array
    features: list[Array]  # each with a value for every row
    centres: list[Array]

    def total(self, sums: Array) -> Array:
        """From the features' sums. One that is not finite counts only if it has a coefficient."""
        unused = (self.coefficients == 0) & ~jnp.isfinite(sums)
        return jnp.sum(self.coefficients * jnp.where(unused, 0, sums))


class InseparableError(Exception):
    """The parameters and the rows meet in something other than sums and products."""


def separate(
    terms: Callable[[Any, Any], Array],
    p: Any,
    data: Any,
    weights: Array,
    centres: Sequence[Array] | None = None,
) -> Separated:
    """`terms(p, data)`, taken apart. A feature that gets squared is first centred, so that its
    sums do not cancel: at the given `centres`, or else at its mean over the rows that
    it matters for."""
    program = Program(terms, p, data, differentiable=True, whole=_OF_ONE_SIDE)
    return _Separation(program, weights, centres).run(p, data)


class _Separation:
    def __init__(self, program: Program, weights: Array, centres: Sequence[Array] | None) -> None:
        self.program, self.weights, self.given = program, weights, centres
        self.varying = program.downstream(program.arguments[0])
        self.values = dict(program.constants)
        self.sums: dict[int, _Sum] = {}

    def run(self, p: Any, data: Any) -> Separated:
        program = self.program
        ids = [i for group in program.arguments for i in group]
        self.values.update(zip(ids, jax.tree.leaves((p, data)), strict=True))
        for step in program.steps:
            shapes = [program.shapes.get(i, ()) for i in (*step.inputs, *step.outputs)]
            in_rows = any(shape[:1] == self.weights.shape for shape in shapes)
            if in_rows and step.outputs[0] in self.varying:
                self.sums[step.outputs[0]] = found = self._combine(step)
                if not self._is_column(step.outputs[0]) or len(found) > _MOST_FEATURES:
                    raise InseparableError
            else:
                results = program.apply(step, [self.values[i] for i in step.inputs], {})
                self.values.update(zip(step.outputs, results, strict=True))
                if step.name == "broadcast_in_dim" and self._is_one_number(step.inputs[0]):
                    self.sums[step.outputs[0]] = self._sum(step.inputs[0])
        return self._multiplied_out(list(self._sum(program.outputs[0]).values()))

    def _multiplied_out(self, products: list[_Product]) -> Separated:
        pairs = [(each.coefficient, each.feature) for each in products if not each.parabola]
        centres: list[Array] = []
        for coefficient, feature, _, parabola in products:
            if parabola is None:
                continue
            if self.given is None:
                share = jnp.where(self.weights > 0, self.weights * jnp.abs(feature), 0)
                mean = jnp.sum(jnp.where(share > 0, share * parabola.x, 0)) / jnp.sum(share)
                centres.append(jnp.nan_to_num(mean))
            else:
                centres.append(self.given[len(centres)])
            (a, b), (c, d) = ((level + s * centres[-1], s) for level, s in parabola.lines)
            x = jnp.where(feature == 0, 0, parabola.x - centres[-1])
            for power, factor in enumerate((a * c, a * d + b * c, b * d)):
                pairs.append((coefficient * factor, feature * x**power))
        rows = [jnp.broadcast_to(jnp.asarray(f, float), self.weights.shape) for _, f in pairs]
        return Separated(jnp.array([c for c, _ in pairs], float), rows, centres)

    def _is_one_number(self, i: int) -> bool:
        return i in self.values and math.prod(self.program.shapes[i]) == 1

    def _is_column(self, i: int) -> bool:
        shape = self.program.shapes[i]
        return shape[:1] == self.weights.shape and math.prod(shape[1:]) == 1

    def _sum(self, i: int) -> _Sum:
        if i in self.sums:
            return self.sums[i]
        if self._is_one_number(i):
            return {None: _Product(jnp.reshape(self.values[i], ()), 1.0)}
        if i in self.varying or not self._is_column(i):
            raise InseparableError
        return {i: _Product(1.0, jnp.ravel(self.values[i]))}

    def _combine(self, step: Step) -> _Sum:
        parts, name = list(map(self._sum, step.inputs)), step.name
        if name in _RESHAPES or (
            name == "convert_element_type" and step.eqn.params["new_dtype"] == np.float64
        ):
            return parts[0]
        if name in ("add", "sub", "neg"):
            *first, last = parts
            return _added(*first, last if name == "add" else _scaled(last, lambda c: -c))
        if name == "mul":
            return self._product(step, *parts)
        if name == "square" or (name == "integer_pow" and step.eqn.params["y"] == 2):
            return self._product(step, parts[0], parts[0])
        if name == "log":
            return _logarithm(parts[0], step.outputs[0])
        if name in _OF_ONE_SIDE:
            return self._product(step, parts[0], self._of_one_side(step))
        if name == "select_n" and len(parts) == 3:
            return self._choice(step, *parts)
        raise InseparableError

    def _of_one_side(self, step: Step) -> _Sum:
        """The factor that a division or an `xlogy` makes of its last input."""
        function, i = _OF_ONE_SIDE[step.name], step.inputs[-1]
        if set(own := self._sum(i)) == {None}:
            return _scaled(own, function)
        if i not in self.varying:
            return {(step.name, i): _Product(1.0, function(jnp.ravel(self.values[i])))}
        if function is not jnp.log:
            raise InseparableError
        return _logarithm(own, step.outputs[0])

    def _product(self, step: Step, a: _Sum, b: _Sum) -> _Sum:
        if set(a) == {None}:
            return _scaled(b, lambda c: c * a[None].coefficient)
        if set(b) == {None}:
            return _scaled(a, lambda c: c * b[None].coefficient)
        if self.varying.issuperset(step.inputs):
            return {step.outputs[0]: _Product(1.0, 1.0, parabola=_parabola(a, b))}
        times = jnp.multiply if step.name == "div" else zero_beats_infinity
        found: _Sum = {}
        for (i, u), (j, v) in itertools.product(a.items(), b.items()):
            feature = times(*jnp.broadcast_arrays(1.0 * u.feature, 1.0 * v.feature))
            name = j if i is None else i if j is None else (i, j)
            rest = u.mask & v.mask, u.parabola or v.parabola
            found = _added(found, {name: _Product(u.coefficient * v.coefficient, feature, *rest)})
        return found

    def _choice(self, step: Step, condition: _Sum, no: _Sum, yes: _Sum) -> _Sum:
        if set(condition) == {None}:
            which = condition[None].coefficient
            return _added(
                _scaled(no, lambda c: jnp.where(which, 0, c)),
                _scaled(yes, lambda c: jnp.where(which, c, 0)),
            )
        if step.inputs[0] in self.varying:
            raise InseparableError
        found: _Sum = {}
        for side, i in enumerate(step.inputs[1:]):
            # A constant goes into the feature, since it is often an infinity that no row meets.
            branch = (
                self._sum(i) if i in self.varying else {i: _Product(1.0, jnp.ravel(self.values[i]))}
            )
            chosen = jnp.ravel(self.values[step.inputs[0]]) == bool(side)
            for name, each in branch.items():
                feature = jnp.where(chosen, each.feature, 0)
                masked = each._replace(feature=feature, mask=chosen & each.mask)
                found[_Branch(step.outputs[0], side, name)] = masked
        return found


def _parabola(*factors: _Sum) -> _Parabola:
    """Only straight lines in one feature are multiplied out. Others could lose their digits."""
    names = {name for factor in factors for name in factor} - {None}
    if len(names) > 1 or any(each.parabola for factor in factors for each in factor.values()):
        raise InseparableError
    (name,) = names
    lines = [(f[None].coefficient if None in f else 0.0, f[name].coefficient) for f in factors]
    return _Parabola(factors[0][name].feature, lines)


def _logarithm(terms: _Sum, label: int) -> _Sum:
    """Of one product, or of one in each branch of a choice."""
    if set(terms) == {None}:
        return _scaled(terms, jnp.log)
    branches = {name[:2] for name in terms if isinstance(name, _Branch)}
    apart = len(terms) == 1 or (len(branches) == len(terms) and len(dict(branches)) == 1)
    if not apart or any(each.parabola for each in terms.values()):
        raise InseparableError
    found: _Sum = {}
    for name, (coefficient, feature, mask, _) in terms.items():
        parts: list[tuple[Any, Any]] = [
            (jnp.log(jnp.abs(coefficient)), 1.0),
            (1.0, jnp.log(jnp.abs(feature))),
            # The factors must have the same sign.
            (1.0 * (coefficient > 0), jnp.where(feature < 0, np.nan, 0)),
            (1.0 * (coefficient < 0), jnp.where(feature > 0, np.nan, 0)),
        ]
        for place, (factor, values) in enumerate(parts):
            found["log", label, name, place] = _Product(factor, jnp.where(mask, values, 0))
    return found


def _scaled(terms: _Sum, change: Callable[[Any], Any]) -> _Sum:
    return {name: each._replace(coefficient=change(each[0])) for name, each in terms.items()}


def _added(*sums: _Sum) -> _Sum:
    total: _Sum = {}
    for terms in sums:
        for name, each in terms.items():
            if name in total:
                each = each._replace(coefficient=total[name].coefficient + each.coefficient)
            total[name] = each
    return total
