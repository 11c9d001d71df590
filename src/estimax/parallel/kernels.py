"""Pure functions of an objective, compiled once and kept with its model."""

from collections.abc import Callable
from functools import partial

from estimax.accelerate import Purpose, compiled
from estimax.model.objective import Objective


def kernel_for[T](
    objective: Objective,
    function: Callable[..., T],
    purpose: Purpose = "often",
) -> Callable[..., T]:
    """`function(objective, ...)`. It is the key, so it must not be made anew for each call."""
    return objective.cached(
        (function, purpose), lambda: compiled(partial(function, objective), purpose)
    )
