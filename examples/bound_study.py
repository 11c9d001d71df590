"""Locate a spot of light on a row of pixels: the MLE attains the bound only with enough photons.

With few photons, background noise is sometimes taken for the spot, and the variance is far above
the Cramér-Rao bound. The centroid, which also averages the background, needs far more.
"""

import warnings

import numpy as np
import numpyro.distributions as dist
from jax.scipy import stats

import estimax as ex

PIXELS = np.arange(-7.0, 8.0)
BACKGROUND = 2.0

model = ex.Model(
    lambda p, d: dist.Poisson(BACKGROUND + p.photons * stats.norm.pdf(d.pixel, p.position, 1.2)),
    {"position": ex.Interval(-7, 7), "photons": ex.Positive()},
    observed="count",
)


def centroid(data):
    signal = np.maximum(data["count"] - BACKGROUND, 0)
    return signal @ data.pixel / signal.sum()


warnings.simplefilter("ignore", ex.FitWarning)  # failures are shown in the last column instead
print("photons  bound on the error  MLE efficiency  centroid efficiency  failed fits")
for photons in (8, 16, 32, 128, 1024):
    found = ex.study(
        model,
        {"position": 0.3, "photons": photons},
        data={"pixel": PIXELS},
        of="position",
        estimators=["mle", centroid],
        replications=2000,
    )
    mle, simple = found.row("mle"), found.row("centroid")
    cells = [f"{row.efficiency:.2f} +- {row.efficiency_error:.2f}" for row in (mle, simple)]
    print(f"{photons:7}  {mle.bound**0.5:18.3f}  {cells[0]:>14}  {cells[1]:>19}  {mle.failed:11}")
