"""Any NumPyro distribution as a model."""

import inspect
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import numpyro.distributions as dist
from numpyro.distributions import constraints

from estimax.errors import ModelError, unknown
from estimax.families.base import (
    Family,
    Kinds,
    Observed,
    changed,
    number_or_column,
    remembered,
    response,
)
from estimax.model.model import Model, arguments_of
from estimax.model.namespace import Namespace
from estimax.model.parameters import Interval, Parameter
from estimax.types import Data


@remembered
def from_distribution(
    distribution: Callable[..., dist.Distribution],
    /,
    *,
    observed: Observed = True,
    **arguments: Parameter | npt.ArrayLike | None,
) -> Model:
    """A model whose parameters are the arguments of a NumPyro distribution.

    Args:
        distribution: A class such as `dist.Gumbel`, or any function that returns a distribution.
        observed: `True` for the data array, or the name of a column.
        **arguments: For any argument, a constant, a column's name, or a kind such as
            `ex.Positive(shape=3)`. The other scalar arguments get their ranges from NumPyro.

    Example:
        >>> ex.families.from_distribution(dist.Gumbel)
        Model(loc, scale; 2 free dimensions)
    """
    if isinstance(distribution, dist.Distribution) or not callable(distribution):
        raise ModelError("Pass the distribution's class, such as dist.Gumbel, without calling it.")
    maker = distribution.__init__ if inspect.isclass(distribution) else distribution
    signature = arguments_of(maker)
    names = [name for name in signature if name not in ("self", "validate_args")]
    for name in arguments:
        if name not in names:
            raise unknown("argument", name, names)
    known = getattr(distribution, "arg_constraints", {})
    kinds: Kinds = {}
    for name in names:
        default = signature[name].default
        if isinstance(given := arguments.get(name), Parameter):
            kinds[name] = given
            del arguments[name]
        elif name not in arguments and (
            default is inspect.Parameter.empty or (name in known and default is not None)
        ):
            kinds[name] = _kind(name, known.get(name))
            if name in ("loc", "scale") and getattr(distribution, "support", 0) is constraints.real:
                kinds[name] = _from_moment(kinds[name], name, observed)
    if not kinds:
        raise ModelError(
            f"Say which of the arguments {', '.join(names)} to estimate, by giving them kinds such "
            "as probs=ex.Interval(0, 1)."
        )

    def build(p: Namespace, data: Data) -> dist.Distribution:
        constants = {name: number_or_column(value, data) for name, value in arguments.items()}
        return distribution(**constants, **{name: p[name] for name in kinds})

    return Family(build, kinds, observed=observed)


def _from_moment(kind: Parameter, name: str, observed: Observed) -> Parameter:
    moment = jnp.mean if name == "loc" else jnp.std
    return changed(kind, init=lambda data: moment(response(observed, data)))


def _kind(name: str, constraint: constraints.Constraint) -> Parameter:
    known = constraint is not None and not constraints.is_dependent(constraint)
    if not known or constraint.is_discrete or constraint.event_dim:
        raise ModelError(
            f"The argument {name!r} is not a continuous scalar with a known range. Give it a "
            f"value, or a kind such as {name}=ex.Positive(shape=3)."
        )
    low = getattr(constraint, "lower_bound", -np.inf)
    return Interval(low, getattr(constraint, "upper_bound", np.inf))
