"""The types that every layer shares."""

from typing import Any

import jax
import numpy as np

type Numbers = np.ndarray | jax.Array
"""NumPy's array on the host, and JAX's inside a kernel or a caller's `jit`."""

type Data = Any
"""What users pass as data: an array, a list, a mapping of arrays, or any library's table."""

type Sliceable = Any
"""An array with `shape` that slices into `Numbers`. It may be lazy, as Zarr's and HDF5's are."""
