"""Whether a posterior can be trusted, and if not, why not and what to do."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from estimax.errors import listed

MOST_RHAT, LEAST_ESS, MOST_PARETO_K = 1.01, 400, 0.7  # as Vehtari et al. (2021, 2024) advise
MOST_DIVERGENT = 1e-3  # as a share of the transitions


class Trouble(enum.IntFlag):
    BAD_DATA = enum.auto()
    NO_MODE = enum.auto()
    DRIFT = enum.auto()
    MISSED_MODE = enum.auto()
    DIVERGENCES = enum.auto()
    RHAT = enum.auto()
    ESS = enum.auto()
    PARETO_K = enum.auto()
    IMPROPER = enum.auto()
    MISSED_END = enum.auto()
    APPROXIMATE = enum.auto()


class Checks(NamedTuple):
    """The diagnostics of one posterior, or with a leading axis of a batch."""

    rhat: np.ndarray  # for each entry, like the next two
    ess: np.ndarray
    ess_tail: np.ndarray
    divergences: np.ndarray
    pareto_k: np.ndarray
    trouble: np.ndarray
    unreached: np.ndarray | None = None  # for each entry, `IMPROPER` and `MISSED_END` as they apply


def poorly_mixed(checks: Checks) -> tuple[np.ndarray, np.ndarray]:
    """The entries that fail on R-hat, and those that fail on effective sample size.

    Among thousands of sound entries a few pass 1.01 by chance, so the limit grows slowly.
    """
    excess = (MOST_RHAT - 1) * max(1, np.log10(checks.rhat.shape[-1]))
    return checks.rhat > 1 + excess, np.fmin(checks.ess, checks.ess_tail) < LEAST_ESS


def explain(checks: Checks, labels: Sequence[str]) -> str:
    trouble = Trouble(int(checks.trouble))
    if not trouble:
        return "OK: every diagnostic passed."
    unmixed, scarce = (
        listed(labels[i] for i in np.flatnonzero(f).tolist()) for f in poorly_mixed(checks)
    )
    flags = np.zeros(len(labels), int) if checks.unreached is None else checks.unreached
    endless, missed = (
        listed(labels[i] for i in np.flatnonzero(flags & kind).tolist())
        for kind in (Trouble.IMPROPER, Trouble.MISSED_END)
    )
    texts = {
        Trouble.IMPROPER: (
            f"the density does not die away at one end of {endless}, so the posterior is improper "
            "and the draws show only a local bump. Give those parameters proper priors."
        ),
        Trouble.MISSED_END: (
            f"there is mass at the other end of the range of {missed}, which the draws miss. If it "
            "is an angle, centre its range on the data."
        ),
        Trouble.BAD_DATA: (
            "the data hold a missing, infinite or impossible value. Run them alone to see where."
        ),
        Trouble.NO_MODE: "the density has no well-defined mode to approximate. Use ex.sample.",
        Trouble.DRIFT: (
            f"the chains drift without bound in {unmixed or scarce or 'some direction'}, so the "
            "posterior is probably improper. Give those parameters proper priors."
        ),
        Trouble.MISSED_MODE: (
            "there is another mode with a real share of the mass, which the draws miss. If it "
            "only swaps labels or signs, rule it out with ex.Ordered or ex.Positive. Otherwise "
            "find it with ex.map_estimate(starts=20) and sample it too, by init=."
        ),
        Trouble.APPROXIMATE: (
            "the error of the integral over the effects may move the posterior by half its spread "
            "or more. Sample the model that still has its effects, which makes none."
        ),
        Trouble.DIVERGENCES: (
            f"{checks.divergences} transitions diverged, at a funnel or a hard edge, so the draws "
            "may be biased. Declare edges as bounds, raise target_accept=, or write effects whose "
            "prior is not normal in non-centred form."
        ),
        Trouble.RHAT: (
            f"R-hat reaches {np.fmax.reduce(checks.rhat):.3f} in {unmixed}, so the chains "
            "disagree. Raise draws=, and check that the model is identified."
        ),
        Trouble.ESS: (
            f"the effective sample size is below {LEAST_ESS} for {scarce}. Raise draws=, or "
            "reparameterise."
        ),
        Trouble.PARETO_K: (
            f"Pareto k is {checks.pareto_k:.2f}, above {MOST_PARETO_K}, so the approximation is "
            "poor. Use ex.sample."
        ),
    }
    return " ".join(f"{kind.name}: {texts[kind]}" for kind in trouble)


def summarise(trouble: np.ndarray) -> str:
    if not trouble.any():
        return f"OK: every diagnostic passed for all {trouble.size:,} posteriors."
    counts = {kind.name: np.count_nonzero(trouble & kind) for kind in Trouble}
    tally = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
    return (
        f"{np.count_nonzero(trouble):,} of {trouble.size:,} posteriors are not ok: {tally}. Read "
        f"posteriors[{np.flatnonzero(trouble)[0]}].message for the cause and the remedy."
    )
