"""Further starts, and the ranking of what they find."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.results.fit import Optimum, array_module
from estimax.solve.status import Reason, Status, is_valid, status_of
from estimax.types import Numbers


def another_start(
    objective: Objective, inputs: Inputs, first: Optimum, key: Array, number: Array
) -> Array:
    """A further start, on the declared scale."""
    space, given, origin = objective.space, inputs[GIVEN], objective.start(inputs)
    noise = jax.random.normal(jax.random.fold_in(key, number), (2, space.size))
    spread = jnp.zeros_like(origin)
    if first.cov.size:
        spread = jnp.sqrt(jnp.diag(first.cov)[np.flatnonzero(space.independent())])
    trusted = (first.reason == Reason.SOUND) | (first.reason == Reason.KINK)
    x = elsewhere(objective, inputs, first.x, spread, trusted, noise, number)
    return space.declared(x, given)


def elsewhere(
    objective: Objective,
    inputs: Inputs,
    found: Array,
    errors: Array,
    trusted: Array,
    noise: Array,
    number: Array,
) -> Array:
    """Another start, given one optimum. No one scale suits every model, so they take turns."""
    origin, landmarks = objective.start(inputs), objective.landmarks(inputs)
    found = jnp.where(jnp.isfinite(found), found, origin)
    size = jnp.abs(found) + jnp.abs(found - origin)
    size = jnp.where(size > 1e-20, size, 1)
    # One observation's worth of uncertainty, which for a location is the spread of the data.
    spread = jnp.where(errors > 0, errors * jnp.sqrt(objective.n_obs(inputs)), size)
    datum = landmarks[(jnp.abs(noise[1]) * 1e6).astype(int) % len(landmarks)]  # any, at random
    z = noise[0]
    choices = [
        datum,
        found + spread * z,
        found + size * z,
        -found + spread * z / 4,
        origin + 3 * spread * z,
    ]
    # A scale that collapsed or ran to its bound is no guide.
    logarithmic = jnp.where(trusted, found, origin) + z * jnp.where(number % 3 == 2, 2.0, 0.7)
    linear = jnp.stack(choices)[number % len(choices)]
    return jnp.where(objective.space.ends.logarithmic, logarithmic, linear)


def better(best: Optimum, found: Optimum) -> Optimum:
    """For each member, the better optimum. A valid estimate beats any other, however high."""
    xp = array_module(found.reason)

    def rank(optimum: Optimum) -> Numbers:
        status = status_of(optimum.reason)
        return 2 * is_valid(optimum.reason) + 1 * (status == Status.NOT_IDENTIFIED)

    # Values within the solver's tolerance and rounding tie; then the milder verdict wins.
    margin = 1e-7 + 1e-14 * xp.abs(xp.nan_to_num(best.value))
    higher = found.value > best.value + margin
    cleaner = (found.value > best.value - margin) & (found.reason < best.reason)
    wins = (rank(found) > rank(best)) | ((rank(found) == rank(best)) & (higher | cleaner))
    masks = (xp.reshape(wins, wins.shape + (1,) * (a.ndim - wins.ndim)) for a in found)
    return Optimum(*map(xp.where, masks, found, best, strict=True))


def distinct_modes(optima: list[Optimum]) -> list[Optimum]:
    """The valid optima, best first, without those that repeat another's value and estimate."""
    modes: list[Optimum] = []
    for optimum in sorted((r for r in optima if is_valid(r.reason)), key=lambda r: -r.value):
        errors = np.sqrt(np.diag(optimum.cov)) if optimum.cov.size else np.nan
        near = np.where(errors > 0, 0.01 * errors, np.inf)  # without an error, the value decides
        if not any(
            abs(mode.value - optimum.value) < 1e-5 + 1e-13 * abs(mode.value)
            and np.all(np.abs(mode.estimate - optimum.estimate) <= near)
            for mode in modes
        ):
            modes.append(optimum)
    return modes
