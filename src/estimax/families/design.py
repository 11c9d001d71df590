"""The predictors of a regression: from a formula, from named columns or from one matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.data import columns, levels, pairing
from estimax.data.columns import ARRAY, Column
from estimax.data.levels import Labels
from estimax.errors import DataError, ModelError, check_count
from estimax.families import formula
from estimax.families.formula import Terms
from estimax.types import Data

type Predictors = str | Sequence[str] | int


def raw_columns(data: Data) -> dict[str, Data]:
    """A table's columns by name, still unread."""
    raws = {name: raw for name, raw in columns.split(data).items() if name != ARRAY}
    if not raws:
        raise DataError("This model reads named columns, so pass a table or a mapping of arrays.")
    return raws


def column(name: str, raws: Mapping[str, Data]) -> Column:
    return columns.read(name, formula.raw_column(name, raws))


def coded(name: str, raw: Data, labels: Labels) -> Column:
    """Classes as codes. Numbers stand for themselves if the labels are numbers, else for codes."""
    found = columns.read(name, raw)
    if labels and (found.labels is not None or not isinstance(labels[0], str)):
        found = pairing.recode(name, found, labels)
    elif not levels.are_words(found.labels):
        found = columns.as_numbers(name, found)
    return found._replace(text=False)


@dataclass(frozen=True)
class Design:
    """Equal designs build equal matrices, so that their models can share compiled code."""

    names: tuple[str, ...]
    intercept: bool
    matrix: str | None = None  # the column that holds all the predictors, if one does
    response: str | None = None
    terms: Terms | None = None
    response_terms: Terms | None = None  # if the formula transforms the response

    def values(self, data: Data) -> Array:
        if self.matrix is None:
            return jnp.stack([data[name] for name in self.names], axis=-1)
        found = data[self.matrix]
        if found.shape[1:] != (len(self.names),):
            raise DataError(
                f"The column {self.matrix!r} has shape {found.shape}, but the model needs a "
                f"matrix with one row for each observation and {len(self.names)} columns."
            )
        return found

    def added(self, raws: Mapping[str, Data]) -> dict[str, Data]:
        """The columns that the formula makes. Simulated data may hold those and no others."""
        made = {}
        terms = self.terms if self.names else None
        if terms and (self.matrix not in raws or terms.can_read(raws)):
            made[str(self.matrix)] = terms.matrix(raws)[:, int(self.intercept) :]
        terms = self.response_terms
        if terms and self.response not in raws and terms.can_read(raws):
            made[str(self.response)] = terms.matrix(raws)[:, 0]
        return made


def design_for(
    predictors: Predictors, data: Data, intercept: bool = True, taken: Sequence[str | None] = ()
) -> Design:
    """A dot in a formula leaves out the `taken` columns, which the model reads in other ways."""
    if isinstance(predictors, str):
        return _from_formula(predictors, data, intercept, taken)
    if np.ndim(predictors) == 0:
        count = check_count("The number of predictors", predictors)
        return Design(tuple(map(str, range(count))), intercept, "X")
    return Design(tuple(map(str, predictors)), intercept)  # type: ignore[arg-type]


def _from_formula(text: str, data: Data, intercept: bool, taken: Sequence[str | None]) -> Design:
    if data is None:
        raise ModelError(
            "A formula needs a table from which to learn its columns and levels. Pass the data "
            "too, or give the predictors as a list of column names."
        )
    raws = raw_columns(data)
    left, right = formula.parse(text if intercept else f"{text} - 1", set(raws).difference(taken))
    terms, response, response_terms = formula.learn(right, raws), None, None
    if left is not None:
        response = str(left[0].factors[0].expr)
        response_terms = None if response in raws else formula.learn(left, raws)
        if response_terms is not None and len(response_terms.names) != 1:
            raise ModelError(f"The response {response!r} makes several columns. Name it plainly.")
    has_intercept = terms.names[:1] == ("Intercept",)
    matrix = f"~ {right}"  # two models that meet in one table must not share a name
    names = terms.names[has_intercept:]
    return Design(names, has_intercept, matrix, response, terms, response_terms)
