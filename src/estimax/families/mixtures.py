"""Mixtures of any families."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from estimax.data.layout import View
from estimax.errors import ModelError, check_count, listed
from estimax.families import tails
from estimax.families.base import (
    Family,
    Observed,
    changed,
    remembered,
    require_distribution,
    response,
    united,
)
from estimax.families.scope import Scopes
from estimax.model.distributions import ends
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Parameter, Simplex
from estimax.model.tails import Tails, log_tails, safe_log
from estimax.simulate.samplers import draw
from estimax.types import Data


class Mixed(tails.Tailed):
    """Unlike NumPyro's mixtures, its components may differ in support."""

    pytree_data_fields = ("weights", "components")

    def __init__(self, weights: Array, components: list[dist.Distribution]) -> None:
        if len({(each.support.is_discrete, each.event_shape) for each in components}) > 1:
            raise ModelError(
                "The components of a mixture must be all discrete or all continuous, and of one "
                "dimension. For an excess of exact zeros, use ex.families.zero_inflated."
            )
        self.weights, self.components = weights, components
        batch = jnp.broadcast_shapes(weights.shape[:-1], *(c.batch_shape for c in components))
        dist.Distribution.__init__(self, batch, components[0].event_shape, validate_args=False)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        first = self.components[0].support
        if self.event_dim or all(each.support is first for each in self.components):
            return first
        lows, highs = zip(*map(ends, self.components), strict=True)
        low = reduce(lambda a, b: tails.either("minimum", a, b), lows)
        high = reduce(lambda a, b: tails.either("maximum", a, b), highs)
        return tails.span(low, high, first.is_discrete)

    def weighted(self, logs: Sequence[Array]) -> list[Array]:
        return [safe_log(self.weights[..., i]) + each for i, each in enumerate(logs)]

    def log_parts(self, value: Array) -> list[Array]:
        """The joint log-density of the value and each component."""
        return self.weighted([tails.guarded_log_prob(each, value) for each in self.components])

    def log_prob(self, value: Array) -> Array:
        return tails.log_sum(self.log_parts(value))

    def log_tails(self, x: Array) -> Tails:
        lower, upper = zip(*(log_tails(each, x) for each in self.components), strict=True)
        return tails.log_sum(self.weighted(lower)), tails.log_sum(self.weighted(upper))

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        first, *keys = jax.random.split(key, len(self.components) + 1)
        shape = sample_shape + self.batch_shape
        chosen = jax.random.categorical(first, jnp.log(self.weights), shape=shape)
        chosen = chosen.reshape(shape + (1,) * self.event_dim)
        draws = [draw(each, key, shape) for each, key in zip(self.components, keys, strict=True)]
        return jnp.select([chosen == i for i in range(len(draws))], draws)

    def _average(self, of: Callable[[dist.Distribution], Array]) -> Array:
        weights = jnp.broadcast_to(self.weights, self.batch_shape + self.weights.shape[-1:])
        weights = jnp.moveaxis(weights, -1, 0)[(..., *[None] * self.event_dim)]
        values = jnp.stack([jnp.broadcast_to(of(each), self.shape()) for each in self.components])
        return jnp.sum(weights * values, axis=0)

    @property
    def mean(self) -> Array:
        return self._average(lambda each: each.mean)

    @property
    def variance(self) -> Array:
        return self._average(lambda each: each.variance + (each.mean - self.mean) ** 2)


class Mixture(Family):
    """`component` is the model of every component, if they are all alike."""

    component: Model | None = None


@remembered
def mixture(
    components: Model | Mapping[str, Model], k: int | None = None, *, shared: Sequence[str] = ()
) -> Model:
    """Each observation comes from one of several components, with probabilities `weights`.

    Args:
        components: One model, whose parameters each gain a leading axis of length `k`. Or
            models by name, whose parameters are then called like `signal_loc`.
        k: How many copies of the one model.
        shared: Parameters that have one value for all components.

    Example:
        >>> ex.families.mixture(ex.families.normal(), 3, shared=["scale"])
        Model(weights, loc, scale; 6 free dimensions)
    """
    if isinstance(components, Model):
        return _copies(components, check_count("k", k, 2), shared)
    if k is not None:
        raise ModelError("k is for copies of one model. Leave it out for named components.")
    scopes = component_scopes(components, shared, "A mixture")
    weights = changed(Simplex(len(components)), levels=tuple(components))
    return Mixture(
        lambda p, data: Mixed(p.weights, component_distributions(scopes, p, data)),
        united({"weights": weights}, scopes.kinds()),
        **common_options(scopes),
    )


def component_scopes(models: Mapping[str, Model], shared: Sequence[str], purpose: str) -> Scopes:
    scopes = Scopes(models, shared)
    for model in models.values():
        require_distribution(model, purpose)
    if len(observed := {model.observed for model in models.values()}) > 1:
        raise ModelError(f"The components must have the same observed=, not {listed(observed)}.")
    return scopes


def component_distributions(scopes: Scopes, p: Namespace, data: Data) -> list[dist.Distribution]:
    return [model.log_density(scopes.own(part, p), data) for part, model in scopes.models.items()]


def common_options(scopes: Scopes) -> dict[str, Any]:
    models = list(scopes.models.values())
    return {
        "priors": scopes.priors(),
        "observed": models[0].observed,
        "independent": all(model.independent for model in models) or None,
        "prepare": lambda data: reduce(lambda data, model: model.prepare(data), models, data),
    }


def _copies(model: Model, k: int, shared: Sequence[str]) -> Model:
    require_distribution(model, "A mixture")
    shared = Scopes({"a": model, "b": model}, shared).shared
    hierarchical = not all(hasattr(part, "log_prob") for part in model.prior.parts.values())
    if callable(model.priors) or hierarchical:
        raise ModelError("Give the priors to the mixture, with model.replace(priors=...).")

    def distribution(p: Namespace, data: Data) -> Mixed:
        def own(i: int) -> Namespace:
            return Namespace({n: p[n] if n in shared else p[n][i] for n in model.params})

        return Mixed(p.weights, [model.log_density(own(i), data) for i in range(k)])

    kinds = {
        name: kind if name in shared else _stacked(kind, k, model.observed)
        for name, kind in vars(model.params).items()
    }
    found = Mixture(
        distribution,
        united({"weights": Simplex(k)}, kinds),
        priors=model.priors,
        observed=model.observed,
        independent=model.independent,
        prepare=model.prepare,
    )
    vars(found)["component"] = model
    return found


def _stacked(kind: Parameter, k: int, observed: Observed | None) -> Parameter:
    """`k` of a parameter, each started on its own slice of the sorted data."""

    def start(init: Callable[[Data], ArrayLike], data: Data) -> Array:
        whole = jnp.broadcast_to(init(data), kind.shape)
        starts = [jnp.broadcast_to(init(each), kind.shape) for each in _slices(data, k, observed)]
        # A slice of tied values has no spread, so lean a little on the start from all the data.
        return jnp.stack([0.9 * jnp.where(jnp.isfinite(s), s, whole) + 0.1 * whole for s in starts])

    init = partial(start, kind.init) if callable(kind.init) else kind.init
    shapes = {name: (k, *getattr(kind, name)) for name in ("stack", "shape", "free_shape")}
    return changed(kind, init=init, levels=(), columns=kind.levels, **shapes)


def _slices(data: Data, k: int, observed: Observed | None) -> list[Data]:
    y = response(observed, data)
    order = jnp.argsort(y.reshape(len(y), -1)[:, 0])

    def part(rows: Array) -> Data:
        def take(values: Data) -> Data:
            return values[rows] if np.shape(values)[:1] == (len(y),) else values

        return take(data) if observed is True else View(tuple(data), lambda name: take(data[name]))

    return [part(rows if len(rows) else order) for rows in jnp.array_split(order, k)]
