"""Further starts, and the ranking of what they find."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.results.fit import Report, array_module
from estimax.solve.status import Reason, Status, is_valid, status_of


def another_start(
    objective: Objective, inputs: Inputs, first: Report, key: Array, number: Any
) -> Array:
    """A start on the declared scale. No one scale suits every model, so they take turns."""
    space, given, origin = objective.space, inputs[GIVEN], objective.start(inputs)
    noise_key, data_key = jax.random.split(jax.random.fold_in(key, number))
    noise = jax.random.normal(noise_key, origin.shape)
    found = jnp.where(jnp.isfinite(first.x), first.x, origin)
    size = jnp.abs(found) + jnp.abs(found - origin)
    size = jnp.where(size > 1e-20, size, 1)
    # One observation's worth of uncertainty, which for a location is the spread of the data.
    spread = size
    if first.cov.size:
        leading = jnp.diag(first.cov)[np.flatnonzero(space.independent())]
        spread = jnp.sqrt(leading * first.n_obs)
        spread = jnp.where(spread > 0, spread, size)
    datum = jax.random.choice(data_key, objective.landmarks(inputs), origin.shape)
    choices = [found + spread * noise, datum, found + size * noise, origin + 3 * spread * noise]
    plain = jnp.stack(choices)[number % len(choices)]
    # A scale that collapsed or ran to its bound is no guide.
    centre = jnp.where(
        (status_of(first.reason) == Status.OK) | (first.reason == Reason.KINK), found, origin
    )
    logarithmic = centre + noise * jnp.where(number % 3 == 2, 2.0, 0.7)
    return space.declared(jnp.where(space.ends.logarithmic, logarithmic, plain), given)


def better(best: Report, found: Report) -> Report:
    """For each member, the better report. A valid estimate beats any other, however high."""
    xp = array_module(found.reason)

    def rank(report: Report) -> Any:
        status = status_of(report.reason)
        return 2 * is_valid(report.reason) + 1 * (status == Status.NOT_IDENTIFIED)

    margin = 1e-7 + 1e-14 * xp.abs(xp.nan_to_num(best.value))
    higher = found.value > best.value + margin
    cleaner = (found.value > best.value - margin) & (found.reason < best.reason)
    wins = (rank(found) > rank(best)) | ((rank(found) == rank(best)) & (higher | cleaner))
    return Report(
        *(
            xp.where(xp.reshape(wins, wins.shape + (1,) * (a.ndim - wins.ndim)), a, b)
            for a, b in zip(found, best, strict=True)
        )
    )


def distinct_modes(reports: list[Report]) -> list[Report]:
    modes: list[Report] = []
    for report in sorted((r for r in reports if is_valid(r.reason)), key=lambda r: -r.value):
        errors = np.sqrt(np.diag(report.cov)) if report.cov.size else np.nan
        near = np.where(errors > 0, 0.01 * errors, np.inf)  # without an error, the value decides
        if not any(
            abs(mode.value - report.value) < 1e-5 + 1e-13 * abs(mode.value)
            and np.all(np.abs(mode.estimate - report.estimate) <= near)
            for mode in modes
        ):
            modes.append(report)
    return modes
