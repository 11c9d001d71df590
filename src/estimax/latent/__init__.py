"""Integrating effects out."""
