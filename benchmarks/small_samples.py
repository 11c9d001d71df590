"""How often 95% intervals cover in small samples, how often a 5% test rejects, and their cost."""

import argparse
import warnings
from functools import partial

import numpy as np
from coverage_models import CASES
from harness import heading, race, row

import estimax as ex
from estimax import families


def span(shares):
    return f"{100 * min(shares):.1f} to {100 * max(shares):.1f}"


def intervals(count):
    heading(
        f"Coverage of 95% intervals over {count:,} data sets, least and most among the parameters",
        *("Model", "Wald", "Profile (MINOS)", "Default (r*)"),
    )
    for case in CASES:
        fits = case.fits(count)
        ends = (ex.interval(fits, method=method) for method in ("wald", "profile", None))
        pairs = case.truth.items()
        found = ([np.mean((lo[n] <= v) & (v <= hi[n])) for n, v in pairs] for lo, hi in ends)
        row(case.name, *map(span, found))


def tests(count):
    heading("Rejections by a 5% test of two coefficients on 10 rows", "Model", "Plain", "Default")
    rng = np.random.default_rng(0)
    table = dict(zip("uvw", rng.normal(size=(3, 10)), strict=True))
    mean = np.exp(1 + 0.3 * table["u"])
    outcomes = {
        "Normal": (families.normal(), lambda: rng.normal(table["u"])),
        "Gamma": (families.gamma(), lambda: rng.gamma(3, mean / 3)),
        "Weibull": (families.weibull(), lambda: mean * rng.weibull(2, 10)),
    }
    for name, (family, draw) in outcomes.items():
        model, found = families.regression(family, "y ~ u + v + w", table | {"y": draw()}), []
        for _ in range(count):
            test = partial(ex.lr_test, ex.mle(model, table | {"y": draw()}))
            null = {"beta[v]": 0, "beta[w]": 0}
            found.append([test(null, method=method).p_value < 0.05 for method in ("chi2", None)])
        row(name, *(f"{share:.1%}" for share in np.mean(found, axis=0)))


def cost(_):
    heading("Every parameter's interval, milliseconds", "Fit", "Profile", "Default", "Ratio")
    fits = {}
    for case in CASES[0], CASES[3], CASES[9]:
        many = fits[f"{case.name}: 1,000 fits"] = case.fits(1000)
        fits[case.name] = many[0]
    rng = np.random.default_rng(0)
    for rows in 2000, 100_000:
        table = dict(zip("uvw", rng.normal(size=(3, rows)), strict=True))
        table["y"] = rng.gamma(3, np.exp(table["u"] / 2))
        model = families.regression(families.gamma(), "y ~ u + v + w", table)
        fits[f"Gamma regression, n = {rows:,}"] = ex.mle(model, table)
    for name, fit in fits.items():
        times, _ = race(partial(ex.interval, fit, method="profile"), partial(ex.interval, fit))
        row(name, 1000 * times[0], 1000 * times[1], times[1] / times[0])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (intervals, tests, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(parts), help="all of them by default")
    parser.add_argument("--count", type=int, default=4000, help="data sets for each model")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ex.FitWarning)
    for name in options.parts or parts:
        parts[name](options.count)
