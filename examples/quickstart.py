"""Does cold damage the space shuttle's O-rings? One model gives every answer.

Data: the 23 flights before Challenger, from Dalal, Fowlkes and Hoadley (1989), Journal of the
American Statistical Association 84, 945-957.
"""

import jax
import numpyro.distributions as dist

import estimax as ex

# fmt: off
flights = {
    "fahrenheit": [66, 70, 69, 68, 67, 72, 73, 70, 57, 63, 70, 78, 67, 53, 67, 75, 70, 81, 76, 79, 75, 76, 58],  # noqa: E501
    "damage": [0, 1, 0, 0, 0, 0, 0, 0, 1, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0, 1, 0, 1],
}
# fmt: on
model = ex.Model(
    lambda p, d: dist.Bernoulli(logits=p.at_70 + p.slope * (d.fahrenheit - 70)),
    {"at_70": ex.Real(), "slope": ex.Real()},
    priors={"at_70": dist.Normal(0, 2.5), "slope": dist.Normal(0, 0.5)},
    observed="damage",
)

fit = ex.mle(model, flights)
print(fit, ex.cramer_rao(model, fit.params, flights), ex.map_estimate(model, flights), sep="\n\n")

posterior = ex.sample(model, flights, seed=0)
low, high = ex.interval(posterior, lambda p: jax.nn.sigmoid(p.at_70 + p.slope * (31 - 70)))
print(f"\n{posterior}\n\nChance of damage at 31°F: {low:.2f} to {high:.2f}")
