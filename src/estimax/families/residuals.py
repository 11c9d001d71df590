"""Residuals, from the distribution that a fit gives each observed value."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from estimax.environment import is_traced, lenient
from estimax.errors import ModelError, check_choice, warn
from estimax.families.deviance import signed_root
from estimax.information.synthetic import one_fit
from estimax.model.distributions import ends, log_prob, unwrapped
from estimax.model.model import Model
from estimax.model.objective import Inputs, Objective
from estimax.model.tails import log_tails
from estimax.model.task import Task
from estimax.parallel.members import map_members
from estimax.results.fit import Fit
from estimax.simulate import simulation
from estimax.simulate.quadrature import HEAVY_TAIL, LEAK, far, integrate
from estimax.simulate.seeds import Seed, as_key
from estimax.types import Data, Numbers


@lenient
def residuals(
    fit: Fit,
    kind: str = "quantile",
    *,
    seed: Seed = 0,
    model: Model | None = None,
    data: Data = None,
) -> Numbers:
    """A residual for each observed value, in the order of the fitted rows. Weights play no part.

    | `kind` | Residual |
    |---|---|
    | `"quantile"` | `ndtri(F(y))`, which is standard normal if the model is right. |
    | `"pearson"` | `(y - mean) / sd` |
    | `"deviance"` | The signed root of twice what `log f(y)` would gain with a mean of its own |
    | `"response"` | `y - mean` |

    Where `F` has a step at `y`, as for a count, `F(y)` is drawn from within that step. Pearson and
    deviance residuals allow for a fitted dispersion, which R's leave out.

    Args:
        fit: One fit of a family, a regression, or any model of single numbers with `observed=`.
        kind: As above.
        seed: For the quantile residuals of counts and of censored values.
        model: For a pickled fit.
        data: For a pickled fit.

    Example:
        >>> fit = ex.mle(ex.families.poisson(), [0, 4, 8])
        >>> print(ex.residuals(fit, "deviance")[::2].round(3))
        [-2.828  1.758]

    References:
        Dunn and Smyth (1996), Journal of Computational and Graphical Statistics 5, 236.
    """
    check_choice("kind", kind, _KINDS)
    task = task_with_distribution(fit, "ex.residuals", model, data)
    found = map_members(task, _Residuals(kind), (as_key(seed),))
    if is_traced():
        return found
    if not fit.ok:
        warn(fit.message)
    elif np.isnan(np.asarray(found)).any():
        warn("Some residuals are NaN, since the fitted distribution lacks a mean or a variance.")
    return found


def task_with_distribution(fit: Fit, purpose: str, model: Model | None, data: Data) -> Task:
    if not isinstance(fit, Fit):
        raise ModelError(f"{purpose} needs a fit, not {type(fit).__name__}.")
    task = one_fit(fit, purpose).task(model, data)
    if task.model.integral:
        raise ModelError(
            f"{purpose} needs each row's own distribution, which a fit with random effects or "
            "reml= does not have. Compare the observed values with ex.predict(fit).mean."
        )
    if task.model.observed is None:
        raise ModelError(f"{purpose} needs a model that returns a distribution, with observed=.")
    return task


def fitted(objective: Objective, inputs: Inputs) -> tuple[dist.Distribution, Array]:
    """The distribution of the observed values at the given parameters, and those values."""
    found = unwrapped(simulation.distribution(objective, objective.given(inputs), inputs))
    if found.event_dim or isinstance(found, dist.CategoricalProbs | dist.CategoricalLogits):
        raise ModelError(
            f"Residuals are of single numbers, but {type(found).__name__} describes vectors or "
            "classes. Use ex.predict(fit).log_density."
        )
    y = inputs[simulation.response(objective)]
    return found.expand(y.shape), y


def quantile(found: dist.Distribution, y: Array, key: Array) -> Array:
    """Each tail is worked out by itself, so that an outlier keeps its digits."""
    limits = jnp.finfo(y.dtype)
    before = y - (1 if found.is_discrete else jnp.maximum(limits.eps * jnp.abs(y), limits.tiny))
    start, stop = jnp.array(log_tails(found, before)), jnp.array(log_tails(found, y))
    if not found.is_discrete:  # a censored value, or an inflated zero, may lie on the lower end
        low = ends(found)[0]
        after = jnp.array(log_tails(found, y + (y - before)))
        stop = jnp.where((y <= low)[None], after, stop)
    share = jax.random.uniform(key, y.shape, minval=limits.tiny)[None]
    lower, upper = jnp.logaddexp(start + jnp.log(share), stop + jnp.log1p(-share))
    return jnp.where(lower < upper, _normal_quantile(lower), -_normal_quantile(upper))


def _normal_quantile(log_chance: Array) -> Array:
    """Where the chance would underflow, by the leading terms of the normal tail."""
    squared = -2 * log_chance
    remote = -jnp.sqrt(squared - jnp.log(2 * np.pi * (squared - jnp.log(2 * np.pi * squared))))
    underflows = (log_chance < np.log(jnp.finfo(log_chance.dtype).tiny)) & jnp.isfinite(log_chance)
    return jnp.where(underflows, remote, jax.scipy.special.ndtri(jnp.exp(log_chance)))


def pearson(found: dist.Distribution, y: Array) -> Array:
    gap, variance = _response(found, y), moment(found, "variance", y)
    return jnp.where(
        jnp.isfinite(variance), gap / jnp.sqrt(jnp.where(gap == 0, 1, variance)), np.nan
    )


def _response(found: dist.Distribution, y: Array) -> Array:
    mean = moment(found, "mean", y)
    return jnp.where(jnp.isfinite(mean), y - mean, np.nan)


def moment(found: dist.Distribution, name: str, y: Array) -> Array:
    """The mean or the variance, by quadrature if there is no formula."""
    try:
        return jnp.broadcast_to(getattr(found, name), y.shape)
    except NotImplementedError:
        centre, power = (0.0, 1) if name == "mean" else (moment(found, "mean", y), 2)

    def sums(value: Array, mass: Array) -> tuple[Array, ...]:
        term = (value - centre) ** power
        return mass, mass * term, mass * abs(term), far(mass) * abs(term)

    rule = simulation.rule_for(found)
    assert rule is not None
    mass, total, size, tail = integrate(rule, lambda value: log_prob(found, value), sums)
    for place, log_chance in (
        () if found.is_discrete else getattr(unwrapped(found), "_atoms", tuple)()
    ):
        mass += jnp.exp(log_chance)
        total += jnp.exp(log_chance) * jnp.where(jnp.isinf(place), 0, (place - centre) ** power)
    return jnp.where((abs(mass - 1) > LEAK) | (tail > HEAVY_TAIL * size), np.nan, total)


_KINDS: dict[str, Callable[..., Array]] = {
    "quantile": quantile,
    "pearson": pearson,
    "deviance": signed_root,
    "response": _response,
}


@dataclass(frozen=True)
class _Residuals:
    kind: str

    def __call__(self, objective: Objective, inputs: Inputs, key: Array) -> Array:
        return _KINDS[self.kind](*fitted(objective, inputs), *[key] * (self.kind == "quantile"))
