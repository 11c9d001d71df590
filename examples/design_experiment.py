"""Choose when to measure a decay, by the gradient of the Cramér-Rao bound on its rate.

For two unknowns and constant noise, theory says to measure at time zero and a little after one
lifetime. The optimiser is told none of that.
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import optax

import estimax as ex

model = ex.Model(
    lambda p, d: dist.Normal(p.amplitude * jnp.exp(-p.rate * d.time), 0.2),
    {"amplitude": ex.Positive(), "rate": ex.Positive()},
    observed="signal",
)
guess = {"amplitude": 10.0, "rate": 0.5}
LATEST = 10.0


def log_error(times):
    return jnp.log(ex.cramer_rao(model, guess, {"time": times}, of="rate").stderr)


@jax.jit
def improve(times):
    optimiser = optax.adam(0.05)

    def step(_, carry):
        times, state = carry
        move, state = optimiser.update(jax.grad(log_error)(times), state)
        return jnp.clip(times + move, 0, LATEST), state

    return jax.lax.fori_loop(0, 2000, step, (times, optimiser.init(times)))[0]


even = np.linspace(0, LATEST, 12)
for name, times in {"even": even, "designed": np.asarray(improve(even / 4))}.items():
    found = ex.study(model, guess, data={"time": times}, of="rate", replications=5000).row()
    print(f"{name} times: {times.round(2)}")
    print(f"  error of the rate: bound {found.bound**0.5:.5f}, simulated {found.variance**0.5:.5f}")
