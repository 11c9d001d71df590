"""What a model says about data that have not been seen: their distribution, and draws from it."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.distributions import Distribution

from estimax.data import columns
from estimax.data.columns import ARRAY, describe
from estimax.errors import ModelError, explained
from estimax.model.distributions import bounds, count_trials, ends, log_prob
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Request, bind, unshaped
from estimax.placement import on_cpu
from estimax.simulate.quadrature import LogDensity, Panels, Rule, over_integers
from estimax.simulate.samplers import draw
from estimax.structure.program import Program
from estimax.types import Data

type Route = Literal["distribution", "support", "simulate"]
type Sampler = Callable[[Array], Inputs]


def observed_column(model: Model) -> str:
    return model.outcome or ARRAY


def can_simulate(model: Model) -> bool:
    return any(way is not None for way in (model.observed, model.simulate, model.support))


def predictor(model: Model) -> Model:
    """The model of a new observation: one that is not censored, say."""
    inner = None if can_simulate(model) else model.inner
    return inner if inner is not None and inner.entries == model.entries else model


def response(objective: Objective) -> str:
    """The column that a distribution or a `support=` describes."""
    if objective.model.observed is not None:
        return observed_column(objective.model)
    if len(objective.rows) != 1 or objective.shapes[objective.rows[0]] != objective.term_shape:
        raise ModelError(
            "support= needs data that are one column of numbers, with one term for each. For "
            "covariates or vectors, give the model observed= or simulate=."
        )
    return objective.rows[0]


def distribution(objective: Objective, p: Namespace, inputs: Inputs) -> Distribution:
    """That of the observed column, with one batch entry for each of its values."""
    found = objective.evaluate(p, inputs)
    shape = objective.shapes[response(objective)]
    batch = shape[: len(shape) - found.event_dim]
    return found if found.batch_shape == batch else found.expand(batch)


def route(objective: Objective) -> Route | None:
    """The most informative way in which the model describes new data, if it has one."""
    model = objective.model
    if model.observed is not None and not objective.cached("reads", lambda: _reads(objective)):
        return "distribution"
    plain = [objective.shapes[name] for name in objective.rows] == [objective.term_shape]
    if model.support is not None and model.observed is None and (plain or not model.simulate):
        return "support"
    return None if model.simulate is None else "simulate"


def refusal(model: Model, purpose: str, otherwise: str = "") -> ModelError:
    cause = (
        "this one's distribution reads the observed values. Give it simulate=."
        if model.observed is not None
        else "this one is a bare log-density. Give it support=(low, high) or simulate=, or "
        "return a distribution and set observed=."
    )
    return ModelError(f"{purpose} needs a model that can simulate, but {cause} {otherwise}".strip())


def require_simulation(objective: Objective, purpose: str, otherwise: str = "") -> Route:
    if (found := route(objective)) is None:
        raise refusal(objective.model, purpose, otherwise)
    return found


def elementwise(objective: Objective, p: Namespace, inputs: Inputs) -> LogDensity:
    """The log-density of each observed value; for `support=`, of any one."""
    if objective.model.observed is not None:
        return lambda y: log_prob(distribution(objective, p, inputs), y)
    name = response(objective)
    return lambda y: objective.terms(p, inputs | {name: y[None]})[0]


def rule(objective: Objective, p: Namespace, inputs: Inputs) -> Rule | None:
    """Nodes that cover each observed value's distribution, if that is one-dimensional."""
    p, inputs = jax.lax.stop_gradient((p, inputs))
    if route(objective) == "support":
        return _panels(objective, p, inputs).rule()
    if route(objective) != "distribution":
        return None
    return rule_for(distribution(objective, p, inputs))


def rule_for(found: Distribution) -> Rule | None:
    if found.event_dim:
        return None
    if not found.is_discrete:
        return Panels(partial(log_prob, found), *bounds(found), found.batch_shape).rule()
    try:
        mean = found.mean
    except NotImplementedError:
        mean = 0.0
    mean = jnp.where(jnp.isfinite(mean), mean, 0)
    try:
        spread = jnp.sqrt(found.variance)
    except NotImplementedError:
        spread = jnp.abs(mean) + 25
    spread = jnp.where(jnp.isfinite(spread), jnp.maximum(spread, 2), jnp.abs(mean) + 25)
    return over_integers(*ends(found), mean, spread, found.batch_shape)


def random_columns(objective: Objective) -> list[str]:
    if objective.model.simulate is None:
        return [response(objective)]
    return objective.cached("random", lambda: sorted(_random_columns(objective)))


def sampler(objective: Objective, p: Namespace, inputs: Inputs) -> Sampler:
    """A function from a key to the columns that are random. Any set-up is done here, once."""
    if objective.model.simulate is not None:
        names = random_columns(objective)
        return lambda key: {n: v for n, v in _own(objective, key, p, inputs).items() if n in names}
    name = response(objective)
    if require_simulation(objective, "Simulation") == "support":
        quantile = _panels(objective, p, inputs).quantile_function()
        return lambda key: {name: quantile(jax.random.uniform(key, objective.shapes[name]))}
    found = distribution(objective, p, inputs)
    count_trials(found)

    def one(key: Array) -> Inputs:
        try:
            return {name: draw(found, key)}
        except NotImplementedError:
            kind = type(found).__name__
            raise ModelError(f"{kind} cannot be sampled. Give the model simulate=.") from None

    return one


def expected(objective: Objective, p: Namespace, inputs: Inputs) -> Inputs:
    """The mean of each column that is random."""
    model = objective.model
    if own := getattr(model, "expected", None):
        with objective.viewing(inputs) as view:
            found = columns.split(own(p, view))
        return {observed_column(model) if name == ARRAY else name: found[name] for name in found}
    if route(objective) == "distribution":
        with suppress(NotImplementedError):
            name, mean = response(objective), distribution(objective, p, inputs).mean
            return {name: jnp.broadcast_to(mean, objective.shapes[name])}
    raise ModelError(
        "expected=True needs a model that returns a distribution with a known mean, and has "
        "observed=; or a binned or joint model made of such."
    )


def each_draw[T](function: Callable[[T], Inputs], items: T) -> Inputs:
    """Map over `items`. A CPU takes them in turn, since vectorised rejection sampling would
    repeat every draw until the last one is accepted."""
    return jax.lax.map(function, items, batch_size=None if on_cpu() else 100)


def as_floats(drawn: Inputs) -> Inputs:
    return {name: jnp.asarray(values, float) for name, values in drawn.items()}


def _panels(objective: Objective, p: Namespace, inputs: Inputs) -> Panels:
    assert objective.model.support is not None
    return Panels(elementwise(objective, p, inputs), *objective.model.support)


def _own(objective: Objective, key: Array, p: Namespace, inputs: Inputs) -> Inputs:
    """What the model's `simulate` returns, checked against the data that it stands in for."""
    assert objective.model.simulate is not None
    with explained("The simulate function"), objective.viewing(inputs) as view:
        found = columns.split(objective.model.simulate(key, p, view))
    if ARRAY in found:
        found = {observed_column(objective.model): found[ARRAY]}
    found = {name: values for name, values in found.items() if name in objective.shapes}
    for name, values in found.items():
        if np.shape(values) != objective.shapes[name]:
            raise ModelError(
                f"simulate returned shape {np.shape(values)} for {describe(name)}, which has shape "
                f"{objective.shapes[name]}. Return data shaped like its third argument."
            )
    return found


def _example(objective: Objective) -> tuple[Namespace, Inputs]:
    return objective.model.entries.abstract(), objective.data(dict(objective.example()))


def _reads(objective: Objective) -> bool:
    """Whether the distribution depends on the values that it describes."""
    p, data = _example(objective)
    name = response(objective)

    def at(y: Array, value: Array, p: Namespace, data: Inputs) -> Array:
        kind = dict(objective.signature.layout)[name]
        return objective.evaluate(p, data | {name: y}).log_prob(value.astype(kind))

    program = Program(at, data[name], data[name], p, data)
    return program.outputs[0] in program.downstream(program.arguments[0])


def _random_columns(objective: Objective) -> set[str]:
    def simulated(seed: Array, p: Namespace, data: Inputs) -> Inputs:
        return _own(objective, jax.random.key(seed), p, data)

    arguments = jax.ShapeDtypeStruct((), np.uint32), *_example(objective)
    program = Program(simulated, *arguments)
    moved = program.downstream([*program.arguments[0], *program.arguments[1]])
    names = sorted(jax.eval_shape(simulated, *arguments))
    if found := {name for name, i in zip(names, program.outputs, strict=True) if i in moved}:
        return found
    raise ModelError(
        "simulate returned nothing random that the log-density reads. Return data in the form of "
        "its third argument: an array, or a mapping with the same column names."
    )


def drawn(model: Model, key: Array | None, p: Namespace, data: Data) -> Data:
    """The random part of `data`, drawn afresh by a model that sits inside another. With no key,
    its mean."""
    raws, request = columns.split(data), Request()
    model.refresh()
    layout = model.layout(raws, lambda _: False)
    inputs = {name: jnp.asarray(raws[name], float) for name, _ in layout}
    objective = bind(model, unshaped(model, layout, {}, request, None)[0], inputs, request)
    found = expected(objective, p, inputs) if key is None else sampler(objective, p, inputs)(key)
    return found.get(columns.ARRAY, found)
