"""A model's random effects as one flat, unconstrained vector, and their joint density."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax

from estimax.errors import ModelError, UnknownNameError
from estimax.latent.small import times
from estimax.latent.systems import Blocks
from estimax.model.distributions import unwrapped
from estimax.model.inspection import is_opaque
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Interval, Parameter
from estimax.simulate.simulation import drawn
from estimax.solve.newton import off_round_numbers
from estimax.structure.program import Program
from estimax.types import Data


class Standard(NamedTuple):
    """An effect with a normal prior, as its mean plus a root of its covariance times noise.

    In terms of that noise, nothing is singular when a spread is 0 or a correlation is 1.
    """

    loc: Array
    root: Array  # with two last axes if the prior is multivariate
    width: int  # of such a prior, or else 0

    def value(self, noise: Array) -> Array:
        return self.loc + (times(self.root, noise) if self.width else self.root * noise)

    def noise(self, value: Array) -> Array:
        if not self.width:
            return (value - self.loc) / self.root
        return times(jnp.linalg.inv(self.root), value - self.loc)


class Effects:
    def __init__(self, model: Model, names: Sequence[str]):
        self.model, self.names = model, tuple(names)

    @property
    def kinds(self) -> dict[str, Parameter]:
        return {name: self.model.prior.kinds[name] for name in self.names}

    @property
    def sizes(self) -> list[int]:
        return [math.prod(kind.free_shape) for kind in self.kinds.values()]

    @property
    def groups(self) -> Blocks:
        """Along their first axes, if those have one length."""
        lengths = {kind.stack[:1] for kind in self.kinds.values()}
        count = lengths.pop()[0] if len(lengths) == 1 and () not in lengths else 1
        return Blocks(count, tuple(size // count for size in self.sizes))

    @property
    def fewest(self) -> int:
        """The length of the shortest first axis, below which any code is in range."""
        return max(min((kind.stack[0] for kind in self.kinds.values() if kind.stack), default=2), 2)

    def free(self, u: Array) -> dict[str, Array]:
        pieces = jnp.split(u, np.cumsum(self.sizes))
        return {
            n: a.reshape(k.free_shape)
            for (n, k), a in zip(self.kinds.items(), pieces[:-1], strict=True)
        }

    def standard(self, name: str, p: Namespace) -> Standard | None:
        if name not in self.model.prior.parts or not is_unbounded(self.kinds[name]):
            return None
        try:
            prior = unwrapped(self.model.prior.distribution(name, p))
        except UnknownNameError:  # it reads other effects
            return None
        if type(prior) is dist.Normal:
            return Standard(prior.loc, prior.scale, 0)
        if type(prior) is dist.MultivariateNormal:
            return Standard(prior.loc, prior.scale_tril, prior.event_shape[0])
        return None

    def values(self, u: Array, p: Namespace) -> dict[str, Array]:
        """Given the other parameters `p`."""
        found: dict[str, Array] = {}
        for name, free in self.free(u).items():
            if standard := self.standard(name, p):
                found[name] = standard.value(free)
            else:
                found[name] = self.kinds[name].at(Namespace(vars(p) | found)).constrain(free)
        return found

    def start(self, p: Namespace, data: Data) -> Array:
        def own(name: str, kind: Parameter) -> Array:
            if kind.init is None:
                return jnp.zeros(kind.free_shape)
            value = jnp.broadcast_to(
                kind.init(data) if callable(kind.init) else kind.init, kind.shape
            )
            standard = self.standard(name, p)
            found = standard.noise(value) if standard else kind.at(p).unconstrain(value)
            return jnp.where(jnp.isfinite(found), found, 0)

        pieces = [own(name, kind).ravel() for name, kind in self.kinds.items()]
        u = jnp.concatenate([jnp.zeros(0), *pieces])
        return lax.stop_gradient(off_round_numbers(u))

    def log_joint(self, u: Array, p: Namespace, data: Data) -> Array:
        """The likelihood times the density of `u`."""
        whole, prior = Namespace(vars(p) | self.values(u, p)), self.model.prior
        total = jnp.sum(self.model.terms(whole, data))
        for name, free in self.free(u).items():
            if self.standard(name, p):
                total -= (jnp.sum(free**2) + free.size * np.log(2 * np.pi)) / 2
                continue
            total += self.kinds[name].at(whole).log_jacobian(free)
            if name in prior.parts:
                total += jnp.sum(
                    prior.log_prob_of(name, prior.distribution(name, whole), whole[name])
                )
        return total

    def simulate(self, key: Array, p: Namespace, data: Data) -> Data:
        """New effects from their priors, and then new data."""
        last, *keys = jax.random.split(key, len(self.names) + 1)
        for (name, kind), key in zip(self.kinds.items(), keys, strict=True):
            prior = self.model.prior.distribution(name, p)
            batch = kind.shape[: len(kind.shape) - prior.event_dim]
            p = Namespace(vars(p) | {name: prior.expand(batch).sample(key)})
        return drawn(self.model, last, p, data)

    def require_smooth_priors(self) -> None:
        prior = self.model.prior
        for name in prior.parts.keys() & self.names:

            def density(value: Array, p: Namespace, name: str = name) -> Array:
                return prior.log_prob_of(name, prior.distribution(name, p), value)

            p = self.model.entries.abstract()
            with self.model.running():
                program = Program(density, p[name], p, whole=is_opaque)
            moving = program.downstream(program.arguments[0])
            steps = (step for step in program.steps if not moving.isdisjoint(step.inputs))
            if is_unbounded(self.kinds[name]) and any(step.name == "abs" for step in steps):
                raise ModelError(
                    f"The prior of the effects {name!r} has a kink, so they have no curvature "
                    "to integrate by. Use a smooth one, such as Student's t, or use ex.sample."
                )


def is_unbounded(kind: Parameter) -> bool:
    return isinstance(kind, Interval) and not any(kind.ends())
