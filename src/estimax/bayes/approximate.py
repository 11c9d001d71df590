"""Gaussian approximations on the unconstrained scale, checked by importance sampling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_value

from estimax.bayes.metric import root_of
from estimax.bayes.modes import MOST_DENSE, Modes, find_modes, heaviest, missed_mode
from estimax.bayes.sampling import conclude, posterior_task
from estimax.environment import lenient
from estimax.errors import ModelError, check_choice, check_count, check_dense
from estimax.estimate import kernels
from estimax.estimate.engine import Settings, maximise
from estimax.model.model import Model
from estimax.model.namespace import Values
from estimax.model.objective import GIVEN, Inputs, Objective
from estimax.model.task import Request, Task, Weights
from estimax.parallel.members import each_member
from estimax.results.pareto import psis
from estimax.results.posterior import Posterior
from estimax.results.trust import MOST_PARETO_K, Checks, Trouble
from estimax.simulate.seeds import Seed, as_generator, as_key
from estimax.solve.derivatives import with_gradient
from estimax.types import Data

# On the host every result is a NumPy array, whatever the kernel itself is declared to return.
_few_at_a_time: Callable[..., Any] = partial(each_member, most=8, purpose="large")


@lenient
def laplace(
    model: Model,
    data: Data,
    *,
    seed: Seed = 0,
    draws: int = 4000,
    init: Values | None = None,
    fixed: Values | None = None,
    missing: str = "raise",
    frequency_weights: Weights = None,
    batch: bool | str | Sequence[str] = False,
    by: str | Sequence[str] | None = None,
) -> Posterior:
    """Draws from the Gaussian with the mode and curvature of the unconstrained density.

    They form one chain, and respect every constraint. `pareto_k` says how good the
    approximation is. The options are those of `sample`.
    """
    request = Request("posterior", init, fixed, missing, frequency_weights, None, batch, by)
    task = posterior_task(model, data, request, check_count("draws", draws, 100))
    modes = find_modes(task)
    x, root, peaked = gaussian_at_mode(task, modes, stay=init is not None)
    return _drawn(task, modes, x, root, Trouble.NO_MODE * ~peaked, draws, seed, "Laplace")


@lenient
def variational(
    model: Model,
    data: Data,
    *,
    seed: Seed = 0,
    draws: int = 4000,
    method: str = "full-rank",
    steps: int = 2000,
    init: Values | None = None,
    fixed: Values | None = None,
    missing: str = "raise",
    frequency_weights: Weights = None,
    batch: bool | str | Sequence[str] = False,
    by: str | Sequence[str] | None = None,
) -> Posterior:
    """Draws from the Gaussian that maximises the evidence lower bound.

    NumPyro's guide is fitted by Adam in coordinates whitened at the mode, so it needs no tuning.
    `method` is `"full-rank"` or `"mean-field"`, which ignores correlations and so understates
    the spread. The other options are those of `sample`.
    """
    check_choice("method", method, ("full-rank", "mean-field"))
    request = Request("posterior", init, fixed, missing, frequency_weights, None, batch, by)
    task = posterior_task(model, data, request, check_count("draws", draws, 100))
    full = method == "full-rank"
    if full and task.objective.space.size > 2000:
        raise ModelError(
            'A full-rank guide takes at most 2,000 dimensions. Use method="mean-field".'
        )
    modes = find_modes(task)
    x, cov, log_mass = heaviest(modes, stay=init is not None)
    root = modes.scale
    if full:
        root = root[:, None] * np.eye(x.shape[1])
        if (peaked := np.isfinite(log_mass)).any():
            root[peaked] = root_of(cov[peaked])
    guide = _Guide(full, check_count("steps", steps))
    repaired = task.changed(repair=modes.need_repair)
    x, root = _few_at_a_time(repaired, guide, (x, root), (as_key(seed),))
    return _drawn(task, modes, x, root, 0, draws, seed, method)


def gaussian_at_mode(
    task: Task, modes: Modes, stay: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each member: the mode, a root of the covariance there, and whether they exist."""
    x, cov, log_mass = heaviest(modes, stay)
    peaked = np.isfinite(log_mass)
    if x.shape[1] > MOST_DENSE:
        check_dense(x.shape[1])
        optimum = maximise(task, Settings()).optimum
        x = np.atleast_2d(optimum.x)
        cov = _few_at_a_time(task, kernels.covariance, (x,))
        peaked = (np.atleast_1d(optimum.reason) == 0) & np.isfinite(cov).all(axis=(1, 2))
    root = np.full(cov.shape, np.nan)
    root[peaked] = root_of(cov[peaked])
    return x, root, peaked


def _colour(root: Array, z: Array) -> Array:
    """Standard normal `z`, given the covariance whose root is this matrix or diagonal."""
    return z @ root.T if root.ndim == 2 else z * root


@dataclass(frozen=True)
class _Guide:
    full: bool
    steps: int

    def __call__(
        self, objective: Objective, inputs: Inputs, x: Array, root: Array, key: Array
    ) -> tuple[Array, Array]:
        import optax  # on use: small fits should not wait for it

        density = with_gradient(kernels.value_and_gradient(objective, inputs))

        def whitened() -> None:
            z = numpyro.sample("z", dist.ImproperUniform(dist.constraints.real, (), x.shape))
            numpyro.factor("density", density(x + _colour(root, z)))

        kind = autoguide.AutoMultivariateNormal if self.full else autoguide.AutoDiagonalNormal
        at_mode = init_to_value(values={"z": jnp.zeros_like(x)})
        guide = kind(whitened, init_loc_fn=at_mode, init_scale=0.5)
        rate = optax.cosine_decay_schedule(0.05 / (1 + self.full * len(x) / 20), self.steps)
        particles = int(np.clip(2**17 // objective.size, 4, 16))
        svi = SVI(whitened, guide, optax.adam(rate), Trace_ELBO(particles))
        state = lax.fori_loop(
            0, self.steps, lambda _, state: svi.stable_update(state)[0], svi.init(key)
        )
        fitted = guide.get_posterior(svi.get_params(state))
        centre = x + _colour(root, fitted.loc)
        return centre, root @ fitted.scale_tril if self.full else root * fitted.scale


def _evaluate(
    objective: Objective, inputs: Inputs, x: Array, root: Array, z: Array
) -> tuple[Array, Array, Array]:
    points = x + _colour(root, z)
    declared = jax.vmap(objective.space.declared, (0, None))(points, inputs[GIVEN])
    return points, declared, objective.map(partial(objective, inputs=inputs), points)


def _drawn(
    task: Task,
    modes: Modes,
    x: np.ndarray,
    root: np.ndarray,
    trouble: np.ndarray | int,
    draws: int,
    seed: Seed,
    method: str,
) -> Posterior:
    z = as_generator(seed).normal(size=(draws, x.shape[1]))
    points, samples, density = _few_at_a_time(task, _evaluate, (x, root), (z,))
    alive = np.isfinite(modes.value)
    samples = np.where(alive[:, None, None], samples, np.nan)
    # Draws outside the support have no weight, which a tail fit would not notice.
    usable = alive & (np.isfinite(density).mean(axis=1) > 0.99)
    shape = np.where(alive & (trouble == 0), np.inf, np.nan)
    ratios = np.nan_to_num(density[usable], nan=-np.inf, neginf=-1e300) + np.sum(z**2, axis=1) / 2
    shape[usable] = psis(ratios)[1]
    trouble = trouble | Trouble.PARETO_K * (shape > MOST_PARETO_K)
    trouble |= Trouble.MISSED_MODE * (missed_mode(points, modes) & usable)
    unknown = np.full(samples.shape[::2], np.nan)
    size = np.where(samples.std(axis=1) > 0, float(draws), np.nan)
    trouble = np.where(alive, trouble, Trouble.BAD_DATA)
    checks = Checks(unknown, size, size, np.zeros(len(x), int), shape, trouble)
    return conclude(task, samples[:, None], {}, checks, method)
