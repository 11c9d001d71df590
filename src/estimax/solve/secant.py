"""BFGS ascent for a function whose gradient is exact and whose Hessian is dear, run on the host.

The curvature is measured by differences of gradients: roughly at the start, and closely at the end.
Only that last measurement is reported, never the running estimate. Every test is in units of
log-density or of standard errors, so the data's units do not matter.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from estimax.solve.newton import CONVERGED, QUICK_STEPS, RUNAWAY, STOPPED

type Evaluate = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From a row for each point to their values and gradients. A lone point is a trial step."""

_PROBE = 1e-4  # the step of a difference, in standard errors
_CLOSE = 1e-9  # the squared distance from the maximum, likewise
_WORTH_MEASURING = 1e-3  # a climb that stalls this close has a poor estimate of the curvature
_LOG_REACH = 1.0  # the longest step in a logarithmic coordinate
_LEAST_SHARE = 0.01  # of the axes' own curvature, which every direction is given at the start
_MOST_BEND = 0.01  # by which the curvature may differ between the two sides of a sound maximum
_MOST_ASYMMETRY = 1e-4  # which only rounding or a jump can cause
_TRIES = 4


class Local(NamedTuple):
    """The function near one point. `curvature` is minus the Hessian."""

    value: float
    gradient: np.ndarray
    curvature: np.ndarray


@np.errstate(all="ignore")
def maximise(
    evaluate: Evaluate, x: np.ndarray, logarithmic: np.ndarray
) -> tuple[np.ndarray, Local, int]:
    """Where the climb ended, the function there, and the outcome as `newton` gives it."""
    (value,), (gradient,) = evaluate(x[None])
    here = Local(value, gradient, np.eye(len(x)))
    if not np.isfinite(value + gradient.sum()):
        return x, here, STOPPED
    here = here._replace(curvature=_first_curvature(evaluate, x, gradient))
    try:
        for _ in range(_TRIES):
            x, here, is_close = _climbed(evaluate, x, here, logarithmic)
            if not is_close:
                break
            curvature, is_settled = _measured(evaluate, x, here)
            here = here._replace(curvature=curvature)
            if is_settled and _newton_step(here)[1] < 10 * _CLOSE:
                return x, here, CONVERGED
    except np.linalg.LinAlgError:  # the curvature is not that of a maximum
        pass
    return x, here, STOPPED


def _newton_step(here: Local) -> tuple[np.ndarray, float]:
    """And twice the gain that it promises."""
    move = np.linalg.solve(here.curvature, here.gradient)
    return move, float(move @ here.gradient)


def _climbed(
    evaluate: Evaluate, x: np.ndarray, here: Local, logarithmic: np.ndarray
) -> tuple[np.ndarray, Local, bool]:
    """And whether the maximum seems close."""
    reach = np.inf  # in standard errors
    for _ in range(QUICK_STEPS + 5 * len(x)):
        move, decrement = _newton_step(here)
        if not (
            decrement > _CLOSE and reach**2 > _CLOSE and np.all(abs(x) * logarithmic < RUNAWAY)
        ):
            return x, here, 0 <= decrement < _WORTH_MEASURING
        move = _restrained(here, move, logarithmic)
        length = np.sqrt(move @ here.curvature @ move)
        step = move * min(1, reach / length)
        slope = step @ here.gradient
        (value,), (gradient,) = evaluate((x + step)[None])
        gain = value - here.value if np.isfinite(value + gradient.sum()) else -np.inf
        # Near the top a gain is lost in the rounding of the values, and the slopes tell it better.
        if gain > 0 or (abs(gain) < 1e-4 and abs(gradient @ step) < slope < 1e-4):
            curvature = _updated(here.curvature, step, here.gradient - gradient)
            x, here, reach = x + step, Local(value, gradient, curvature), 2 * reach
        else:  # back to the top of the parabola along this line
            reach = min(reach, length) * max(slope / (2 * (slope - gain)), 0.2)
    return x, here, False


def _restrained(here: Local, move: np.ndarray, logarithmic: np.ndarray) -> np.ndarray:
    """`move`, with the logarithms damped until none goes far. Merely shortening it would let one
    that no longer matters, on its way to a bound, hold up all the rest."""
    damping = move @ here.gradient / np.sum(move**2 * logarithmic) / 8
    while np.max(abs(move) * logarithmic) > _LOG_REACH:
        move = np.linalg.solve(here.curvature + np.diag(damping * logarithmic), here.gradient)
        damping *= 2
    return move


def _updated(curvature: np.ndarray, step: np.ndarray, fall: np.ndarray) -> np.ndarray:
    """By the `fall` of the gradient along a step. Powell's damping keeps it positive definite."""
    expected = curvature @ step
    was, now = expected @ step, fall @ step
    if now < 0.2 * was:
        fall = expected + (fall - expected) * 0.8 * was / (was - now)
    return curvature + np.outer(fall, fall) / (fall @ step) - np.outer(expected, expected) / was


def _first_curvature(evaluate: Evaluate, x: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """By forward differences whose steps adapt to each scale; and made positive definite."""
    steps = _PROBE * np.where(abs(x) > 1e-20, abs(x), 1)
    found, left = np.zeros((len(x), len(x))), np.arange(len(x))
    for _ in range(_TRIES):
        found[left] = (gradient - evaluate(x + np.diag(steps)[left])[1]) / steps[left, None]
        wanted = np.nan_to_num(_PROBE / (steps * np.sqrt(abs(np.diag(found)))))
        if not len(left := np.flatnonzero(abs(np.log10(wanted)) > 3)):
            break
        steps[left] *= np.clip(wanted[left], 1e-4, 1e4)
    found = np.where(np.isfinite(found), found, 0)
    scales = np.sqrt(np.where(np.diag(found) == 0, 1, abs(np.diag(found))))
    sizes, axes = np.linalg.eigh((found + found.T) / 2 / scales / scales[:, None])
    sizes = sizes if sizes[0] > 1e-8 else np.maximum(abs(sizes), _LEAST_SHARE)
    return (axes * sizes) @ axes.T * scales * scales[:, None]


def _measured(evaluate: Evaluate, x: np.ndarray, here: Local) -> tuple[np.ndarray, bool]:
    """The curvature by central differences along axes of one standard error, and whether it is
    settled. On the way to a bound or to infinity it is not: it differs between the two sides."""
    root = np.linalg.cholesky(here.curvature)
    axes = np.linalg.inv(root)
    points = x + _newton_step(here)[0] + _PROBE * np.vstack([axes, -axes])
    moves, falls = (points - x) @ root, (here.gradient - evaluate(points)[1]) @ axes.T
    unit = np.linalg.solve(*(np.subtract(*np.split(each, 2)) for each in (moves, falls)))
    bend, asymmetry = np.max(abs(falls - moves @ unit)) / _PROBE, np.max(abs(unit - unit.T))
    unit = (unit + unit.T) / 2
    least = np.linalg.eigvalsh(unit)[0]
    is_settled = least > 0.1 and bend < _MOST_BEND * least and asymmetry < _MOST_ASYMMETRY * least
    return root @ unit @ root.T, bool(is_settled)
