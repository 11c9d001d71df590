"""`ex.sample`: the full posterior by NUTS."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from estimax.bayes import hierarchy, nuts
from estimax.bayes import metric as metrics
from estimax.bayes.ends import unreached
from estimax.bayes.modes import MOST_DENSE, Modes, find_modes, heaviest, missed_mode
from estimax.bayes.warmup import Chains, Controls
from estimax.data.arrays import padded
from estimax.environment import is_traced, lenient
from estimax.errors import ModelError, check_count, warn
from estimax.estimate import audit
from estimax.model.batches import make_task
from estimax.model.model import Model
from estimax.model.objective import Objective, loaded
from estimax.model.task import Part, Request, Task
from estimax.parallel.chunks import chunk_size, in_chunks, progress_bar
from estimax.parallel.guard import Claim, confirmed, guarded
from estimax.parallel.kernels import kernel_for
from estimax.parallel.members import collect
from estimax.placement import on_cpu, placed_for
from estimax.results import trust
from estimax.results.context import Metadata, Source
from estimax.results.diagnostics import convergence
from estimax.results.posterior import Posterior
from estimax.results.trust import Checks, Trouble
from estimax.simulate.seeds import Seed, as_generator

_MOST_NUMBERS = 2e9  # 16 GB of draws
_MOST_THINNED, _LEAST_SHARE = 4, 0.15  # runs, while the ESS is under this share of the draws
_IN_CACHE = 2**18  # numbers in one evaluation


@lenient
def sample(
    model: Model,
    data: Any,
    *,
    seed: Seed = 0,
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    target_accept: float | None = None,
    max_tree_depth: int = 10,
    init: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
    missing: str = "raise",
    frequency_weights: Any = None,
    batch: bool | str | Sequence[str] = False,
    by: str | Sequence[str] | None = None,
) -> Posterior:
    """Draw from the posterior with NumPyro's No-U-Turn sampler.

    Chains start around the mode of the unconstrained density, whitened by its curvature, and
    keep adapting through warm-up. Options that are not listed here are those of `mle`.

    Args:
        model: A parameter with no prior is flat on its declared scale.
        data: As for `mle`.
        seed: An integer or a JAX key.
        chains: They run in parallel on a CPU's cores, and vectorised on a GPU.
        draws: For each chain, after warm-up.
        warmup: Steps for each chain. By default 200 to 900, as the posterior needs.
        target_accept: By default 0.8, raised as far as 0.99 if transitions diverge.
        max_tree_depth: A draw takes at most 2 to this power gradients; up to 12.

    Example:
        >>> coin = ex.Model(lambda p, y: dist.Binomial(10, p.q), {"q": ex.Interval(0, 1)},
        ...                 observed=True)
        >>> posterior = ex.sample(coin, [2], seed=0)
        >>> posterior.draws.q.shape, posterior.ok
        ((4, 1000), True)
    """
    if target_accept is not None and not 0 < target_accept < 1:
        raise ModelError(f"target_accept must lie between 0 and 1, not {target_accept!r}.")
    if check_count("max_tree_depth", max_tree_depth) > nuts.MOST_DEPTH:
        raise ModelError(f"max_tree_depth can be at most {nuts.MOST_DEPTH}.")
    warmup = None if warmup is None else check_count("warmup", warmup)
    counts = check_count("chains", chains), check_count("draws", draws, 10)
    controls = Controls(*counts, warmup, target_accept, max_tree_depth)
    request = Request("posterior", init, fixed, missing, frequency_weights, None, batch, by)
    task = posterior_task(model, data, request, chains * draws)

    def holds(found: _Draws) -> bool:
        return confirmed(moved, lambda members: Claim(found.last[members], found.density[members]))

    with placed_for(chains * task.objective.size):
        recast = hierarchy.standardised(task, stay=init is not None)
        moved, modes = recast or (task, _modes_while_compiling(task, controls))
        moved = moved.changed(repair=modes.need_repair or task.objective.steep)
        draw = partial(_draw, moved, modes, controls, seed, stay=init is not None)
        samples, stats, mixing, trouble, _, _ = guarded(draw, holds)
    trouble[~np.isfinite(modes.value)] = Trouble.BAD_DATA
    stats[np.isnan(stats).all(axis=(1, 2, 3))] = 0  # of a member with no data
    named = dict(zip(nuts.STATS, np.moveaxis(stats, -1, 0), strict=True))
    named |= {"n_steps": named["n_steps"].astype(int), "diverging": named["diverging"] > 0}
    divergences = named["diverging"].sum(axis=(1, 2))
    checks = Checks(
        mixing[:, 0],
        mixing[:, 1],
        mixing[:, 2],
        divergences,
        np.full(len(samples), np.nan),
        trouble,
    )
    unmixed, scarce = (flags.any(axis=-1) for flags in trust.poorly_mixed(checks))
    trouble |= Trouble.RHAT * unmixed | Trouble.ESS * scarce
    trouble |= Trouble.DIVERGENCES * (divergences > trust.MOST_DIVERGENT * chains * draws)
    return conclude(task, samples, named, checks, "NUTS")


def posterior_task(model: Model, data: Any, request: Request, draws: int) -> Task:
    if is_traced():
        raise ModelError(
            "Posteriors adapt and diagnose on the host, so call this outside jit and vmap. For "
            "many data sets, pass batch=True."
        )
    task = make_task(model, data, request)
    if model.stochastic:
        raise ModelError("A log-density with a key is only a bound, so it has no posterior.")
    numbers = (task.count or 1) * draws * (model.entries.size + len(nuts.STATS))
    if numbers > _MOST_NUMBERS:
        raise ModelError(
            f"These draws would take {8e-9 * numbers:,.0f} GB; the limit is 16. Lower draws= or "
            "chains=, or take the batch in pieces."
        )
    return task


def conclude(task: Task, samples: np.ndarray, stats: Any, checks: Checks, method: str) -> Posterior:
    """From arrays that have a leading axis of members, even for one data set."""
    endless, missed = unreached(task, samples)
    flags = Trouble.IMPROPER * endless | Trouble.MISSED_END * missed
    checks = checks._replace(
        trouble=checks.trouble | np.bitwise_or.reduce(flags, axis=1), unreached=flags
    )
    if audit.needs_audit(task):
        checks.trouble[:] |= Trouble.APPROXIMATE * _is_biased(task, samples)
    if task.count is None:
        samples, stats, checks = jax.tree.map(lambda array: array[0], (samples, stats, checks))
    posterior = Posterior(samples, stats, checks, method, Metadata.of(task), Source.of(task))
    if np.any(checks.trouble):
        warn(posterior.message)
    return posterior


def _is_biased(task: Task, samples: np.ndarray) -> np.ndarray:
    pooled = samples.reshape(len(samples), -1, samples.shape[-1])
    mean = pooled.mean(axis=1)
    cov = (pooled - mean[:, None]).mT @ (pooled - mean[:, None]) / pooled.shape[1]
    found = audit.moved(task, *((mean, cov) if task.count else (mean[0], cov[0])))
    return np.any(found, axis=-1) & np.isfinite(mean).all(axis=1)


def _modes_while_compiling(task: Task, controls: Controls) -> Modes:
    """`find_modes`. On a first call for one data set, another core compiles the sampler."""
    size, started = task.objective.space.size, task.objective.cached("sampled", list[bool])
    if task.count is not None or started or not size or not on_cpu():
        return find_modes(task)
    started.append(True)
    side, nothing = size * (size <= MOST_DENSE), np.full((1, 1), np.nan)
    idle = Modes(
        np.zeros((1, 1, size)),
        np.zeros((1, 1, side, side)),
        nothing,
        np.ones((1, size)),
        nothing[0],
        np.zeros(1, bool),
    )

    def job(number: int, _: int) -> Modes:
        if number == 0:
            return find_modes(task)
        _draw(
            task.changed(repair=task.objective.steep), idle, controls._replace(chains=1), 0, False
        )
        return idle

    modes, _ = in_chunks(job, 2, 1)
    return modes


class _Draws(NamedTuple):
    """Each array has a leading axis of members."""

    samples: np.ndarray
    stats: np.ndarray
    mixing: np.ndarray  # R-hat, bulk ESS and tail ESS
    trouble: np.ndarray
    last: np.ndarray  # each chain's last point, and the log-density there, for the guard
    density: np.ndarray


def _draw(task: Task, modes: Modes, controls: Controls, seed: Seed, stay: bool) -> _Draws:
    """One data set spreads its chains over the workers. A batch spreads groups of members."""
    entropy = as_generator(seed).integers(2**62)

    def size_of(objective: Objective) -> int:
        return (
            chunk_size(objective.size + 100 * objective.space.size, 2**14, 16) if task.count else 1
        )

    def run(part: Part, size: int, start: int, stop: int) -> _Draws:
        objective, members = part.objective, part.members[start:stop]
        own, shared = loaded(part.chunk(start, stop), size), loaded(part.shared)
        kernel = kernel_for(objective, nuts.run, "often" if objective.size < _IN_CACHE else "large")

        def advance(orders: nuts.Orders, chains: nuts.Chain) -> nuts.Record:
            def some(first: int, last: int) -> nuts.Record:
                chosen = nuts.Chain(*(array[:, first:last] for array in chains))
                return jax.device_get(kernel(own, shared, orders, chosen))

            is_spread = task.count is None and on_cpu()
            records = list(in_chunks(some, controls.chains, 1 if is_spread else controls.chains))
            if task.count is None:
                bar.update(int(orders.steps[0]))
            return jax.tree.map(lambda *each: np.concatenate(each, axis=1), *records)

        chosen = Modes(*(array[padded(members, size)] for array in modes))
        alive = np.isfinite(chosen.value) & (np.arange(size) < len(members))
        rng = np.random.default_rng([entropy, members[0]])
        x, metric = _beginning(chosen, alive, stay, objective.space.size)
        chains = Chains(advance, nuts.stretch_length(objective), x, metric, alive, controls, rng)
        chains.warm_up()
        kept, logarithmic = hierarchy.others(objective), objective.space.ends.logarithmic
        runs: list[nuts.Record] = []
        # Trajectories suit a hierarchy's many effects, and are short for a spread's long tail.
        for _ in range(1 if kept.all() else _MOST_THINNED):
            runs.append(chains.sample())
            record = _thinned(runs)
            samples = np.where(alive[:, None, None, None], record.declared, np.nan)
            mixing = convergence(np.moveaxis(samples, -1, 1))
            if not np.any(mixing[1:] < _LEAST_SHARE * controls.chains * controls.draws):
                break
        trouble = _roaming(record.x[..., kept], chosen, x[:, kept], mixing[0], logarithmic[kept])
        density = np.where(alive[:, None], record.stats[:, :, -1, nuts.STATS.index("lp")], np.nan)
        return _Draws(
            samples, record.stats, mixing.swapaxes(0, 1), trouble, record.x[:, :, -1], density
        )

    if task.count is not None:
        return collect(task, run, size_of, " posteriors")
    with progress_bar(None, " steps") as bar:
        return run(task.parts[0], 1, 0, 1)


def _thinned(runs: list[nuts.Record]) -> nuts.Record:
    """As many draws as one run has, spread over all of them. No divergence is lost."""
    if len(runs) == 1:
        return runs[0]
    whole = (np.concatenate(each, axis=2) for each in zip(*runs, strict=True))
    groups = nuts.Record(*(a.reshape(*a.shape[:2], -1, len(runs), a.shape[-1]) for a in whole))
    found, diverging = nuts.Record(*(a[:, :, :, -1] for a in groups)), nuts.STATS.index("diverging")
    found.stats[..., diverging] = groups.stats[..., diverging].max(axis=-1)
    return found


def _beginning(
    modes: Modes, alive: np.ndarray, stay: bool, size: int
) -> tuple[np.ndarray, metrics.Metric]:
    if modes.x.shape[-1] < size:  # a hierarchy, which is whitened already
        ones = np.ones((len(alive), size))
        dense = metrics.Metric(ones[:, None] * np.eye(size)) if size <= MOST_DENSE else None
        return 0 * ones, dense or metrics.diagonal(ones)
    x, cov, log_mass = heaviest(modes, stay)
    x, scale = np.where(alive[:, None], x, 0), np.where(alive[:, None], modes.scale, 1)
    if not cov.size:
        return x, metrics.diagonal(scale)
    peaked = (alive & np.isfinite(log_mass))[:, None, None]
    return x, metrics.Metric(
        metrics.root_of(np.where(peaked, cov, np.eye(x.shape[1]) * scale[:, None] ** 2))
    )


def _roaming(
    x: np.ndarray, modes: Modes, start: np.ndarray, rhat: np.ndarray, logarithmic: np.ndarray
) -> np.ndarray:
    """Whether the chains went much too far, or not far enough to find a mode that is known."""
    with np.errstate(all="ignore"):
        travel = np.abs(x - start[:, None, None]).max(axis=(1, 2))
        far = ~(travel < np.where(logarithmic, 100, 1e6 * (modes.scale + np.abs(start))))
        drifted = far.any(axis=1) & (
            (rhat > trust.MOST_RHAT).any(axis=1) | (far & logarithmic).any(axis=1)
        )
    return Trouble.DRIFT * drifted | Trouble.MISSED_MODE * missed_mode(x, modes)
