"""The control messages that pass between a consumer and a producer, outside Triton."""

from typing import Protocol

from msgspec import Struct


class Renew(Struct, frozen=True, tag=True):
    transfer_ids: tuple[str, ...]


class Ack(Struct, frozen=True, tag=True):
    """No rank of the consumer will read this ticket's pages again."""

    transfer_id: str
    read_id: str  # unique, so that an answer is never taken for another read of the same ticket


class AckReply(Struct, frozen=True, tag=True):
    transfer_id: str
    read_id: str
    held: bool  # the pages were still held when the acknowledgement came, so the read counts


class Want(Struct, frozen=True, tag=True):
    """The consumer has the chunks before `received`, and room for those before `limit`."""

    stream: str
    received: int
    limit: int
    again: bool = False  # it has waited in vain, so whatever was sent may be lost


class Chunk(Struct, frozen=True, tag=True):
    stream: str
    number: int
    data: bytes
    last: bool


class Claim(Struct, frozen=True, tag=True):
    """The consumer needs this host's cores more than its producer does. No seconds end an earlier claim."""

    cpu: str
    seconds: float


ControlMessage = Renew | Ack | AckReply | Want | Chunk | Claim


class Channel(Protocol):
    address: bytes

    def send(self, address: bytes, message: ControlMessage) -> None:
        """Never blocks. A message may be lost, repeated or overtaken."""
