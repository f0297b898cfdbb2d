"""Defines the worker's side of a handoff, which only moves bytes. `Holds` and `Imports` are the scheduler's side."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from omni_backend.transfer.ticket import Ticket


class Move(NamedTuple):
    """Names one page of a read, in the producer's pool and in ours."""

    theirs: int  # the page's number in the producer's pool
    ours: int  # the page's number in the consumer's pool
    seq: int = 0  # its sequence's index in the request
    group: int = 0  # the index of its group of layers
    # For a recurrent state, `group` is STATE_GROUP, and this is the index of our page in the state. `theirs` is unused,
    # since stages with different ranks divide a state differently among its pages.
    state_index: int = 0


Moves = Sequence[Move]
# A connector's thread calls this with the transfer id and any error, once no more data will arrive in the read's pages.
ReadEnded = Callable[[str, str | None], None]


class PageMover(Protocol):
    """Defines what the engine needs of its connector."""

    carries_pages: bool  # the pages travel inside the ticket

    def export(self, ticket: Ticket) -> Ticket:
        """Makes a ticket's pages ready for reading, and returns the ticket to send."""

    def read(self, ticket: Ticket, pages: Moves) -> None:
        """Starts to read at least one page, from whichever shards have our layers and heads. It does not wait."""


class Connector(PageMover, Protocol):
    """Defines what the worker needs of its connector. `start` and `close` may block, and may be called twice."""

    address: bytes

    def start(self, read_ended: ReadEnded) -> None: ...

    def disconnect(self, address: bytes) -> None:
        """Unmaps the pool of a peer that has gone, so that its successor can have that GPU memory."""

    def close(self) -> None: ...
