"""Pure functions of an objective, compiled once and kept with its model."""

from collections.abc import Callable
from functools import partial

from estimax.accelerate import Purpose, compiled
from estimax.environment import lenient
from estimax.model.objective import Objective
from estimax.placement import placed_for


def kernel_for[T](
    objective: Objective,
    function: Callable[..., T],
    purpose: Purpose = "often",
) -> Callable[..., T]:
    """`function(objective, ...)`. It is the key, so it must not be made anew for each call."""
    kernel = objective.cached(
        (function, purpose), lambda: compiled(partial(function, objective), purpose)
    )

    @lenient
    def call(*args: object) -> T:
        with placed_for(objective.size):
            return kernel(*args)

    return call
