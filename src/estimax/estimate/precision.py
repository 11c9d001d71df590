"""Whether data survive being rounded to single precision."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from estimax.errors import DataError
from estimax.execute.chunks import is_on_device
from estimax.model.columns import describe

_SHARE = 1e-4  # of a column's range that rounding may take


def spoiled(members: Mapping[str, Any]) -> np.ndarray:
    """For each member along the first axis, whether rounding blurs any of its columns."""
    found: Any = np.zeros(1, bool)
    for values in members.values():
        if is_on_device(values) or values.dtype.itemsize <= 2 or values.dtype == np.float32:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            error = np.abs(values.astype(np.float32) - values)
            if error.any():
                spread = np.ptp(values, axis=1) if values.ndim > 1 else 0
                error = error.max(axis=1) if values.ndim > 1 else error
                size = np.abs(values[:, 0] if values.ndim > 1 else values)
                blurred = error > _SHARE * np.where(spread > 0, spread, size)
                found = found | blurred.reshape(len(values), -1).any(axis=1)
    return found


def refuse_spoiled(members: Mapping[str, Any]) -> None:
    for name, values in members.items():
        if spoiled({name: np.asarray(values)}).any():
            raise DataError(
                f"JAX's 64-bit mode is off, and single precision would blur {describe(name)}. "
                "Set JAX_ENABLE_X64=1, or centre and rescale the values."
            )
