"""One step of EM: in closed form for Gaussians, and by Newton's method for any other family.

Both work on the parameters as one flat vector on the declared scale.
"""

import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from estimax.execute.chunks import floats, padded
from estimax.execute.compile import compiled
from estimax.execute.workers import in_parallel
from estimax.families.continuous import is_gaussian
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.objective import GIVEN, WEIGHTS, Inputs, Objective
from estimax.model.parameters import Covariance, Positive, Real, Simplex
from estimax.model.task import Task
from estimax.program.derivatives import expand
from estimax.program.flat import rewrite
from estimax.program.incomplete import DIFFERENCED
from estimax.program.rules import FAST, QUICK_TO_COMPILE
from estimax.solve import newton

_BLOCK, _BLOCKS_A_CALL = 256, 256
_THINNEST = 1e-10  # a covariance this close to singular, beside its own size, has collapsed


class Step(NamedTuple):
    value: float  # the log-likelihood before the step
    after: np.ndarray
    collapsed: bool


def log_parts(model: Model, p: Namespace, view: Any) -> Array:
    """The joint log-density of each observation and each component, in that order."""
    parts = model.log_density(p, view).log_parts(model.response(view))
    return jnp.stack(jnp.broadcast_arrays(*parts), axis=-1)


def stepper(task: Task) -> "Gaussian | Numerical":
    model: Any = task.model
    kinds = tuple(map(type, vars(model.params).values()))
    closed = (
        is_gaussian(model.component)
        and kinds in ((Simplex, Real, Positive), (Simplex, Real, Covariance))
        and model.entries.shapes[1][1] != model.component.entries.shapes[0][1]  # own means
        and not task.objective.space.fixed.any()
    )
    return Gaussian(task) if closed else Numerical(task)


class Numerical:
    def __init__(self, task: Task) -> None:
        self.objective, self.inputs = task.objective, jax.device_put(task.inputs())

    def begin(self, shares: np.ndarray) -> np.ndarray:
        """The parameters that best suit these responsibilities."""
        return np.asarray(self._run(self.inputs[GIVEN], shares, True)[1])

    def step(self, estimate: np.ndarray) -> Step:
        k = self.objective.model.params["weights"].shape[-1]
        unused = np.zeros((self.objective.n_rows, k))
        value, after, collapsed = self._run(estimate, unused, False)
        return Step(float(value), np.asarray(after), bool(collapsed))

    def _run(self, estimate: Any, shares: np.ndarray, first: bool) -> Any:
        kernel = self.objective.kernel(_numerical_step)
        return kernel(self.inputs, np.asarray(estimate), floats(shares), np.asarray(first))


def _numerical_step(
    objective: Objective, inputs: Inputs, estimate: Array, shares: Array, first: Array
) -> tuple[Array, Array, Array]:
    space, view = objective.space, objective.view(inputs)
    counts = inputs.get(WEIGHTS, jnp.ones(objective.n_rows))

    def raw(p: Namespace, data: Inputs) -> Array:
        return log_parts(objective.model, p, objective.view(data))

    def parts(x: Array) -> Array:
        smooth = rewrite(raw, DIFFERENCED, differentiable=True) if objective.differenced else raw
        return smooth(space.constrain(x, estimate), objective.data(inputs))

    x = space.unconstrain(estimate, view)
    logs = parts(x)
    terms = jax.nn.logsumexp(logs, axis=1)
    shares = jnp.where(first, shares * (logs > -np.inf), jnp.exp(logs - terms[:, None]))
    shares = jnp.where(counts[:, None] > 0, shares * counts[:, None], 0)

    def expected(x: Array) -> Array:
        return jnp.sum(shares * jnp.where(shares > 0, parts(x), 0))

    # Any rise in the expected log-likelihood is a rise in the observed one, so a few steps do.
    evaluate = rewrite(lambda x: expand(expected, x), QUICK_TO_COMPILE)
    state = newton.climb(evaluate, newton.start(x), space.ends, jnp.where(first, 30, 4))
    rose = state.here.value >= jnp.sum(shares * jnp.where(shares > 0, logs, 0))
    after = space.declared(jnp.where(rose, state.x, x), estimate)

    collapsed = ~jnp.isfinite(state.here.value)
    if not objective.model.log_density(space.constrain(x, estimate), view).is_discrete:
        y = objective.model.response(view).reshape(objective.n_rows, -1, 1)
        weights = (shares / jnp.sum(shares, axis=0, keepdims=True))[:, None]
        centre = jnp.sum(weights * y, axis=0, keepdims=True)
        spread = jnp.sum(weights * (y - centre) ** 2, axis=0)
        collapsed |= jnp.any(spread <= (_THINNEST * centre[0]) ** 2) & ~first
    return jnp.sum(jnp.where(counts > 0, counts * terms, 0)), after, collapsed


class Gaussian:
    """The E step sums statistics over blocks that fit in cache, on all workers."""

    def __init__(self, task: Task) -> None:
        model, inputs = task.model, task.inputs()
        self.entries = model.entries
        (_, (self.k,)), _, (_, spread) = self.entries.shapes
        self.scalar = isinstance(list(vars(model.params).values())[2], Positive)
        self.pooled = len(spread) == (0 if self.scalar else 2)
        y = np.asarray(inputs[task.objective.form.layout[0][0]])
        self.y = y.reshape(len(y), -1)
        self.counts = np.asarray(inputs.get(WEIGHTS, np.ones(len(y), y.dtype)))
        self.kernel = model.cached(_sum_blocks, lambda: compiled(_sum_blocks, "throughput"))
        size = _BLOCK * min(_BLOCKS_A_CALL, 2 ** math.ceil(math.log2(math.ceil(len(y) / _BLOCK))))
        self.chunks = [self._chunk(start, size) for start in range(0, len(y), size)]

    def _chunk(self, start: int, size: int) -> tuple[Any, Any]:
        y, counts = self.y[start : start + size], self.counts[start : start + size]
        blocks = padded(y, size).reshape(-1, _BLOCK, y.shape[1]).swapaxes(1, 2)
        counts = np.pad(counts, (0, size - len(y))).reshape(-1, _BLOCK)
        return jax.device_put((np.ascontiguousarray(blocks), counts))

    def begin(self, shares: np.ndarray) -> np.ndarray:
        shares = shares * self.counts[:, None]
        sizes = shares.sum(axis=0)
        means = shares.T @ self.y / sizes[:, None]
        centred = self.y - means[:, None]
        scatter = (centred * shares.T[..., None]).swapaxes(1, 2) @ centred
        return self._packed(sizes, means, scatter)[0]

    def step(self, estimate: np.ndarray) -> Step:
        weights, means, spread = vars(self.entries.split(estimate)).values()
        means, d = means.reshape(self.k, -1), self.y.shape[1]
        cov = np.broadcast_to(
            np.reshape(spread**2, (-1, 1, 1)) if self.scalar else spread, (self.k, d, d)
        )
        with np.errstate(all="ignore"):
            try:
                root = np.linalg.cholesky(cov)
            except np.linalg.LinAlgError:
                return Step(np.nan, estimate, True)
            log_root = np.log(np.diagonal(root, axis1=1, axis2=2)).sum(axis=1)
            heights = np.log(weights) - log_root - d / 2 * math.log(2 * math.pi)
            whiten = np.linalg.inv(root)
            one = partial(self._sums, *map(floats, (heights, means, whiten)))
            found = in_parallel(one, self.chunks) if self.chunks[1:] else map(one, self.chunks)
            value, moments = (np.sum(each, axis=0) for each in zip(*found, strict=True))
            # The sums are about the old means and in whitened units, so nothing cancels.
            sizes, shift = moments[:, 0, 0], moments[:, 1:, 0] / moments[:, :1, 0]
            scatter = moments[:, 1:, 1:] - moments[:, 1:, :1] * shift[:, None]
            means = means + (root @ shift[..., None])[..., 0]
            after, cov = self._packed(sizes, means, root @ scatter @ root.swapaxes(1, 2))
            return Step(float(value), after, self._has_collapsed(sizes, means, cov))

    def _sums(self, *arguments: Any) -> tuple[np.ndarray, ...]:
        *parameters, chunk = arguments
        return tuple(map(np.asarray, self.kernel(*parameters, *chunk)))

    def _packed(self, sizes: Any, means: Any, scatter: Any) -> tuple[np.ndarray, np.ndarray]:
        cov = scatter / sizes[:, None, None]
        cov = scatter.sum(axis=0, keepdims=True) / sizes.sum() if self.pooled else cov
        cov = (cov + cov.swapaxes(1, 2)) / 2
        parts = sizes / sizes.sum(), means, np.sqrt(cov) if self.scalar else cov
        return np.concatenate([part.ravel() for part in parts]), cov

    def _has_collapsed(self, sizes: np.ndarray, means: np.ndarray, cov: np.ndarray) -> bool:
        """Whether a component rests on too few points, or has no width in some direction."""
        widths = np.sqrt(np.diagonal(cov, axis1=1, axis2=2))
        if not np.all(widths > _THINNEST * np.abs(means)):
            return True
        thin = np.linalg.eigvalsh(cov / widths[:, None] / widths[..., None]).min() < _THINNEST
        return bool(thin or (not self.pooled and sizes.min() < means.shape[1] + 0.5))


def _sum_blocks(
    heights: Array, means: Array, whiten: Array, blocks: Array, counts: Array
) -> tuple[Array, Array]:
    """The log-likelihood, and each component's weighted sums of products of (1, z)."""
    k, d = means.shape

    def one(y: Array, counts: Array) -> tuple[Array, Array]:
        centred = y[None] - means[..., None]
        z: Any = sum(whiten[:, :, j, None] * centred[:, None, j] for j in range(d))
        logs = heights[:, None] - sum(z[:, j] ** 2 for j in range(d)) / 2
        top = jnp.max(logs, axis=0, keepdims=True)
        shares = jnp.exp(logs - top)
        total = jnp.sum(shares, axis=0, keepdims=True)
        shares = shares * (counts[None] / total)
        z = jnp.concatenate([jnp.ones((k, 1, _BLOCK)), z], axis=1)
        moments = jnp.einsum("kin,kjn->kij", z * shares[:, None], z)
        return jnp.sum(counts * (top + jnp.log(total))[0]), moments

    def add(totals: Any, block: tuple[Array, Array]) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, totals, rewrite(one, FAST)(*block)), None

    return lax.scan(add, (jnp.zeros(()), jnp.zeros((k, d + 1, d + 1))), (blocks, counts))[0]
