"""Implements `omni plan`, which suggests replicas and bandwidth for a load by simulating measured step times."""
