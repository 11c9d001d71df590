"""The modified signed root r* of the likelihood ratio, as pure functions.

The plain root r = sqrt(2 * drop) has a density close to phi(r) * r / u, for Barndorff-Nielsen's u.
With log(u / r) = a r + b r**2 that is a normal density of precision k = 1 + 2b and mean -a / k, so
r* = sqrt(k) r + a / sqrt(k). It agrees with the usual r + log(u / r) / r to the order at which that
is derived, and is closer where the nuisance parameters are many for the sample.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from estimax.estimate import kernels
from estimax.model.objective import Inputs, Objective
from estimax.solve.derivatives import expand, slopes
from estimax.solve.linalg import eliminate, invert
from estimax.solve.newton import choose
from estimax.uncertainty.canonical import touching

ANCHOR = 0.01  # the root at which `a` is measured
LEAST_ROOT = 0.25  # closer to the estimate, `b` cannot be told from `a`
_STIFF = 1e4  # holds the constraints, relative to their own precision
_PINNED = 1e3  # a logarithm with this variance has run to its bound
_LEAST_PRECISION, _MOST_PRECISION = 0.05, 4.0  # beyond these, the expansion has broken down
_LEAST_SLOPE = 0.5
_LEAST_BOUND = 0.25  # on a shift: a single event in any number of rows makes one of 1/6


class Point(NamedTuple):
    """On a profile. The numbers are NaN where the maximum there is not regular."""

    root: Array
    shift: Array  # log(u / r) / r
    is_modelled: Array


class Modification(NamedTuple):
    """r* = slope * r + offset, near one point of a profile."""

    slope: Array
    offset: Array

    @classmethod
    def between(cls, anchor: Point, point: Point) -> Modification:
        is_apart = point.root > 2 * anchor.root
        b = jnp.where(is_apart, (point.shift - anchor.shift) / (point.root - anchor.root), 0)
        k = jnp.where(1 + 2 * b < _MOST_PRECISION, jnp.maximum(1 + 2 * b, _LEAST_PRECISION), np.nan)
        a = anchor.shift - b * anchor.root + 0 * point.shift
        normal = cls(jnp.sqrt(k), a / jnp.sqrt(jnp.maximum(k, _LEAST_SLOPE**2)))
        # The observed rows alone give a `b` that is too noisy for that, so they get the usual form.
        return choose(point.is_modelled, normal, cls(jnp.maximum(1 + b, _LEAST_SLOPE) + 0 * k, a))


def measurer(
    objective: Objective, inputs: Inputs, top: Array
) -> Callable[[Callable[[Array], Array], Array], Point]:
    """A function of some constraints, and of a point that is the maximum given their values there.

    For several constraints, r / u is Skovgaard's (2001) gamma.
    """
    evaluate = kernels.evaluator(objective, inputs)
    phi, expected, is_modelled = touching(objective, inputs, top)
    peak = evaluate(top)
    cov, log_information = _inverse(peak.curvature)
    # Each parameter shifts r by about one over the root of the number of rows that inform it. Far
    # more is the expansion breaking down, or else the noise of the observed rows.
    noisy = _LEAST_BOUND + len(top) / jnp.sqrt(objective.n_obs(inputs))
    most = jnp.where(is_modelled, 1 + len(top), noisy)

    def measure(held: Callable[[Array], Array], x: Array) -> Point:
        here, normals = evaluate(x), slopes(held, x)
        precision = invert(normals.T @ cov @ normals)
        forces = precision @ normals.T @ cov @ here.gradient  # Lagrange's multipliers
        bent = here.curvature - expand(lambda x: forces @ held(x), x).curvature
        # Stiffening the constraints leaves the determinant along them as it is.
        given, log_stiff = _inverse(bent + _STIFF * normals @ precision @ normals.T)
        log_nuisance = log_stiff + _inverse(normals.T @ given @ normals)[1]

        change, jacobian = objective.repaired(lambda x: (phi(x), slopes(phi, x)))(x)
        score = jnp.linalg.solve(jacobian, normals @ forces)  # in the canonical parameter
        sign, log_volume = jnp.linalg.slogdet(jacobian)
        root = jnp.sqrt(2 * (peak.value - here.value))
        log_u = jnp.log(-sign * score @ change) + log_volume + (log_information - log_nuisance) / 2
        if (count := len(forces)) == 1:
            log_u -= jnp.log(jnp.abs(forces[0]))
        else:
            # The information that would be observed here, had this been the estimate.
            ratio = jnp.linalg.solve(expected @ jacobian.T, peak.curvature @ jacobian.T)
            information = touching(objective, inputs, x).information @ ratio
            spread = normals.T @ jnp.linalg.solve(information, normals)
            length = jnp.sqrt(forces @ spread @ forces)
            log_u += (
                jnp.log(jnp.linalg.det(spread)) / 2 + count * jnp.log(root / length) - jnp.log(root)
            )

        shift = (log_u - jnp.log(root)) / root
        is_free = jnp.all(~objective.space.ends.logarithmic | (jnp.diag(given) < _PINNED))
        is_regular = is_free & (jnp.abs(shift) < most)
        root, shift = jnp.where(is_regular, jnp.stack([root, shift]), np.nan)
        return Point(root, shift, jnp.asarray(is_modelled))

    return measure


def _inverse(matrix: Array) -> tuple[Array, Array]:
    """And the log-determinant; NaN unless the matrix is positive definite."""
    axes, pivots = eliminate(matrix, 0.0, jnp.zeros(len(matrix)))
    return (axes / pivots) @ axes.T, jnp.sum(jnp.log(pivots))
