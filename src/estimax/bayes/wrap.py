"""`ex.from_numpyro`: a NumPyro model function as an estimax model."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro import handlers
from numpyro.distributions import Distribution, constraints
from numpyro.infer import init_to_feasible
from numpyro.primitives import Messenger

from estimax.data import columns
from estimax.environment import lenient
from estimax.errors import DataError, ModelError
from estimax.model.distributions import log_prob, unmasked, unwrapped
from estimax.model.model import Model
from estimax.model.namespace import Namespace, Values
from estimax.model.parameters import Correlation, Covariance, Ordered, Parameter, Real, Simplex
from estimax.structure.program import Program
from estimax.types import Data, Numbers

type _Site = Mapping[str, Any]  # as NumPyro's trace records one

_STRUCTURED: dict[type, Callable[..., Parameter]] = {
    type(constraints.simplex): Simplex,
    type(constraints.ordered_vector): Ordered,
    type(constraints.positive_ordered_vector): partial(Ordered, low=0),
    type(constraints.positive_definite): Covariance,
    type(constraints.corr_matrix): Correlation,
}


class _WholePlates(Messenger):
    """A subsample is for stochastic methods. Here one would stand for all the rows."""

    def process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "plate":
            size = msg["args"][0]
            msg.update(args=(size, None), value=jnp.arange(size))


class _Wrapped(Model):
    constants: dict[str, Data]
    observed_sites: Callable[[Namespace, Data], list[_Site]]

    def counted(self, p: Namespace, view: Data) -> Array | None:
        sites = self.observed_sites(p, view)
        shapes = [jnp.shape(site["fn"].log_prob(site["value"])) for site in sites]
        masks = [unmasked(site["fn"], shape) for site, shape in zip(sites, shapes, strict=True)]
        if all(mask is None for mask in masks):
            return None
        pairs = zip(masks, shapes, strict=True)
        return (
            _joined([jnp.ones(shape[:1] or 1) if m is None else 1.0 * m for m, shape in pairs]) > 0
        )

    def prepare(self, data: Data) -> Data:
        for name, value in self.constants.items():
            if isinstance(data, Mapping) and not np.array_equal(data.get(name, value), value):
                raise DataError(
                    f"{name!r} was {value!r} when this model was wrapped, and is part of it. Call "
                    "ex.from_numpyro again with the new value."
                )
        return data


@lenient
def from_numpyro(function: Callable[..., object], data: Data) -> Model:
    """Wrap a NumPyro model function. Its latent sites become parameters with their priors.

    Args:
        function: It is called as `function(**data)`, or as `function(data)` for one array.
        data: An example, from which shapes are read. Its plain Python values, such as the size
            of a plate, become part of the model. Its arrays do not.

    Example:
        >>> def coin(y):
        ...     numpyro.sample("y", dist.Bernoulli(numpyro.sample("q", dist.Beta(2, 2))), obs=y)
        >>> flips = {"y": np.array([1, 1, 0, 1])}
        >>> print(f"{ex.map_estimate(ex.from_numpyro(coin, flips), flips).params.q:.4f}")
        0.6667
    """
    raws = columns.split(data)
    plain = (int, float, str, type(None))
    constants = {name: raw for name, raw in raws.items() if isinstance(raw, plain)}
    names = [n for n in raws if n not in constants and not columns.is_table(raws[n])]
    read = {name: columns.read(name, raws[name]) for name in names}
    example = {n: np.asarray(c.values, int if c.labels else None) for n, c in read.items()}
    blanks = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in example.items()}

    def sites(p: Values, view: Data, **substitute: object) -> dict[str, _Site]:
        given = handlers.substitute(
            handlers.seed(_WholePlates(function), 0),
            **substitute or {"data": {name: p[name] for name in p}},
        )
        args = (view,) if names == [columns.ARRAY] else ()
        kwargs = constants | ({} if args else {name: view[name] for name in names})
        trace = handlers.trace(given).get_trace(*args, **kwargs)
        if any(site["type"] == "param" for site in trace.values()):
            raise ModelError("numpyro.param is not supported. Make it a sample site with a prior.")
        return {name: site for name, site in trace.items() if site["type"] == "sample"}

    def viewed(arrays: Mapping[str, Numbers]) -> Data:
        return arrays.get(columns.ARRAY, arrays)

    found = sites({}, viewed(example), substitute_fn=init_to_feasible)
    latent = {name: _kind(name, site) for name, site in found.items() if not site["is_observed"]}
    seen = [name for name, site in found.items() if site["is_observed"]]
    if not latent or not seen:
        raise ModelError("The function needs a latent site and an observed one. Is y in the data?")

    def prior(name: str, p: Namespace) -> Distribution:
        ones = {n: jnp.ones(a.shape, a.dtype) for n, a in blanks.items()}
        return sites(p, viewed(ones))[name]["fn"]

    def log_priors(arrays: Mapping[str, Array], p: Values) -> list[Array]:
        trace = sites(p, viewed(arrays))
        return [trace[name]["fn"].log_prob(p[name]) for name in latent]

    program = Program(log_priors, blanks, {name: found[name]["value"] for name in latent})
    if program.downstream(program.arguments[0]).intersection(program.outputs):
        raise ModelError(
            "A prior reads an array in the data. Bind that array with functools.partial, or write "
            "the site in non-centred form."
        )

    # One plainly observed column lets the model simulate and predict too.
    site = found[seen[0]]
    column = next((name for name in names if site["value"] is example[name]), None)
    column = column if len(seen) == 1 and site["scale"] is None else None

    def observed_sites(p: Namespace, view: Data) -> list[_Site]:
        return list(map(sites(p, view).__getitem__, seen))

    def log_density(p: Namespace, view: Data) -> Distribution | Array:
        found = observed_sites(p, view)
        return found[0]["fn"] if column else _terms(found)

    priors = {name: partial(prior, name) for name in latent}
    kinds = Model(log_density, latent, priors=priors).prior.kinds
    model = _Wrapped(log_density, kinds, priors=priors, observed=column == columns.ARRAY or column)
    vars(model).update(constants=constants, observed_sites=observed_sites)
    return model


def _kind(name: str, site: _Site) -> Parameter:
    support, shape = unwrapped(site["fn"]).support, np.shape(site["value"])
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    if type(support) in _STRUCTURED:
        return _STRUCTURED[type(support)](shape[-1], shape=shape[: len(shape) - support.event_dim])
    if support.is_discrete or support.event_dim or site["scale"] is not None:
        raise ModelError(
            f"The site {name!r} is discrete, scaled, or has a support that no parameter kind has "
            f"({support}). Sum a discrete site out, and use dist.LKJ in place of LKJCholesky."
        )
    return Real(shape=shape)


def _terms(sites: list[_Site]) -> Array:
    parts = []
    for site in sites:
        scale = 1 if site["scale"] is None else site["scale"]
        terms = jnp.atleast_1d(scale * log_prob(site["fn"], site["value"]))
        parts.append(terms.reshape(len(terms), -1).sum(axis=1))
    return _joined(parts)


def _joined(parts: list[Array]) -> Array:
    """Sites of one length are taken to describe the same rows. Otherwise they follow each other."""
    return sum(parts[1:], parts[0]) if len(set(map(len, parts))) == 1 else jnp.concatenate(parts)
