"""Hands pages and chunks from one stage to the next. It has tickets, leases, and one file for each connector."""

from omni_backend.transfer.transport import Transport

__all__ = ["Transport"]
