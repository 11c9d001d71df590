"""A model bound to the shape of its data: the scalar function that every method works on."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_batching import sequential_vmap
from jax.experimental import checkify

from estimax.errors import DataError
from estimax.execute.chunks import floats, padded
from estimax.execute.compile import Purpose, compiled
from estimax.execute.devices import is_traced
from estimax.model.columns import describe
from estimax.model.layout import Layout, blaming_shapes, present
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.space import Space
from estimax.model.tracing import explained
from estimax.program.flat import Program, rewrite
from estimax.program.special import DIFFERENCED, STAND_INS

type Inputs = dict[str, Any]
"""Everything that is not compiled in: float columns by name, and the entries below."""
GIVEN, WEIGHTS, KEY = "<given>", "<weights>", "<key>"

_CORNERS = {"abs", "sign", "max", "min"}
_KINKS = _CORNERS | set("clamp lt le gt ge floor ceil round sort sqrt pow".split())
_KINKS |= {"reduce_max", "reduce_min", "cummax", "cummin", "argmax", "argmin"}
_PLACING = {"scatter", "scatter-add", "scatter-mul", "dynamic_update_slice", "scan", "cumsum"}
_INDEXING = {"gather", "dynamic_slice", "scatter", "scatter-add"}


class Form(NamedTuple):
    """All that compiled code depends on, besides the model."""

    target: Literal["likelihood", "joint", "posterior"]  # the last one has the Jacobian
    layout: Layout
    shapes: tuple[tuple[int, ...], ...]
    fixed: bytes
    weights: Literal["frequency", "sampling"] | None
    repair: bool = False  # whether 0 * NaN is 0 in derivatives, which costs some speed


def loaded(arrays: Inputs, single: bool = False, size: int | None = None) -> Inputs:
    """Inputs in memory as floats, padded to `size` rows. Fixed values keep all their digits."""
    return {
        name: floats(padded(values, size) if size else values, single and name != GIVEN)
        for name, values in arrays.items()
    }


def _may_count(program: Program, rows: int) -> bool:
    """Whether anything in it could tell a row by its position, as a range or a slice can."""

    def has_rows(ids: Iterable[int]) -> bool:
        return any(rows in program.shapes.get(i, ()) for i in ids)

    steps = (step for step in program.steps if step.name != "broadcast_in_dim")
    return has_rows(program.constants) or any(
        has_rows(step.inputs) != has_rows(step.outputs)
        or (step.name in _PLACING and has_rows(step.outputs))
        for step in steps
    )


def objective_for(model: Model, form: Form) -> Objective:
    return model.cached(form, lambda: Objective(model, form))


class Objective:
    def __init__(self, model: Model, form: Form):
        self.model, self.form = model, form
        kinds = vars(model.params) if form.target == "likelihood" else model.prior.kinds
        self.space = Space(kinds, model.entries, np.frombuffer(form.fixed, bool))
        self.shapes = {name: s for (name, _), s in zip(form.layout, form.shapes, strict=True)}
        self._stands_in = False

        p = Namespace({name: jax.ShapeDtypeStruct(kinds[name].shape, float) for name in kinds})
        data = {name: jax.ShapeDtypeStruct(shape, float) for name, shape in self.shapes.items()}
        with explained("The log-density"), blaming_shapes(self.shapes):
            program = Program(self._raw_terms, p, data, whole=STAND_INS)
        primitives = program.primitives()
        self.singular = not primitives.isdisjoint({"pow", "sqrt", "rsqrt"})  # slopes may be 0 * inf
        self._waits = "while" in primitives
        self.looped = "scan" in primitives
        used = {i for step in program.steps for i in step.inputs}.union(program.outputs)
        self.unused = {
            n for n, i in zip(sorted(data), program.arguments[1], strict=True) if i not in used
        }
        self._indexes = not primitives.isdisjoint(_INDEXING)
        self.term_shape = program.shapes[program.outputs[0]]
        self.size = max(int(np.prod(shape)) for shape in program.shapes.values())
        moving = program.primitives(program.arguments[0])
        self.kinked = not moving.isdisjoint(_KINKS)  # it could have a kink or a cliff
        self.cornered = not moving.isdisjoint(_CORNERS)  # it probably has
        if form.target != "likelihood" and model.priors is not None:
            with explained("A prior"):
                prior = Program(lambda p: jnp.asarray(self.log_prior(p)), p, whole=STAND_INS)
            self.kinked |= not prior.primitives(prior.arguments[0]).isdisjoint(_KINKS)
            primitives |= prior.primitives()
        self.differenced = not primitives.isdisjoint(DIFFERENCED)
        self._stands_in = not primitives.isdisjoint(STAND_INS)

        lengths = Counter(shape[0] for shape in self.shapes.values() if shape)
        if self.term_shape:
            self.n_terms = self.term_shape[0]
            self.n_rows = min((n for n in lengths if n >= self.n_terms), default=self.n_terms)
        else:
            self.n_terms = self.n_rows = max(lengths, key=lambda n: (lengths[n], n), default=1)
        self.rows = tuple(name for name, s in self.shapes.items() if s[:1] == (self.n_rows,))
        if self.n_terms == 0:
            raise DataError("There are too few rows: the log-density has no terms.")
        self._refuse_outer_broadcast(program)
        self.may_count_rows = _may_count(program, self.n_rows)

    def __call__(self, x: Any, inputs: Inputs) -> Array:
        """The target at the unconstrained point `x`."""
        p = self.space.constrain(x, inputs[GIVEN])
        return self.log_likelihood(p, inputs) + self.penalty(x, p)

    def penalty(self, x: Any, p: Namespace) -> Any:
        """The part of the target that does not come from the data."""
        if self.form.target == "likelihood":
            return 0.0
        jacobian = self.space.log_jacobian(x, p) if self.form.target == "posterior" else 0.0
        return self.smooth(self.log_prior)(p) + jacobian

    def log_prior(self, p: Namespace) -> Any:
        return self.model.prior.log_prob(p, [name for name in p if not self.space.varies(name)])

    def log_likelihood(self, p: Namespace, inputs: Inputs) -> Array:
        return jnp.sum(self.weighted_terms(p, inputs))

    def weighted_terms(self, p: Namespace, inputs: Inputs) -> Array:
        terms = self.terms(p, inputs)
        if self.form.weights is None:
            return terms
        weights = self.weights(inputs)
        return jnp.where(weights > 0, weights * terms, 0)

    def weights(self, inputs: Inputs) -> Array:
        """What each term counts for."""
        if self.form.weights is None:
            return jnp.ones(self.n_terms)
        weights = inputs[WEIGHTS]
        if self.form.weights == "sampling":  # their scale means nothing
            return weights * ((weights > 0).sum() / weights.sum())
        return weights

    def terms(self, p: Namespace, inputs: Inputs) -> Array:
        """One unweighted term for each observation, or the model's one total."""
        terms = self.smooth(self._raw_terms)(p, self.data(inputs))
        return jnp.sum(terms, axis=range(1, terms.ndim)) if terms.ndim > 1 else terms

    def smooth(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A part of the model, with stand-ins for the special functions that need them."""
        return rewrite(function, STAND_INS, differentiable=True) if self._stands_in else function

    def data(self, inputs: Inputs) -> Inputs:
        return {name: inputs[name] for name in (*self.shapes, KEY) if name in inputs}

    def precision(self, inputs: Inputs) -> Any:
        """The data's type sets that of the climb."""
        return inputs[next(iter(self.shapes))].dtype

    def view(self, inputs: Inputs) -> Any:
        return present(self.form.layout, inputs)

    def start(self, inputs: Inputs) -> Array:
        return self.space.unconstrain(inputs[GIVEN], self.view(inputs))

    def landmarks(self, inputs: Inputs) -> Array:
        """Values from across the first few columns, where a location parameter might belong."""
        flat = [jnp.ravel(inputs[name]) for name in list(self.shapes)[:4]]
        return jnp.concatenate([values[:: -(-len(values) // 32)] for values in flat])

    def n_obs(self, inputs: Inputs) -> Array:
        if self.form.weights is None:
            return jnp.asarray(self.n_terms, float)
        weights = inputs[WEIGHTS]
        return jnp.sum(weights if self.form.weights == "frequency" else weights > 0, dtype=float)

    def faults(self, inputs: Inputs) -> dict[str, Array]:
        """Which values of each column cannot be used."""
        found = {}
        for name, kind in self.form.layout:
            values = inputs[name]
            # An array that is not one of the rows may hold infinite bin edges or limits.
            found[name] = ~jnp.isfinite(values) if name in self.rows else jnp.isnan(values)
            if kind is not float:
                # JAX counts a negative index from the end, but in data it marks a missing code.
                found[name] |= (values.astype(kind) != values) | ((values < 0) & self._indexes)
        if self.form.weights:
            found[WEIGHTS] = ~jnp.isfinite(inputs[WEIGHTS]) | (inputs[WEIGHTS] < 0)
        return found

    def index_error(self, x: Array, inputs: Inputs) -> checkify.Error:
        checked = checkify.checkify(self._raw_terms, checkify.index_checks)
        return checked(self.space.constrain(x, inputs[GIVEN]), self.data(inputs))[0]

    def usable(self, x: Array, inputs: Inputs) -> Array:
        flags = [jnp.any(fault) for fault in self.faults(inputs).values()]
        if self._indexes:

            def out_of_range(x: Array, inputs: Inputs) -> list[Array]:
                leaves = map(jnp.asarray, jax.tree.leaves(self.index_error(x, inputs)))
                return [jnp.any(leaf) for leaf in leaves if leaf.dtype == bool]

            # A `while_loop` that `checkify` has been through fails under `vmap`.
            check = sequential_vmap(out_of_range) if self._waits else out_of_range
            flags += check(*jax.lax.stop_gradient((x, inputs)))
        return ~jnp.any(jnp.stack(flags))

    def map(self, function: Callable[[Any], Any], points: Any) -> Any:
        """`vmap` of something that evaluates the model, in pieces that bound its memory."""
        return jax.lax.map(function, points, batch_size=int(np.clip(2**17 // self.size, 1, 100)))

    def variant(self, **changes: Any) -> Objective:
        return objective_for(self.model, self.form._replace(**changes))

    def with_rows(self, count: int, **changes: Any) -> Objective:
        """The same objective for data with another number of rows."""
        shapes = ((count, *s[1:]) if name in self.rows else s for name, s in self.shapes.items())
        return self.variant(shapes=tuple(shapes), **changes)

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        return self.model.cached((self.form, key), build)

    def kernel(self, function: Callable[..., Any], purpose: Purpose = "latency") -> Any:
        """`function(self, ...)`, compiled once; or traced once, inside a caller's `jit`."""
        if is_traced():  # where compiler options are not allowed
            return self.cached((function, "traced"), lambda: jax.jit(partial(function, self)))
        return self.cached((function, purpose), lambda: self.compile(function, purpose))

    @property
    def is_light(self) -> bool:
        """Whether a pass over the data is too short to be worth optimising."""
        return (self.size + 100) * self.space.size < 10_000

    def compile(self, function: Callable[..., Any], purpose: Purpose) -> Any:
        return compiled(partial(function, self), purpose)

    def example(self) -> Mapping[str, jax.ShapeDtypeStruct]:
        shapes = {**self.shapes, GIVEN: (self.model.entries.size,)}
        if self.form.weights:
            shapes[WEIGHTS] = (self.n_terms,)
        return {name: jax.ShapeDtypeStruct(shape, float) for name, shape in shapes.items()}

    def _raw_terms(self, p: Namespace, data: Inputs) -> Array:
        return self.model.terms(p, self.view(data), data.get(KEY))

    def _refuse_outer_broadcast(self, program: Program) -> None:
        """Catch a column of shape (n, 1) that meets one of shape (n,) and makes n * n terms."""
        n, ids = self.n_rows, dict(zip(sorted(self.shapes), program.arguments[1], strict=True))
        declared = (*self.shapes.values(), *(shape for _, shape in self.model.entries.shapes))
        square = any(s[:2] == (n, n) for s in self.shapes.values())
        wide = any(n in shape for shape in declared[len(self.shapes) :])
        guilty = n > 1 and self.term_shape[:2] == (n, n) and not (square or wide)
        upright = [name for name, shape in self.shapes.items() if shape == (n, 1) and n > 1]
        for name in upright if not self.term_shape else ():
            own = program.downstream([ids[name]])
            for step in program.steps:
                found = {(program.shapes[i], i in own) for i in step.inputs}
                guilty |= {((n, 1), True), ((1, n), False)} <= found
        if guilty:
            cause = (
                f"{describe(upright[0])} has shape ({n}, 1) and" if upright else "A column vector"
            )
            raise DataError(
                f"The log-density makes {n * n} terms for {n} observations: {cause} broadcasts "
                f"against shape ({n},). Flatten it with .ravel()."
            )
