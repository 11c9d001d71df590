"""What a model says about unseen data: draws from it, and integrals over it."""
