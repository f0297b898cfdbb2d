"""Runs users' Python functions as stages."""
