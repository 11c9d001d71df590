"""Counts that need not be whole numbers, such as expected ones."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.nn import log_sigmoid
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints

from estimax.errors import ModelError
from estimax.families import densities
from estimax.families.base import remembered
from estimax.model.distributions import unwrapped
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.types import Data


@remembered
def fractional(model: Model) -> Model:
    """`model`, for counts that need not be whole: `log(n!)` becomes `gammaln(n + 1)`.

    It is for the expected (Asimov) data of `ex.simulate(..., expected=True)`, whose fit gives the
    true parameters and the median test statistic (Cowan, Cranmer, Gross and Vitells 2011, Eur.
    Phys. J. C 71, 1554). Whole counts have the same likelihood as before, and draws are whole.

    Args:
        model: One that returns a Poisson or binomial distribution, or a binned, joint or
            constrained one. Continuous parts, and bare log-densities, stay as they are.

    Example:
        >>> model = ex.families.fractional(ex.families.poisson())
        >>> print(f"{ex.mle(model, [2.5, 0.7]).params.rate:.2f}")
        1.60
    """
    check_model(model)
    if model.observed is None:
        own = getattr(model, "fractional", None)
        found = model.replace(log_density=own()) if own else model
    else:

        def distribution(p: Namespace, data: Data) -> Distribution:
            return _relaxed(model.log_density(p, data))

        found = model.replace(log_density=distribution)
    if found is not model:  # its means are the same
        vars(found)["expected"] = getattr(model, "expected", None)
    return found


class _Counts(constraints.Constraint):
    """Any number in the range is accepted, but expectations are still sums over whole ones."""

    is_discrete = True
    lower_bound = 0

    def __init__(self, upper_bound: ArrayLike) -> None:
        self.upper_bound = upper_bound

    def __call__(self, x: Array) -> Array:
        return (x >= 0) & (x <= self.upper_bound)

    def feasible_like(self, prototype: Array) -> Array:
        return jnp.zeros_like(prototype)

    def tree_flatten(self) -> tuple[tuple[ArrayLike], tuple[tuple[str], dict[str, object]]]:
        return (self.upper_bound,), (("upper_bound",), {})


class _Poisson(densities.Poisson):
    support = _Counts(np.inf)


class _Binomial(densities.Binomial):
    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return _Counts(self.total_count)


def _relaxed(whole: Distribution) -> Distribution:
    if not isinstance(whole, Distribution) or not whole.is_discrete:
        return whole
    inner = unwrapped(whole)
    found: Distribution
    if type(inner) in (dist.Poisson, densities.Poisson, _Poisson):
        found = _Poisson(inner.rate, getattr(inner, "log_rate", None))
    elif isinstance(inner, densities.Binomial):
        found = _Binomial(inner.total_count, inner.log_yes, inner.log_no)
    elif isinstance(inner, dist.BinomialProbs):
        found = _Binomial(inner.total_count, jnp.log(inner.probs), jnp.log1p(-inner.probs))
    elif isinstance(inner, dist.BinomialLogits):
        found = _Binomial(inner.total_count, log_sigmoid(inner.logits), log_sigmoid(-inner.logits))
    else:
        raise ModelError(
            f"Fractional counts are for Poisson and binomial models, not {type(inner).__name__}. "
            "For others, write a log-density with gammaln in place of the factorials."
        )
    return found.expand(whole.shape()).to_event(whole.event_dim)
