"""Statistical estimation from one JAX log-density."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    # The `jax.enable_x64` context does not compose with a caller's `jit` or `grad`.
    jax.config.update("jax_enable_x64", True)

from estimax import families, plot
from estimax.bayes.approximate import laplace, variational
from estimax.bayes.conjugate import conjugate
from estimax.bayes.evidence import bayes_factors, evidence
from estimax.bayes.grid import grid_posterior
from estimax.bayes.sampling import sample
from estimax.bayes.wrap import from_numpyro
from estimax.environment import plain
from estimax.errors import DataError, FitWarning, ModelError
from estimax.estimate.moments import moments
from estimax.estimate.verbs import map_estimate, mle
from estimax.families import em, joint, marginalize
from estimax.families.contrasts import contrast
from estimax.families.goodness import goodness_of_fit
from estimax.families.residuals import residuals
from estimax.information import cramer_rao, fisher_information, kl_divergence, simulate
from estimax.model.model import Model
from estimax.model.parameters import (
    Correlation,
    Covariance,
    Interval,
    Ordered,
    Positive,
    Real,
    Simplex,
)
from estimax.results.fit import Fit
from estimax.results.posterior import Posterior
from estimax.solve.status import Status
from estimax.studies import bootstrap, compare, lr_test, score_test, study, wald_test
from estimax.uncertainty import contour, derive, interval, predict, profile, robust

__all__ = [
    "Correlation",
    "Covariance",
    "DataError",
    "Fit",
    "FitWarning",
    "Interval",
    "Model",
    "ModelError",
    "Ordered",
    "Positive",
    "Posterior",
    "Real",
    "Simplex",
    "Status",
    "bayes_factors",
    "bootstrap",
    "compare",
    "conjugate",
    "contour",
    "contrast",
    "cramer_rao",
    "derive",
    "em",
    "evidence",
    "families",
    "fisher_information",
    "from_numpyro",
    "goodness_of_fit",
    "grid_posterior",
    "interval",
    "joint",
    "kl_divergence",
    "laplace",
    "lr_test",
    "map_estimate",
    "marginalize",
    "mle",
    "moments",
    "plain",
    "plot",
    "predict",
    "profile",
    "residuals",
    "robust",
    "sample",
    "score_test",
    "simulate",
    "study",
    "variational",
    "wald_test",
]
