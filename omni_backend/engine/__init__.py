"""Runs one stage's loop, which drives the stage's scheduler, worker and KV connector."""
