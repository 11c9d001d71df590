"""Functions of the parameters, with their errors."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import special

from estimax.environment import is_traced, lenient
from estimax.errors import ModelError, check_level, listed, warn
from estimax.information.bound import Spread
from estimax.information.quantity import Formula, Of, Quantity, quantity
from estimax.results.delta import Linearised
from estimax.results.fit import Fit, array_module
from estimax.results.posterior import Posterior
from estimax.solve.derivatives import slopes
from estimax.types import Numbers


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, repr=False)
class Derived(Spread):
    """A function of the parameters: its `value` and `stderr`, and `cov` in the order of `names`.

    Attributes:
        samples: For a posterior, the flat values at each draw; otherwise `None`.
    """

    samples: np.ndarray | None = None

    @property
    def draws(self) -> Any:
        """For a posterior, the function at each draw, with leading axes (chain, draw)."""
        if self.samples is None:
            raise ModelError("Only a posterior has draws. For a fit, use ex.bootstrap with of=.")
        return self.shape.restore(self.samples)


@lenient
def derive(fit: Fit | Posterior, function: Of) -> Derived:
    """A function of the parameters, with its standard error.

    The MLE of a function is the function of the MLE, and its covariance is `J cov J.T` (the delta
    method). For a posterior they are the mean and covariance of the function's draws.

    Args:
        fit: A fit or a posterior, single or batched.
        function: A JAX function of `p` that returns an array or a mapping of arrays.

    Example:
        >>> coin = ex.Model(lambda p, y: dist.Bernoulli(p.theta), {"theta": ex.Interval(0, 1)},
        ...                 observed=True)
        >>> odds = ex.derive(ex.mle(coin, [1, 1, 1, 0]), lambda p: p.theta / (1 - p.theta))
        >>> print(f"{odds.value:.2f} +- {odds.stderr:.2f}")
        3.00 +- 3.46
    """
    wanted = quantity(function, check_result(fit).metadata.entries)
    result = partial(Derived, groups=fit.source.groups or None)
    if isinstance(fit, Posterior):
        samples = wanted.at(fit.samples)
        flat = pooled(samples)
        mean = flat.mean(axis=-2)
        centred = flat - mean[..., None, :]
        cov = centred.mT @ centred / (flat.shape[-2] - 1)
        return result(mean, cov, wanted.shape, "Posterior mean and deviation", "", samples)
    local = linearised(fit, wanted)
    message = "" if is_traced() else missing_errors(fit, local.errors(), wanted)
    if message:
        warn(message)
    return result(local.values, local.cov(), wanted.shape, "By the delta method", message)


def check_result(result: object) -> Fit | Posterior:
    if not isinstance(result, Fit | Posterior):
        raise ModelError(f"Expected a fit or a posterior, not {type(result).__name__}.")
    return result


def two_sided(level: float) -> float:
    """How many standard errors an interval of this level reaches to each side."""
    check_level(level)
    return special.ndtri((1 + level) / 2)


def pooled(samples: np.ndarray) -> np.ndarray:
    """With the chains end to end."""
    return samples.reshape(*samples.shape[:-3], -1, samples.shape[-1])


def linearised(fit: Fit, wanted: Quantity) -> Linearised:
    estimate = fit.optimum.estimate
    if wanted.formula.recipe is None:
        cov = fit.cov.take(wanted.places, axis=-1).take(wanted.places, axis=-2)
        return Linearised(estimate.take(wanted.places, axis=-1), None, cov)
    found = _with_jacobian(wanted.formula, estimate)
    values, jacobian = found if is_traced() else jax.device_get(found)
    jacobian = array_module(jacobian).where(fit.metadata.is_fixed, 0, jacobian)
    return Linearised(values, jacobian, fit.cov)


def missing_errors(fit: Fit, errors: Numbers, wanted: Quantity) -> str:
    lacking = ~np.isfinite(np.atleast_2d(errors)).all(axis=0)
    if not lacking.any():
        return ""
    cause = "The function or its derivative is not finite at the estimate."
    names = listed(np.array(wanted.shape.names)[lacking])
    return f"There is no standard error for {names}. {cause if np.all(fit.ok) else fit.message}"


@jax.jit
def _with_jacobian(formula: Formula, estimate: Array) -> tuple[Array, Array]:
    def one(flat: Array) -> tuple[Array, Array]:
        return formula(flat), slopes(formula, flat).T

    return jnp.vectorize(one, signature="(e)->(k),(k,e)")(estimate)
