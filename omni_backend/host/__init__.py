"""Provides helpers for the processes of one host: shared folders, liveness, logging and threads."""
