"""What may be done to the rows of a model's data, by the proof in `structure.rows`."""

from collections.abc import Iterable

from estimax.errors import ModelError
from estimax.model.objective import Objective
from estimax.structure.program import Program
from estimax.structure.rows import RowProof


def separable_lengths(objective: Objective, lengths: Iterable[int]) -> set[int]:
    """Those numbers of rows between which data may be split or padded without being asked."""
    allowed = objective.model.independent is not False and not objective.model.stochastic
    return _proof(objective).separable(lengths) if allowed and _has_row_terms(objective) else set()


def is_independent(objective: Objective, lengths: Iterable[int] | None = None) -> bool:
    """Whether rows may be dropped or resampled on request. The model's own word counts here.

    The proof is for data sets of these `lengths`, or else of the objective's own.
    """
    if objective.model.independent is not None:
        return objective.model.independent
    lengths = [objective.n_rows] if lengths is None else lengths
    return _has_row_terms(objective) and _proof(objective).is_exchangeable(lengths)


def require_independent(
    objective: Objective, purpose: str, lengths: Iterable[int] | None = None
) -> None:
    _refuse_integral(objective, purpose)
    if not is_independent(objective, lengths):
        raise ModelError(
            f"{purpose} needs each term to depend on its own row alone, and that cannot be shown "
            "for this model (it may be a time series, use something like x.mean(), or pass its "
            "rows to a solver or a callback). Do that step on the data beforehand, or declare "
            "independent=True if changing the rows is what you mean."
        )


def require_droppable(objective: Objective, lengths: Iterable[int] | None = None) -> None:
    """Rows that share effects cannot be resampled, but given those they can be left out."""
    model = objective.model
    if not (model.integral and model.inner and model.inner.independent):
        require_independent(objective, 'missing="drop"', lengths)


def require_terms(objective: Objective, purpose: str) -> None:
    _refuse_integral(objective, purpose)
    if not objective.term_shape:
        raise ModelError(
            f"{purpose} needs one term for each observation, but the log-density returns a total. "
            "Return the terms without summing them."
        )


def _refuse_integral(objective: Objective, purpose: str) -> None:
    if objective.model.integral and not objective.model.independent:
        raise ModelError(
            f"{purpose} needs one term for each observation, but rows that share random effects "
            'make one total. For errors, use ex.bootstrap with kind="parametric".'
        )


def _has_row_terms(objective: Objective) -> bool:
    return objective.n_terms == objective.n_rows and bool(objective.rows)


def _proof(objective: Objective) -> RowProof:
    """One proof serves every number of rows."""
    rest = {name: shape[name in objective.rows :] for name, shape in objective.shapes.items()}

    def trace(rows: int) -> Program:
        return objective.trace(rest | {name: (rows, *rest[name]) for name in objective.rows})

    model = objective.model
    sizes = {n for shape in (*rest.values(), *dict(model.entries.shapes).values()) for n in shape}
    key = "rows", objective.signature.form[:2], objective.rows, tuple(rest.values())
    return model.cached(key, lambda: RowProof(trace, sizes, model.stochastic))
