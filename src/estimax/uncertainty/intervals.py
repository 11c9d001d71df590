"""Intervals for parameters and for functions of them."""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from scipy import special

from estimax.environment import is_traced, lenient
from estimax.errors import check_choice, check_level, warn
from estimax.information.quantity import Of, Quantity, quantity
from estimax.model.model import Model
from estimax.results.fit import Fit
from estimax.results.posterior import Posterior
from estimax.types import Data, Numbers
from estimax.uncertainty import modified, profiles
from estimax.uncertainty.derived import check_result, linearised, missing_errors, pooled, two_sided

type _Method = Literal["linear", "inverted_cdf"]  # of NumPy's quantile

METHODS = "rstar", "profile", "wald"


class _Ends(NamedTuple):
    low: Any
    high: Any


class Limits(_Ends):
    """The ends of an interval, `(low, high)`: numbers, arrays, or mappings of them by name.

    Attributes:
        message: Which ends are not by the method that was asked for, and why.
    """

    message = ""

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n{self.message}".strip()


@lenient
def interval(
    fit: Fit | Posterior,
    of: Of = None,
    *,
    level: float = 0.95,
    method: str | None = None,
    model: Model | None = None,
    data: Data = None,
) -> Limits:
    """A confidence or credible interval, as `(low, high)`.

    By default it holds the values at which |r*| is within the normal quantile, where r is the
    signed root of twice the drop in the profile log-likelihood, and r* = r + log(u / r) / r to
    third order. That covers as stated in samples of as few as six. Where the correction does not
    apply, or is too small to matter, r stands in for r* and the result's `message` says so.

    An interval stops at a bound of the parameters, and is infinite on a side where the likelihood
    never drops far enough. If the profile finds a better optimum than the fit, the interval is NaN
    and a warning says where.

    Args:
        fit: A fit or a posterior. For a batch, the ends have a leading axis.
        of: A name or label, or a function of `p`. For a list of names, or by default for every
            parameter, the ends are mappings by name.
        level: The coverage.
        method: For a fit, `"rstar"` (the default), `"profile"` (the plain root, as in MINOS)
            or `"wald"` (the default for a sandwich or bias-reduced fit).
            For a posterior, `"quantile"` (the default) or `"hdi"`, the shortest interval.
        model: For a pickled fit.
        data: For a pickled fit.

    Example:
        >>> coin = ex.Model(lambda p, y: dist.Bernoulli(p.theta), {"theta": ex.Interval(0, 1)},
        ...                 observed=True)
        >>> low, high = ex.interval(ex.mle(coin, [1, 1, 0, 1, 1, 1, 0, 1, 1, 0]), "theta")
        >>> print(f"{low:.3f} {high:.3f}")
        0.389 0.911

    References:
        Skovgaard (1996), Bernoulli 2, 145. Severini (1999), Biometrika 86, 235.
    """
    check_level(level)
    wanted = quantity(of, check_result(fit).metadata.entries)
    note = ""
    if isinstance(fit, Posterior):
        check_choice("method", method or "quantile", ("quantile", "hdi"))
        draws = pooled(wanted.at(fit.samples))
        low, high = _shortest(draws, level) if method == "hdi" else central(draws, level, axis=-2)
    else:
        low, high, trouble, note = fit_limits(fit, wanted, level, method, model, data)
        if trouble:
            warn(trouble)
    found = Limits(wanted.shape.restore(low), wanted.shape.restore(high))
    found.message = note
    return found


def fit_limits(
    fit: Fit,
    wanted: Quantity,
    level: float,
    method: str | None,
    model: Model | None = None,
    data: Data = None,
) -> tuple[Numbers, Numbers, str, str]:
    """The flat ends; what went wrong if anything did; and where another method stood in."""
    method = method or ("wald" if fit.cov_kind in ("sandwich", "reduced") else "rstar")
    check_choice("method", method, METHODS)
    if method != "wald":
        profiles.require_likelihood(fit, "A profile")
        asked = fit, fit.task(model, data), wanted, two_sided(level)
        return modified.limits(*asked) if method == "rstar" else (*profiles.limits(*asked), "")
    local = linearised(fit, wanted)
    half = _multiple(fit, wanted, local.jacobian, level) * local.errors()
    trouble = "" if is_traced() else missing_errors(fit, half, wanted)
    return local.values - half, local.values + half, trouble, ""


def _multiple(fit: Fit, wanted: Quantity, jacobian: Numbers | None, level: float) -> Numbers:
    """How many errors a Wald interval reaches: by Student's t for a bias-reduced sandwich."""
    if fit.leverages is None:
        return np.asarray(two_sided(level))
    freedom = fit.freedom()[..., wanted.places] if jacobian is None else fit.freedom(jacobian)
    if not is_traced():
        return special.stdtrit(freedom, (1 + level) / 2)
    return jax.pure_callback(
        lambda freedom: special.stdtrit(freedom, (1 + level) / 2).astype(freedom.dtype),
        jax.ShapeDtypeStruct(freedom.shape, freedom.dtype),
        jax.lax.stop_gradient(freedom),
        vmap_method="expand_dims",
    )


def central(draws: np.ndarray, level: float, axis: int = 0, method: _Method = "linear") -> Limits:
    tails = [(1 - level) / 2, (1 + level) / 2]
    ordered = np.array(np.moveaxis(draws, axis, -1), order="C")
    ordered.sort()  # NumPy's quantile is quicker on sorted rows, even counting the sort
    return Limits(*np.quantile(ordered, tails, axis=-1, method=method, overwrite_input=True))


def _shortest(draws: np.ndarray, level: float) -> Limits:
    ordered = np.sort(draws, axis=-2)
    span = min(int(np.ceil(level * draws.shape[-2])), draws.shape[-2] - 1)
    lows, highs = ordered[..., : draws.shape[-2] - span, :], ordered[..., span:, :]
    best = np.argmin(highs - lows, axis=-2, keepdims=True)
    return Limits(*(np.take_along_axis(ends, best, -2)[..., 0, :] for ends in (lows, highs)))
