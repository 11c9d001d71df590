"""Linear combinations of a fit's parameters, and differences between the levels of a factor."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy import special

from estimax.environment import lenient
from estimax.errors import ModelError, check_level, unknown, warn
from estimax.families.design import Design
from estimax.information.synthetic import one_fit
from estimax.model.model import Model
from estimax.results.delta import Linearised
from estimax.results.fit import Fit
from estimax.results.quick import student, student_note
from estimax.results.table import Cells, Table, Tabular, digits_for

type Weights = Mapping[str, float]
type _Levels = dict[str, Weights]  # each level's effect, in terms of a fit's labels

_CANCELS = 1e-9  # as a share of their sizes, how near to zero the weights of levels must add up


@dataclass(frozen=True, eq=False, repr=False)
class Contrasts(Tabular):
    """Arrays with a value for each contrast, in the order of `names`.

    Attributes:
        stderr: For least squares, the error that R prints: `fit.stderr` times `sqrt(n / (n - p))`.
        df: Student's degrees of freedom; infinite for the normal distribution.
        p_value: Two-sided, for a value of zero, and not adjusted for the number of contrasts.
    """

    names: list[str]
    estimate: np.ndarray
    stderr: np.ndarray
    low: np.ndarray
    high: np.ndarray
    df: np.ndarray
    statistic: np.ndarray
    p_value: np.ndarray
    message: str

    def table(self) -> Table:
        headings = "estimate", "stderr", "low", "high", "df", "statistic", "p_value"
        columns: dict[str, Cells] = {"contrast": self.names}
        columns |= {heading: getattr(self, heading) for heading in headings}
        return Table("Contrasts", columns, [self.message], digits_for(self.estimate, self.stderr))


@lenient
def contrast(
    fit: Fit, *contrasts: str | Weights, level: float = 0.95, model: Model | None = None
) -> Contrasts:
    """Estimates, intervals and tests for weighted sums of parameters or of a factor's levels.

    For weights `c` the estimate is `c' b`, and its variance `c' V c`. Intervals and p-values use
    the t or normal distribution of the fit's own table. Levels differ on the scale of the linear
    predictor, so for a logistic regression a contrast is a log odds ratio.

    Args:
        fit: One fit.
        *contrasts: Each is a factor's name, for every difference between two of its levels; or a
            mapping from labels to weights. A label is one of `fit.names`, or a level such as
            `"arm[placebo]"`. The baseline is a level like any other.
        level: The coverage of each interval.
        model: For the factors of a pickled fit.

    Example:
        >>> table = {"arm": list("aabbcc"), "y": [1.0, 3, 4, 6, 9, 11]}
        >>> fit = ex.mle(ex.families.linear_regression("y ~ arm", table), table)
        >>> found = ex.contrast(fit, {"arm[c]": 1, "arm[a]": -0.5, "arm[b]": -0.5})
        >>> print(found.estimate.round(3), found.stderr.round(3), found.df)
        [6.5] [1.225] [3.]

    References:
        Searle (1971), Linear Models, chapter 5.
    """
    if not isinstance(fit, Fit) or not contrasts:
        raise ModelError('ex.contrast takes a fit, and a factor or weights such as {"b": 1}.')
    check_level(level)
    factors = _Factors(one_fit(fit, "ex.contrast"), model)
    wanted = [weights for each in contrasts for weights in factors.expanded(each)]
    rows = np.array([factors.row(weights) for weights in wanted])
    estimate = np.sum(np.where(rows == 0, 0, rows * np.asarray(fit.optimum.estimate)), axis=1)
    is_sandwich = fit.cov_kind == "sandwich"
    own = np.asarray(fit.freedom(rows)) if is_sandwich else None
    freedom, stretch = student(fit.metadata, fit.n_obs, own)
    df = np.broadcast_to(freedom, estimate.shape).astype(float)
    stderr = stretch * np.asarray(Linearised(estimate, rows, np.asarray(fit.cov)).errors())
    half = special.stdtrit(df, (1 + level) / 2) * stderr
    statistic = estimate / np.where(stderr > 0, stderr, np.nan)  # a fixed value is not tested
    notes = [f"Intervals are Wald's, at {100 * level:g}%.", student_note(df, 1.0, is_sandwich)]
    notes += ["P-values are not adjusted for the number of contrasts."] * (len(rows) > 1)
    if not fit.ok or np.isnan(stderr).any():
        warn(fit.message)
        notes.append(fit.message)
    limits, p_value = (estimate - half, estimate + half), 2 * special.stdtr(df, -abs(statistic))
    names, message = list(map(_spelt, wanted)), " ".join(filter(None, notes))
    return Contrasts(names, estimate, stderr, *limits, df, statistic, p_value, message)


class _Factors:
    """Turns the labels of levels and of parameters into weights over a fit's entries."""

    def __init__(self, fit: Fit, model: Model | None) -> None:
        self._entries = fit.metadata.entries
        self._levels: dict[str, _Levels] = {}
        self._entangled: set[str] = set()
        model = fit.source.model_for(fit.metadata, model) if model else fit.source.model
        self._has_model = model is not None
        while model is not None and not getattr(model, "designs", None):
            model = model.inner
        for prefix, design in getattr(model, "designs", {}).items():
            for name, levels, is_alone in _factors_of(design, prefix):
                self._levels[name] = levels
                if not is_alone:
                    self._entangled.add(name)

    def expanded(self, given: str | Weights) -> list[Weights]:
        if isinstance(given, Mapping) and given:
            return [given]
        if not isinstance(given, str):
            raise ModelError(
                f"A contrast is a factor's name or labels with weights, not {given!r}."
            )
        if given in self._entries.labels:
            return [{given: 1}]
        if not self._has_model:
            raise ModelError(
                "This result has lost its model, which knows its factors. Pass model=."
            )
        if given not in self._levels:
            raise unknown("factor or label", given, [*self._levels, *self._entries.labels])
        return [{later: 1, first: -1} for first, later in combinations(self._levels[given], 2)]

    def row(self, weights: Weights) -> np.ndarray:
        if not all(
            isinstance(w, int | float | np.number) and np.isfinite(w) for w in weights.values()
        ):
            raise ModelError(f"The weights of a contrast must be finite numbers, not {weights}.")
        parts = {label: {label: 1.0} for label in weights}
        for levels in self._levels.values():
            parts |= {label: dict(levels[label]) for label in weights if label in levels}
        row = np.zeros(self._entries.size)
        for label, weight in weights.items():
            for entry, share in parts[label].items():
                row[self._place(entry)] += weight * share
        for name, levels in self._levels.items():
            if used := [weight for label, weight in weights.items() if label in levels]:
                self._check(name, used)
        return row

    def _check(self, name: str, weights: list[float]) -> None:
        if name in self._entangled:
            raise ModelError(
                f"{name!r} is part of an interaction, so how its levels differ depends on other "
                "predictors. Give weights to the labels in fit.names instead."
            )
        if abs(sum(weights)) > _CANCELS * np.abs(weights).sum():
            raise ModelError(
                f"The weights of the levels of {name!r} must add up to zero: only their "
                "differences have a meaning. For the mean at a level, use ex.predict."
            )

    def _place(self, label: str) -> int:
        labels = self._entries.labels
        if label not in labels:
            levels = [each for levels in self._levels.values() for each in levels]
            raise unknown("label", label, [*levels, *labels])
        return labels.index(label)


def _factors_of(design: Design, prefix: str) -> Iterator[tuple[str, _Levels, bool]]:
    """Each factor's name, its levels, and whether no other term reads its column."""
    if design.terms is None:
        return
    spec, names = design.terms.spec, design.terms.names
    for factor, state in spec.factor_contrasts.items():
        read = spec.factor_variables[factor] & set(design.terms.columns)
        terms = [term for term, columns in spec.term_variables.items() if columns & read]
        places = spec.term_indices[terms[0]] if terms else []
        is_alone = len(terms) == 1 and len(terms[0].factors) == 1
        name = prefix + (str(*read) if len(read) == 1 else factor.expr)
        coding = np.asarray(state.get_coding_matrix(reduced_rank=len(places) < len(state.levels)))
        labels = [f"{prefix}beta[{names[place]}]" for place in places]
        effects = (dict(zip(labels, row, strict=True)) if is_alone else {} for row in coding)
        levels = (f"{name}[{level}]" for level in state.levels)
        yield name, dict(zip(levels, effects, strict=True)), is_alone


def _spelt(weights: Weights) -> str:
    """Such as "b - 0.5 a"."""
    parts = (
        f"{'-' if weight < 0 else '+'} {f'{abs(weight):g} ' * bool(abs(weight) != 1)}{label}"
        for label, weight in weights.items()
    )
    return " ".join(parts).removeprefix("+ ")
