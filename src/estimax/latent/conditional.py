"""The distribution of the effects given the data and the other parameters, as a Gaussian."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.latent import laplace
from estimax.latent.effects import Effects
from estimax.latent.marginal import Integral
from estimax.latent.plan import Plan
from estimax.latent.systems import Bordered, System
from estimax.model.namespace import Namespace
from estimax.model.objective import Inputs, Objective
from estimax.model.parameters import Interval


class Conditional(NamedTuple):
    effects: Effects
    system: System
    p: Namespace
    peak: laplace.Peak

    @classmethod
    def at(cls, objective: Objective, inputs: Inputs, point: Array) -> Conditional:
        """`point` holds the other parameters, as declared."""
        integral, plan = objective.model.log_density, objective.signature.plan
        assert isinstance(integral, Integral) and isinstance(plan, Plan)
        system = plan.system.inner if isinstance(plan.system, Bordered) else plan.system
        p = objective.space.entries.split(point)
        with objective.viewing(inputs) as data:
            function, start = Integral(integral.effects, integral.options).integrand(p, data)
        return cls(integral.effects, system, p, laplace.peak(system, function, start))

    def modes(self) -> dict[str, Array]:
        return self.effects.values(self.peak.at, self.p)

    def variances(self) -> dict[str, Array]:
        """By the delta method. A multivariate prior mixes each run of `width` coordinates."""
        effects, found, first = self.effects, {}, 0
        for (name, kind), size in zip(effects.kinds.items(), effects.sizes, strict=True):
            width = standard.width or 1 if (standard := effects.standard(name, self.p)) else 1
            runs, first = first + np.arange(size).reshape(-1, width), first + size
            if not isinstance(kind, Interval):
                found[name] = jnp.full(kind.shape, np.nan)
                continue

            def slope(places: Array, name: str = name) -> Array:
                unit = jnp.zeros_like(self.peak.at).at[places].set(1)
                return jax.jvp(lambda u: effects.values(u, self.p)[name], (self.peak.at,), (unit,))[
                    1
                ]

            slopes = jax.vmap(slope)(jnp.asarray(runs.T)).reshape(width, -1, width)
            pairs = np.broadcast_arrays(runs[:, :, None], runs[:, None])
            cov = self.system.covariances(self.peak.factor, *pairs)
            found[name] = jnp.einsum("agi,gab,bgi->gi", slopes, cov, slopes).reshape(kind.shape)
        return found


def with_bounds_known(cov: Array) -> Array:
    """A spread on its bound has no error, and counts as known. A fit with none at all stays so."""
    return jnp.where(jnp.isnan(cov) & ~jnp.all(jnp.isnan(cov)), 0, cov)
