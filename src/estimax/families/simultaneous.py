"""One fit to several data sets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.distributions import Distribution

from estimax.errors import DataError, ModelError, listed
from estimax.families.base import Density, Family, Kinds, remembered, started_on
from estimax.families.fractions import fractional
from estimax.families.scope import Scopes
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.simulate.simulation import can_simulate, drawn
from estimax.types import Data

_MAIN = "main"


@remembered
def joint(models: Mapping[str, Model], *, shared: Sequence[str] = ()) -> Model:
    """The product of several likelihoods, each for its own data set.

    The data are a mapping with the same names as `models`. A parameter `loc` of the model `a`
    is called `a_loc`. Parameters are never merged because their names agree, only by `shared`.

    Args:
        models: Any models, by name.
        shared: The parameters that have one value in every model that declares them.

    Example:
        >>> normal = ex.families.normal()
        >>> model = ex.joint({"a": normal, "b": normal}, shared=["scale"])
        >>> fit = ex.mle(model, {"a": [1.0, 3.0], "b": [6.0, 8.0]})
        >>> print(f"{fit.params.a_loc:.1f} {fit.params.b_loc:.1f} {fit.params.scale:.1f}")
        2.0 7.0 1.0
    """
    scopes = Scopes(models, shared)
    parts = scopes.models

    def log_density(p: Namespace, data: Data) -> Array:
        terms = [model.terms(scopes.own(part, p), data[part]) for part, model in parts.items()]
        if any(each.ndim == 0 for each in terms):
            return jnp.sum(jnp.stack([jnp.sum(each) for each in terms]))
        return jnp.concatenate([each.reshape(len(each), -1).sum(axis=1) for each in terms])

    def with_fractions() -> Density:
        return joint({part: fractional(parts[part]) for part in parts}, shared=shared).log_density

    def simulate(key: Array | None, p: Namespace, data: Data) -> dict[str, Data]:
        keys = [None] * len(parts) if key is None else jax.random.split(key, len(parts))
        return {
            part: drawn(model, key, scopes.own(part, p), data[part])
            for key, (part, model) in zip(keys, parts.items(), strict=True)
        }

    def prepare(data: Data) -> dict[str, Data]:
        if not isinstance(data, Mapping) or any(part not in data for part in parts):
            raise DataError(
                f"A joint model needs a mapping with a data set for each of: {listed(parts)}."
            )
        return {
            name: parts[name].prepare(data[name]) if name in parts else data[name] for name in data
        }

    def started(part: str) -> Kinds:
        return started_on(parts[part].params, lambda data: data[part])

    return Family(
        log_density,
        scopes.kinds({part: started(part) for part in parts}),
        priors=scopes.priors(),
        simulate=simulate if all(map(can_simulate, parts.values())) else None,
        independent=False,  # the rows belong to different tables
        prepare=prepare,
        expected=partial(simulate, None),
        fractional=with_fractions,
    )


@remembered
def constrained(model: Model, /, **terms: Callable[[Namespace], Distribution]) -> Model:
    """`model` with constraint terms: auxiliary measurements `a` of its parameters.

    The likelihood is `L(p; main) * prod(f(a | p))`, as in Cowan, Cranmer, Gross and Vitells (2011).
    Unlike priors, the terms count in `ex.mle` and in tests, and simulations draw them afresh. The
    data are a mapping: `"main"` for the model's own, and each term's name for its measured value.

    Args:
        model: Any model. Its parameters keep their names.
        **terms: For each measurement, a function of `p` that returns its NumPyro distribution.

    Example:
        >>> count = ex.Model(lambda p, n: dist.Poisson(p.s + p.b), {"s": ex.Real(init=1.0),
        ...                  "b": ex.Positive()}, observed=True)
        >>> model = ex.families.constrained(count, sideband=lambda p: dist.Normal(p.b, 3.0))
        >>> fit = ex.mle(model, {"main": [16], "sideband": [10.0]})
        >>> print(f"{fit.params.s:.1f} +- {fit.stderr.s:.1f}")
        6.0 +- 5.0
    """
    check_model(model)
    if not terms or _MAIN in terms or any(isinstance(t, Distribution) for t in terms.values()):
        raise ModelError(
            f"Give each constraint term a name other than {_MAIN!r} and a function of the "
            "parameters, as in sideband=lambda p: dist.Normal(p.b, 3.0)."
        )

    def measurement(term: Callable[[Namespace], Distribution]) -> Model:
        return Family(lambda p, _: term(p), model.params, observed=True)

    others = {name: measurement(term) for name, term in terms.items()}
    return joint({_MAIN: model} | others, shared=list(model.params))
