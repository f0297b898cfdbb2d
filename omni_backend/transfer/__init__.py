"""The handoff of pages between stages: tickets, leases, and one file for each connector."""

from omni_backend.transfer.transport import Transport

__all__ = ["Transport"]
