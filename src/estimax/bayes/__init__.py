"""Posteriors: NUTS, approximations, exact updates and evidence."""
