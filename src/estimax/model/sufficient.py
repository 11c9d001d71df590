"""The objective of a model whose rows enter only through a few sums."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.execute.devices import has_doubles
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.program.sums import InseparableError, Separated, separate

type Centres = Sequence[Array] | Array | None

_LEAST_ROWS = 64  # fewer are not worth the time that looking takes


def for_many_points(objective: Objective, inputs: Inputs) -> Callable[[Any], Array]:
    """The target as a function of `x` alone, with the rows summed beforehand if they can be."""
    if not has_statistics(objective):
        return lambda x: objective(x, inputs)
    centres = separated(objective, inputs).centres
    sums = statistics(objective, inputs, centres)
    return lambda x: from_statistics(objective, x, inputs, sums, centres)


def has_statistics(objective: Objective) -> bool:
    def attempt() -> bool:
        try:
            jax.eval_shape(lambda inputs: separated(objective, inputs), dict(objective.example()))
        except InseparableError:
            return False
        return True

    plain = len(objective.term_shape) == 1 and objective.form.weights != "sampling"
    plain &= objective.n_terms >= _LEAST_ROWS
    return plain and has_doubles() and objective.cached("statistics", attempt)


def separated(
    objective: Objective, inputs: Inputs, centres: Any = None, p: Namespace | None = None
) -> Separated:
    """The features do not depend on `p`, so it is needed only for the coefficients."""
    p = objective.space.entries.split(inputs[GIVEN]) if p is None else p
    return separate(objective.terms, p, objective.data(inputs), objective.weights(inputs), centres)


def statistics(objective: Objective, inputs: Inputs, centres: Centres = None) -> Array:
    features = separated(objective, inputs, centres).features
    if (weights := inputs.get(WEIGHTS)) is not None:
        features = [jnp.where(weights > 0, weights * feature, 0) for feature in features]
    return jnp.stack([jnp.sum(feature) for feature in features])


def from_statistics(
    objective: Objective, x: Any, inputs: Inputs, sums: Array, centres: Centres = None
) -> Array:
    """`objective(x, inputs)`, for the rows that gave these `sums` about these `centres`."""
    p = objective.space.constrain(x, inputs[GIVEN])
    return separated(objective, inputs, centres, p).total(sums) + objective.penalty(x, p)


def off_centre(sums: np.ndarray, count: int) -> np.ndarray:
    """How far each of `count` centres must move for its sums to keep their digits; mostly 0."""
    weight, first, second = sums[len(sums) - 3 * count :].reshape(count, 3).T
    with np.errstate(all="ignore"):
        return np.where(np.abs(first**2 / (weight * second) - 1) < 0.01, first / weight, 0)
