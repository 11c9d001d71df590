"""A model bound to the shape of its data: the scalar function that every method works on."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import checkify
from jax.extend.core import JaxprEqn

from estimax.data.arrays import floats, padded
from estimax.data.layout import Form, Layout, blaming_shapes, presented
from estimax.data.text import Codebook
from estimax.environment import lenient
from estimax.errors import DataError, ModelError, explained
from estimax.model import special
from estimax.model.differentiable import Completed, ModelFunction, has_all_derivatives, is_ordinary
from estimax.model.inspection import (
    acting_on_parameters,
    is_opaque,
    is_smooth,
    refuse_outer_broadcast,
)
from estimax.model.integral import TRAIL, Peak, Plan
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.repair import repaired
from estimax.model.space import Point, Space
from estimax.model.stamps import stamp
from estimax.structure import codes, primitives
from estimax.structure.indices import index_checks
from estimax.structure.program import Program, library_name, nested
from estimax.structure.terms import sample_outline

type Inputs = dict[str, Any]
"""Everything that is not compiled in: float columns by name, and the entries below."""
GIVEN = "<given>"  # a value for every entry of the parameters: fixed, or else the start
WEIGHTS, KEY = "<weights>", "<key>"

type Target = Literal["likelihood", "joint", "posterior"]  # the last one has the Jacobian
type Weighting = Literal["frequency", "sampling"] | None


class Signature(NamedTuple):
    """All that compiled code depends on, besides the model."""

    target: Target
    layout: Layout
    shapes: tuple[tuple[int, ...], ...]
    fixed: bytes
    weights: Weighting
    repair: bool = False  # whether 0 * inf is 0, and in derivatives 0 * NaN too; it costs speed
    codebook: Codebook = ()
    plan: Plan | None = None

    @property
    def form(self) -> Form:
        return Form(self.layout, self.codebook, self.shapes)


def loaded(arrays: Inputs, size: int | None = None) -> Inputs:
    """Inputs in memory as floats, padded to `size` rows."""
    return {
        name: floats(padded(values, size) if size else values) for name, values in arrays.items()
    }


def objective_for(model: Model, signature: Signature) -> Objective:
    """The one that is already compiled, if the model still computes what it did then."""
    known = model.objectives.get(signature)
    if known is None or known.stamp != stamp(model, signature.form):
        known = model.objectives[signature] = Objective(model, signature)
    return known


class Objective:
    """Attributes:
    size: That of the largest array in one evaluation, as a measure of its work.
    rows: The names of the columns that have one value for each row.
    kinked: Whether the target could have a kink or a cliff; `cornered`, whether it probably has.
    steep: Whether its slopes could be 0 * inf where its value is finite.
    is_approximate: Whether it holds an integral whose error is to be estimated.
    is_unusual: Whether it has steps that JAX may not differentiate in every way.
    values_per_row: How many numbers each term scores. `has_dispersion` if their spread is fitted.
    limits: The columns of rows that may hold infinities.
    notes: What a result should say about how its derivatives were taken.
    """

    @lenient
    def __init__(self, model: Model, signature: Signature):
        self.model, self.signature, self.stamp = model, signature, stamp(model, signature.form)
        self._memo: dict[Hashable, Any] = {}
        kinds = vars(model.params) if signature.target == "likelihood" else model.prior.kinds
        self.space = Space(kinds, model.entries, np.frombuffer(signature.fixed, bool))
        self.shapes = {
            name: s for (name, _), s in zip(signature.layout, signature.shapes, strict=True)
        }
        with explained("The log-density"), blaming_shapes(self.shapes):
            program = self.trace(self.shapes, is_opaque)
        self._count_rows(program)
        refuse_outer_broadcast(program, self.shapes, self.n_rows)

        columns = dict(zip(sorted(self.shapes), program.arguments[1], strict=True))
        used = {i for step in program.steps for i in step.inputs}.union(program.outputs)
        self.unused = {name for name, i in columns.items() if i not in used}
        self.limits = codes.limits(program, columns, program.arguments[0])
        entries = zip(model.entries.abstract(), program.arguments[0], strict=True)
        free = [i for name, i in entries if self.space.varies(name)]
        values, self.has_dispersion = sample_outline(program, free, program.arguments[1])
        self.values_per_row = max(values / self.n_terms, 1)
        self._codes = [columns[name] for name, kind in signature.layout if kind is int]
        self._indexes = index_checks(program, self._codes) is not None

        programs = [program]
        if signature.target != "likelihood" and model.priors is not None:
            with explained("A prior"):
                programs.append(
                    Program(self._raw_prior, self.model.entries.abstract(), {}, whole=is_opaque)
                )
        moving = [eqn for each in programs for eqn in acting_on_parameters(each, kinds)]
        names = {eqn.primitive.name for outer in moving for eqn in nested(outer, is_smooth)}
        self.kinked, self.cornered = (
            bool(names & primitives.KINKS),
            bool(names & primitives.CORNERS),
        )
        # An integral inside another model has no plan here, but shows by the search for its peak.
        is_nested = any(library_name(eqn) == "peak" for eqn in program.operations())
        self.is_approximate = signature.plan.is_audited if signature.plan else is_nested
        self.steep, self.looped = bool(names & primitives.STEEP), "scan" in names
        self._prepare_derivatives(
            [eqn for outer in moving for eqn in nested(outer, is_opaque)], programs
        )

    def __call__(self, x: Point, inputs: Inputs) -> Array:
        """The target at the unconstrained point `x`."""
        p = self.at(x, inputs)
        return self.log_likelihood(p, inputs) + self.penalty(x, p)

    def at(self, x: Point, inputs: Inputs) -> Namespace:
        """The parameters at an unconstrained point."""
        return self.space.constrain(x, inputs[GIVEN])

    def declared(self, x: Array, inputs: Inputs) -> Array:
        """The same, as one vector."""
        return self.space.declared(x, inputs[GIVEN])

    def given(self, inputs: Inputs) -> Namespace:
        """The parameters at their given values."""
        return self.space.entries.split(inputs[GIVEN])

    def penalty(self, x: Point, p: Namespace) -> Array | float:
        """The part of the target that does not come from the data."""
        if self.signature.target == "likelihood":
            return 0.0
        jacobian = self.space.log_jacobian(x, p) if self.signature.target == "posterior" else 0.0
        return self._prior(p, {}) + jacobian

    def log_likelihood(self, p: Namespace, inputs: Inputs) -> Array:
        return self._total(p, self.data(inputs, WEIGHTS))

    def terms(self, p: Namespace, inputs: Inputs) -> Array:
        """One unweighted term for each observation, or the model's one total."""
        return self._terms(p, self.data(inputs))

    def weighted_terms(self, p: Namespace, inputs: Inputs) -> Array:
        return self._weighted(self.terms(p, inputs), inputs)

    def weights(self, inputs: Inputs) -> Array:
        """What each term counts for."""
        if self.signature.weights is None:
            return jnp.ones(self.n_terms)
        weights = inputs[WEIGHTS]
        if self.signature.weights == "sampling":  # their scale means nothing
            return weights * ((weights > 0).sum() / weights.sum())
        return weights

    def with_derivatives[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """Some function of the model, with the derivatives that JAX lacks for it supplied."""
        return special.with_derivatives(function) if self._lacks_derivatives else function

    def repaired[**P, T](self, function: Callable[P, T]) -> Callable[P, T]:
        """A function that gives a value and its derivatives, mended if the signature says so."""
        return repaired(function) if self.signature.repair else function

    def data(self, inputs: Inputs, *more: str) -> Inputs:
        return {name: inputs[name] for name in (*self.shapes, KEY, *more) if name in inputs}

    @contextmanager
    def viewing(self, inputs: Inputs) -> Iterator[Any]:
        """The data as the model sees them. Call the model's functions inside this."""
        layout, codebook = self.signature.layout, self.signature.codebook
        with self.model.running(), presented(layout, codebook, inputs) as view:
            yield view

    def evaluate(self, p: Namespace, inputs: Inputs) -> Any:
        """What the user's function returns: with `observed=`, a distribution."""
        with self.viewing(inputs) as view:
            return self.model.log_density(p, view)

    def start(self, inputs: Inputs, given: Array | None = None) -> Array:
        with self.viewing(inputs) as view:
            return self.space.unconstrain(inputs[GIVEN] if given is None else given, view)

    def landmarks(self, inputs: Inputs) -> Array:
        """Values from across the first few columns, where a location parameter might belong."""
        flat = [jnp.ravel(inputs[name]) for name in list(self.shapes)[:4]]
        return jnp.concatenate([values[:: -(-len(values) // 32)] for values in flat])

    def n_obs(self, inputs: Inputs) -> Array:
        return jnp.sum(self.counts(inputs))

    def counts(self, inputs: Inputs) -> Array:
        """How many observations each term stands for."""
        counts = inputs[WEIGHTS] if self.signature.weights else jnp.ones(self.n_terms)
        counts = 1.0 * (counts > 0) if self.signature.weights == "sampling" else counts
        mask = self._counted(self.given(inputs), inputs) if self._is_masked else None
        return counts if mask is None else counts * mask

    def _counted(self, p: Namespace, inputs: Inputs) -> Array | None:
        with self.viewing(inputs) as view:
            return self.model.counted(p, view)

    @cached_property
    def _is_masked(self) -> bool:
        return (
            jax.eval_shape(self._counted, self.model.entries.abstract(), dict(self.example()))
            is not None
        )

    def faults(self, inputs: Inputs) -> dict[str, Array]:
        """Which values of each column cannot be used."""
        found = {}
        for name, kind in self.signature.layout:
            values = inputs[name]
            # An array that is not one of the rows may hold infinite bin edges or limits.
            is_plain = name in self.rows and name not in self.limits
            found[name] = ~jnp.isfinite(values) if is_plain else jnp.isnan(values)
            if kind is not float:
                # JAX counts a negative index from the end, but in data it marks a missing code.
                found[name] |= (values.astype(kind) != values) | ((values < 0) & self._indexes)
        if self.signature.weights:
            found[WEIGHTS] = ~jnp.isfinite(inputs[WEIGHTS]) | (inputs[WEIGHTS] < 0)
        return found

    def index_errors(self, x: Array, inputs: Inputs) -> list[checkify.Error]:
        check = index_checks(self.trace(self.shapes), self._codes) if self._indexes else None
        data = {name: inputs[name] for name in self.shapes}
        return check(*jax.lax.stop_gradient((self.at(x, inputs), data))) if check else []

    def usable(self, x: Array, inputs: Inputs) -> Array:
        """Whether the data are free of faults, and every index is in range."""
        errors = map(jnp.asarray, jax.tree.leaves(self.index_errors(x, inputs)))
        flags = [*self.faults(inputs).values(), *(leaf for leaf in errors if leaf.dtype == bool)]
        return ~jnp.any(jnp.stack([jnp.any(each) for each in flags]))

    def map[T](self, function: Callable[[Array], T], points: Array) -> T:
        """`vmap` of something that evaluates the model, in pieces that bound its memory."""
        return jax.lax.map(function, points, batch_size=int(np.clip(2**17 // self.size, 1, 100)))

    def from_near[T](self, function: Callable[[], T], near: Peak) -> tuple[T, Peak]:
        """What `function` gives if the search for the peak starts at `near`; and that peak."""
        with TRAIL.set((self.signature.plan, peaks := [near])):
            return function(), peaks[-1]

    def in_turn[T](self, function: Callable[[Array], T], points: Array) -> tuple[T, Peak]:
        """`function` of points that lie close together, each from near the one before."""

        def step(near: Peak, point: Array) -> tuple[Peak, T]:
            return self.from_near(lambda: function(point), near)[::-1]

        plan = self.signature.plan
        return jax.lax.scan(step, plan.no_peak if plan else None, points)[::-1]

    def variant(self, **changes: Any) -> Objective:
        return objective_for(self.model, self.signature._replace(**changes))

    def with_rows(self, count: int, **changes: Any) -> Objective:
        """The same objective for data with another number of rows."""
        shapes = ((count, *s[1:]) if name in self.rows else s for name, s in self.shapes.items())
        return self.variant(shapes=tuple(shapes), plan=None, **changes)

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = build()
        return self._memo[key]

    @property
    def is_light(self) -> bool:
        """Whether a pass over the data is too short to be worth optimising."""
        return (self.size + 100) * self.space.size < 10_000

    def example(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        shapes = {**self.shapes, GIVEN: (self.model.entries.size,)}
        if self.signature.weights:
            shapes[WEIGHTS] = (self.n_terms,)
        return {name: jax.ShapeDtypeStruct(shape, float) for name, shape in shapes.items()}

    def trace(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        whole: Callable[[JaxprEqn], bool] = lambda _: False,
    ) -> Program:
        """The program from the parameters, and columns of these shapes, to the terms."""
        data = {name: jax.ShapeDtypeStruct(shape, float) for name, shape in shapes.items()}
        return Program(self.outline, self.model.entries.abstract(), data, whole=whole)

    def outline(self, p: Namespace, data: Inputs) -> Array:
        with self.viewing(data) as view:
            return self.model.outline(p, view, data.get(KEY))

    def _raw_terms(self, p: Namespace, data: Inputs) -> Array:
        with self.viewing(data) as view:
            return self.model.terms(p, view, data.get(KEY), self.signature.plan)

    def _raw_prior(self, p: Namespace, _: Inputs) -> Array:
        constant = [name for name in p if not self.space.varies(name)]
        with self.model.running():
            return jnp.asarray(self.model.prior.log_prob(p, constant), float)

    def _weighted(self, terms: Array, inputs: Inputs) -> Array:
        if self.signature.weights is None:
            return terms
        weights = self.weights(inputs)
        return jnp.where(weights > 0, weights * terms, 0)

    def _count_rows(self, program: Program) -> None:
        self.term_shape = program.shapes[program.outputs[0]]
        plan = self.signature.plan
        self.size: int = max(*map(math.prod, program.shapes), plan.work if plan else 0)
        lengths = Counter(shape[0] for shape in self.shapes.values() if shape)
        if self.term_shape:
            self.n_terms = self.term_shape[0]
            self.n_rows = min((n for n in lengths if n >= self.n_terms), default=self.n_terms)
        else:
            self.n_terms = self.n_rows = max(lengths, key=lambda n: (lengths[n], n), default=1)
        self.rows = tuple(name for name, s in self.shapes.items() if s[:1] == (self.n_rows,))
        if self.n_terms == 0:
            raise DataError("There are too few rows: the log-density has no terms.")

    def _prepare_derivatives(self, moving: list[JaxprEqn], programs: list[Program]) -> None:
        """Make the terms, their total and the prior functions that have every derivative."""
        every = [eqn for each in programs for eqn in each.operations()]
        self._lacks_derivatives = any(map(special.lacks_derivative, every))
        self.notes: tuple[str, ...] = (plan.note,) if (plan := self.signature.plan) else ()
        if any(map(special.is_differenced, every)):
            self.notes += (
                "Shape derivatives of incomplete gamma or beta functions are finite differences.",
            )

        def terms(p: Namespace, data: Inputs) -> Array:
            found = self.with_derivatives(self._raw_terms)(p, self.data(data))
            return jnp.sum(found, axis=range(1, found.ndim)) if found.ndim > 1 else found

        def total(p: Namespace, data: Inputs) -> Array:
            return jnp.sum(self._weighted(terms(p, data), data))

        self._terms: ModelFunction = terms
        self._total: ModelFunction = total
        self._prior: ModelFunction = self.with_derivatives(self._raw_prior)
        self.is_unusual = not all(map(is_ordinary, moving)) or any(eqn.effects for eqn in every)
        if self.model.integral:  # its own rules are meant for forward mode over reverse mode
            self.is_unusual, self.looped, self._lacks_derivatives = True, False, False
        if self.model.integral or not (self.is_unusual and self.space.size):
            return
        twice = not any(eqn.primitive.name == "custom_vjp_call" for eqn in moving)
        example, x = dict(self.example()), jax.ShapeDtypeStruct((self.space.size,), float)
        if twice and has_all_derivatives(self, x, example):
            return
        self._terms, self._total, self._prior = parts = [
            Completed(part, self.space, twice) for part in (terms, total, self._prior)
        ]
        with suppress(ModelError):  # it has no derivative at all, which matters only if one is used
            asked = [(parts[1], self.data(example, WEIGHTS)), (parts[2], {})]
            if any(
                part.lacks_hessian(self.model.entries.abstract(), data)
                for part, data in asked[: len(programs)]
            ):
                self.notes += ("Second derivatives are finite differences of the gradient.",)
