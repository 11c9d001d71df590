"""The prior density, and the room that it leaves each parameter."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike
from numpyro.distributions import constraints

from estimax.errors import ModelError, explained, unknown
from estimax.model.distributions import bounds, log_prob, nested, unwrapped
from estimax.model.namespace import Namespace
from estimax.model.parameters import Correlation, Covariance, Interval, Ordered, Parameter, Simplex
from estimax.model.tails import log_between, log_tails

type PriorPart = dist.Distribution | Callable[[Namespace], dist.Distribution]
type Priors = Mapping[str, PriorPart] | Callable[[Namespace], ArrayLike] | None

_STRUCTURED = {
    Simplex: constraints.simplex,
    Covariance: constraints.positive_definite,
    Correlation: constraints.corr_matrix,
}


class BuiltIn(NamedTuple):
    """A prior that is part of a model's structure, as that of a random effect is."""

    prior: Callable[[Namespace], dist.Distribution]

    def __call__(self, p: Namespace) -> dist.Distribution:
        return self.prior(p)


class _Traits(NamedTuple):
    """What holds of one prior whatever the other parameters are."""

    low: np.ndarray | float
    high: np.ndarray | float
    cuts_low: bool  # whether the declared range truncates it
    cuts_high: bool
    moves: tuple[bool, bool]  # whether each end depends on other parameters
    support: type
    renormalised: bool
    exchangeable: bool  # the same for every entry along the last axis
    improper: bool


class Prior:
    def __init__(self, declared: Mapping[str, Parameter], priors: Priors):
        self._declared = declared
        self.function = priors if callable(priors) else None
        if isinstance(priors, dist.Distribution) or not (
            priors is None or callable(priors) or isinstance(priors, Mapping)
        ):
            raise ModelError("priors must map names to distributions, or be a function of p.")
        self.parts = dict(priors) if isinstance(priors, Mapping) else {}
        for name, part in self.parts.items():
            if name not in declared:
                raise unknown("parameter", name, declared)
            if not callable(part):
                raise ModelError(
                    f"The prior of {name!r} must be a NumPyro distribution, or a function of p "
                    f"that returns one, not {type(part).__name__}."
                )

    def distribution(self, name: str, p: Namespace) -> dist.Distribution:
        part = self.parts[name]
        found = part if isinstance(part, dist.Distribution) else part(p)
        if not isinstance(found, dist.Distribution) or found.support.is_discrete:
            raise ModelError(f"The prior of {name!r} must be a continuous NumPyro distribution.")
        shape = self._declared[name].shape
        fits = len(found.shape()) <= len(shape) and all(
            a in (1, b) for a, b in zip(found.shape()[::-1], shape[::-1], strict=False)
        )
        if not fits:
            shapes = f"shape {found.shape()}, but the parameter has shape {shape}"
            raise ModelError(f"The prior of {name!r} has {shapes}. Declare it with shape=.")
        return found

    def log_prob(self, p: Namespace, skip: Iterable[str] = ()) -> Array | float:
        """The log-density. A name in `skip` is fixed, so its prior is left out if constant."""
        if self.function is not None:
            return jnp.sum(self.function(p))
        total: Array | float = 0.0
        for name, part in self.parts.items():
            if name not in skip or not isinstance(part, dist.Distribution):
                total += jnp.sum(self.log_prob_of(name, self.distribution(name, p), p[name]))
        return total

    def log_prob_of(self, name: str, distribution: dist.Distribution, value: Array) -> Array:
        """One parameter's prior, renormalised over its declared range."""
        return log_prob(distribution, value) - self._log_mass(name, distribution)

    @cached_property
    def kinds(self) -> dict[str, Parameter]:
        """Each parameter, narrowed to where its prior lives."""
        kinds = dict(self._declared)
        for name, traits in self._traits.items():
            kind, low, high = kinds[name], traits.low, traits.high
            if isinstance(kind, Interval) and traits.support is type(constraints.simplex):
                kinds[name] = Simplex(kind.shape[-1], shape=kind.shape[:-1])
            elif isinstance(kind, Interval):
                if np.any(np.maximum(low, kind.low) >= np.minimum(high, kind.high)):
                    raise ModelError(f"The prior of {name!r} has no mass in its declared range.")
                kinds[name] = kind = kind.within(low, high)
                if any(traits.moves):
                    kinds[name] = kind.moving(partial(self._limits, name), *traits.moves)
            elif isinstance(kind, Ordered) and np.min(low) > kind.low:
                kinds[name] = Ordered(*kind.event, low=np.min(low), shape=kind.stack)
                kinds[name].init = kind.init
        return kinds

    def is_flat(self, name: str) -> bool:
        """Whether the prior of `name` may have infinite mass."""
        return name not in self.parts or self._traits[name].improper

    def improper(self, name: str) -> str | None:
        """Why the prior of `name` is not known to integrate to one, if it is not."""
        if self.function is not None:
            return "the prior is a function, whose normalising constant is unknown"
        kind = self.kinds[name]
        if name not in self.parts:
            return f"{name!r} has a flat prior"
        traits = self._traits[name]
        if traits.improper:
            return f"{name!r} has an improper prior"
        whole = traits.renormalised or not (traits.cuts_low or traits.cuts_high)
        if isinstance(kind, Ordered):
            whole &= traits.exchangeable or traits.support is type(constraints.ordered_vector)
        elif not isinstance(kind, Interval):
            whole = traits.support is type(_STRUCTURED[type(kind)])
        return None if whole else f"the range of {name!r} cuts off an unknown share of its prior"

    def _limits(self, name: str, p: Namespace) -> tuple[ArrayLike, ArrayLike]:
        return bounds(unwrapped(self.distribution(name, p)))

    def _log_mass(self, name: str, distribution: dist.Distribution) -> Array | float:
        """For each entry, the log of the share of its prior that the declared range keeps."""
        kind: Any = self._declared[name]
        traits = self._traits[name]
        mass: Array | float = 0.0
        if traits.renormalised:
            inner = unwrapped(distribution)
            below = log_tails(inner, kind.low if traits.cuts_low else -np.inf)
            mass = log_between(below, log_tails(inner, kind.high if traits.cuts_high else np.inf))
            if distribution.event_dim:
                events = tuple(range(-distribution.event_dim, 0))
                mass = jnp.sum(jnp.broadcast_to(mass, kind.shape), axis=events)
        if isinstance(kind, Ordered) and traits.exchangeable:  # 1 of k! orderings is allowed
            k = kind.event[0]
            mass -= math.lgamma(k + 1) / (1 if distribution.event_dim else k)
        return mass

    @cached_property
    def _traits(self) -> dict[str, _Traits]:
        all_traits = {}

        def visit(p: Namespace) -> None:
            for name in self.parts:
                with jax.ensure_compile_time_eval():  # so that constant bounds stay constant
                    inner = unwrapped(self.distribution(name, p))
                    ends = zip(bounds(inner), (-np.inf, np.inf), strict=True)
                    low, high = (far if isinstance(e, Tracer) else np.asarray(e) for e, far in ends)
                cuts_low = cuts_high = False
                if isinstance(kind := self._declared[name], Interval | Ordered):
                    cuts_low = bool(np.any(kind.low > low))
                    cuts_high = bool(np.any(kind.high < high))
                moves_low, moves_high = (isinstance(end, Tracer) for end in bounds(inner))
                all_traits[name] = _Traits(
                    low,
                    high,
                    cuts_low,
                    cuts_high,
                    moves=(moves_low, moves_high),
                    support=type(inner.support),
                    renormalised=(cuts_low or cuts_high) and _has_cdf(inner, p[name]),
                    exchangeable=inner.shape()[-1:] in ((), (1,)),
                    improper=any(map(_is_flat, nested(inner))),
                )

        abstract = {n: jax.ShapeDtypeStruct(k.shape, float) for n, k in self._declared.items()}
        with explained("A prior"):
            jax.eval_shape(visit, Namespace(abstract))
        return all_traits


def _has_cdf(distribution: dist.Distribution, value: Array) -> bool:
    try:
        log_tails(distribution, value)
    except ModelError:
        return False
    return True


def _is_flat(distribution: dist.Distribution) -> bool:
    """`.mask(False)` is NumPyro's way to write a flat prior."""
    if isinstance(distribution, dist.MaskedDistribution):
        return isinstance(distribution._mask, Tracer) or not np.all(distribution._mask)
    return isinstance(distribution, dist.ImproperUniform | dist.Unit)
