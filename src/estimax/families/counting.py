"""Likelihoods in which the number of events carries information: extended and binned."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import Distribution, constraints

from estimax.errors import DataError, ModelError
from estimax.families import densities, mixtures, tails
from estimax.families.base import (
    Density,
    Family,
    changed,
    remembered,
    require_distribution,
    response,
    started_on,
    united,
    with_response,
)
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Positive
from estimax.types import Data

_STAND_INS = 256  # values drawn from a histogram, from which the parameters start


class Extended(Family):
    """`intensity(p, data)` is a mixture whose weights are the `yields`."""

    intensity: Callable[[Namespace, Data], mixtures.Mixed]
    yields: tuple[str, ...]
    inner: Model  # of one event


class Binned(Family):
    edges: np.ndarray


@remembered
def extended(components: Model | Mapping[str, Model], *, shared: Sequence[str] = ()) -> Model:
    """The extended likelihood: the number of events is Poisson, and each component has a yield.

    The log-likelihood is `sum(log(sum(yield * density(x)))) - sum(yield)`. It is one total, and
    the model cannot simulate because the number of rows is random; its `binned` form can.

    Args:
        components: Models by name, whose parameters are then called like `signal_loc` and
            `signal_yield`. Or one model, which gains the parameter `"yield"`. Truncate each to
            the range in which events were collected.
        shared: Parameters that have one value for all components.
    """
    if isinstance(components, Model):
        components, shared = {"": components}, ()
    scopes = mixtures.component_scopes(components, shared, "An extended likelihood")
    options = mixtures.common_options(scopes)
    events, names = options["observed"], tuple(scopes.outer(part, "yield") for part in components)

    def intensity(p: Namespace, data: Data) -> mixtures.Mixed:
        yields = jnp.stack([p[name] for name in names])
        return mixtures.Mixed(yields, mixtures.component_distributions(scopes, p, data))

    def log_density(p: Namespace, data: Data) -> Array:
        found = intensity(p, data)
        return jnp.sum(found.log_prob(response(events, data))) - jnp.sum(found.weights)

    def one_event(p: Namespace, data: Data) -> mixtures.Mixed:
        found = intensity(p, data)
        return mixtures.Mixed(found.weights / jnp.sum(found.weights), found.components)

    share = Positive(init=lambda data: len(response(events, data)) / len(names))
    kinds = united(dict.fromkeys(names, share), scopes.kinds())
    inner = Family(one_event, kinds, **options)
    # A part of the rows is not a smaller data set.
    options.update(independent=False, observed=None, inner=inner)
    model = Extended(log_density, kinds, **options)
    vars(model).update(intensity=intensity, yields=names)
    return model


@remembered
def binned(model: Model, edges: Sequence[float]) -> Model:
    """`model`, for a histogram. The data are the counts, and each bin's chance is its integral.

    For an `extended` model the counts are independent and Poisson. For any other they are
    multinomial, given their total and given that the values fell between the outer edges.

    Args:
        model: A continuous model of single numbers, with no predictors.
        edges: One more than there are bins, increasing. The outer two may be infinite.
    """
    ends = np.asarray(edges, float)
    if ends.ndim != 1 or len(ends) < 3 or not np.all(np.diff(ends) > 0):
        raise ModelError("edges must be at least three increasing numbers.")
    if not isinstance(model, Extended):
        require_distribution(model, "Binning")
    inner = model.inner if isinstance(model, Extended) else model
    observed = inner.observed

    def log_chances(distribution: Distribution, data: Data) -> Array:
        if response(observed, data).shape != (len(ends) - 1,):
            raise DataError(
                f"The data must be the counts in the {len(ends) - 1} bins, but they have shape "
                f"{response(observed, data).shape}. Make them with np.histogram(values, edges)[0]."
            )
        if distribution.support.is_discrete:
            raise ModelError("To fit counts of discrete values, pass them as frequency_weights=.")
        return tails.log_bins(distribution, ends)

    def stand_ins(data: Data) -> Data:
        finite = ends[np.isfinite(ends)]
        shares = jnp.cumsum(jnp.pad(response(observed, data), (1, 0)))
        levels = (np.arange(_STAND_INS) + 0.5) / _STAND_INS * shares[-1]
        values = jnp.interp(levels, shares, np.clip(ends, finite[0], finite[-1]))
        return with_response(observed, data, values)

    kinds = started_on(model.params, stand_ins)

    def built(log_density: Density, **options: Any) -> Model:
        found = Binned(
            log_density, kinds, priors=model.priors, inner=inner, independent=False, **options
        )
        vars(found)["edges"] = ends
        return found

    if isinstance(model, Extended):

        def expected(p: Namespace, data: Data) -> densities.Poisson:
            found = model.intensity(p, data)
            logs = found.weighted([log_chances(each, data) for each in found.components])
            log_mean = tails.log_sum(logs)
            return densities.Poisson(jnp.exp(log_mean), log_mean)

        def share(data: Data) -> Array:
            return jnp.sum(response(observed, data)) / len(model.yields)

        kinds |= {name: changed(kinds[name], init=share) for name in model.yields}
        return built(expected, observed=observed)

    def conditional(p: Namespace, data: Data) -> Array:
        return jax.nn.log_softmax(log_chances(model.log_density(p, data), data))

    def log_density(p: Namespace, data: Data, *, fractions: bool = False) -> Array:
        counts, logs = response(observed, data), conditional(p, data)
        valid = counts >= 0 if fractions else constraints.nonnegative_integer(counts)
        total = jnp.sum(counts * valid)
        # The expected counts add up to a constant. With them each bin's score has a mean of zero.
        terms = densities.Poisson(total * jnp.exp(logs), logs).log_prob(counts)
        return jnp.where(valid, terms, -np.inf) + (gammaln(total + 1) + total) / len(counts)

    def simulate(key: Array | None, p: Namespace, data: Data) -> Data:
        total, chances = jnp.sum(response(observed, data)), jnp.exp(conditional(p, data))
        counts = total * chances if key is None else jax.random.multinomial(key, total, chances)
        return counts if observed is True else {observed: counts}

    return built(
        log_density,
        simulate=simulate,
        expected=partial(simulate, None),
        fractional=lambda: partial(log_density, fractions=True),
    )
