"""Localise 100,000 simulated fluorescent spots, each a 7 by 7 patch of photon counts."""

import time

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

import estimax as ex

ROW, COLUMN = (axis.ravel() for axis in np.mgrid[:7, :7])


def photons(p):
    squared = (COLUMN - p["x"]) ** 2 + (ROW - p["y"]) ** 2
    return p["height"] * jnp.exp(-squared / (2 * p["width"] ** 2)) + p["background"]


model = ex.Model(
    lambda p, counts: dist.Poisson(photons(p)),
    {
        "x": ex.Real(init=3),
        "y": ex.Real(init=3),
        "width": ex.Positive(init=1.3),
        "height": ex.Positive(init=lambda counts: counts.max()),
        "background": ex.Positive(init=lambda counts: counts.min() + 1),
    },
    observed=True,
)

rng = np.random.default_rng(0)
x, y = rng.uniform(2.5, 3.5, (2, 100_000, 1))
patches = rng.poisson(photons({"x": x, "y": y, "width": 1.2, "height": 100, "background": 10}))

start = time.perf_counter()
fits = ex.mle(model, patches.astype(np.uint16), batch=True)
print(f"{fits}\n\n{time.perf_counter() - start:.1f} seconds, compilation included")
print(f"Scatter of x about the truth: {np.std(fits.params.x - x[:, 0]):.4f} pixels")
print(f"Median reported error:        {np.median(fits.stderr.x):.4f} pixels")
