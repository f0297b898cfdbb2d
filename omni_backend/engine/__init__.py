"""Runs one stage: joins its scheduler, worker and connector."""
