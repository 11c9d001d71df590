"""Families for counts and classes.

Each takes `observed`: `True` if the data are one array, or the name of a table's column.
"""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from estimax.data import columns
from estimax.errors import ModelError, check_count
from estimax.families import densities
from estimax.families.base import (
    Family,
    Observed,
    changed,
    family,
    number_or_column,
    predictor_of,
    remembered,
    response,
)
from estimax.families.design import coded, raw_columns
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Interval, Positive, Simplex
from estimax.types import Data


def log_chances(p: Namespace, name: str) -> tuple[Array, Array]:
    """The logarithms of a probability and of its complement."""
    logit = vars(p).get(predictor_of(name))
    if logit is None:
        return jnp.log(p[name]), jnp.log1p(-p[name])
    log_yes = jax.nn.log_sigmoid(logit)
    return log_yes, log_yes - logit


@remembered
def bernoulli(*, observed: Observed = True) -> Model:
    """Outcomes of 0 or 1: `scipy.stats.bernoulli(probability)`."""
    return family(
        lambda p, _: densities.Bernoulli(*log_chances(p, "probability")),
        {"probability": Interval(0, 1)},
        lambda y: (jnp.mean(y),),
        observed,
    )


@remembered
def binomial(trials: int | str, *, observed: Observed | None = None) -> Model:
    """Successes in a known number of trials: `scipy.stats.binom(trials, probability)`.

    Args:
        trials: A number, or the name of a column.
        observed: By default the data array, or the column `"y"` if `trials` is a column.
    """
    if not isinstance(trials, str):
        check_count("trials", trials)
    if observed is None:
        observed = "y" if isinstance(trials, str) else True

    def distribution(p: Namespace, data: Data) -> Distribution:
        return densities.Binomial(number_or_column(trials, data), *log_chances(p, "probability"))

    def start(data: Data) -> Array:
        return jnp.mean(response(observed, data)) / jnp.mean(1.0 * number_or_column(trials, data))

    kinds = {"probability": Interval(0, 1, init=start)}
    return Family(distribution, kinds, observed=observed, independent=True)


@remembered
def categorical(classes: int | Sequence[Hashable], *, observed: Observed = True) -> Model:
    """One of several classes, whose counts are `scipy.stats.multinomial(n, probabilities)`.

    Args:
        classes: How many there are, if the data are codes from 0 up; or their labels, in order.
        observed: `True` for the data array, or the name of a column.
    """
    given = np.asarray(classes)
    labels = tuple(dict.fromkeys(given.tolist())) if given.ndim else ()
    k = check_count("The number of classes", len(labels) or classes, 2)
    if labels and len(labels) != given.size:
        raise ModelError(f"The labels of the classes must differ, but they are {classes}.")

    def distribution(p: Namespace, _: Data) -> Distribution:
        logits = vars(p).get(predictor_of("probabilities"))
        logs = jnp.log(p.probabilities) if logits is None else jax.nn.log_softmax(logits)
        return densities.Categorical(logs, validate_args=False)

    def start(y: Array) -> tuple[Array]:
        counts = jnp.stack([jnp.maximum(jnp.sum(y == i), 0.5) for i in range(k)])
        return (counts / jnp.sum(counts),)

    def prepare(data: Data) -> Data:
        if observed is True:
            return coded(columns.ARRAY, data, labels)
        raws = raw_columns(data)
        return raws | {name: coded(name, raws[name], labels) for name in raws if name == observed}

    kinds = {"probabilities": changed(Simplex(k), levels=tuple(map(str, labels)))}
    return family(distribution, kinds, start, observed, prepare=prepare)


@remembered
def poisson(*, observed: Observed = True) -> Model:
    """Counts with mean `rate`: `scipy.stats.poisson(rate)`."""
    return family(
        lambda p, _: densities.Poisson(p.rate, vars(p).get(predictor_of("rate"))),
        {"rate": Positive()},
        lambda y: (jnp.mean(y),),
        observed,
    )


@remembered
def negative_binomial(*, observed: Observed = True) -> Model:
    """Counts with variance `mean + dispersion * mean**2`.

    It is `scipy.stats.nbinom(1 / dispersion, 1 / (1 + dispersion * mean))`. Counts that vary no
    more than a Poisson's give a dispersion of 0, and the status `AT_BOUNDARY`.
    """

    def distribution(p: Namespace, _: Data) -> Distribution:
        return densities.NegativeBinomial(p.mean, p.dispersion, vars(p).get(predictor_of("mean")))

    def start(y: Array) -> tuple[Array, Array]:
        mean = jnp.mean(y)
        return mean, jnp.maximum(jnp.var(y) / mean - 1, 0.05) / mean

    return family(distribution, {"mean": Positive(), "dispersion": Positive()}, start, observed)
