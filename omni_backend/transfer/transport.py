"""Defines the class that a package implements to add a connector."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from omni_backend.config.settings import ConnectorConfig

Link = TypeVar("Link")


class Transport(ABC, Generic[Link]):
    """Copies ranges of bytes from another process's pool into this one's. Each rank has one."""

    address: bytes  # all that a peer needs to read this pool

    @abstractmethod
    def __init__(self, memory: Any, config: ConnectorConfig) -> None:
        """`memory` is the whole pool, as a flat tensor of bytes."""

    @abstractmethod
    def connect(self, address: bytes) -> Link:
        """Connects to a peer's pool, and returns whatever `read` needs of that connection."""

    @abstractmethod
    def read(self, link: Link, extents: Any) -> None:
        """Copies ranges. Each row of the array `extents` is an offset in their pool, an offset in ours, and a length.

        It must neither return nor raise while data may still arrive. Two threads may call it at once for each link.
        """

    def disconnect(self, link: Link) -> None:
        """Closes a link after its last read. It is called if a read has failed or the peer has gone."""

    def close(self) -> None:
        """Frees the transport's resources. No read is under way when it is called."""
