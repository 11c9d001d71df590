"""Exact posteriors, which can be updated one batch of data after another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import numpyro.distributions as dist
from scipy import special

from estimax.data import columns
from estimax.environment import lenient
from estimax.errors import DataError, ModelError, check_choice
from estimax.model.namespace import Namespace
from estimax.results.observations import Observations, checksum
from estimax.results.table import Table, Tabular
from estimax.types import Data

_LOG_TWO_PI = math.log(2 * math.pi)


class _Belief(Protocol):
    def allows(self, y: np.ndarray) -> np.ndarray: ...

    def after(self, y: np.ndarray) -> tuple[_Belief, float]:
        """The belief after seeing `y`, and the log probability that it gave to `y` before."""

    def marginals(self) -> dict[str, dist.Distribution]: ...

    def predictive(self) -> dist.Distribution: ...


class _Dirichlet(NamedTuple):
    concentration: np.ndarray

    def allows(self, y: np.ndarray) -> np.ndarray:
        return np.isin(y, np.arange(len(self.concentration)))

    def after(self, y: np.ndarray) -> tuple[_Belief, float]:
        old = self.concentration
        new = old + np.bincount(y.astype(int), minlength=len(old))
        gained = np.sum(special.gammaln(new) - special.gammaln(old))
        return type(self)(new), gained - math.lgamma(new.sum()) + math.lgamma(old.sum())

    def marginals(self) -> dict[str, dist.Distribution]:
        return {"probs": dist.Dirichlet(self.concentration)}

    def predictive(self) -> dist.Distribution:
        return dist.Categorical(self.concentration / self.concentration.sum())


class _Beta(_Dirichlet):
    def marginals(self) -> dict[str, dist.Distribution]:
        return {"prob": dist.Beta(self.concentration[1], self.concentration[0])}

    def predictive(self) -> dist.Distribution:
        return dist.Bernoulli(self.concentration[1] / self.concentration.sum())


class _Gamma(NamedTuple):
    shape: float
    rate: float

    def allows(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y == np.floor(y))

    def after(self, y: np.ndarray) -> tuple[_Belief, float]:
        new = _Gamma(self.shape + y.sum(), self.rate + len(y))
        return new, new.log_constant() - self.log_constant() - special.gammaln(y + 1).sum()

    def log_constant(self) -> float:
        return math.lgamma(self.shape) - self.shape * math.log(self.rate)

    def marginals(self) -> dict[str, dist.Distribution]:
        return {"rate": dist.Gamma(self.shape, self.rate)}

    def predictive(self) -> dist.Distribution:
        return dist.GammaPoisson(self.shape, self.rate)


def _pooled(mean: float, weight: float, y: np.ndarray) -> tuple[float, float, float]:
    """A mean worth `weight` observations, joined by `y`: the new mean, weight and squares."""
    total, gap = weight + len(y), y.mean() - mean
    squares = len(y) * (y.var() + weight / total * gap**2)
    return mean + len(y) / total * gap, total, squares


class _Normal(NamedTuple):
    mean: float
    weight: float
    scale: float

    def allows(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    def after(self, y: np.ndarray) -> tuple[_Belief, float]:
        mean, weight, squares = _pooled(self.mean, self.weight, y)
        fit = squares / self.scale**2 + len(y) * (_LOG_TWO_PI + 2 * math.log(self.scale))
        return _Normal(mean, weight, self.scale), (math.log(self.weight / weight) - fit) / 2

    def marginals(self) -> dict[str, dist.Distribution]:
        return {"loc": dist.Normal(self.mean, self.scale / math.sqrt(self.weight))}

    def predictive(self) -> dist.Distribution:
        return dist.Normal(self.mean, self.scale * math.sqrt(1 + 1 / self.weight))


class _NormalGamma(NamedTuple):
    mean: float
    weight: float
    precision: _Gamma

    def allows(self, y: np.ndarray) -> np.ndarray:
        return np.isfinite(y)

    def after(self, y: np.ndarray) -> tuple[_Belief, float]:
        mean, weight, squares = _pooled(self.mean, self.weight, y)
        precision = _Gamma(self.precision.shape + len(y) / 2, self.precision.rate + squares / 2)
        gained = precision.log_constant() - self.precision.log_constant()
        gained += (math.log(self.weight / weight) - len(y) * _LOG_TWO_PI) / 2
        return _NormalGamma(mean, weight, precision), gained

    def marginals(self) -> dict[str, dist.Distribution]:
        variance = dist.InverseGamma(*self.precision)
        return {"loc": self._student(1 / self.weight), "variance": variance}

    def predictive(self) -> dist.Distribution:
        return self._student(1 + 1 / self.weight)

    def _student(self, factor: float) -> dist.Distribution:
        shape, rate = self.precision
        return dist.StudentT(2 * shape, self.mean, math.sqrt(factor * rate / shape))


@dataclass(frozen=True, eq=False, repr=False)
class Conjugate(Tabular):
    """An exact posterior. `log_evidence` and `n_obs` cover all the data seen so far."""

    family: str
    _belief: _Belief
    log_evidence: float = 0.0
    n_obs: int = 0
    _checksum: float = 0.0

    @property
    def observations(self) -> Observations:
        return Observations(self.n_obs, {columns.ARRAY: self._checksum})

    @property
    def posterior(self) -> Namespace:
        """Each parameter's marginal posterior, as a NumPyro distribution."""
        return Namespace(self._belief.marginals())

    @property
    def predictive(self) -> dist.Distribution:
        """The NumPyro distribution of one more observation."""
        return self._belief.predictive()

    def update(self, data: Data) -> Conjugate:
        """The posterior after these observations too."""
        # Codes for labels would change their meaning between updates, so only numbers will do.
        column = columns.as_numbers(columns.ARRAY, columns.read(columns.ARRAY, data))
        y = np.atleast_1d(np.asarray(column.values, float))
        if y.ndim != 1:
            raise DataError(f"The data must be one column of observations, not of shape {y.shape}.")
        if (rows := np.flatnonzero(~(np.isfinite(y) & self._belief.allows(y)))).size:
            found = f"{y[rows[0]]:g} in {columns.rows_named(rows)}"
            raise DataError(
                f"A {self.family} observation cannot be missing or out of range: {found}."
            )
        if not len(y):
            return self
        belief, gained = self._belief.after(y)
        log_evidence = self.log_evidence + float(gained)
        return Conjugate(
            self.family, belief, log_evidence, self.n_obs + len(y), self._checksum + checksum(y)
        )

    def table(self) -> Table:
        rows = []
        for name, each in self._belief.marginals().items():
            for index, mean in np.ndenumerate(np.asarray(each.mean)):
                label = name + "".join(f"[{i}]" for i in index)
                rows.append((label, float(mean), math.sqrt(np.asarray(each.variance)[index])))
        table = dict(zip(("parameter", "mean", "sd"), zip(*rows, strict=True), strict=True))
        title = f"Exact {self.family} posterior after {self.n_obs:,} observations"
        return Table(title, table, [f"Log evidence {self.log_evidence:.4f}."])


@lenient
def conjugate(
    family: str,
    data: Data = (),
    *,
    prior: dist.Distribution | Mapping[str, float | dist.Distribution],
    scale: float | None = None,
) -> Conjugate:
    """The exact posterior, evidence and predictive under a conjugate prior.

    | `family` | `prior` |
    |---|---|
    | `"bernoulli"` | `dist.Beta` |
    | `"poisson"` | `dist.Gamma` |
    | `"categorical"` | `dist.Dirichlet`; the data are codes from 0 |
    | `"normal"`, with a known `scale` | `dist.Normal` for the mean |
    | `"normal"` | `{"loc": m, "weight": k, "variance": dist.InverseGamma(a, b)}` |

    In the last, the mean has the prior N(m, variance / k).

    Example:
        >>> belief = ex.conjugate("bernoulli", [1, 1, 0], prior=dist.Beta(1, 1)).update([1])
        >>> print(f"{belief.predictive.mean:.4f}")
        0.6667
    """
    check_choice("family", family, ("bernoulli", "poisson", "categorical", "normal"))
    if scale is not None and not (family == "normal" and 0 < scale < math.inf):
        raise ModelError("scale= is the known, positive standard deviation of a normal family.")
    return Conjugate(family, _belief(family, prior, scale)).update(data)


def _belief(family: str, prior: dist.Distribution, scale: float | None) -> _Belief:
    def single(found: object, kind: type[dist.Distribution]) -> dist.Distribution:
        if not isinstance(found, kind) or found.batch_shape:
            raise ModelError(f"The conjugate prior here is one dist.{kind.__name__}.")
        return found

    if family == "bernoulli":
        beta = single(prior, dist.Beta)
        return _Beta(np.array([beta.concentration0, beta.concentration1], float))
    if family == "categorical":
        return _Dirichlet(np.asarray(single(prior, dist.Dirichlet).concentration, float))
    if family == "poisson":
        return _Gamma(float(single(prior, dist.Gamma).concentration), float(prior.rate))
    if scale is not None:
        normal = single(prior, dist.Normal)
        return _Normal(float(normal.loc), float(scale / normal.scale) ** 2, scale)
    complete = isinstance(prior, Mapping) and set(prior) == {"loc", "weight", "variance"}
    if not (complete and prior["weight"] > 0):
        raise ModelError(
            'Pass the known scale=, or prior={"loc": m, "weight": k, "variance": '
            "dist.InverseGamma(a, b)} with k > 0."
        )
    variance = single(prior["variance"], dist.InverseGamma)
    precision = _Gamma(float(variance.concentration), float(variance.rate))
    return _NormalGamma(float(prior["loc"]), float(prior["weight"]), precision)
