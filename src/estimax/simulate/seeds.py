"""Random keys from what users pass as `seed=`."""

import jax
import numpy as np

from estimax.errors import ModelError

type Seed = int | jax.Array

GENERATOR = "threefry2x32"  # so that an integer seed means the same whatever JAX's default is


def as_key(seed: Seed) -> jax.Array:
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    if np.shape(seed) == (2,):
        return jax.random.wrap_key_data(jax.numpy.asarray(seed), impl=GENERATOR)
    if not hasattr(seed, "__index__"):
        raise ModelError(f"seed must be an integer or a JAX key, not {seed!r}.")
    if np.ndim(seed):  # an untyped key of the caller's own generator
        return jax.random.wrap_key_data(jax.numpy.asarray(seed))
    number = seed if isinstance(seed, jax.Array) else np.uint64(int(seed) % 2**64)
    return jax.random.key(number, impl=GENERATOR)


def as_generator(seed: Seed) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(seed))))
