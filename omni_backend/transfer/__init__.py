"""Hands KV pages and chunks from one stage, the producer, to the next, the consumer.

The producer describes its pages in a ticket, and keeps them until the consumer has read them or their lease expires.
Each connector, which moves the bytes, has a module of its own.
"""

from omni_backend.transfer.transport import Transport

__all__ = ["Transport"]
