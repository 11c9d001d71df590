"""Makes a density NaN wherever a distribution's arguments are not allowed.

Inside `jit`, neither NumPyro nor `jax.scipy.stats` checks them, and a negative rate or a
probability above 1 can score better than any valid one. So while a model runs, each such argument
that is out of range is replaced by NaN as it is passed in, however deeply that call is nested.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn
from jax.scipy import stats
from numpyro.distributions import Distribution, constraints

from estimax.interception import intercept
from estimax.structure.program import library_name

type Report = Callable[[str], None]  # is told of each quantity that is out of range, as code runs

# A JAX context, so that a user's own `jit` never shares a trace between checked and unchecked code.
_CHECKING = jax.make_user_context(False)
_MOST_TOTAL = 1 + 1e-5  # of probabilities, which data may hold in single precision

_POSITIVE, _CHANCE = constraints.nonnegative, constraints.unit_interval
_SCIPY: Mapping[str, Mapping[str, constraints.Constraint]] = {  # besides every `scale`
    "bernoulli": {"p": _CHANCE},
    "beta": {"a": _POSITIVE, "b": _POSITIVE},
    "betabinom": {"a": _POSITIVE, "b": _POSITIVE},
    "binom": {"p": _CHANCE},
    "chi2": {"df": _POSITIVE},
    "dirichlet": {"alpha": _POSITIVE},
    "gamma": {"a": _POSITIVE},
    "gennorm": {"beta": _POSITIVE},
    "geom": {"p": _CHANCE},
    "multinomial": {"p": constraints.simplex},
    "nbinom": {"n": _POSITIVE, "p": _CHANCE},
    "pareto": {"b": _POSITIVE},
    "poisson": {"mu": _POSITIVE},
    "t": {"df": _POSITIVE},
    "vonmises": {"kappa": _POSITIVE},
    "wrapcauchy": {"c": _CHANCE},
}


@contextmanager
def checking(report: Report | None = None) -> Iterator[None]:
    _install()
    with _CHECKING(report or _CHECKING.value or True):
        yield


def allowed(value: Any, constraint: constraints.Constraint, quantity: str) -> Any:
    """`value`, with NaN wherever it breaks the constraint. Bounds count as inside."""
    if not (isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)):
        return value
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    if (found := _outside(value, constraint)) is None:
        return value
    outside, rule = found
    if callable(report := _CHECKING.value):
        text = f"{quantity} must be {rule}"
        jax.debug.callback(lambda broken: report(text) if broken else None, jnp.any(outside))
    # As a sum it has the derivatives of `value`, and so adds nothing to their cost.
    return jax.lax.add(
        value, jnp.broadcast_to(jnp.where(outside, np.nan, 0), value.shape).astype(value.dtype)
    )


def _outside(value: Array, constraint: constraints.Constraint) -> tuple[Array, str] | None:
    if isinstance(constraint, type(constraints.simplex)) and value.ndim:
        total = jnp.sum(value, axis=-1, keepdims=True)
        is_negative = jnp.any(value < 0, axis=-1, keepdims=True)
        return is_negative | (total > _MOST_TOTAL), "at least 0 and add up to 1"
    if constraints.is_dependent(constraint) or constraint.is_discrete or constraint.event_dim:
        return None
    low = getattr(constraint, "lower_bound", -np.inf)
    high = getattr(constraint, "upper_bound", np.inf)
    if np.all(np.equal(low, 0)) and np.all(np.isinf(high)):
        return _is_negative(value), "at least 0"
    if np.all(np.isinf(high)):
        return None if np.all(np.isinf(low)) else (value < low, f"at least {np.max(low):g}")
    return (value < low) | (value > high), f"between {np.max(low):g} and {np.min(high):g}"


@jax.jit
def _is_negative(value: Array) -> Array:
    return value < 0


def is_sign_check(eqn: JaxprEqn) -> bool:
    """In a traced program. It makes a cliff only if what it checks can be negative."""
    return library_name(eqn) == "_is_negative"


@cache
def _install() -> None:
    intercept(Distribution.__init__, _check_distribution)
    for name, module in inspect.getmembers(stats, inspect.ismodule):
        rules = {"scale": _POSITIVE, **_SCIPY.get(name, {})}
        for _, function in inspect.getmembers(module, callable):
            is_python = inspect.isfunction(inspect.unwrap(function))
            if is_python and not rules.keys().isdisjoint(inspect.signature(function).parameters):
                intercept(function, partial(_check_call, name, rules))


def _check_distribution(call: MutableMapping[str, object]) -> None:
    """A subclass has stored its arguments by the time that it calls this base class."""
    if not _CHECKING.value:
        return
    own, kind = vars(call["self"]), type(call["self"])
    declared = (vars(each).get("arg_constraints") for each in reversed(kind.__mro__))
    rules = {name: each[name] for each in declared if isinstance(each, dict) for name in each}
    for name in filter(own.__contains__, rules):
        subject = kind.__name__.removesuffix("Probs")
        own[name] = allowed(own[name], rules[name], f"the {name} of a {subject}")


def _check_call(
    module: str, rules: Mapping[str, constraints.Constraint], call: MutableMapping[str, object]
) -> None:
    for name in rules if _CHECKING.value else ():
        if name in call:
            call[name] = allowed(call[name], rules[name], f"{name} in jax.scipy.stats.{module}")
