"""Request states, admission, batching and preemption. Pure: no tensors, threads or clock."""

from omni_backend.scheduler.scheduler import Scheduler

__all__ = ["Scheduler"]
