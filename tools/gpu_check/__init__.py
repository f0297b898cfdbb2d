"""Implements `make gpu`, which tests and benchmarks on a GPU within a time budget, and writes a report as it goes."""
