"""Ascent by any optax optimiser, on all the data or on minibatches."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.accelerate import compiled
from estimax.data.arrays import floats, pick
from estimax.environment import is_traced
from estimax.model.independence import require_independent, require_terms
from estimax.model.objective import GIVEN, KEY, WEIGHTS, Inputs, Objective
from estimax.parallel.chunks import progress_bar
from estimax.parallel.kernels import kernel_for
from estimax.placement import placed_for
from estimax.simulate.seeds import Seed, as_generator, as_key
from estimax.solve.newton import off_round_numbers
from estimax.types import Numbers

if TYPE_CHECKING:
    import optax

type Optimiser = optax.GradientTransformation
type _Carry = tuple[Array, optax.OptState]

_STRIDE = 100  # steps in one compiled call


@dataclass(frozen=True)
class Ascent:
    method: Optimiser
    steps: int

    def __call__(
        self, objective: Objective, arrays: Inputs, batch_size: int | None = None, seed: Seed = 0
    ) -> Numbers:
        """The declared parameters after the last step. The loss is the mean over observations."""
        import optax  # on use: small fits should not wait for it

        method, steps, n = self.method, self.steps, objective.n_rows
        names: tuple[str, ...] = ()
        if batch_size is not None and batch_size < n:
            require_terms(objective, "batch_size=")
            require_independent(objective, "batch_size=")
            names = objective.rows + (WEIGHTS,) * (WEIGHTS in arrays)
            objective = objective.with_rows(batch_size)
        rest: Inputs = {
            name: floats(values) for name, values in arrays.items() if name not in names
        }
        optimiser, share = optax.with_extra_args_support(method), objective.n_rows / n

        def stride(
            objective: Objective,
            carry: _Carry,
            batches: Inputs,
            rest: Inputs,
            left: Array,
            key: Array,
        ) -> _Carry:
            def step(i: Array, carry: _Carry) -> _Carry:
                inputs = rest | {name: values[i] for name, values in batches.items()}
                inputs[KEY] = jax.random.fold_in(key, i)

                def loss(x: Array) -> Array:
                    p = objective.at(x, inputs)
                    total = objective.log_likelihood(p, inputs) + share * objective.penalty(x, p)
                    return -total / objective.n_terms

                x, state = carry
                value, gradient = jax.value_and_grad(loss)(x)
                move, state = optimiser.update(
                    gradient, state, x, value=value, grad=gradient, value_fn=loss
                )
                fine = jnp.isfinite(value + jnp.sum(move))
                return jax.tree.map(lambda a, b: jnp.where(fine, a, b), (x + move, state), carry)

            return lax.fori_loop(0, left, step, carry)

        def begin(objective: Objective, inputs: Inputs) -> _Carry:
            x = off_round_numbers(objective.start(inputs))
            return x, optimiser.init(x)

        if is_traced():
            x = stride(
                objective, begin(objective, rest), {}, rest, jnp.asarray(steps), as_key(seed)
            )[0]
            return objective.space.declared(x, rest[GIVEN])

        # Only the latest optimiser's code is kept, since each call of optax.adam makes a new one.
        latest: dict[Hashable, tuple[Callable[..., _Carry], ...]] = objective.cached(
            "optimiser", dict
        )
        if (method, share) not in latest:
            latest.clear()
            latest[method, share] = (
                compiled(partial(begin, objective), "once"),
                compiled(partial(stride, objective), "large"),
            )
        begun, strode = latest[method, share]
        rng = as_generator(seed)

        def draw(count: int) -> Inputs:
            rows = rng.integers(n, size=(count, objective.n_rows * bool(names)))
            return {name: floats(pick(arrays[name], rows)) for name in names}

        carry = begun(rest | {name: values[0] for name, values in draw(1).items()})
        with placed_for(objective.size), progress_bar(steps, " steps") as bar:
            for done in range(0, steps, _STRIDE):
                left = np.int32(min(_STRIDE, steps - done))
                batches, key = draw(_STRIDE), as_key(int(rng.integers(2**62)))
                carry = jax.block_until_ready(strode(carry, batches, rest, left, key))
                bar.update(int(left))
        return np.asarray(kernel_for(objective, _declared, "once")(carry[0], rest[GIVEN]))


def _declared(objective: Objective, x: Array, given: Array) -> Array:
    return objective.space.declared(x, given)
