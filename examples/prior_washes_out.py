"""The posterior, the MAP and the MLE meet as n grows. While n is small, averaging over the
posterior gives a wider prediction than plugging in an estimate."""

import numpy as np
import numpyro.distributions as dist

import estimax as ex

model = ex.Model(
    lambda p, y: dist.Normal(p.mu, p.sigma),
    {"mu": ex.Real(), "sigma": ex.Positive()},
    priors={"mu": dist.Normal(0, 2), "sigma": dist.LogNormal(0, 1)},
    observed=True,
)
data = np.random.default_rng(1).normal(3, 2, 1000)

print("    n     MLE     MAP  posterior mean   sd of a new value: plug-in  predictive")
for n in (5, 50, 1000):
    y = data[:n]
    mle, mode, posterior = ex.mle(model, y), ex.map_estimate(model, y), ex.sample(model, y)
    predictive = np.std(ex.predict(posterior, n=1, draws=20_000).draws)
    estimates = f"{mle.params.mu:7.3f} {mode.params.mu:7.3f} {posterior.mean.mu:15.3f}"
    print(f"{n:5} {estimates} {mle.params.sigma:29.3f} {predictive:11.3f}")
