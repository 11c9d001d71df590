"""Traced functions as flat programs, rewritten for speed or for safety. Nothing statistical."""
