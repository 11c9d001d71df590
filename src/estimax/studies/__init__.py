"""The bootstrap, simulation studies, tests and the comparison of models."""

from estimax.studies.comparison import compare
from estimax.studies.hypotheses import score_test, wald_test
from estimax.studies.likelihood_ratio import lr_test
from estimax.studies.resampling import bootstrap
from estimax.studies.simulation_study import study

__all__ = ["bootstrap", "compare", "lr_test", "score_test", "study", "wald_test"]
