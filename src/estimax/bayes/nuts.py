"""A stretch of NumPyro's NUTS transitions in whitened coordinates, as one pure kernel.

Warm-up and sampling run the same compiled code: lengths, step sizes and the metric are inputs.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer.hmc_util import IntegratorState, build_tree, velocity_verlet

from estimax.bayes.metric import Metric
from estimax.estimate.kernels import value_and_gradient
from estimax.model.objective import Inputs, Objective
from estimax.placement import on_cpu
from estimax.simulate.seeds import GENERATOR
from estimax.solve.derivatives import with_gradient
from estimax.solve.newton import off_round_numbers

MOST_DEPTH = 12
STATS = ("lp", "energy", "acceptance_rate", "step_size", "n_steps", "diverging")


class Orders(NamedTuple):
    """What one member's chains are to do."""

    metric: Metric
    steps: Any
    depth: Any
    target: Any  # acceptance rate
    rate: Any  # at which the step size adapts; 0 holds it, and over 1 lets it leap


class Chain(NamedTuple):
    x: Any
    kick: Any  # a whitened offset from x to start at, shortened until the density there is fair
    step_size: Any
    key: Any


class Record(NamedTuple):
    x: Any
    gradient: Any
    declared: Any
    stats: Any


def stretch_length(objective: Objective) -> int:
    return 500 if objective.space.size <= 500 else 250


def run(objective: Objective, own: Inputs, shared: Inputs, orders: Orders, chains: Chain) -> Record:
    """Leading axes are members, and for `chains` and the result then chains."""

    def member(given: tuple[Inputs, Orders, Chain]) -> Record:
        own, orders, chains = given
        density = value_and_gradient(objective, own | shared)

        def chain(start: Chain) -> Record:
            x, gradient, stats = _walk(density, orders, start, stretch_length(objective))
            declared = objective.map(lambda x: objective.declared(x, own | shared), x)
            return Record(x, gradient, declared, stats)

        return _each(chain, chains)

    return _each(member, (own, orders, chains))


def _each(function: Callable[[Any], Any], items: Any) -> Any:
    """Trees differ in depth, so a CPU takes chains in turn. A GPU has the lanes to spare."""
    if len(jax.tree.leaves(items)[0]) == 1:
        return jax.tree.map(lambda a: a[None], function(jax.tree.map(lambda a: a[0], items)))
    return lax.map(function, items) if on_cpu() else jax.vmap(function)(items)


def _walk(
    density: Callable[[Array], tuple[Array, Array]], orders: Orders, start: Chain, length: int
) -> tuple[Array, Array, Array]:
    metric, centre, size = orders.metric, off_round_numbers(start.x), len(start.x)

    def evaluate(z: Array) -> tuple[Array, Array]:
        value, gradient = density(centre + metric.colour(z))
        return jnp.where(value < np.inf, -value, np.inf), -metric.whiten_gradient(gradient)

    def kinetic(_: Any, momentum: Array) -> Array:
        return jnp.sum(momentum**2) / 2

    def shorten(
        carry: tuple[IntegratorState, Array, Array],
    ) -> tuple[IntegratorState, Array, Array]:
        """The first turn looks at the centre, to know how low a start is too low."""
        _, limit, turn = carry
        z = start.kick * jnp.where((turn > 0) & (turn < 30), 0.5 ** (turn - 1), 0)
        energy, gradient = evaluate(z)
        limit = jnp.where(turn == 0, energy + 20 + 4 * size, limit)
        return IntegratorState(z, z, energy, gradient), limit, turn + 1

    def outside(carry: tuple[IntegratorState, Array, Array]) -> Array:
        state, limit, turn = carry
        fine = (state.potential_energy <= limit) & jnp.isfinite(jnp.sum(state.z_grad))
        return (turn < 2) | (~fine & (turn <= 30))

    zeros = jnp.zeros(size)
    nowhere = IntegratorState(zeros, zeros, zeros[0], zeros)
    first = lax.while_loop(outside, shorten, (nowhere, zeros[0], zeros[0]))[0]
    leapfrog = velocity_verlet(with_gradient(evaluate), kinetic)[1]
    momentum_key, tree_key = jax.random.split(jax.random.wrap_key_data(start.key, impl=GENERATOR))
    momenta = jax.random.normal(momentum_key, (length, size))
    keys = jax.random.split(tree_key, length)

    def transition(i: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, step_size, record = carry
        state = state._replace(r=momenta[i])
        depth = (orders.depth, MOST_DEPTH)
        tree = build_tree(
            leapfrog, kinetic, state, jnp.ones(size), step_size, keys[i], max_tree_depth=depth
        )
        state = IntegratorState(tree.z_proposal, state.r, tree.z_proposal_pe, tree.z_proposal_grad)
        accepted = tree.sum_accept_probs / tree.num_proposals
        stats = (
            -state.potential_energy,
            tree.z_proposal_energy,
            accepted,
            step_size,
            tree.num_proposals,
            tree.diverging,
        )
        rows = state.z, -state.z_grad, jnp.stack([jnp.asarray(stat, zeros.dtype) for stat in stats])
        # Robbins-Monro, which settles in far fewer steps than dual averaging.
        timid = (accepted > 0.999) & (orders.rate > 1)
        error = jnp.where(timid, 0.5, accepted - orders.target)
        step_size *= jnp.exp(orders.rate * error / (1 + i / 8))
        return state, step_size, jax.tree.map(lambda a, row: a.at[i].set(row), record, rows)

    blank = jnp.zeros((length, size)), jnp.zeros((length, size)), jnp.zeros((length, len(STATS)))
    z, gradient, stats = lax.fori_loop(
        0, orders.steps, transition, (first, start.step_size, blank)
    )[2]
    return centre + jax.vmap(metric.colour)(z), gradient, stats
