"""Fits with random effects, beside glmmTMB or TMB, and lme4; and how a series scales.

Usage: python benchmarks/latent.py [MODEL ...], with an Rscript on the path that has those packages.
conda-forge calls them r-glmmtmb, r-tmb and r-lme4. Each of our models runs in a fresh process.
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import latent_models as models
import numpy as np
import pandas as pd
from harness import geometric_mean, heading, row, seconds

import estimax as ex

HERE = Path(__file__).parent
FAMILIES = {models.LINEAR: "gaussian", models.LOGISTIC: "binomial", models.POISSON: "poisson"}
UNTUNED = "Pastes", "Arabidopsis"


def measure(name):
    is_length = name.isdigit()
    model, data = (
        models.integrated(lambda: models.series(int(name)))
        if is_length
        else models.BUILDERS[name]()
    )
    first, fit = seconds(lambda: ex.mle(model, data))
    times = [seconds(lambda: ex.mle(model, data))[0]]
    while len(times) < 4 and sum(times) < 5:
        times.append(seconds(lambda: ex.mle(model, data))[0])
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return first, min(times), float(fit.log_likelihood), fit.status.name, memory


def ours(name):
    return json.loads(subprocess.check_output([sys.executable, __file__, "--one", name]))


def theirs(name, folder):
    data, arguments = models.BUILDERS[name]()[1], [name]
    if name in models.FORMULAS:
        regression, formula, _ = models.FORMULAS[name]
        arguments = [FAMILIES.get(regression, "nbinom2"), formula]
    table = data if isinstance(data, pd.DataFrame) else pd.DataFrame({"y": np.ravel(data)})
    table.to_csv(Path(folder) / "data.csv", index=False)
    printed = subprocess.check_output(["Rscript", HERE / "latent.R", folder, *arguments], text=True)
    return [float(each) for each in printed.split()[-3:]]


def main(names):
    heading(
        "Fits with errors, seconds",
        *("Model", "First call", "Repeat", "glmmTMB or TMB", "×", "lme4"),
        *("Log-likelihood", "The peer's", "Status"),
    )
    ratios = {}
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "latent.cpp", folder)
        for name in names or models.BUILDERS:
            (first, again, value, status, _), (peer, known, lme4) = ours(name), theirs(name, folder)
            ratios[name] = peer / again
            row(
                name, first, again, peer, ratios[name], lme4, f"{value:.4f}", f"{known:.4f}", status
            )
    tuned = [ratios[name] for name in ratios if name not in UNTUNED]
    row("Geometric mean, of those tuned on", "", "", "", geometric_mean(tuned or [1]), *[""] * 4)
    if not names:
        heading("The series of counts, by length", "Length", "Repeat, seconds", "Peak memory, GB")
        for length in (30_000, 300_000):
            _, again, _, _, memory = ours(str(length))
            row(f"{length:,}", again, memory)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ex.FitWarning)
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(sys.argv[1:])
