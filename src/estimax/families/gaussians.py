"""Gaussian mixtures from sums over the data: the closed-form M step, and Newton's finish.

Both rest on u = (1, z), where z is an observation whitened by a component. The component's
log-density is linear in the products of u, so their weighted sums are all that is needed.
"""

import math
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.accelerate import compiled
from estimax.data.arrays import floats, padded
from estimax.estimate import kernels
from estimax.families.continuous import is_gaussian
from estimax.families.steps import THINNEST, Step
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.model.parameters import Covariance, Positive, Real, Simplex
from estimax.model.task import Task
from estimax.parallel.chunks import in_chunks
from estimax.parallel.kernels import kernel_for
from estimax.placement import on_cpu
from estimax.results.fit import Optimum
from estimax.solve import newton
from estimax.solve.derivatives import expand
from estimax.solve.linalg import eliminate

type _Sums = tuple[Array, ...]
type _Statistic = Callable[[Array, Array, Array], _Sums]

_BLOCK, _BLOCKS_A_CALL = 256, 256  # rows that fit in cache, and blocks in one worker's chunk
_MOST_FUSED = 12  # for matrices up to this size, a fused loop beats the library's product


def suits(task: Task) -> bool:
    model: Any = task.model
    kinds = tuple(map(type, vars(model.params).values()))
    return (
        is_gaussian(model.component)
        and kinds in ((Simplex, Real, Positive), (Simplex, Real, Covariance))
        and model.entries.shapes[1][1] != model.component.entries.shapes[0][1]  # means not shared
        and not task.objective.space.fixed.any()
    )


def _unpacked(p: Namespace, xp: ModuleType) -> tuple[Any, Any, Any]:
    """Weights, means and covariances, with an axis for the dimensions even if there is one."""
    weights, means, spread = vars(p).values()
    cov = xp.reshape(spread**2, (-1, 1, 1)) if means.ndim == 1 else spread
    means = means.reshape(len(weights), -1)
    return weights, means, xp.broadcast_to(cov, means.shape + means.shape[1:])


class Gaussian:
    """The data, in blocks that fit in cache and in chunks that go to all the workers."""

    def __init__(self, task: Task) -> None:
        self.objective, inputs = task.objective, task.inputs()
        _, (_, mean), (_, spread) = task.model.entries.shapes
        self.scalar = len(mean) == 1
        self.pooled = len(spread) == (0 if self.scalar else 2)
        y = np.asarray(inputs[task.objective.signature.layout[0][0]])
        self.y = y.reshape(len(y), -1)
        self.counts = np.asarray(inputs.get(WEIGHTS, np.ones(len(y), y.dtype)))
        size = _BLOCK * min(_BLOCKS_A_CALL, math.ceil(len(y) / _BLOCK))
        self.chunks = [self._chunk(start, size) for start in range(0, len(y), size)]

    def begin(self, shares: np.ndarray) -> np.ndarray:
        """The parameters that best suit these responsibilities."""
        shares = shares * self.counts[:, None]
        sizes = shares.sum(axis=0)
        means = shares.T @ self.y / sizes[:, None]
        centred = self.y - means[:, None]
        scatter = (centred * shares.T[..., None]).swapaxes(1, 2) @ centred
        return self._packed(sizes, means, scatter)[0]

    @np.errstate(all="ignore")
    def step(self, estimate: np.ndarray) -> Step:
        means, root, _, (value, moments) = self._sums(_moments, estimate)
        # The sums are about the old means and in whitened units, so nothing cancels.
        sizes, shift = moments[:, 0, 0], moments[:, 1:, 0] / moments[:, :1, 0]
        scatter = moments[:, 1:, 1:] - moments[:, 1:, :1] * shift[:, None]
        means = means + (root @ shift[..., None])[..., 0]
        after, cov = self._packed(sizes, means, root @ scatter @ root.swapaxes(1, 2))
        return Step(float(value), after, self._has_collapsed(sizes, means, cov))

    @np.errstate(all="ignore")
    def finish(self, estimate: np.ndarray) -> Optimum:
        """The usual Newton climb, with a Hessian far cheaper than differentiation gives."""
        objective = self.objective
        inputs = {GIVEN: floats(estimate), WEIGHTS: self.counts}
        state, trial = jax.device_get(kernel_for(objective, _begin, "once")(inputs[GIVEN]))
        while state.outcome == newton.CLIMBING:
            means, _, whiten, sums = self._sums(_expansion, trial)
            step = kernel_for(objective, _newton_step, "large")
            state, trial = jax.device_get(step(state, inputs[GIVEN], means, whiten, *sums))
        return jax.device_get(kernel_for(objective, _conclude, "once")(state, inputs))

    def _chunk(self, start: int, size: int) -> tuple[Array, Array]:
        y, counts = self.y[start : start + size], self.counts[start : start + size]
        blocks = padded(y, size).reshape(-1, _BLOCK, y.shape[1]).swapaxes(1, 2)
        counts = np.pad(counts, (0, size - len(y))).reshape(-1, _BLOCK)
        return jax.device_put((np.ascontiguousarray(blocks), counts))

    def _sums(
        self, statistic: _Statistic, estimate: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[np.ndarray]]:
        model = self.objective.model
        weights, means, cov = _unpacked(model.entries.split(floats(estimate)), np)
        try:
            root = np.linalg.cholesky(cov)
            whiten = np.linalg.inv(root)
        except np.linalg.LinAlgError:
            root = whiten = cov * np.nan
        log_root = np.log(np.diagonal(root, axis1=1, axis2=2) * math.sqrt(2 * math.pi))
        heights = np.log(weights / weights.sum()) - log_root.sum(axis=1)
        kernel = model.cached(statistic, lambda: compiled(partial(_total, statistic), "often"))

        def one(number: int, _: int) -> tuple[np.ndarray, ...]:
            return jax.device_get(kernel(heights, means, whiten, self.chunks[number]))

        found = in_chunks(one, len(self.chunks), 1)
        return means, root, whiten, [np.sum(each, axis=0) for each in zip(*found, strict=True)]

    def _packed(
        self, sizes: np.ndarray, means: np.ndarray, scatter: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        cov = scatter / sizes[:, None, None]
        cov = scatter.sum(axis=0, keepdims=True) / sizes.sum() if self.pooled else cov
        cov = (cov + cov.swapaxes(1, 2)) / 2
        parts = sizes / sizes.sum(), means, np.sqrt(cov) if self.scalar else cov
        return np.concatenate([part.ravel() for part in parts]), cov

    def _has_collapsed(self, sizes: np.ndarray, means: np.ndarray, cov: np.ndarray) -> bool:
        """Whether a component rests on too few points, or has no width in some direction."""
        widths = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
        if not np.all(widths > THINNEST * np.abs(means)):
            return True
        thin = np.linalg.eigvalsh(cov / widths[:, None] / widths[..., None]).min() < THINNEST
        rows = sizes * len(self.counts) / min(len(self.counts), sizes.sum())  # if weights are < 1
        return bool(thin or (not self.pooled and rows.min() < means.shape[1] + 0.5))


def _total(
    statistic: _Statistic, heights: Array, means: Array, whiten: Array, chunk: tuple[Array, Array]
) -> _Sums:
    """The log-likelihood of a chunk, and then its sums of `statistic(u, shares, counts)`."""
    k, d = means.shape

    def one(y: Array, counts: Array) -> tuple[Array, ...]:
        centred = y[None] - means[..., None]
        z: Any = sum(whiten[:, :, j, None] * centred[:, None, j] for j in range(d))
        logs = heights[:, None] - sum(z[:, j] ** 2 for j in range(d)) / 2
        top = jnp.max(logs, axis=0, keepdims=True)
        shares = jnp.exp(logs - top)
        total = jnp.sum(shares, axis=0, keepdims=True)
        u = jnp.concatenate([jnp.ones((k, 1, _BLOCK)), z], axis=1)
        value = jnp.sum(counts * (top + jnp.log(total))[0])
        return value, *statistic(u, (shares / total)[:, None], counts[None, None])

    def add(totals: _Sums, block: tuple[Array, Array]) -> tuple[_Sums, None]:
        return jax.tree.map(jnp.add, totals, one(*block)), None

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(one, chunk[0][0], chunk[1][0]))
    return lax.scan(add, zeros, chunk)[0]


def _sums_of_products(a: Array, b: Array) -> Array:
    if on_cpu() and a.shape[1] <= _MOST_FUSED:
        return jnp.sum(a[:, :, None] * b[:, None], axis=-1)
    return jnp.einsum("kin,kjn->kij", a, b)


def _moments(u: Array, shares: Array, counts: Array) -> tuple[Array]:
    return (_sums_of_products(u * shares * counts, u),)


def _expansion(u: Array, shares: Array, counts: Array) -> tuple[Array, Array, Array]:
    """The gradient in the coefficients of the products of u, and the two parts of the Hessian."""
    products = jnp.concatenate([u[:, i, None] * u[:, i:] for i in range(u.shape[1])], axis=1)
    scores = products * shares
    counted = scores * counts
    between = counted.reshape(-1, _BLOCK) @ scores.reshape(-1, _BLOCK).T
    return jnp.sum(counted, axis=-1), _sums_of_products(counted, products), between


def _coefficients(p: Namespace, centres: Array, whiten: Array) -> Array:
    """Those of the products of u in each component's log-density, up to a constant."""

    def one(weight: Array, mean: Array, cov: Array, centre: Array, whiten: Array) -> Array:
        axes, pivots = eliminate(whiten @ cov @ whiten.T, 0.0, jnp.zeros(len(mean)))
        residual = axes.T @ jnp.column_stack([whiten @ (centre - mean), jnp.eye(len(mean))])
        form = -residual.T @ (residual / pivots[:, None]) / 2
        form = form.at[0, 0].add(jnp.log(weight) - jnp.sum(jnp.log(pivots)) / 2)
        i, j = np.triu_indices(len(form))
        return form[i, j] * (2 - (i == j))

    return jax.vmap(one)(*_unpacked(p, jnp), centres, whiten)


def _begin(objective: Objective, given: Array) -> tuple[newton.State, Array]:
    state = newton.start(objective.space.unconstrain(given))
    state = state._replace(damping=state.damping * 1e-5)  # EM has already come close
    return state, objective.space.declared(state.trial, given)


def _newton_step(
    objective: Objective,
    state: newton.State,
    given: Array,
    centres: Array,
    whiten: Array,
    *sums: Array,
) -> tuple[newton.State, Array]:
    space, (value, slope, within, between) = objective.space, sums

    def expanded(x: Array) -> Array:
        """Equal to the log-likelihood, to second order about the trial point."""
        found = _coefficients(space.constrain(x, given), centres, whiten)
        move = found - lax.stop_gradient(found)
        bend = jnp.einsum("ki,kij,kj", move, within, move) - move.ravel() @ between @ move.ravel()
        return value + jnp.sum(slope * move) + bend / 2

    state = newton.step(state, expand(expanded, state.trial), space.ends, newton.QUICK_STEPS)
    return state, space.declared(state.trial, given)


def _conclude(objective: Objective, state: newton.State, inputs: Inputs) -> Optimum:
    return kernels.conclude(objective, inputs, state.x, state.here, state.outcome)
