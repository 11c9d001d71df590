"""The bootstrap: how an estimate varies when its data are drawn again."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from estimax.environment import lenient
from estimax.errors import DataError, ModelError, check_choice, check_count, warn
from estimax.estimate.engine import Settings
from estimax.estimate.support import UNSUPPORTED
from estimax.information.bound import Spread
from estimax.information.quantity import Of, Quantity, quantity
from estimax.information.synthetic import draw_data, one_fit
from estimax.model.independence import require_independent, require_terms
from estimax.model.model import Model
from estimax.model.objective import WEIGHTS, Inputs
from estimax.model.task import Task
from estimax.results.fit import Fit
from estimax.results.table import Table, digits_for
from estimax.simulate.seeds import Seed, as_generator, as_key
from estimax.simulate.simulation import require_simulation
from estimax.solve.status import Reason, is_cliff, is_valid
from estimax.studies.replicates import blocks, failures, refit, require_host
from estimax.types import Data, Numbers
from estimax.uncertainty.clusters import cluster_codes
from estimax.uncertainty.derived import linearised, two_sided
from estimax.uncertainty.intervals import Limits

type Variants = Callable[[int, int], Inputs]
_MOST_LEFT_OUT, _GROUPS = 1000, 200  # beyond that many units, the jackknife leaves out groups
_STILL = 1e-5  # of a standard error, which is about the solver's tolerance
_AT_AN_EDGE = (
    "The estimate lies on a bound or at a cliff, where replicates do not vary as it does, "
    "so these errors and intervals do not hold. Use ex.interval."
)


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Spread):
    """The estimate as `value`, and the replicates' `stderr` and `cov`.

    Attributes:
        samples: The flat values of the valid replicates, of shape (replicate, value).
        failed: How many replicates gave no valid estimate, and were left out.
        acceleration: BCa's measure of skew, for rows and clusters; otherwise `None`.
    """

    samples: np.ndarray
    failed: int
    acceleration: np.ndarray | None

    @property
    def ok(self) -> bool:
        """Whether the bootstrap holds for this fit, and every replicate gave a valid estimate."""
        return not self.message

    @property
    def draws(self) -> Any:
        """`samples`, in the form of `value` with a leading axis."""
        return self.shape.restore(self.samples)

    @property
    def bias(self) -> Any:
        """The mean of the replicates, less the estimate."""
        return self.shape.restore(self.samples.mean(axis=0) - self.values)

    def interval(self, level: float = 0.95, *, method: str | None = None) -> Limits:
        """`"bca"` (the default for rows and clusters), `"percentile"` or `"basic"`."""
        return Limits(*map(self.shape.restore, self._limits(level, method)))

    def table(self) -> Table:
        low, high = self._limits(0.95, None)
        columns = {"quantity": self.names, "estimate": self.values}
        columns |= {"bias": self.samples.mean(axis=0) - self.values, "stderr": self.errors}
        kind = "percentile" if self.acceleration is None else "BCa"
        notes = [f"Intervals are {kind}.", self.message]
        columns |= {"95% low": low, "95% high": high}
        return Table(self.title, columns, notes, digits_for(self.values, self.errors))

    def _limits(self, level: float, method: str | None) -> Numbers:
        method = method or ("percentile" if self.acceleration is None else "bca")
        check_choice("method", method, ("bca", "percentile", "basic"))
        z = two_sided(level) * np.outer([-1, 1], np.ones(len(self.values)))
        if method == "bca":
            if self.acceleration is None:
                raise ModelError('BCa is for rows and clusters. Use method="percentile".')
            # Ties are common with counts, and differ only by the solver's rounding.
            gap = self.samples - self.values
            share = np.where(np.abs(gap) <= 1e-7 * self.errors, 0.5, gap < 0).mean(axis=0)
            shift = special.ndtri(np.clip(share, 0.5 / len(gap), 1 - 0.5 / len(gap)))
            z = shift + (shift + z) / np.maximum(1 - self.acceleration * (shift + z), 1e-3)
        pairs = zip(self.samples.T, special.ndtr(z).T, strict=True)
        found = np.column_stack([np.quantile(values, tails) for values, tails in pairs])
        return 2 * self.values - found[::-1] if method == "basic" else found


@lenient
def bootstrap(
    fit: Fit,
    *,
    kind: str | None = None,
    cluster: Data = None,
    block: int | None = None,
    of: Of = None,
    replications: int = 2000,
    seed: Seed = 0,
    starts: int = 1,
    model: Model | None = None,
    data: Data = None,
) -> Bootstrap:
    """Refit to resampled data, for the bias, the standard errors and intervals.

    Each replicate starts from the estimate. Those on a bound or a kink are kept; those with no
    valid estimate are left out, counted in `failed`, and reported in a `FitWarning`.

    Args:
        fit: One fit, by maximum likelihood or MAP.
        kind: `"rows"` (the default) resamples rows. `"parametric"` simulates from the fit.
            `"clusters"` and `"blocks"` follow from the next two arguments.
        cluster: Resample whole clusters, given as for `ex.robust`.
        block: For a time series, resample circular runs of this many consecutive terms.
        of: A name, a list of names or a function of `p`. By default, every parameter.
        replications: How many replicates.
        seed: An integer or a JAX key.
        starts: How many starts to try in each replicate.
        model: For a pickled fit.
        data: For a pickled fit, or for a `cluster` column that the model does not read.
    """
    require_host("ex.bootstrap")
    if not isinstance(fit, Fit):
        raise ModelError(f"ex.bootstrap needs a fit, not {type(fit).__name__}.")
    task = one_fit(fit, "ex.bootstrap").task(model, data)
    if not is_valid(fit.optimum.reason):
        raise ModelError(f"There is no estimate to bootstrap. The fit is {fit.message}")
    implied = [k for k, v in {"clusters": cluster, "blocks": block}.items() if v is not None]
    kind = kind or (*implied, "rows")[0]
    check_choice("kind", kind, ("rows", "parametric", "clusters", "blocks"))
    if implied != [kind] * (kind in ("clusters", "blocks")):
        raise ModelError('cluster= goes with kind="clusters", and block= with kind="blocks".')
    count, wanted = check_count("replications", replications, 2), quantity(of, fit.metadata.entries)
    settings, rng = Settings(starts, seed), as_generator(seed)

    acceleration = None
    if kind == "parametric":
        require_simulation(task.objective, "A parametric bootstrap", 'Or use kind="rows".')
        require_unweighted(task, "A parametric bootstrap")
        key = as_key(seed)
        found = _run(task, lambda i, n: draw_data(task, key, n, i), count, wanted, settings)
    elif kind == "blocks":
        found = _run(task, _blocks(task, block, rng), count, wanted, settings)
    else:
        units = _Units(task, None if cluster is None else cluster_codes(task, cluster), rng)
        found = _run(task, units.resampled, count, wanted, settings)
        acceleration = units.acceleration(wanted)

    samples, reasons = found
    valid = np.isfinite(samples).all(axis=1)
    unfit = reasons[~is_valid(reasons)]
    cause = failures(unfit) if len(unfit) else "the function is not finite"
    message = (
        f"{np.sum(~valid):,} of {count:,} replicates failed ({cause}) and were left out, so the "
        "spread may be too small. A prior, or ex.interval, avoids that."
    ) * (not valid.all())
    if fit.optimum.reason == Reason.BOUND or is_cliff(fit.optimum.reason):
        message = f"{_AT_AN_EDGE} {message}".strip()
    if valid.sum() < 2:
        raise DataError(f"The bootstrap gave no estimates: {cause}.")
    # A quantity that one row or cluster determines is the same in every replicate that has it.
    spread = samples[valid].std(axis=0)
    if kind != "parametric" and np.any(spread <= _STILL * np.abs(samples[valid][0])):
        is_still = spread < _STILL * linearised(fit, wanted).errors()
        samples = np.where(is_still, np.nan, samples)
        message = f"{message} {UNSUPPORTED * bool(is_still.any())}".strip()
    if message:
        warn(message)
    cov = np.atleast_2d(np.cov(samples[valid] - samples[valid][0], rowvar=False))
    how = "Parametric bootstrap" if kind == "parametric" else f"Bootstrap by {kind}"
    parts = wanted.at(fit.optimum.estimate), cov, wanted.shape, f"{how}, {count:,} replicates"
    return Bootstrap(*parts, message, samples[valid], int(np.sum(~valid)), acceleration)


def require_unweighted(task: Task, purpose: str) -> None:
    if task.request.weighting:
        raise ModelError(
            f"{purpose} draws one value for each row, which a weighted row is not. Repeat the "
            "rows instead of weighting them."
        )


def _run(
    task: Task, variants: Variants, count: int, wanted: Quantity, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The quantity in each variant of the data, or NaN; and the reason for each verdict."""
    optima = (refit(task, variants(*block), settings).optimum for block in blocks(task, count))
    pairs = [(optimum.estimate, optimum.reason) for optimum in optima]
    estimates, reasons = map(np.concatenate, zip(*pairs, strict=True))
    return np.where(is_valid(reasons)[:, None], wanted.at(estimates), np.nan), reasons


def _tally(picks: np.ndarray, size: int) -> np.ndarray:
    """How often each of `size` things is picked, in each row of `picks`."""
    counts, step = np.empty((len(picks), size)), max(2**14 // size, 1)  # rows that fit in cache
    for first in range(0, len(picks), step):
        some = picks[first : first + step]
        places = some + size * np.arange(len(some))[:, None]
        found = np.bincount(places.ravel(), minlength=size * len(some))
        counts[first : first + step] = found.reshape(-1, size)
    return counts


def _weights(task: Task) -> np.ndarray:
    """The fit's own, as the objective applies them."""
    weights = np.asarray(task.arrays.get(WEIGHTS, np.ones(task.objective.n_terms)), float)
    if task.request.weighting == "sampling":
        return weights * np.count_nonzero(weights) / weights.sum()
    return weights


def _blocks(task: Task, length: int | None, rng: np.random.Generator) -> Variants:
    """Terms are reweighted rather than rows moved, so each keeps its own past."""
    require_terms(task.objective, "A block bootstrap")
    n, weights = task.objective.n_terms, _weights(task)
    length = check_count("block", length)
    if length > n // 2:
        raise ModelError(
            f"block={length} leaves too few blocks in {n} terms. Use at most {n // 2}."
        )

    def resampled(_: int, count: int) -> Inputs:
        runs = rng.integers(n, size=(count, -(-n // length), 1)) + np.arange(length)
        return {WEIGHTS: _tally(runs.reshape(count, -1)[:, :n] % n, n) * weights}

    return resampled


class _Units:
    """Rows or clusters. Resampling them only changes weights, so the data are never copied."""

    def __init__(self, task: Task, codes: np.ndarray | None, rng: np.random.Generator) -> None:
        objective, self.task, self.rng = task.objective, task, rng
        purpose = 'Resampling rows (otherwise use block= for a time series, or kind="parametric")'
        require_independent(objective, purpose)
        if codes is not None:
            require_terms(objective, "Resampling clusters")
        self.weights = _weights(task)
        self.repeats = codes is None and task.request.weighting == "frequency"
        if self.repeats and np.any(self.weights % 1):
            raise DataError("To resample rows, their frequency weights must be whole numbers.")
        # A row of weight zero is no unit. It joins a neighbour, to which it adds nothing.
        self.codes = np.maximum(np.cumsum(self.weights > 0) - 1, 0) if codes is None else codes
        self.clustered = codes is not None or not self.weights.all()
        self.size = int(self.codes.max()) + 1

    def resampled(self, _: int, count: int) -> Inputs:
        if self.repeats:
            total = self.weights.sum()
            return {WEIGHTS: self.rng.multinomial(int(total), self.weights / total, count)}
        picks = self.rng.integers(self.size, size=(count, self.size))
        if not self.task.objective.term_shape:
            return self._gathered(picks)
        counts = _tally(picks, self.size)
        counts = counts.take(self.codes, axis=1) if self.clustered else counts
        return {WEIGHTS: np.multiply(counts, self.weights, out=counts)}

    def acceleration(self, wanted: Quantity) -> np.ndarray | None:
        """By the jackknife: a sixth of the skewness of the units' influence."""
        if not self.task.objective.term_shape:
            return None
        count = self.size if self.size <= _MOST_LEFT_OUT else _GROUPS
        group = (self.rng.permutation(self.size) % count)[self.codes]
        one_each = self.repeats and count == self.size
        step = np.minimum(self.weights, 1) if one_each else self.weights

        def without(first: int, number: int) -> Inputs:
            return {WEIGHTS: self.weights - step * (group == first + np.arange(number)[:, None])}

        values = _run(self.task, without, count, wanted, Settings())[0]
        times = np.bincount(group, self.weights) if one_each else np.ones(count)
        kept = np.isfinite(values).all(axis=1)
        if not kept.any():
            return None
        influence = np.average(values[kept], 0, times[kept]) - values[kept]
        squares, cubes = (times[kept] @ influence**power for power in (2, 3))
        return cubes / (6 * np.where(squares > 0, squares, 1) ** 1.5)

    def _gathered(self, rows: np.ndarray) -> Inputs:
        inputs = self.task.inputs()
        return {name: inputs[name][rows] for name in self.task.objective.rows}
