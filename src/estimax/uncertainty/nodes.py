"""A few nodes for each of many densities, for sums that need only be rough but must be quick."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

NODES = 11
_SPACING = 0.45  # in standard deviations, at the centre
_ROUNDS = 5  # of centring and scaling the nodes
_DISTANCES = 30.0 ** np.arange(-9, 7)
_NEGLIGIBLE = 1e-10


def rough_rule(
    log_f: Callable[[Array], Array],
    seen: Array,
    low: ArrayLike,
    high: ArrayLike,
    is_discrete: ArrayLike,
) -> tuple[Array, Array]:
    """Nodes and their masses, along a new first axis, found from one value `seen` of each density.

    `log_f` takes values with such an axis.
    """
    low, high = jnp.asarray(low, float), jnp.asarray(high, float)
    steps = (np.arange(NODES) - NODES // 2).reshape(-1, *[1] * seen.ndim)
    below, above = (jnp.isfinite(end) & jnp.logical_not(is_discrete) for end in (low, high))

    def heights(u: Array) -> tuple[Array, Array]:
        """The values at `u`, on a logarithmic or logit axis, and their log-density on that axis."""
        inside = jnp.where(above, low + (high - low) * jax.nn.sigmoid(u), low + jnp.exp(u))
        y = jnp.where(below, inside, jnp.where(above, high - jnp.exp(-u), u))
        found = log_f(y) + jnp.log(jnp.where(below, y - low, 1) * jnp.where(above, high - y, 1))
        return y, jnp.where(jnp.isfinite(found) & (y <= high), found, -np.inf)

    def refined(_: int, last: tuple[Array, ...]) -> tuple[Array, ...]:
        centre, spread = last[:2]
        stride = jnp.maximum(jnp.round(1.5 * _SPACING * spread), 1)
        lattice = jnp.maximum(jnp.round(centre), low - stride * steps[0]) + stride * steps
        u = jnp.where(is_discrete, lattice, centre + spread * np.sinh(_SPACING * steps))
        widths = jnp.where(is_discrete, 1, np.cosh(_SPACING * steps))
        y, found = heights(u)
        masses = jax.nn.softmax(found + jnp.log(widths), axis=0)
        centre = jnp.sum(masses * u, axis=0)
        deviation = np.sqrt(np.pi / 2) * jnp.sum(masses * jnp.abs(u - centre), axis=0)
        return centre, jnp.maximum(deviation, spread / 4), y, masses

    odds = jnp.where(below, seen - low, 1) / jnp.where(above, high - seen, 1)
    centre = jnp.where(below | above, jnp.nan_to_num(jnp.log(odds), posinf=0, neginf=0), seen)
    # The first spread is the least distance at which the density changes markedly.
    unit = jnp.where(seen == 0, jnp.max(jnp.abs(seen)), jnp.abs(seen))
    unit = jnp.where(below | above | (unit == 0), 1, unit)
    near = heights(centre + unit * np.r_[0, _DISTANCES].reshape(-1, *steps.shape[1:]))[1]
    is_marked = ~(jnp.abs(near[1:] - near[0]) < 0.3)
    spread = unit * jnp.asarray(_DISTANCES)[jnp.argmax(is_marked, axis=0)]
    spread = jnp.where(is_discrete, jnp.sqrt(1 + jnp.abs(seen)), spread)
    blank = jnp.zeros((NODES, *seen.shape))
    *_, y, masses = lax.fori_loop(0, _ROUNDS, refined, (centre, spread, blank, blank))
    return jnp.where(masses > _NEGLIGIBLE, y, seen), jnp.where(masses > _NEGLIGIBLE, masses, 0)
