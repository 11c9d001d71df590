"""Certified digits on NIST's 27 nonlinear regressions, from both starts, with default settings.

Usage: python benchmarks/nist.py FOLDER, where FOLDER holds NIST's .dat files.
"""

import sys

import numpy as np
from harness import heading, row
from jax.scipy import stats
from nist_problems import read_all

import estimax as ex


def main(folder):
    heading("NIST StRD", "Problem", "Digits from start 1", "Digits from start 2", "Status")
    reached = []
    for problem in read_all(folder):
        model = ex.Model(
            lambda p, d, problem=problem: stats.norm.logpdf(d.y, problem.mean(p.b, d), p.sigma),
            {"b": ex.Real(shape=len(problem.certified)), "sigma": ex.Positive(init=1.0)},
        )
        fits = [ex.mle(model, problem.data, init={"b": start}) for start in problem.starts]
        digits = [float(problem.digits(fit.params.b)) for fit in fits]
        reached += [found if fit.ok else 0 for found, fit in zip(digits, fits, strict=True)]
        row(problem.name, *digits, ", ".join(fit.status.name for fit in fits))
    passed = np.sum(np.array(reached) >= 6)
    print(f"\n{passed} of {len(reached)} are OK with 6 digits; the least is {min(reached):.1f}.")
    return passed == len(reached) > 0


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1]))
