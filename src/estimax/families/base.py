"""What the ready-made models share, and what lets one model be built from another."""

import copy
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from estimax.data.layout import View
from estimax.errors import DataError, ModelError, listed
from estimax.families.design import Design
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Parameter
from estimax.model.priors import BuiltIn
from estimax.types import Data

type Observed = str | bool
type Kinds = dict[str, Parameter]
type Density = Callable[[Namespace, Data], Distribution | Array]
type Start = Callable[[Array], tuple[ArrayLike, ...]]  # from the observed values, for each kind

_MOST_REMEMBERED = 32  # models for each function; the oldest goes first, with its compiled code


class Centre(NamedTuple):
    """A family in terms of its mean, where that is not simply its first parameter."""

    kinds: Kinds  # the mean first
    replaces: tuple[str, ...]
    convert: Callable[[Namespace], dict[str, Array]]


class Family(Model):
    """A model that may transform its data on the host, and knows how a regression enters it.

    Attributes:
        expected: For a bare log-density, like `simulate` without a key: the means of the data.
        fractional: For one of counts, makes the one that takes any real count.
    """

    fractional: Callable[[], Density] | None
    centre: Centre | None
    _prepare: Callable[[Data], Data] | None
    _widen: Callable[[Data], Model] | None

    def __init__(
        self,
        log_density: Density,
        params: Mapping[str, Parameter],
        *,
        prepare: Callable[[Data], Data] | None = None,
        widen: Callable[[Data], Model] | None = None,
        centre: Centre | None = None,
        inner: Model | None = None,
        coefficients: tuple[str, ...] = (),
        designs: Mapping[str, Design] | None = None,  # of a regression, by its parameters' prefix
        is_unbounded: Callable[[np.ndarray], bool] | None = None,
        expected: Callable[[Namespace, Data], Data] | None = None,
        fractional: Callable[[], Density] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(log_density, params, **options)
        vars(self).update(centre=centre, inner=inner, is_unbounded=is_unbounded, _prepare=prepare)
        vars(self).update(_widen=widen, _coefficients=coefficients, designs=designs)
        vars(self).update(expected=expected, fractional=fractional)

    def prepare(self, data: Data) -> Data:
        return data if self._prepare is None else self._prepare(data)

    def widened(self, data: Data) -> Model:
        return self if self._widen is None else self._widen(data)

    def replace(self, **changes: Any) -> Model:
        kept = {name: part for name, part in self.prior.parts.items() if isinstance(part, BuiltIn)}
        if kept and "priors" in changes:
            if callable(changes["priors"]):
                raise ModelError(f"Give priors by name, so that {listed(kept)} can keep its own.")
            changes["priors"] = kept | dict(changes["priors"] or {})
        replaced = super().replace(**changes)
        if set(changes) <= {"priors"}:  # the likelihood is the same
            vars(replaced)["is_unbounded"] = self.is_unbounded
        if "log_density" in changes:
            vars(replaced).update(expected=None, fractional=None)
        return replaced


def remembered[**P, T](build: Callable[P, T]) -> Callable[P, T]:
    """Return the same model for the same arguments, since compiled code lives on the model."""
    known: dict[Hashable, T] = {}

    @functools.wraps(build)
    def recall(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            found = known.pop(key := _frozen((args, kwargs)), None)
        except TypeError:  # an argument that cannot be hashed
            return build(*args, **kwargs)
        known[key] = build(*args, **kwargs) if found is None else found
        if len(known) > _MOST_REMEMBERED:
            del known[next(iter(known))]
        return known[key]

    return recall


def _frozen(value: object) -> Hashable:
    if isinstance(value, Mapping):
        return dict, *((name, _frozen(value[name])) for name in value)
    if isinstance(value, np.ndarray):
        return _frozen(value.tolist())
    if isinstance(value, list | tuple):
        return tuple, *map(_frozen, value)
    return type(value), value


def response(observed: Observed | None, data: Data) -> Array:
    return data if observed is True else data[observed]


def with_response(observed: Observed | None, data: Data, values: Array) -> Data:
    """`data` as a model with this `observed` would see it, if it had observed `values`."""
    if observed is True:
        return values
    names = tuple(dict.fromkeys([*data, str(observed)]))
    return View(names, lambda name: values if name == observed else data[name])


def number_or_column(value: object, data: Data) -> Data:
    if not isinstance(value, str):
        return value
    if not isinstance(data, Mapping):
        raise DataError(
            f"The model reads the column {value!r}, but the data are one array. Pass a table, "
            'and give the family observed="column".'
        )
    return data[value]


def changed(kind: Parameter, **attributes: object) -> Parameter:
    kind = copy.copy(kind)
    vars(kind).update(attributes)
    return kind


def started_on(kinds: Mapping[str, Parameter], select: Callable[[Data], Data]) -> Kinds:
    """`kinds`, with each start that reads the data reading `select(data)` instead."""

    def moved(kind: Parameter) -> Parameter:
        init = kind.init
        return changed(kind, init=lambda data: init(select(data))) if callable(init) else kind

    return {name: moved(kinds[name]) for name in kinds}


def started_by(kinds: Kinds, start: Start, observed: Observed | None) -> Kinds:
    """`kinds`, each starting from its place in `start(observed values)`."""

    def entry(place: int) -> Callable[[Data], ArrayLike]:
        return lambda data: start(jnp.asarray(response(observed, data), float))[place]

    return {name: changed(kinds[name], init=entry(i)) for i, name in enumerate(kinds)}


def family(
    distribution: Density, kinds: Kinds, start: Start, observed: Observed, **options: Any
) -> Family:
    if observed is not True and not (isinstance(observed, str) and observed):
        raise ModelError(f"observed must be True or a column's name, not {observed!r}.")
    kinds = started_by(kinds, start, observed)
    return Family(distribution, kinds, observed=observed, independent=True, **options)


def require_distribution(model: Model, purpose: str) -> None:
    check_model(model)
    if model.observed is None:
        raise ModelError(
            f"{purpose} needs a model that returns a distribution: a family, or an ex.Model with "
            "observed=. For a bare log-density on a range, use ex.families.normalized."
        )


def built_on(model: Model, log_density: Density, **changes: Any) -> Family:
    """A model that is like `model` in whatever `changes` leaves out."""
    like: dict[str, Any] = {
        "params": model.params,
        "priors": model.priors,
        "observed": model.observed,
        "independent": model.independent,
        "prepare": model.prepare,
        "centre": getattr(model, "centre", None),
        "coefficients": model.coefficients,
        "designs": getattr(model, "designs", None),
    }
    return Family(log_density, **like | changes)


def united(*groups: Mapping[str, Parameter]) -> Kinds:
    kinds: Kinds = {}
    for group in groups:
        for name in group:
            if name in kinds:
                raise ModelError(f"Two parameters would be called {name!r}. Rename one of them.")
            kinds[name] = group[name]
    return kinds


def extended_by(p: Namespace, values: Mapping[str, Array]) -> Namespace:
    return Namespace({**vars(p), **values})


def predictor_of(name: str) -> str:
    """Where a regression leaves a parameter's logit or logarithm, which keeps more digits."""
    return f"<{name}>"
