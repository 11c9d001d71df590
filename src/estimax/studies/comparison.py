"""Ranks models of the same data by how well they would predict more of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from estimax.environment import lenient
from estimax.errors import ModelError, listed, warn
from estimax.information.synthetic import one_fit
from estimax.results.fit import Fit
from estimax.results.observations import require_same_data
from estimax.results.pareto import psis
from estimax.results.posterior import Posterior
from estimax.results.table import Table, Tabular
from estimax.results.trust import MOST_PARETO_K
from estimax.solve.status import is_valid
from estimax.uncertainty.derived import check_result, pooled

type Result = Fit | Posterior

_BLOCK = 32  # observations whose draws fit in cache


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Tabular):
    """Models from best to worst. Each column is an attribute too, as in `.aic`.

    Attributes:
        names: Of the models.
        columns: For fits: `log_likelihood`, `dimensions`, and `aic` and `bic`, each with its
            `_delta` from the best and its `_weight`. For posteriors: `elpd` and its `error`,
            `p_loo`, `elpd_delta` and its `delta_error`, and the largest `pareto_k`.
        message: Which of them cannot be trusted, if any.
    """

    names: list[str]
    columns: dict[str, np.ndarray]
    message: str

    @property
    def best(self) -> str:
        """The name of the model with the least AIC, or the greatest `elpd`."""
        return self.names[0]

    @property
    def ok(self) -> bool:
        return not self.message

    def __getattr__(self, name: str) -> np.ndarray:
        if name not in vars(self).get("columns", ()):
            raise AttributeError(f"A comparison has no {name!r}; its columns are in .columns.")
        return self.columns[name]

    def table(self) -> Table:
        by = "AIC" if "aic" in self.columns else "leave-one-out prediction (PSIS-LOO)"
        columns = {"model": self.names} | self.columns
        return Table(f"Models ranked by {by}", columns, [self.message], [6] * len(self.names))


@lenient
def compare(
    *results: Result | Sequence[Result] | Mapping[str, Result], check: bool = True
) -> Comparison:
    """Rank maximum likelihood fits by AIC and BIC, or posteriors by PSIS-LOO.

    The log-densities must keep their constants, or their values cannot be compared.

    Args:
        results: Two or more fits or posteriors, or one mapping from names to them.
        check: Whether to refuse results whose data differ. Turn it off if two bare log-densities
            read different covariates under one name.
    """
    given: object = results[0] if len(results) == 1 else results
    if isinstance(given, Sequence):
        given = {f"model {i}": result for i, result in enumerate(given)}
    if not isinstance(given, Mapping) or len(given) < 2:
        raise ModelError("ex.compare needs two or more results, or a mapping from names to them.")
    named = {str(name): one_fit(check_result(given[name]), "ex.compare") for name in given}
    first, *others = named.values()
    if any(type(other) is not type(first) for other in others):
        raise ModelError("Compare fits with fits, and posteriors with posteriors.")
    for other in others:
        require_same_data(first, other, check, in_order=isinstance(first, Posterior))
    fits = {name: each for name, each in named.items() if isinstance(each, Fit)}
    posteriors = {name: each for name, each in named.items() if isinstance(each, Posterior)}
    columns, loss, message = _criteria(fits) if fits else _leave_one_out(posteriors)
    if message:
        warn(message)
    order = np.argsort(loss, kind="stable")
    names = [list(named)[i] for i in order]
    return Comparison(names, {name: values[order] for name, values in columns.items()}, message)


def require_maximum_likelihood(fit: Fit, purpose: str) -> None:
    if fit.metadata.target != "likelihood":
        raise ModelError(
            f"{purpose} needs maximum likelihood fits, not MAP estimates. Use ex.mle, or compare "
            "posteriors with ex.compare or ex.evidence."
        )
    if fit.source.request and fit.source.request.reduce_bias:
        raise ModelError(f"{purpose} needs the likelihood's maximum. Fit without reduce_bias=.")


def _criteria(fits: dict[str, Fit]) -> tuple[dict[str, np.ndarray], np.ndarray, str]:
    for fit in fits.values():
        require_maximum_likelihood(fit, "Comparing by AIC")
        if fit.source.request and fit.source.request.weighting == "sampling":
            raise ModelError("AIC and BIC do not hold with sampling weights. Use ex.wald_test.")
    columns = {
        "log_likelihood": np.array([fit.log_likelihood for fit in fits.values()]),
        "dimensions": np.array([fit.metadata.dimensions for fit in fits.values()]),
    }
    for name in ("aic", "bic"):
        values = np.array([getattr(fit, name) for fit in fits.values()])
        columns |= {name: values, f"{name}_delta": values - values.min()}
        columns[f"{name}_weight"] = special.softmax(-values / 2)
    unsound = [
        f"{n} ({fit.status.name})" for n, fit in fits.items() if not is_valid(fit.optimum.reason)
    ]
    message = f"The criteria assume a well-defined maximum, which is lacking in {listed(unsound)}."
    return columns, columns["aic"], message * bool(unsound)


def _scored(terms: np.ndarray) -> np.ndarray:
    """Each observation's log predictive density without it and with it, and its Pareto k."""
    weights, shapes = psis(-terms)
    both = np.stack([terms + weights, terms - np.log(terms.shape[1])])
    top = both.max(axis=-1)  # SciPy's logsumexp would take longer than the smoothing
    return np.vstack([top + np.log(np.exp(both - top[..., None]).sum(axis=-1)), shapes])


def _leave_one_out(
    posteriors: dict[str, Posterior],
) -> tuple[dict[str, np.ndarray], np.ndarray, str]:
    rows = []
    for posterior in posteriors.values():
        if posterior.source.request and posterior.source.request.weighting:
            raise ModelError("Leaving one out needs unweighted rows. Repeat them instead.")
        terms = pooled(posterior.pointwise())
        blocks = (terms[:, i : i + _BLOCK].T.copy() for i in range(0, terms.shape[1], _BLOCK))
        rows.append(np.hstack(list(map(_scored, blocks))))
    left_out, fitted, shapes = map(np.array, zip(*rows, strict=True))
    elpd, n = left_out.sum(axis=1), left_out.shape[1]
    columns = {
        "elpd": elpd,
        "error": np.sqrt(n * left_out.var(axis=1)),
        "p_loo": fitted.sum(axis=1) - elpd,
        "elpd_delta": elpd.max() - elpd,
        "delta_error": np.sqrt(n * (left_out - left_out[elpd.argmax()]).var(axis=1)),
        "pareto_k": shapes.max(axis=1),
    }
    notes = []
    for (name, posterior), own in zip(posteriors.items(), shapes, strict=True):
        if len(heavy := np.flatnonzero(~(own <= MOST_PARETO_K))):
            notes.append(
                f"In {name}, observations {listed(heavy)} sway the posterior too much (Pareto k "
                f"above {MOST_PARETO_K}): refit without each to score it."
            )
        if not posterior.ok:
            notes.append(f"The posterior of {name} is not ok; read its message.")
    return columns, -elpd, " ".join(notes)
