"""Checks the labels of some data against what a model does with their codes."""

from typing import TYPE_CHECKING

import jax
from numpyro.distributions import OrderedLogistic

from estimax.data import pairing
from estimax.data.columns import describe
from estimax.data.layout import Form, presented
from estimax.data.pairing import Codings
from estimax.errors import DataError, listed
from estimax.model.distributions import unwrapped
from estimax.model.namespace import Namespace
from estimax.model.parameters import Ordered
from estimax.structure.codes import CodeUse, code_use
from estimax.structure.program import Program, has_custom_derivative

if TYPE_CHECKING:
    from estimax.model.model import Model


def suited(model: Model, form: Form, labels: Codings) -> Codings:
    """`labels`, with one coding for columns that index one axis, as home and away teams do.

    It raises if the model ranks labels that have no order.
    """
    if not labels:
        return labels
    use, shared = _use(model, form), dict(labels)
    for name in use.ranked:
        pairing.require_order(name, labels.get(name))
    for names, places in use.alike:
        own = {name: shared[name] for name in sorted(names) if name in shared}
        if len(set(own.values())) > 1 and len(set().union(*own.values())) <= places:
            shared |= dict.fromkeys(own, pairing.united(min(own), own.values()))
    return shared


def require_every_level(model: Model, form: Form, labels: Codings) -> None:
    """Without a fit, codes are unknown if there are fewer labels than places on their axis."""
    for name, places in _use(model, form).places.items() if labels else ():
        if name in labels and len(labels[name]) < places:
            raise DataError(
                f"The model has places for more labels than {describe(name)} holds "
                f"({listed(map(repr, labels[name]))}), so which is which is unknown. Make the "
                "column categorical with every level declared, or pass ex.predict a fit, which "
                "knows its labels."
            )


def _use(model: Model, form: Form) -> CodeUse:
    return model.cached(("codes", form), lambda: _traced(model, form))


def _traced(model: Model, form: Form) -> CodeUse:
    is_ordinal = False

    def terms(p: Namespace, data: dict[str, jax.Array]) -> jax.Array:
        nonlocal is_ordinal
        with model.running(), presented(form.layout, form.codebook, data) as view:
            if model.observed is not None:
                is_ordinal = isinstance(unwrapped(model.log_density(p, view)), OrderedLogistic)
            return model.outline(p, view)

    data = form.abstract()
    program = Program(terms, model.entries.abstract(), data, whole=has_custom_derivative)
    parameters = dict(zip(program.arguments[0], vars(model.params).values(), strict=True))
    ordered = [i for i, kind in parameters.items() if isinstance(kind, Ordered)]
    use = code_use(
        program, dict(zip(sorted(data), program.arguments[1], strict=True)), parameters, ordered
    )
    return use._replace(ranked=use.ranked | {model.outcome or ""}) if is_ordinal else use
