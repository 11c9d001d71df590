"""Regression: a family whose parameters depend on predictors."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions import constraints

from estimax.data.levels import Labels
from estimax.errors import DataError, ModelError, listed, unknown
from estimax.families import continuous, discrete
from estimax.families.base import (
    Kinds,
    built_on,
    changed,
    extended_by,
    predictor_of,
    remembered,
    require_distribution,
    started_on,
    united,
    with_response,
)
from estimax.families.design import (
    Design,
    Predictors,
    coded,
    column,
    design_for,
    raw_columns,
)
from estimax.families.formula import labels_in
from estimax.families.grouping import Grouping, RandomTerm, without_random_terms
from estimax.latent.effects import is_unbounded
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Interval, Parameter, Real, Simplex
from estimax.model.priors import BuiltIn
from estimax.model.validity import allowed
from estimax.types import Data

type Function = Callable[[Namespace, Data], Array]


@dataclass(frozen=True)
class _Linear:
    """One parameter of a family, as a function of a linear predictor."""

    design: Design
    prefix: str = ""
    inverse_link: Callable[[Array], Array] | None = None
    offset: str | None = None
    random: tuple[RandomTerm, ...] = ()

    def kinds(self, name: str, target: Parameter, observed: str) -> Kinds:
        if not isinstance(target, Interval) and not (type(target) is Simplex and not target.stack):
            raise ModelError(f"{name!r} cannot have a linear predictor. Give it a function.")
        shape, design = target.free_shape, self.design
        classes = target.levels
        if isinstance(target, Simplex):
            classes = classes[1:] or tuple(str(i + 1) for i in range(shape[0]))

        def start(data: Data) -> Array:
            value = jnp.asarray(target.init(data) if callable(target.init) else target.init)
            if isinstance(target, Simplex):
                return jnp.log(value[1:] / value[0])
            found = target.unconstrain(value) - (jnp.mean(data[self.offset]) if self.offset else 0)
            return jnp.where(jnp.isfinite(found), found, 0)

        kinds: Kinds = {}
        if design.intercept:
            known = target.init is not None and self.inverse_link is None
            intercept = Real(shape=shape, init=start if known else None)
            kinds["intercept"] = changed(intercept, levels=classes)
        if design.names:
            beta = Real(shape=(len(design.names), *shape))
            kinds["beta"] = changed(beta, levels=design.names, columns=classes)
        if not (kinds or self.random):
            raise ModelError(f"{name!r} has neither an intercept nor a predictor.")

        def unit(data: Data) -> Array | float:
            is_response = not self.prefix and is_unbounded(target) and self.inverse_link is None
            return jnp.std(data[observed]) / 2 if is_response else 0.5

        fixed = {self.prefix + key: kind for key, kind in kinds.items()}
        return united(fixed, *(term.kinds(shape, classes, unit) for term in self.random))

    def values(self, name: str, target: Parameter, p: Namespace, data: Data) -> dict[str, Array]:
        parts = [p[self.prefix + "intercept"][None]] if self.design.intercept else []
        if self.design.names:
            parts.append(self.design.values(data) @ p[self.prefix + "beta"])
        if self.offset:
            parts.append(data[self.offset].reshape(-1, *[1] * len(target.free_shape)))
        parts += [term.values(p, data) for term in self.random]
        predictor = sum(parts[1:], parts[0])
        if self.inverse_link is not None:
            return {name: _in_range(name, target, self.inverse_link(predictor))}
        if isinstance(target, Simplex):  # the first class is the baseline
            predictor = jnp.pad(predictor, [(0, 0), (1, 0)])
            return {name: jax.nn.softmax(predictor), predictor_of(name): predictor}
        return {name: target.constrain(predictor), predictor_of(name): predictor}

    def added(self, raws: Mapping[str, Data]) -> dict[str, Data]:
        made = self.design.added(raws)
        for term in self.random:
            made |= term.added(raws)
        return made

    def widened(self, raws: Mapping[str, Data]) -> _Linear:
        return replace(self, random=tuple(term.widened(raws) for term in self.random))


def _linear(
    predictors: Predictors,
    data: Data,
    taken: Sequence[str | None],
    prefix: str = "",
    intercept: bool = True,
) -> _Linear:
    random: list[RandomTerm] = []
    if isinstance(predictors, str) and data is not None:
        predictors, random = without_random_terms(predictors, data, prefix)
    taken = *taken, *(name for term in random for name in term.grouping.columns)
    return _Linear(design_for(predictors, data, intercept, taken), prefix, random=tuple(random))


def _in_range(name: str, kind: Parameter, value: Array) -> Array:
    """The user's own link or function may leave the range of a family's parameter."""
    if isinstance(kind, Interval):
        return allowed(value, constraints.interval(kind.low, kind.high), f"the fitted {name}")
    is_simplex = isinstance(kind, Simplex)
    return allowed(value, constraints.simplex, f"the fitted {name}") if is_simplex else value


def regression(
    family: Model,
    predictors: Predictors | Function,
    data: Data = None,
    *,
    params: Mapping[str, Parameter] | None = None,
    observed: str | None = None,
    intercept: bool = True,
    inverse_link: Callable[[Array], Array] | None = None,
    offset: str | None = None,
    groups: str | None = None,
    **others: Predictors | Function,
) -> Model:
    """A family whose mean depends on predictors, linearly or through any function.

    A linear predictor has the parameters `intercept` and `beta`. Its link follows the range of
    the mean: the identity, the logarithm or the logit. For a family of your own, "the mean" is
    its first parameter.

    Args:
        family: The noise, such as `ex.families.gamma()`, or any model with `observed=`.
        predictors: A formula such as `"y ~ x + C(arm) + (x|site)"`; a list of column names; the
            number of columns of the matrix `data["X"]`; or a function `mean(p, data)`.
        data: A table from which a formula or `groups` learns its levels. It is not kept.
        params: The parameters that your functions use.
        observed: The response, if no formula names it. By default the family's, or `"y"`.
        intercept: Whether the linear predictor has one.
        inverse_link: In place of the usual one, such as `jax.scipy.special.ndtr` for a probit.
        offset: A column to add to the linear predictor, such as a log exposure.
        groups: A column whose levels each get a random intercept, `effect`, with a normal prior
            of width `effect_scale`: like `(1|column)`, but without a formula.
        **others: Predictors for the family's other parameters, as in `scale="x"`. Their
            coefficients are named like `scale_intercept` and `scale_beta`.

    Example:
        >>> ex.families.regression(ex.families.student_t(), ["dose", "age"])
        Model(intercept, beta, scale, df; 5 free dimensions)
    """
    require_distribution(family, "A regression")
    main: _Linear | Function
    labels: Labels = ()
    raws = {} if data is None else raw_columns(data)
    if not callable(predictors):
        if groups and data is None:
            raise ModelError("groups= needs a table from which to learn the levels. Pass data too.")
        named = observed or (family.observed if isinstance(family.observed, str) else None)
        main = _linear(predictors, data, (named, offset, groups), intercept=intercept)
        design = main.design
        if observed and design.response not in (None, observed):
            raise ModelError(f"The formula's response is {design.response!r}. Leave observed= out.")
        observed = design.response or observed
        more = [RandomTerm("effect", Grouping.of((groups,), raws))] if groups else []
        main = replace(main, inverse_link=inverse_link, offset=offset, random=(*main.random, *more))
    elif inverse_link or offset or groups or not intercept:
        raise ModelError(
            "intercept=, inverse_link=, offset= and groups= are for a linear predictor. Write "
            "them into the mean function."
        )
    else:
        main = predictors
    observed = observed or (family.observed if isinstance(family.observed, str) else "y")
    if family is discrete.bernoulli() and observed in raws:
        found = column(observed, raws)
        labels = labels_in(found) if found.labels else ()
        if len(labels) > 2:
            raise DataError(f"{observed!r} has the classes {listed(labels)}. Use a multinomial.")
    rules = {
        name: rule
        if callable(rule)
        else _linear(rule, data, (observed, offset, groups), f"{name}_")
        for name, rule in others.items()
    }
    return _assemble(family, main, rules, params or {}, observed, labels)


@remembered
def _assemble(
    family: Model,
    main: _Linear | Function,
    others: Mapping[str, _Linear | Function],
    params: Mapping[str, Parameter],
    observed: str,
    labels: Labels,
) -> Model:
    own, centre = dict(vars(family.params)), getattr(family, "centre", None)
    if centre is not None:
        own = centre.kinds | {name: own[name] for name in own if name not in centre.replaces}
    own = started_on(own, lambda data: with_response(family.observed, data, data[observed]))
    first, *rest = own
    for name in others:
        if name not in rest:
            raise unknown("option or further parameter", name, rest)
    rules = {first: main, **others}
    linear = {name: rule for name, rule in rules.items() if isinstance(rule, _Linear)}
    kinds = united(
        params,
        *(rule.kinds(name, own[name], observed) for name, rule in linear.items()),
        {name: kind for name, kind in own.items() if name not in rules},
    )

    def distribution(p: Namespace, data: Data) -> dist.Distribution:
        values: dict[str, Array] = {}
        for name, rule in rules.items():
            if isinstance(rule, _Linear):
                values |= rule.values(name, own[name], p, data)
            else:
                values[name] = _in_range(name, own[name], jnp.asarray(rule(p, data), float))
        p = extended_by(p, values)
        return family.log_density(extended_by(p, centre.convert(p)) if centre else p, data)

    def prepare(data: Data) -> Data:
        raws = raw_columns(data)
        for rule in linear.values():
            raws |= rule.added(raws)
        if observed in raws and labels:
            raws[observed] = coded(observed, raws[observed], labels)
        if family.observed is not True:
            return family.prepare(raws)
        return raws | {name: family.prepare(raws[name]) for name in raws if name == observed}

    def widen(data: Data) -> Model:
        wider = rules | {name: rule.widened(raw_columns(data)) for name, rule in linear.items()}
        return _assemble(family, wider.pop(first), wider, params, observed, labels)

    if callable(family.priors) or any(name not in kinds for name in family.priors or ()):
        raise ModelError("Give the priors to the regression, with model.replace(priors=...).")
    priors = dict(family.priors or {})
    priors |= {term.name: BuiltIn(term.prior) for rule in linear.values() for term in rule.random}
    return built_on(
        family,
        distribution,
        params=kinds,
        priors=priors or None,
        observed=observed,
        independent=family.independent if len(linear) == len(rules) else None,
        prepare=prepare,
        widen=widen,
        coefficients=tuple(r.prefix + n for r in linear.values() for n in ("intercept", "beta")),
        designs={rule.prefix: rule.design for rule in linear.values()},
        centre=None,
    )


def linear_regression(predictors: Predictors, data: Data = None, **options: Any) -> Model:
    """Normal noise around a linear mean. See `regression` for the arguments.

    `scale` is the maximum likelihood estimate, which divides by n and not by n - p. So the
    errors of R's `lm` are `fit.stderr` times `sqrt(n / (n - p))`, which the fit's table allows for.
    """
    return regression(continuous.normal(), predictors, data, **options)


def logistic_regression(predictors: Predictors, data: Data = None, **options: Any) -> Model:
    """The log odds of a 1, or of the later of two labels. See `regression` for the arguments."""
    return regression(discrete.bernoulli(), predictors, data, **options)


def multinomial_regression(
    predictors: Predictors,
    data: Data = None,
    *,
    classes: int | Sequence[Hashable] | None = None,
    **options: Any,
) -> Model:
    """The log odds of each later class against the first. See `regression` for the arguments.

    `beta` has a row for each predictor and a column for each class but the first. `classes` is
    as for `categorical`, and by default is learnt from `data`.
    """
    if classes is None:
        if data is None:
            raise ModelError("Pass classes=, or a table from which to learn them.")
        name = _linear(predictors, data, ()).design.response
        found = labels_in(column(name or options.get("observed", "y"), raw_columns(data)))
        classes = len(found) if np.array_equal(np.asarray(found), range(len(found))) else found
    return regression(discrete.categorical(classes), predictors, data, **options)


def poisson_regression(predictors: Predictors, data: Data = None, **options: Any) -> Model:
    """Counts with a log-linear mean. See `regression` for the arguments."""
    return regression(discrete.poisson(), predictors, data, **options)


def negative_binomial_regression(
    predictors: Predictors, data: Data = None, **options: Any
) -> Model:
    """Overdispersed counts with a log-linear mean. See `regression` for the arguments."""
    return regression(discrete.negative_binomial(), predictors, data, **options)
