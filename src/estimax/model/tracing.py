"""Says what to change when a user's function cannot be traced."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from estimax.errors import ModelError

_REMEDIES = {
    jax.errors.TracerArrayConversionError: (
        "passes a traced value to NumPy or SciPy, or indexes a NumPy array with one. Use "
        "jax.numpy and jax.scipy instead: jnp.log for np.log, jnp.asarray(table)[i] for table[i]."
    ),
    jax.errors.TracerBoolConversionError: (
        "uses a traced value in a Python `if`, `and`, `or`, `min` or `max`. Use "
        "jnp.where(condition, a, b), jnp.minimum or jnp.maximum instead."
    ),
    jax.errors.NonConcreteBooleanIndexError: (
        "selects rows with a boolean mask, whose length JAX cannot know. Use "
        "jnp.where(mask, terms, 0) instead."
    ),
    jax.errors.TracerIntegerConversionError: (
        "uses a traced value as a Python integer, such as a list index or a range. Index a "
        "jnp array instead, and keep sizes in ordinary variables outside the data."
    ),
    jax.errors.ConcretizationTypeError: (
        "turns a traced value into a Python number, as float() and the math module do. Use "
        "jax.numpy instead: jnp.log for math.log."
    ),
}


@contextmanager
def explained(subject: str) -> Iterator[None]:
    try:
        yield
    except tuple(_REMEDIES) as error:
        remedy = next(text for kind, text in _REMEDIES.items() if isinstance(error, kind))
        raise ModelError(f"{subject} {remedy}") from error
