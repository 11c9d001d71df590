"""Fisher information, the Cramér-Rao bound, divergences and synthetic data."""

from estimax.information.bound import cramer_rao
from estimax.information.divergence import kl_divergence
from estimax.information.fisher import fisher_information
from estimax.information.synthetic import simulate

__all__ = ["cramer_rao", "fisher_information", "kl_divergence", "simulate"]
