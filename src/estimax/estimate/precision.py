"""Whether data survive being rounded to single precision, where JAX has no other."""

import numpy as np

from estimax.data.columns import describe
from estimax.errors import DataError
from estimax.model.task import Task

_SHARE = 1e-4  # of a column's range that rounding may take


def refuse_blurred(task: Task) -> None:
    for objective, own, shared, _ in task.parts:
        for name in objective.shapes:
            members = np.asarray(own[name][:]) if name in own else np.asarray(shared[name])[None]
            if _is_blurred(members if members.ndim > 1 else members[:, None]):
                raise DataError(
                    f"JAX's 64-bit mode is off, and single precision would blur {describe(name)}. "
                    "Set JAX_ENABLE_X64=1, or centre and rescale the values."
                )


def _is_blurred(members: np.ndarray) -> bool:
    """For any member along the first axis. Its rows are along the second."""
    if members.dtype.itemsize <= 2 or members.dtype == np.float32:
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        error, spread = (
            np.abs(members.astype(np.float32) - members).max(axis=1),
            np.ptp(members, axis=1),
        )
        return bool(np.any(error > _SHARE * np.where(spread > 0, spread, np.abs(members[:, 0]))))
