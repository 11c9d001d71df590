"""The model: a log-density, its parameters and their priors."""

import inspect
import math
from annotationlib import Format
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from estimax.data import columns, pairing
from estimax.data.layout import Form, Layout, discover, presented, with_labels
from estimax.environment import callers_settings, lenient, suspended
from estimax.errors import DataError, ModelError, unknown
from estimax.model.distributions import log_prob, unmasked
from estimax.model.entries import Entries
from estimax.model.integral import Integral, Plan
from estimax.model.labels import require_every_level, suited
from estimax.model.namespace import Namespace, Values
from estimax.model.parameters import Parameter
from estimax.model.priors import Prior, Priors
from estimax.model.snapshot import Snapshot, snapshot
from estimax.model.validity import checking
from estimax.types import Data, Sliceable

type Simulator = Callable[[Array, Namespace, Data], Data]

# JAX keeps the traces of a user's own `jit`, `scan` and `cond`, even if what they read has changed.
# This context sets them apart. JAX also keeps its own for each value, so it is set only if needed.
_STATE = jax.make_user_context(None)
_DERIVED = ("entries", "prior", "objectives", "marginals", "_memo", "_snapshot")


class Model:
    """A log-density with named parameters. It is immutable and holds no data.

    Its functions may read globals, closures and attributes. Each call sees them as they then are.

    Args:
        log_density: `log_density(p, data)`, written with JAX. It returns one term for each
            observation along axis 0 (further axes are summed), or one total. With a third
            argument called `key`, it is a random bound that only an optax method can maximise.
        params: Maps each name to its kind, such as `ex.Real()` or `ex.Simplex(3)`.
        priors: Maps names to NumPyro distributions, or to functions of `p` that return one.
            Or one function `log_prior(p)`. A parameter with no prior is flat as declared.
        observed: A column's name, or `True` for the data array itself. `log_density` then
            returns a NumPyro distribution for it, and the model can simulate.
        simulate: `simulate(key, p, data) -> data`, to let a bare log-density simulate.
        support: `(low, high)` of one-dimensional observations, to simulate by quadrature.
        independent: `True` vouches that rows may be dropped or resampled when you ask for that,
            even if estimax cannot prove that each term reads its own row alone. Rows are split
            or padded unasked only on a proof, and never if this is `False`.

    Example:
        >>> model = ex.Model(
        ...     lambda p, y: jax.scipy.stats.norm.logpdf(y, p.mu, 1.0), {"mu": ex.Real()}
        ... )
        >>> print(f"{model.log_likelihood({'mu': 0.0}, [0.0]):.4f}")
        -0.9189
    """

    log_density: Callable[..., Any]
    params: Namespace
    priors: Priors
    observed: str | bool | None
    simulate: Simulator | None
    support: tuple[float, float] | None
    independent: bool | None
    stochastic: bool
    entries: Entries
    prior: Prior
    inner: Model | None = None  # of one plain observation, if this is built on such a model
    is_unbounded: Callable[[np.ndarray], bool] | None  # tells from the outcome that no MLE exists
    objectives: dict[Hashable, Any]  # with their compiled code, which is thus freed with the model
    marginals: dict[Hashable, Model]  # this one with parameters integrated out, kept likewise
    _memo: dict[Hashable, Any]
    _snapshot: Snapshot | None = None

    def __init__(
        self,
        log_density: Callable[..., Any],
        params: Mapping[str, Parameter],
        *,
        priors: Priors = None,
        observed: str | bool | None = None,
        simulate: Simulator | None = None,
        support: tuple[float, float] | None = None,
        independent: bool | None = None,
    ):
        if not callable(log_density):
            raise ModelError("log_density must be a function of (p, data).")
        if not isinstance(params, Mapping) or not params:
            raise ModelError('params must map names to kinds, such as {"mu": ex.Real()}.')
        kinds = {name: params[name] for name in params}
        for name, kind in kinds.items():
            if not isinstance(name, str) or not isinstance(kind, Parameter):
                raise ModelError(
                    f"Parameter {name!r} is declared as {kind!r}. Name it with a string and give "
                    "it a kind, such as ex.Real(init=1.0) or ex.Positive()."
                )
        if support is not None and not (len(support) == 2 and support[0] < support[1]):
            raise ModelError(f"support must be (low, high) with low < high, not {support}.")
        shapes = tuple((name, kind.shape) for name, kind in kinds.items())
        levels = tuple(
            ((name, axis), names)
            for name, kind in kinds.items()
            for axis, names in enumerate((kind.levels, kind.columns))
            if names
        )
        vars(self).update(
            log_density=log_density,
            params=Namespace(kinds),
            priors=dict(priors) if isinstance(priors, Mapping) else priors,
            observed=observed or None,
            simulate=simulate,
            support=support,
            independent=independent,
            stochastic=list(arguments_of(log_density))[2:3] == ["key"],
            entries=Entries(shapes, levels),
            prior=Prior(kinds, priors),
            is_unbounded=None,
            objectives={},
            marginals={},
            _memo={},
            _snapshot=None,
        )

    @lenient
    def log_likelihood(self, params: Values, data: Data) -> Array:
        """The sum of the log-density's terms. Like the two below, it is a pure JAX function."""
        self.refresh()
        raws = columns.split(self.prepare(data))
        layout = self.layout(raws, lambda _: False)
        found = pairing.read_all(raws, dict(layout))
        labels, shapes = pairing.codings_of(found), tuple(c.values.shape for c in found.values())
        if labels:
            labels = dict(suited(self, Form(*with_labels(layout, labels), shapes), labels))
            found = pairing.read_all(raws, dict(layout), labels)
        form = Form(*with_labels(layout, labels), shapes)
        require_every_level(self, form, labels)
        arrays = {name: column.values for name, column in found.items()}
        plan = self.plan(form, arrays)
        with self.running(), presented(form.layout, form.codebook, arrays) as view:
            return jnp.sum(self.terms(self.named(params), view, plan=plan))

    @lenient
    def log_prior(self, params: Values) -> Array:
        """The log prior density on the declared scale, with no Jacobian."""
        self.refresh()
        with self.running():
            return jnp.asarray(self.prior.log_prob(self.named(params)), float)

    def log_joint(self, params: Values, data: Data) -> Array:
        """The log-likelihood plus the log-prior."""
        return self.log_likelihood(params, data) + self.log_prior(params)

    def replace(self, **changes: Any) -> Model:
        """A copy with some arguments changed, as in `model.replace(priors={...})`."""
        names = "log_density params priors observed simulate support independent".split()
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        Model.__init__(copy, **{name: getattr(self, name) for name in names} | changes)
        return copy

    def prepare(self, data: Data) -> Data:
        """The users' data as `log_density` wants it. A subclass may build a design matrix here."""
        return data

    def widened(self, data: Data) -> Model:
        """With effects for any groups in `data` that it lacks, if it knows its groups."""
        return self

    @property
    def integral(self) -> Integral | None:
        return self.log_density if isinstance(self.log_density, Integral) else None

    @property
    def coefficients(self) -> tuple[str, ...]:
        """The parameters that are a regression's coefficients, if that is known."""
        return vars(self).get("_coefficients") or (self.inner.coefficients if self.inner else ())

    @property
    def outcome(self) -> str | None:
        """The column that the model explains, if that is known."""
        if self.observed is None:
            return None if self.inner is None else self.inner.outcome
        return self.observed if isinstance(self.observed, str) else columns.ARRAY

    def terms(
        self, p: Namespace, view: Data, key: Array | None = None, plan: Plan | None = None
    ) -> Array:
        """The log-density as the user returned it, or that of the observed values."""
        if self.integral:
            return self.integral(p, view, plan)
        noise = [jax.random.key(0) if key is None else key] if self.stochastic else []
        # The user's JAX settings apply to their own code, but not to that of a ready-made family.
        with callers_settings() if type(self) is Model else nullcontext():
            found = self.log_density(p, view, *noise)
        if self.observed is not None:
            return log_prob(self._checked(found), self.response(view))
        if isinstance(found, dist.Distribution):
            raise ModelError(
                "The log-density returned a distribution. Say what it describes with "
                'observed="column" or observed=True, or return its .log_prob(y).'
            )
        if not isinstance(found, Array | float | int) or jnp.iscomplexobj(found):
            kind = getattr(found, "dtype", type(found).__name__)
            raise ModelError(f"The log-density must return a real JAX array, not {kind}.")
        return jnp.asarray(found, float)

    def outline(self, p: Namespace, view: Data, key: Array | None = None) -> Array:
        """What to trace in place of `terms`, to learn how the model uses its data."""
        return self.integral.outline(p, view) if self.integral else self.terms(p, view, key)

    def plan(self, form: Form, arrays: Mapping[str, Sliceable]) -> Plan | None:
        return self.integral.plan(form, arrays) if self.integral else None

    def counted(self, p: Namespace, view: Data) -> Array | None:
        """Which terms are observations, if a mask leaves some out."""
        if self.observed is None:
            return None
        found = self.log_density(p, view)
        shape = jnp.shape(self.response(view))
        rows = jnp.broadcast_shapes(found.batch_shape, shape[: len(shape) - found.event_dim])
        return unmasked(found, rows)

    def response(self, view: Data) -> Array:
        if (self.observed is True) == isinstance(view, Mapping):
            wanted = "one array" if self.observed is True else "a table or a mapping"
            raise DataError(f"With observed={self.observed!r}, the data must be {wanted}.")
        return view if self.observed is True else view[self.observed]

    def named(self, params: Values) -> Namespace:
        """`params`, checked for names and shapes."""
        for name in params:
            if name not in vars(self.params):
                raise unknown("parameter", name, self.params)
        values = {}
        for name, shape in self.entries.shapes:
            if name not in list(params):
                raise ModelError(f"A value for the parameter {name!r} is missing.")
            values[name] = jnp.asarray(params[name], float)
            if values[name].shape != shape:
                raise ModelError(f"{name!r} has shape {values[name].shape}, but needs {shape}.")
        return Namespace(values)

    def layout(self, raws: Mapping[str, Data], batched: Callable[[str], bool]) -> Layout:
        def trace(view: Data) -> None:
            kinds = vars(self.params)
            with self.running():
                self.outline(Namespace({name: jnp.ones(kinds[name].shape) for name in kinds}), view)
                for kind in kinds.values():
                    if callable(kind.init):
                        kind.init(view)

        # The user's JAX settings are in the key, since stricter ones may refuse the same trace.
        key = "layout", tuple(suspended().items()), *raws
        return self.cached(key, lambda: discover(trace, raws, batched))

    def declaration(self) -> dict[str, object]:
        """All that the model was given."""
        return {name: value for name, value in vars(self).items() if name not in _DERIVED}

    def refresh(self) -> None:
        """Forget what was learnt by tracing, unless nothing that the model can read has changed.

        Every verb starts with this. Compiled code survives if its program comes out the same.
        """
        if self.inner is not None:
            self.inner.refresh()
        if (now := snapshot(self)) != self._snapshot:
            prior = Prior(vars(self.params), self.priors)
            vars(self).update(prior=prior, _memo={}, _snapshot=now)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context in which the model's functions are called."""
        state = self._snapshot if self._snapshot and self._snapshot.has_helpers else None
        with _STATE(state or _STATE.value), checking():
            yield

    def cached[T](self, key: Hashable, build: Callable[[], T]) -> T:
        """For what holds until the model changes."""
        if key not in (memo := self._memo):
            memo[key] = build()
        return memo[key]

    @staticmethod
    def _checked(found: object) -> dist.Distribution:
        if not isinstance(found, dist.Distribution):
            raise ModelError(
                "With observed=, the log-density must return a NumPyro distribution. If it "
                "returns log-densities, leave observed= out."
            )
        return found

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("A Model is immutable. Make a changed copy with model.replace(...).")

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"objectives": {}, "marginals": {}, "_memo": {}, "_snapshot": None}

    def __repr__(self) -> str:
        size = sum(math.prod(kind.free_shape) for kind in vars(self.params).values())
        return f"Model({', '.join(self.params)}; {size} free dimension{'s' * (size != 1)})"


def arguments_of(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """Without evaluating annotations, which may name what only a type checker imports."""
    return inspect.signature(function, annotation_format=Format.STRING).parameters


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise ModelError(f"Expected an ex.Model, not {type(model).__name__}. Wrap it in ex.Model.")
