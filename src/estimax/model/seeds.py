"""Random keys from what users pass as `seed=`."""

import operator
from typing import Any

import jax
import numpy as np

from estimax.errors import ModelError

type Seed = int | jax.Array


def as_key(seed: Any) -> jax.Array:
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return seed
    if np.shape(seed) == (2,):
        return jax.random.wrap_key_data(seed)
    if not hasattr(seed, "__index__"):
        raise ModelError(f"seed must be an integer or a JAX key, not {seed!r}.")
    if isinstance(seed, jax.Array):  # perhaps traced
        return jax.random.key(seed)
    # The same as `jax.random.key`, which would compile.
    words: Any = np.array(divmod(operator.index(seed) % 2**64, 2**32), np.uint32)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def as_generator(seed: Any) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(as_key(seed))))
