"""Whether data look like those that their fitted model would give."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from estimax.environment import lenient
from estimax.errors import ModelError, check_choice, check_count, warn
from estimax.estimate.engine import Settings
from estimax.families import densities, residuals
from estimax.information.synthetic import draw_data
from estimax.model.distributions import ends, unwrapped
from estimax.model.model import Model
from estimax.model.objective import Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import map_members
from estimax.results.fit import Fit
from estimax.simulate.seeds import Seed, as_key
from estimax.simulate.simulation import require_simulation
from estimax.solve.status import has_maximum
from estimax.studies.comparison import require_maximum_likelihood
from estimax.studies.hypotheses import Test, asymptotic
from estimax.studies.replicates import blocks, refit
from estimax.studies.resampling import require_unweighted
from estimax.types import Data
from estimax.uncertainty.profiles import require_likelihood

_PURPOSE = "A goodness-of-fit test"
_LEAST_VARIANCE = 5.0  # of every count, for Pearson's statistic to be about chi-squared
_GROUPS = 10  # into which Hosmer and Lemeshow sort binary rows
_TIE = 1e-6  # statistics this close are equal but for the solver's tolerance
_WITHOUT_DISPERSION = dist.Poisson, dist.BinomialProbs, dist.BinomialLogits, densities.Binomial


@lenient
def goodness_of_fit(
    fit: Fit,
    statistic: str | None = None,
    *,
    replications: int = 999,
    seed: Seed = 0,
    model: Model | None = None,
    data: Data = None,
) -> Test:
    """Test the model itself, against no alternative in particular.

    | `statistic` | Is | The default for |
    |---|---|---|
    | `"pearson"` | The sum of `(y - mean)^2 / variance` | Poisson and binomial counts |
    | `"hosmer-lemeshow"` | The same for the totals of ten groups, by fitted mean | Binary rows |
    | `"anderson-darling"` | How far the quantile residuals are from normal | All others |

    Pearson's statistic is referred to chi-squared if every Poisson or binomial count has a variance
    of 5 or more. Any other p-value comes from data that are drawn from the fit and fitted again.

    Args:
        fit: One maximum likelihood fit, of a model of single numbers with `observed=`.
        statistic: As above.
        replications: How many data sets to draw, if any are.
        seed: For those.
        model: For a pickled fit.
        data: For a pickled fit.

    Example:
        >>> test = ex.goodness_of_fit(ex.mle(ex.families.poisson(), [10, 20, 30]))
        >>> print(f"{test.statistic:.1f} {test.df} {test.p_value:.4f}")
        10.0 2 0.0067

    References:
        Hosmer and Lemeshow (1980), Communications in Statistics A 9, 1043. Stute, González
        Manteiga and Presedo Quindimil (1993), Metrika 40, 243.
    """
    require_likelihood(fit, _PURPOSE)
    require_maximum_likelihood(fit, _PURPOSE)
    task = residuals.task_with_distribution(fit, _PURPOSE, model, data)
    require_unweighted(task, _PURPOSE)
    count, key = check_count("replications", replications), as_key(seed)
    if not has_maximum(fit.optimum.reason):
        raise ModelError(f"{_PURPOSE} needs a maximum. This fit is {fit.message}")
    is_binary, least, size = np.array(map_members(task, _outline), float)
    usual = "hosmer-lemeshow" if is_binary else "anderson-darling" if np.isnan(least) else "pearson"
    check_choice("statistic", statistic := statistic or usual, _STATISTICS)
    if is_binary and statistic != usual:
        raise ModelError(
            f"For binary rows, {statistic!r} says next to nothing about the fit, and neither does "
            'the deviance. Use "hosmer-lemeshow".'
        )
    if (df := int(size) - fit.metadata.dimensions) < 1:
        raise ModelError(f"{_PURPOSE} needs more observed values than free parameters.")
    own, others = jax.random.split(jax.random.fold_in(key, 2**31))
    name, found = statistic.title(), float(map_members(task, _Statistic(statistic), (own,)))
    if np.isnan(found):
        raise ModelError(f"The fitted distribution has no {name} statistic. Try another.")
    if statistic == "pearson" and least >= _LEAST_VARIANCE and fit.ok:
        return asymptotic(name, found, df, False)

    require_simulation(task.objective, _PURPOSE)
    null = _replicated(task, _Statistic(statistic), count, key, others)
    valid = null[~np.isnan(null)]
    p = (1 + np.sum(valid >= found - _TIE)) / (1 + len(valid))
    test = Test(name, found, df, p, "simulation", null_statistics=valid, failed=count - len(valid))
    kind = "binary rows" if is_binary else "small counts" if least < _LEAST_VARIANCE else ""
    message = f"The chi-squared distribution is not valid for {kind or 'this statistic here'}."
    if test.failed:
        warn(lost := f"Of {count:,} replicates, {test.failed:,} failed and were left out.")
        message += f" {lost}"
    return replace(test, message=message, error=np.sqrt(p * (1 - p) / max(len(valid), 1)))


def _replicated(
    task: Task, statistic: _Statistic, count: int, key: Array, noise: Array
) -> np.ndarray:
    """The statistic of each data set that is drawn from the fit; NaN if that has no maximum."""
    keys, pieces = np.asarray(jax.random.key_data(jax.random.split(noise, count))), []
    for first, size in blocks(task, count):
        fits = refit(task, draw_data(task, key, size, first), Settings())
        found = map_members(fits.task(), statistic, (keys[first : first + size],))
        pieces.append(np.where(has_maximum(fits.optimum.reason), found, np.nan))
    return np.concatenate(pieces)


def _outline(objective: Objective, inputs: Inputs) -> tuple[Array, Array, int]:
    """Whether the rows are binary; for counts with no dispersion, the least variance; and how many
    values there are."""
    found, y = residuals.fitted(objective, inputs)
    is_binary = found.is_discrete & jnp.all(jnp.asarray(ends(found)[1]) <= 1)
    is_plain = isinstance(unwrapped(found), _WITHOUT_DISPERSION)
    return is_binary, jnp.min(found.variance) if is_plain else jnp.asarray(np.nan), y.size


def _pearson(found: dist.Distribution, y: Array, _: Array) -> Array:
    return jnp.sum(residuals.pearson(found, y) ** 2)


def _hosmer_lemeshow(found: dist.Distribution, y: Array, _: Array) -> Array:
    mean, variance = (residuals.moment(found, name, y).ravel() for name in ("mean", "variance"))
    # Equal means get one rank, so that the order of the rows does not matter.
    groups = jnp.searchsorted(jnp.sort(mean), mean) * _GROUPS // y.size
    gaps, spreads = jax.ops.segment_sum(jnp.c_[y.ravel() - mean, variance], groups, _GROUPS).T
    return jnp.sum(gaps**2 / jnp.where(gaps == 0, 1, spreads))


def _anderson_darling(found: dist.Distribution, y: Array, key: Array) -> Array:
    z = jnp.sort(residuals.quantile(found, y, key).ravel())
    logs = jax.scipy.special.log_ndtr(z) + jax.scipy.special.log_ndtr(-z[::-1])
    return -y.size - jnp.mean((2 * jnp.arange(y.size) + 1) * logs)


_STATISTICS: dict[str, Callable[[dist.Distribution, Array, Array], Array]] = {
    "pearson": _pearson,
    "hosmer-lemeshow": _hosmer_lemeshow,
    "anderson-darling": _anderson_darling,
}


@dataclass(frozen=True)
class _Statistic:
    name: str

    def __call__(self, objective: Objective, inputs: Inputs, key: Array) -> Array:
        return _STATISTICS[self.name](*residuals.fitted(objective, inputs), key)
