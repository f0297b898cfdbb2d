"""Benchmarks through the real server, beside their peers."""
