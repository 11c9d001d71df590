"""What a model computes for data of one shape, as checksums that show whether it has changed."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from estimax.data.layout import Form, presented
from estimax.errors import ModelError
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.snapshot import snapshot
from estimax.structure.digest import digest
from estimax.types import Data


class Stamp(NamedTuple):
    likelihood: bytes
    prior: bytes
    rest: tuple[object, ...]  # starts, simulation and callbacks, on which no result rests

    def of(self, target: str) -> bytes:
        return self.likelihood + (b"" if target == "likelihood" else self.prior)


def stamp(model: Model, form: Form) -> Stamp:
    """As of the model's last `refresh`."""
    return model.cached(("stamp", form), lambda: _traced(model, form))


def require_unchanged(model: Model, form: Form, before: Stamp, target: str) -> None:
    """As of the model's last `refresh`."""
    if stamp(model, form).of(target) != before.of(target):
        raise ModelError(
            "The model has changed since this result was made: a global, a closure or an "
            "attribute that it reads has another value now. Put that back, or fit again. To keep "
            "several versions, make a model for each, binding the value with functools.partial."
        )


def _traced(model: Model, form: Form) -> Stamp:
    p, data = model.entries.abstract(), form.abstract()
    callbacks: list[object] = []

    def checksum(function: Callable[[Namespace, Data], object]) -> bytes:
        def run(p: Namespace, data: Data) -> object:
            with model.running(), presented(form.layout, form.codebook, data) as view:
                return function(p, view)

        try:
            found, own = digest(run, p, data)
        except Exception as error:  # it is explained to the user if and when that part is needed
            return type(error).__name__.encode()
        callbacks.extend(own)
        return found

    def starts(_: Namespace, view: Data) -> object:
        return [kind.init(view) for kind in vars(model.params).values() if callable(kind.init)]

    def draws(p: Namespace, view: Data) -> object:
        return model.simulate and model.simulate(jax.random.key(0), p, view)

    likelihood = checksum(model.outline)
    prior = checksum(lambda p, _: model.prior.log_prob(p)) if model.priors else b""
    rest = checksum(starts), checksum(draws), snapshot(callbacks)
    return Stamp(likelihood, prior, rest)
