"""Random effects, integrated out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.data import pairing
from estimax.data.layout import Layout, presented, with_labels
from estimax.environment import is_traced, lenient
from estimax.errors import ModelError, listed, unknown
from estimax.families.base import Family, drawn, extended_by, remembered
from estimax.latent import laplace
from estimax.model.entries import Entries
from estimax.model.model import Model, check_model
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.model.parameters import Interval, Parameter
from estimax.parallel.members import map_members
from estimax.results.fit import Fit
from estimax.results.table import Table, Tabular
from estimax.simulate.simulation import can_simulate
from estimax.types import Data

_MOST_DENSE = 3000  # effects; the derivatives of a larger Hessian would not fit in memory


class Effects:
    """The random effects of a model as one unconstrained matrix, with a row for each group."""

    def __init__(self, model: Model, names: Sequence[str], dense: bool) -> None:
        own = {name: part for name, part in model.prior.parts.items() if name in names}
        self.model = Model.replace(model, priors=own)  # without a family's other built-in priors
        self.kinds = {name: self.model.prior.kinds[name] for name in names}
        lengths = {kind.stack[:1] for kind in self.kinds.values()}
        if not dense and (len(lengths) > 1 or () in lengths):
            raise ModelError(
                f"To fall into groups, {listed(names)} need first axes of one length. For crossed "
                "or nested effects, pass dense=True."
            )
        self.groups = 1 if dense else lengths.pop()[0]
        self.widths = [math.prod(kind.free_shape) // self.groups for kind in self.kinds.values()]
        if sum(self.widths) > _MOST_DENSE:
            raise ModelError(
                f"{sum(self.widths):,} effects that depend on each other are too many; the limit "
                f"is {_MOST_DENSE:,}. Arrange them in independent groups, or use ex.sample."
            )

    def free(self, u: Array) -> dict[str, Array]:
        pieces = jnp.split(u, np.cumsum(self.widths)[:-1], axis=1)
        named = zip(self.kinds.items(), pieces, strict=True)
        return {name: piece.reshape(kind.free_shape) for (name, kind), piece in named}

    def values(self, u: Array) -> dict[str, Array]:
        return {name: self.kinds[name].constrain(free) for name, free in self.free(u).items()}

    def start(self, data: Data) -> Array:
        def own(kind: Parameter) -> Array:
            if kind.init is None:
                return jnp.zeros(kind.free_shape)
            value = kind.init(data) if callable(kind.init) else kind.init
            return kind.unconstrain(jnp.broadcast_to(value, kind.shape))

        pieces = [own(kind).reshape(self.groups, -1) for kind in self.kinds.values()]
        return lax.stop_gradient(jnp.concatenate(pieces, axis=1))

    def log_joint(self, p: Namespace, data: Data) -> laplace.LogJoint:
        def function(u: Array) -> Array:
            whole = extended_by(p, self.values(u))
            jacobian = sum(self.kinds[name].log_jacobian(x) for name, x in self.free(u).items())
            log_prior = self.model.prior.log_prob(whole)
            return jnp.sum(self.model.terms(whole, data)) + log_prior + jacobian

        return function

    def log_marginal(self, p: Namespace, data: Data) -> Array:
        frozen = self.log_joint(lax.stop_gradient(p), data)
        return laplace.log_integral(self.log_joint(p, data), frozen, self.start(data))

    def simulate(self, key: Array, p: Namespace, data: Data) -> Data:
        """New effects from their priors, and then new data."""
        last, *keys = jax.random.split(key, len(self.kinds) + 1)
        for (name, kind), key in zip(self.kinds.items(), keys, strict=True):
            prior = self.model.prior.distribution(name, p)
            batch = kind.shape[: len(kind.shape) - prior.event_dim]
            p = extended_by(p, {name: prior.expand(batch).sample(key)})
        return drawn(self.model, last, p, data)


class Marginal(Family):
    effects: Effects

    def layout(self, raws: Mapping[str, Data], batched: Callable[[str], bool]) -> Layout:
        layout = super().layout(raws, batched)
        if self.effects.groups > 1 and not is_traced() and not any(map(batched, raws)):
            self.cached(("groups", layout), lambda: self._require_groups(layout, raws))
        return layout

    def _require_groups(self, layout: Layout, raws: Mapping[str, Data]) -> None:
        """Explain, for the first data set, what would otherwise only make the density NaN."""

        def coupled(arrays: Inputs) -> Array:
            kinds = vars(self.params)
            p = {n: k.constrain(0.3 * laplace.irregular(k.free_shape)) for n, k in kinds.items()}
            with self.running(), presented(coded, codebook, arrays) as data:
                function, u = self.effects.log_joint(Namespace(p), data), self.effects.start(data)
                u = u + 0.1 * laplace.irregular(u.shape)
                return laplace.is_coupled(function, u, laplace.curvature(function, u)[2])

        found = pairing.read_all(raws, dict(layout))
        arrays = {name: np.asarray(column.values, float) for name, column in found.items()}
        coded, codebook = with_labels(layout, pairing.codings_of(found))
        if jax.jit(coupled)(arrays):
            raise ModelError(
                f"The entries of {listed(self.effects.kinds)} along the first axis are not "
                "independent groups: some term or prior involves two of them. Pass dense=True."
            )


@remembered
@lenient
def marginalize(model: Model, effects: str | Sequence[str], *, dense: bool = False) -> Model:
    """A model of the remaining parameters, with `effects` integrated out by Laplace's method.

    The integrand is the likelihood times the priors of the effects. The result is exact if that
    is Gaussian in them, and otherwise improves with the data in each group. Bounded effects are
    integrated on their unconstrained scale.

    Args:
        model: With a prior for each effect, such as `lambda p: dist.Normal(0, p.spread)`, or with
            that term in its log-density.
        effects: The parameters to integrate out. Their first axis counts independent groups, and
            the cost is linear in its length. The independence is checked.
        dense: For effects that are crossed, nested or serially correlated. The cost is cubic.

    Example:
        >>> table = {"y": [1.0, 2.0, 5.0, 7.0], "school": [0, 0, 1, 1]}
        >>> mixed = ex.families.linear_regression([], table, groups="school")
        >>> ex.marginalize(mixed, "effect")
        Model(intercept, effect_scale, scale; 3 free dimensions)
    """
    check_model(model)
    names = [effects] if isinstance(effects, str) else list(dict.fromkeys(effects))
    for name in names:
        if name not in vars(model.params):
            raise unknown("parameter", name, model.params)
    rest = {name: kind for name, kind in vars(model.params).items() if name not in names}
    if not names or not rest:
        raise ModelError("Integrate out some parameters but not all. For all, use ex.evidence.")
    if callable(model.priors) or model.stochastic:
        raise ModelError(
            "ex.marginalize needs priors by name, to tell those of the effects from the others, "
            "and a log-density that takes no key."
        )
    latent = Effects(model, names, dense)
    proper = all(latent.model.prior.improper(name) is None for name in names)
    found = Marginal(
        latent.log_marginal,
        rest,
        priors={name: prior for name, prior in model.prior.parts.items() if name in rest} or None,
        simulate=latent.simulate if proper and can_simulate(model) else None,
        independent=False,
        prepare=model.prepare,
        inner=model,
    )
    vars(found)["effects"] = latent
    return found


@dataclass(frozen=True, eq=False, repr=False)
class RandomEffects(Tabular):
    """The conditional `modes` of the effects by name, and their standard errors `stderr`."""

    modes: Namespace
    stderr: Namespace
    _entries: Entries

    def table(self) -> Table:
        """For a batch, it has a row for each effect of each member."""
        name, shape = self._entries.shapes[0]
        lead = self.modes[name].shape[: self.modes[name].ndim - len(shape)]
        modes, errors = (self._entries.join(each, lead=lead) for each in (self.modes, self.stderr))
        found = {"effect": np.resize(self._entries.labels, modes.size)}
        found |= {"member": np.arange(modes.size) // self._entries.size} if lead else {}
        return Table("Random effects", found | {"mode": modes.ravel(), "stderr": errors.ravel()})


@lenient
def random_effects(fit: Fit, *, model: Model | None = None, data: Data = None) -> RandomEffects:
    """The likeliest effects, given the data and the fit of a model from `ex.marginalize`.

    The errors take the fitted parameters as known. They are NaN for an effect whose entries
    constrain each other, such as a simplex.
    """
    task = fit.task_for(model, data)
    if not isinstance(task.model, Marginal):
        raise ModelError("This is not the fit of a model from ex.marginalize.")
    every, own = task.model.effects.model.entries, task.model.effects.kinds
    entries = Entries(tuple(pair for pair in every.shapes if pair[0] in own), every.levels)
    found, errors = map_members(task, _conditional)
    return RandomEffects(found, errors, entries)


def _conditional(objective: Objective, inputs: Inputs) -> tuple[Namespace, Namespace]:
    assert isinstance(objective.model, Marginal)
    effects, p = objective.model.effects, objective.given(inputs)
    with objective.viewing(inputs) as data:
        peak = laplace.climb(effects.log_joint(p, data), effects.start(data))
    spread = jnp.sqrt(jnp.sum(peak.axes**2 / peak.pivots[:, None], axis=-1))
    values, errors = jax.jvp(effects.values, (peak.at,), (spread,))
    errors = {
        name: jnp.abs(errors[name]) * (1 if isinstance(kind, Interval) else np.nan)
        for name, kind in effects.kinds.items()
    }
    return Namespace(values), Namespace(errors)
