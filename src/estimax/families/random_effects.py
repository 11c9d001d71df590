"""The effects that a fit integrated out."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import lenient
from estimax.errors import ModelError
from estimax.latent.conditional import Conditional, with_bounds_known
from estimax.latent.marginal import Integral
from estimax.model.entries import Entries
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Fit
from estimax.results.table import Table, Tabular
from estimax.types import Data


@dataclass(frozen=True, eq=False, repr=False)
class RandomEffects(Tabular):
    """The effects by name. Their table has a row for each, under its label.

    Attributes:
        modes: The likeliest values, given the data and the fitted parameters.
        stderr: Their errors if those parameters were known.
        total_stderr: Their errors with the parameters' own uncertainty.
    """

    modes: Namespace
    stderr: Namespace
    total_stderr: Namespace
    _entries: Entries

    def table(self) -> Table:
        """For a batch, it has a row for each effect of each member."""
        name, shape = self._entries.shapes[0]
        lead = self.modes[name].shape[: self.modes[name].ndim - len(shape)]
        parts = {"mode": self.modes, "stderr": self.stderr, "total_stderr": self.total_stderr}
        flat = {key: self._entries.join(each, lead=lead).ravel() for key, each in parts.items()}
        rows = np.arange(len(flat["mode"]))
        found = {"effect": np.resize(self._entries.labels, len(rows))}
        found |= {"member": rows // self._entries.size} if lead else {}
        return Table("Random effects", found | flat)


@lenient
def random_effects(fit: Fit, *, model: Model | None = None, data: Data = None) -> RandomEffects:
    """The effects that a fit integrated out, with their errors.

    The errors are NaN for an effect whose entries constrain each other, such as a simplex.
    """
    task = fit.task_for(model, data)
    if not isinstance(integral := task.model.log_density, Integral) or not integral.effects.names:
        raise ModelError("This fit has no random effects, as those from ex.marginalize have.")
    every, own = integral.effects.model.entries, integral.effects.names
    entries = Entries(tuple(pair for pair in every.shapes if pair[0] in own), every.levels)
    found = map_members(task, _summaries, (fit.cov,), most=16, purpose=for_one_pass(task))
    return RandomEffects(*found, entries)


def _summaries(
    objective: Objective, inputs: Inputs, cov: Array
) -> tuple[Namespace, Namespace, Namespace]:
    def moving(point: Array) -> tuple[dict[str, Array], list[dict[str, Array]]]:
        found = Conditional.at(objective, inputs, point)
        return (modes := found.modes()), [modes, found.variances()]

    slopes, (modes, variances) = jax.jacfwd(moving, has_aux=True)(inputs[GIVEN])
    cov = with_bounds_known(cov)
    more = {name: jnp.sum(each @ cov * each, axis=-1) for name, each in slopes.items()}
    return (
        Namespace(modes),
        Namespace(jax.tree.map(jnp.sqrt, variances)),
        Namespace({name: jnp.sqrt(variances[name] + more[name]) for name in more}),
    )
