"""Statistical estimation from one JAX log-density."""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    # The `jax.enable_x64` context does not compose with a caller's `jit` or `grad`.
    jax.config.update("jax_enable_x64", True)

from estimax import families
from estimax.bayes.approximate import laplace, variational
from estimax.bayes.conjugate import conjugate
from estimax.bayes.evidence import bayes_factors, evidence
from estimax.bayes.grid import grid_posterior
from estimax.bayes.sampling import sample
from estimax.bayes.wrap import from_numpyro
from estimax.errors import DataError, FitWarning, ModelError
from estimax.estimate.verbs import map_estimate, mle
from estimax.families import *  # noqa: F403
from estimax.information import *  # noqa: F403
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
from estimax.studies import *  # noqa: F403
from estimax.uncertainty import *  # noqa: F403
