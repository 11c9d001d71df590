"""The likelihood-ratio test, with the null distribution that the null calls for."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import compress

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.environment import lenient
from estimax.errors import ModelError, check_choice, check_count, listed, warn
from estimax.estimate.engine import Settings, maximise
from estimax.information import kernels
from estimax.information.fisher import held
from estimax.information.quantity import quantity
from estimax.information.synthetic import draw_data, one_fit
from estimax.model.model import Model
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.task import Task
from estimax.parallel.members import for_one_pass, map_members
from estimax.results.fit import Fit
from estimax.results.observations import require_same_data
from estimax.simulate.seeds import Seed, as_key
from estimax.simulate.simulation import require_simulation, route
from estimax.solve.status import Reason, has_maximum, is_cliff
from estimax.studies import small_samples
from estimax.studies.comparison import require_maximum_likelihood
from estimax.studies.hypotheses import Test, asymptotic, on_bounds
from estimax.studies.replicates import blocks, failures, refit
from estimax.studies.resampling import require_unweighted
from estimax.types import Data, Numbers
from estimax.uncertainty import modified, profiles

_FAR = np.array(
    [[-8.0, -12.0], [8.0, 12.0]]
)  # two places towards each end, in units of the estimate
_FEW = 15  # values for each parameter, below which chi-squared is further off than a simulation
_NAME = "Likelihood-ratio"
_SLACK = 2e-2  # in the statistic, between a null and the limit of a profile that tends to it
_TIE = 1e-7  # statistics this close differ only by the solver's rounding
_NOT_NESTED = -1e-4  # a statistic below this is more than rounding


@lenient
def lr_test(
    fit: Fit,
    null: Fit | Mapping[str, Data],
    *,
    method: str | None = None,
    replications: int = 999,
    starts: int | None = None,
    seed: Seed = 0,
    check: bool = True,
    model: Model | None = None,
    data: Data = None,
) -> Test:
    """Test a null hypothesis that is nested in a model, by twice the gain in log-likelihood.

    Where the null is regular, the reference is the chi-squared distribution for the square of r*,
    the statistic's root corrected for the size of the sample. Where the null puts one parameter on
    a bound, it is an equal mixture of two such distributions. With several on bounds, or one that
    the null leaves unidentified (such as the position of a peak of no height), it is simulated.

    Args:
        fit: The maximum likelihood fit of the full model.
        null: Values to hold, such as `{"slope": 0}`; or the fit of a model nested in this one.
        method: `"chi2"` (uncorrected), `"boundary"` or `"simulation"`, to override that choice.
        replications: How many data sets a simulation draws from the null.
        starts: How many starts each of its fits tries; five if a parameter is unidentified, and
            otherwise one. Search as widely as you did for `fit`.
        seed: For the simulation.
        check: Whether to refuse fits whose data differ, as in `ex.compare`.
        model: For a pickled fit, with a null given as values.
        data: For the same.

    Example:
        >>> mean = ex.Model(lambda p, y: dist.Normal(p.mu, 1), {"mu": ex.Real()}, observed=True)
        >>> print(f"{ex.lr_test(ex.mle(mean, [0.5, 1.5, 0.8, 1.2]), {'mu': 0}).p_value:.4f}")
        0.0455

    References:
        Skovgaard (2001), Scandinavian Journal of Statistics 28, 3.
    """
    check_choice("method", method, (None, "chi2", "boundary", "simulation"))
    for each in (fit,) if isinstance(null, Mapping) else (fit, null):
        profiles.require_likelihood(each, "A likelihood-ratio test")
        require_maximum_likelihood(one_fit(each, "ex.lr_test"), "A likelihood-ratio test")
    if isinstance(null, Mapping):
        null = _fit_null(held(fit.task(model, data), fit, null), fit)
    else:
        require_same_data(fit, null, check, in_order=True)
        fit, null = sorted((fit, null), key=lambda each: -each.metadata.dimensions)
    for name, each in {"full model": fit, "null": null}.items():
        if not has_maximum(int(each.optimum.reason)):
            raise ModelError(f"The likelihood of the {name} has no known maximum. {each.message}")
    df = fit.metadata.dimensions - null.metadata.dimensions
    statistic = 2 * float(fit.log_likelihood - null.log_likelihood)
    if df < 1:
        raise ModelError("The null must have fewer free parameters. Otherwise use ex.compare.")
    if statistic < _NOT_NESTED:
        raise ModelError(
            f"The null's log-likelihood is higher, by {-statistic / 2:.3g}. Either it is not "
            "nested in the model (use ex.compare), or that fit is a local maximum (use starts=20)."
        )
    statistic = statistic if statistic > _TIE else 0.0

    cause, blind, count = "", False, check_count("replications", replications)
    if method is None or (method == "simulation" and starts is None):
        chosen, cause, blind = _choose(fit, fit.task(model, data), null, df, statistic)
        if method is None and chosen == "chi2":
            plain = asymptotic(_NAME, statistic, df, False)
            return _regular(plain, fit, fit.task(model, data), null, count, seed)
        method = method or chosen
    if method != "simulation":
        return asymptotic(_NAME, statistic, df, method == "boundary", cause)
    require_simulation(
        null.task().objective,
        f"{cause} The null distribution must be simulated, which".strip(),
        'Or choose one yourself, with method="chi2" or method="boundary".',
    )
    settings = Settings(starts or (5 if blind else 1), seed)
    found = _simulated(fit.task(model, data), null.task(), statistic, df, count, settings)
    return replace(found, message=f"{cause} {found.message}".strip())


def _regular(plain: Test, fit: Fit, task: Task, null: Fit, count: int, seed: Seed) -> Test:
    """The `plain` test, corrected for the size of the sample if that matters."""
    if not (cause := modified.obstacle(fit, task)):
        if (within := small_samples.embedded(fit, task, null)) is None:
            cause = "the null is not the full model with some parameters held"
        elif small_samples.is_needless(fit, *within, plain.statistic):
            return plain
        elif np.isfinite(p := small_samples.p_value(fit, task, *within, plain.statistic)):
            return replace(plain, p_value=float(p), method="rstar")
        else:
            cause = "r* does not exist at this null"
    if plain.statistic == 0 or modified.is_needless(fit, 0.0):
        return plain
    if modified.values_each(fit) < _FEW and null.source.has_data and route(null.task().objective):
        with suppress(ModelError):  # as for weighted rows
            found = _simulated(
                task, null.task(), plain.statistic, plain.df, count, Settings(1, seed)
            )
            return replace(found, message=f"The sample is small, and {cause}. {found.message}")
    return replace(plain, message=f"It is not corrected for the size of the sample: {cause}.")


def _fit_null(task: Task, fit: Fit) -> Fit:
    """Fit the null. If the density is undefined on its bound, as at a random effect's scale of
    zero, take the limit from inside, provided that two points near the bound agree."""
    null, given = maximise(task, Settings()), np.asarray(task.arrays[GIVEN])
    if int(null.optimum.reason) != Reason.IMPOSSIBLE:
        return null
    if not (inward := on_bounds(task, given) * task.objective.space.fixed).any():
        return null
    reach = inward * np.maximum(np.abs(fit.optimum.estimate - given), 1e-20)
    near, nearer = (maximise(task.changed(given + t * reach), Settings()) for t in (1e-5, 1e-8))
    if not abs(near.log_likelihood - nearer.log_likelihood) < 1e-3:
        return null
    estimate = np.where(inward, given, nearer.optimum.estimate)
    return replace(nearer, optimum=nearer.optimum._replace(estimate=estimate))


def _choose(fit: Fit, task: Task, null: Fit, df: int, statistic: float) -> tuple[str, str, bool]:
    """The method, why, and whether some parameter has no effect under the null."""
    tested = null.metadata.is_fixed & ~fit.metadata.is_fixed if _same_model(fit, null) else None
    reason = int(null.optimum.reason)
    blind = reason == Reason.RIDGE
    if tested is not None:
        bounded = list(compress(fit.names, tested & (on_bounds(task, null.optimum.estimate) != 0)))
        blind = blind or _is_singular(task, null.optimum.estimate)
        certain = len(bounded) == 1
    else:
        bounded, certain = _bounds_in_reach(fit, task, null, df, statistic), df == 1
    if blind:
        return "simulation", "A parameter is not identified under the null.", True
    if reason != Reason.SOUND or is_cliff(fit.optimum.reason):
        return "simulation", f"The null's fit is {null.status.name}, not a regular maximum.", False
    if not bounded:
        return "chi2", "", False
    if certain:
        return "boundary", f"The null lies on a bound of {listed(bounded)}.", False
    return "simulation", f"The null may lie on bounds of {listed(bounded)}.", tested is None


def _same_model(fit: Fit, null: Fit) -> bool:
    if fit.metadata.entries != null.metadata.entries:
        return False
    both = fit.metadata.is_fixed
    return bool((fit.optimum.estimate[both] == null.optimum.estimate[both]).all())


def _is_singular(task: Task, at: Numbers) -> bool:
    """Whether the full model, at the null, has a direction in which no observation's term moves."""
    matrix = np.asarray(map_members(task, _sensitivity, (at,), purpose="often"))
    if not np.isfinite(matrix).all():
        return False
    sizes = np.sqrt(np.abs(matrix.diagonal()))
    if not sizes.all():
        return True
    correlations = matrix / sizes / sizes[:, None]
    return _has_scores(task.objective) and bool(np.linalg.eigvalsh(correlations)[0] < 1e-13)


def _has_scores(objective: Objective) -> bool:
    """With too few terms for their scores to tell, only a curvature of zero can."""
    return bool(objective.term_shape) and objective.n_terms > 2 * objective.space.size


def _sensitivity(objective: Objective, inputs: Inputs, at: Array) -> Numbers:
    measure = kernels.outer_product if _has_scores(objective) else kernels.observed
    return measure(objective, inputs | {GIVEN: at}).matrix


def _bounds_in_reach(fit: Fit, task: Task, null: Fit, df: int, statistic: float) -> list[str]:
    """For a null that is another model, the extra parameters whose bound it may stand for.

    One can only if the profile there has dropped no further than the null has.
    """
    entries = fit.metadata.entries
    extra = ~np.isin(fit.names, np.array(null.names)[~null.metadata.is_fixed])
    edges = profiles.edges_of(task, quantity(None, entries), np.nan).reshape(2, -1)
    if (extra & ~(has_end := np.isfinite(edges).any(axis=0))).any():
        has_end |= map_members(task, _levels_off, purpose=for_one_pass(task))
    extra &= has_end
    if not extra.any():
        return []
    wanted = quantity(np.array(fit.names)[extra].tolist(), entries)

    def reached(twice_drop: float) -> np.ndarray:
        ends = profiles.limits(fit, task, wanted, np.sqrt(twice_drop))[:2]
        return np.array(ends) == edges[:, extra]

    found = reached(statistic + _SLACK)
    if df == 1 and statistic > _SLACK and found.any():  # then the two must be equal
        found &= ~reached(statistic - _SLACK)
    return np.array(wanted.shape.names)[found.any(axis=0)].tolist()


def _levels_off(objective: Objective, inputs: Inputs) -> jax.Array:
    """The entries in which the likelihood has a limit at infinity, as in a log dispersion."""
    given = inputs[GIVEN]

    def at(each: tuple[jax.Array, jax.Array]) -> jax.Array:
        moved = given.at[each[0]].add(each[1] * (1 + jnp.abs(given[each[0]])))
        return objective.log_likelihood(objective.space.entries.split(moved), inputs)

    places = np.repeat(np.arange(len(given)), _FAR.size), np.tile(_FAR.ravel(), len(given))
    values = jax.lax.map(at, places).reshape(-1, *_FAR.shape)
    return jnp.any(jnp.abs(values[..., 1] - values[..., 0]) < 0.1, axis=1)


def _simulated(
    full: Task, null: Task, statistic: float, df: int, count: int, settings: Settings
) -> Test:
    require_unweighted(null, "Simulating the null")
    own, others = null.inputs(), full.inputs()
    pieces = []
    for first, size in blocks(full, count):
        drawn = draw_data(null, as_key(settings.seed), size, first)
        renamed = {
            other: values
            for name, values in drawn.items()
            for other in full.objective.shapes
            if np.array_equal(own[name], others[other])
        }
        if len(renamed) < len(drawn):
            raise ModelError("To simulate the null, both models must read its outcome unchanged.")
        large = refit(full, renamed, settings).optimum
        small = refit(null, drawn, Settings(seed=settings.seed)).optimum
        worst = np.where(has_maximum(large.reason), small.reason, large.reason)
        pieces.append((2 * np.maximum(large.log_likelihood - small.log_likelihood, 0), worst))
    statistics, reasons = map(np.concatenate, zip(*pieces, strict=True))
    valid = has_maximum(reasons)
    message = ""
    if not valid.all():
        causes = failures(reasons[~valid])
        message = f"Of {count:,} replicates, some failed and were left out: {causes}."
        warn(message)
    statistics = statistics[valid]
    p = (1 + np.sum(statistics >= statistic - _TIE)) / (1 + len(statistics))
    error = np.sqrt(p * (1 - p) / max(len(statistics), 1))
    return Test(_NAME, statistic, df, p, "simulation", message, error, statistics, int(sum(~valid)))
