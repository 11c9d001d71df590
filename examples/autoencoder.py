"""A variational auto-encoder for handwritten digits, scored beside a Gaussian mixture.

The data are the UCI optical digits (E. Alpaydin and C. Kaynak) that ship with scikit-learn.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.mixture import GaussianMixture

import estimax as ex

PIXELS, HIDDEN, LATENT = 64, 96, 8
rng = np.random.default_rng(0)

# Noise turns the 17 grey levels into continuous values, which can have a density.
levels = rng.permutation(load_digits().data)
images = (levels + rng.random(levels.shape)) / 17
train, test = images[:1500], images[1500:]


def network(name, inputs, outputs):
    return {
        f"{name}_in": ex.Real(init=rng.normal(0, inputs**-0.5, (inputs, HIDDEN))),
        f"{name}_hidden": ex.Real(shape=HIDDEN),
        f"{name}_out": ex.Real(init=rng.normal(0, 0.01, (HIDDEN, 2 * outputs))),
        f"{name}_bias": ex.Real(shape=2 * outputs),
    }


def gaussian(p, name, x):
    """The mean and the width that a network gives for `x`."""
    hidden = jax.nn.silu(x @ p[f"{name}_in"] + p[f"{name}_hidden"])
    mean, width = jnp.split(hidden @ p[f"{name}_out"] + p[f"{name}_bias"], 2, axis=-1)
    return mean, 0.02 + jax.nn.softplus(width)


def bound(p, x, key):
    """log p(x, z) - log q(z | x) at one draw of z. Its mean is at most log p(x)."""
    mean, width = gaussian(p, "encoder", x)
    z = mean + width * jax.random.normal(key, mean.shape)
    latent = norm.logpdf(z) - norm.logpdf(z, mean, width)
    return norm.logpdf(x, *gaussian(p, "decoder", z)).sum(axis=1) + latent.sum(axis=1)


def simulate(key, p, x):
    first, second = jax.random.split(key)
    mean, width = gaussian(p, "decoder", jax.random.normal(first, (len(x), LATENT)))
    return mean + width * jax.random.normal(second, mean.shape)


params = network("encoder", PIXELS, LATENT) | network("decoder", LATENT, PIXELS)
model = ex.Model(bound, params, simulate=simulate, independent=True)
with warnings.catch_warnings(action="ignore", category=ex.FitWarning):  # judged below instead
    adam = optax.adam(optax.cosine_decay_schedule(5e-3, 4000))
    fit = ex.mle(model, train, method=adam, batch_size=128, steps=4000)

# Averaging the bound's exponential over many draws tightens it towards the density itself.
keys = jax.random.split(jax.random.key(1), 500)
bounds = jax.lax.map(lambda key: bound(fit.params, test, key), keys)
score = np.mean(jax.nn.logsumexp(bounds, axis=0) - np.log(len(keys)))

mixture = GaussianMixture(10, reg_covar=1e-3, random_state=0).fit(train)
print("Log-density of a held-out image:")
print(f"  auto-encoder (a lower bound)  {score:.1f}")
print(f"  mixture of 10 Gaussians       {mixture.score(test):.1f}\n\nNew digits:")
drawn = np.clip(ex.simulate(fit, n=8, seed=0), 0, 0.99).reshape(-1, 8, 8)
for line in drawn.swapaxes(0, 1):
    print("  ".join("".join(" .+#"[int(4 * pixel)] for pixel in row) for row in line))
