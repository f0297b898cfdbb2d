"""Decides on admission, batching and preemption. It uses no tensors, threads or clock, so it can be simulated."""

from omni_backend.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
