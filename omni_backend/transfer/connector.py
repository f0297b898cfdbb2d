"""The worker's side of a handoff, which only moves bytes. `Holds` and `Imports` are the scheduler's side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from omni_backend.transfer.ticket import Ticket


class Move(NamedTuple):
    """One page of a read."""

    theirs: int
    ours: int
    seq: int = 0
    group: int = 0  # of layers


Moves = Sequence[Move]
# Gets a transfer id and any error, from a thread of the connector's, once nothing more will land in the read's pages.
ReadEnded = Callable[[str, str | None], None]


class PageMover(Protocol):
    """What a stage's decisions need of its connector."""

    carries_pages: bool  # in the ticket itself

    def export(self, ticket: Ticket) -> Ticket:
        """Readies a ticket's pages for reading."""

    def read(self, ticket: Ticket, pages: Moves) -> None:
        """Of at least one page, from whichever shards have our layers and heads. Returns at once."""


class Connector(PageMover, Protocol):
    """`start` and `close` may block, and may be called twice."""

    address: bytes

    def start(self, read_ended: ReadEnded) -> None: ...

    def disconnect(self, address: bytes) -> None:
        """That peer has gone. A mapping of its pool would keep a GPU's memory from its successor."""

    def close(self) -> None: ...
