"""A density from any shape on a range, normalised by quadrature."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import constraints

from estimax.errors import ModelError, check_count
from estimax.families.base import Family, Observed, remembered
from estimax.families.tails import Tailed
from estimax.model.model import Model
from estimax.model.namespace import Namespace
from estimax.model.parameters import Parameter
from estimax.model.tails import Tails, safe_log

_ORDER, _CHECK_ORDER = 12, 9  # of the Gauss-Legendre rule in each panel, and of its check
_TOLERANCE = 1e-6  # how far the logarithms of the two rules' integrals may differ


@functools.cache
def _rule(order: int) -> tuple[np.ndarray, np.ndarray]:
    nodes, weights = np.polynomial.legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


class Normalized(Tailed):
    pytree_data_fields = ("p",)
    pytree_aux_fields = ("log_shape", "edges")

    def __init__(
        self, log_shape: Callable[..., Array], edges: tuple[float, ...], p: Namespace
    ) -> None:
        self.log_shape, self.edges, self.p = log_shape, edges, p
        batch = jax.eval_shape(log_shape, p, jnp.asarray(edges[0])).shape
        dist.Distribution.__init__(self, batch, validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.interval(self.edges[0], self.edges[-1])

    def _grid(self, order: int) -> tuple[np.ndarray, Array]:
        """Nodes by panel, and the logarithm of what each adds to the integral."""
        edges, (nodes, weights) = np.array(self.edges), _rule(order)
        widths = np.diff(edges)[:, None]
        grid = edges[:-1, None] + widths * nodes
        logs = jax.vmap(lambda x: self.log_shape(self.p, x), out_axes=-1)(jnp.asarray(grid.ravel()))
        logs = logs.reshape(*self.batch_shape, *grid.shape)
        return grid, logs + np.broadcast_to(np.log(widths * weights), logs.shape)

    def _log_total(self) -> Array:
        """NaN if two rules disagree, so that a peak that they miss is never rewarded."""
        total, check = (
            jax.nn.logsumexp(self._grid(order)[1], axis=(-2, -1))
            for order in (_ORDER, _CHECK_ORDER)
        )
        tolerance = max(_TOLERANCE, 100 * float(jnp.finfo(total.dtype).eps))
        return jnp.where(jnp.abs(total - check) < tolerance, total, np.nan)

    def _masses(self) -> tuple[np.ndarray, Array]:
        grid, logs = self._grid(_ORDER)
        return grid, jnp.exp(logs - self._log_total()[..., None, None])

    def log_prob(self, value: Array) -> Array:
        inside = self.support(value)
        value = jnp.where(inside, value, (self.edges[0] + self.edges[-1]) / 2)
        return jnp.where(inside, self.log_shape(self.p, value) - self._log_total(), -np.inf)

    def log_tails(self, x: Array) -> Tails:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, self.batch_shape))
        edges, total = jnp.asarray(self.edges), self._log_total()
        panels = jnp.sum(self._masses()[1], axis=-1)
        place = jnp.searchsorted(edges[1:-1], x, side="right")

        def side(reverse: bool) -> Array:
            whole = lax.cumsum(panels, panels.ndim - 1, reverse=reverse) - panels
            whole = jnp.broadcast_to(whole, x.shape + whole.shape[-1:])
            whole = jnp.take_along_axis(whole, place[..., None], axis=-1)[..., 0]
            width, (nodes, weights) = edges[place + reverse] - x, _rule(_ORDER)
            heights = jax.vmap(lambda t: jnp.exp(self.log_shape(self.p, x + t * width) - total))
            return safe_log(whole + jnp.abs(width) * jnp.tensordot(weights, heights(nodes), 1))

        return side(False), side(True)

    def _moment(self, power: int, about: Array) -> Array:
        grid, masses = self._masses()
        distance = np.broadcast_to(grid, masses.shape) - jnp.asarray(about)[..., None, None]
        return jnp.sum(masses * distance**power, axis=(-2, -1))

    @property
    def mean(self) -> Array:
        return self._moment(1, jnp.zeros(self.batch_shape))

    @property
    def variance(self) -> Array:
        return self._moment(2, self.mean)


@remembered
def normalized(
    log_shape: Callable[[Namespace, Array], Array],
    params: Mapping[str, Parameter],
    low: float,
    high: float,
    *,
    panels: int = 64,
    observed: Observed = True,
) -> Model:
    """The density on `[low, high]` that is proportional to `exp(log_shape(p, x))`.

    The integral is checked against a second rule. Where they differ by more than one part in a
    million the density is NaN, so a fit that needs more `panels` does not report `OK`.

    Args:
        log_shape: The logarithm of the shape, for each element of `x`.
        params: Its parameters, as for `ex.Model`.
        low: The finite lower end of the range.
        high: The finite upper end.
        panels: The range is cut into this many. A smooth peak should be at least a fifth of one
            panel wide; a kink or a step needs far more.
        observed: `True` for the data array, or the name of a column.
    """
    if not (np.isfinite([low, high]).all() and low < high):
        raise ModelError(f"The range must be finite, with low below high, not {low} to {high}.")
    even = np.linspace(low, high, check_count("panels", panels, 2) + 1)
    # Ever smaller panels towards each end, where shapes often behave like a root.
    graded = (even[1] - even[0]) * 0.25 ** np.arange(1, 11)
    edges = tuple(np.unique(np.r_[even, low + graded, high - graded]).tolist())
    return Family(lambda p, _: Normalized(log_shape, edges, p), params, observed=observed)
