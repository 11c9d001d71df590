"""The verdict in words: what was found, in which parameters, and what to do about it."""

from collections.abc import Sequence

import numpy as np

from estimax.errors import listed
from estimax.solve.status import Reason, Status, status_of

SUSPECT, ON_BOUND, ADJUSTED = 1, 2, 4  # bits of an entry's flag

_TEXTS = {
    Reason.SOUND: "Converged to a well-defined maximum.",
    Reason.APPROXIMATE: (
        "The error of the integral over the effects may move {names} by half a standard error or "
        "more, or the effects have a jump or another mode. The numbers shown are those of the "
        "approximation. Check them with ex.sample on the "
        "model with its effects, which makes none. To accept it, use ex.marginalize with nodes=1."
    ),
    Reason.RIDGE: (
        "The data do not determine {names}: the log-density is flat along a combination of them, "
        "so they have no standard errors. Fix one, remove a redundant term or add a prior. If "
        "they never reach the data from this start, pass an init= nearer to it."
    ),
    Reason.BOUND: (
        "The maximum lies on a bound of {bound}, where there is no symmetric standard error. The "
        "estimate is valid. Use ex.interval for a one-sided interval."
    ),
    Reason.EDGE: (
        "The maximum lies on the edge of the values of {names} for which the model is a density. "
        "The estimate is valid, but has no standard errors. Use ex.interval, or a link that keeps "
        "the quantity in range."
    ),
    Reason.KINK: (
        "The maximum lies on a kink in {names}. The estimate is valid, but there is no Hessian "
        "and so no standard errors. Use ex.bootstrap, ex.interval or ex.sample."
    ),
    Reason.CLIFF: (
        "The maximum lies at a cliff in {names}, as when the support moves with a parameter. The "
        "estimate is valid, but has no standard errors and no Cramér-Rao bound. Use ex.sample."
    ),
    Reason.UNDECIDED: (
        "No maximum could be confirmed, and the full diagnosis needs 64-bit mode and at most "
        "1,000 parameters. Check for parameters on a bound, and fix those."
    ),
    Reason.STALLED: (
        "The climb stopped short of a maximum in {names}. Try another init= or starts=20, and "
        "check the log-density for rounding, such as log(1 - cdf)."
    ),
    Reason.PLATEAU: (
        "The start lies on a flat plateau in {names}, far from the data. Pass an init= nearer to "
        "the data, or starts=20."
    ),
    Reason.JUMPS: (
        "The log-density moves in jumps with {names}, so slopes cannot find its maximum. Smooth "
        "the step, fit over a grid of fixed= values, or look for rounding such as log(1 - cdf)."
    ),
    Reason.NAN_DERIVATIVE: (
        "The log-density is finite but its derivative in {names} is not. Keep the input of each "
        "sqrt, log or power valid, also in the unused branch of a jnp.where."
    ),
    Reason.STOCHASTIC: (
        "The log-density is random, so convergence cannot be confirmed and there are no standard "
        "errors. Judge the result on held-out data, and raise steps= while that improves."
    ),
    Reason.ASYMPTOTE: (
        "The log-density keeps rising towards a limit as {names} run to infinity, as with "
        "separation, so the values shown are not estimates. Pass reduce_bias=True to ex.mle for "
        "Firth's finite ones, add a prior and use ex.map_estimate, or simplify the model. If a "
        "better region may exist, try starts=20."
    ),
    Reason.UNBOUNDED: (
        "The log-density grows without bound in {names}, as when a scale shrinks to zero on an "
        "exact fit, or a covariance is fitted to collinear columns. Bound it, add a prior, "
        "integrate latent variables out, or try starts=20."
    ),
    Reason.BAD_VALUES: (
        "The data are empty or hold a missing value, an infinite one or an index out of range. "
        "Fit this data set alone to see where."
    ),
    Reason.IMPOSSIBLE: (
        "The log-density is not finite at any start that was tried, so an observation may be "
        "impossible under the model. Fit this data set alone to see which."
    ),
}
# In their place, for a fit that has been through bias reduction.
_ADJUSTED_TEXTS = {
    Reason.SOUND: "Converged to a bias-reduced estimate, which is not the likelihood's maximum.",
    Reason.STALLED: (
        "No bias-reduced estimate was found inside the parameters' ranges. The bias may be too "
        "large to remove on this scale, or the model not regular: see ex.fisher_information. "
        "Declare the parameters on another scale, or leave reduce_bias out."
    ),
    Reason.ASYMPTOTE: (
        "The log-density keeps rising towards a limit as {names} run to infinity, and reducing the "
        "bias did not stop that, so the values shown are not estimates. To do so it needs a model "
        "that can simulate, no sampling weights, and covariates that are centred if they lie far "
        "from zero. Or add a prior and use ex.map_estimate."
    ),
}


def explain(reason: int, flags: np.ndarray, labels: Sequence[str]) -> str:
    def named(bit: int) -> str:
        return listed(labels[i] for i in np.flatnonzero(flags & bit).tolist())

    texts = _TEXTS | _ADJUSTED_TEXTS if np.any(flags & ADJUSTED) else _TEXTS
    text = texts[reason].format(names=named(SUSPECT) or "the parameters", bound=named(ON_BOUND))
    if reason == Reason.BOUND and named(SUSPECT):
        text += f" There the data do not determine {named(SUSPECT)}; try starts=20 as a check."
    elif reason != Reason.BOUND and named(ON_BOUND):
        text += f" On a bound: {named(ON_BOUND)}."
    return f"{Status(status_of(reason)).name}: {text}"


def summarise(reasons: np.ndarray) -> str:
    counts = np.bincount(status_of(reasons).ravel(), minlength=len(Status))
    if counts[Status.OK] == reasons.size:
        return f"OK: all {reasons.size:,} fits converged to a well-defined estimate."
    tally = ", ".join(f"{counts[s]:,} {s.name}" for s in Status if s and counts[s])
    first = np.flatnonzero(reasons)[0]
    return (
        f"{reasons.size - counts[Status.OK]:,} of {reasons.size:,} fits are not OK: {tally}. "
        f"Select with fits.status, and read fits[{first}].message for the cause and the remedy."
    )
