"""Keeps one copy of each weight for all stages and replicas of a server. docs/weights.md explains how."""
