"""Defines the control messages that pass between a consumer and a producer, outside Triton."""

from typing import Protocol

from msgspec import Struct


class Renew(Struct, frozen=True, tag=True):
    """Renews the leases of tickets that the consumer has yet to read."""

    transfer_ids: tuple[str, ...]


class Ack(Struct, frozen=True, tag=True):
    """Says that no rank of the consumer will read this ticket's pages again."""

    transfer_id: str
    read_id: str  # unique, so that a reply is never taken for that of another read of the same ticket


class AckReply(Struct, frozen=True, tag=True):
    """Answers an `Ack`."""

    transfer_id: str
    read_id: str
    held: bool  # the pages were still held when the acknowledgement came, so the read counts


class Want(Struct, frozen=True, tag=True):
    """Says that the consumer has the chunks before `received`, and has room for those before `limit`."""

    stream: str
    received: int
    limit: int
    again: bool = False  # the consumer's wait has timed out, so the chunks that were sent may be lost


class Chunk(Struct, frozen=True, tag=True):
    stream: str
    number: int
    data: bytes
    last: bool


class Claim(Struct, frozen=True, tag=True):
    """Pauses a producer whose consumer needs the host's cores more. A claim of 0 seconds ends an earlier one."""

    cpu: str  # the host's name
    seconds: float


ControlMessage = Renew | Ack | AckReply | Want | Chunk | Claim


class Channel(Protocol):
    address: bytes

    def send(self, address: bytes, message: ControlMessage) -> None:
        """Sends a message without blocking. A message may be lost, repeated or overtaken."""
