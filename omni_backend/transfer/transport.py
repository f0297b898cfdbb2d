"""What a package must write to add a connector."""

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
    def connect(self, address: bytes) -> Link: ...

    @abstractmethod
    def read(self, link: Link, extents: Any) -> None:
        """Each row of the array `extents` is an offset in their pool, an offset in ours, and a length.

        It must neither return nor raise while data may still land. Two threads may be in here for each link.
        """

    def disconnect(self, link: Link) -> None:
        """After the link's last read, if one has failed or the peer has gone."""

    def close(self) -> None:
        """No read is under way."""
