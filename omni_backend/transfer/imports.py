"""Runs the consumer's side of a handoff.

The consumer renews a ticket's lease, reads the pages and acknowledges them. It trusts them only once the producer has
confirmed that they were still held.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

from omni_backend.transfer.connector import Moves, PageMover
from omni_backend.transfer.control import Ack, AckReply, Channel, Renew
from omni_backend.transfer.ticket import BadTicket, Ticket

RESEND_SECONDS = 0.5
RENEWALS_PER_LEASE = 4


class Phase(Enum):
    QUEUED = auto()
    READING = auto()
    CONFIRMING = auto()  # the read is acknowledged, and the producer has yet to confirm it
    LEAVING = auto()  # nobody wants the pages, and the producer is being told


@dataclass(eq=False)
class _Import:
    ticket: Ticket
    request_id: str
    read_id: str
    phase: Phase = Phase.QUEUED
    deadline: float = float("inf")
    next_message: float = 0.0  # the time of the next renewal or repeated acknowledgement

    @property
    def producer(self) -> bytes:
        return self.ticket.producer


class Owner(Protocol):
    """Receives a callback when an import ends. `StageCore` implements this."""

    def import_loaded(self, request_id: str, now: float) -> None: ...

    def import_lost(self, request_id: str, cause: str, now: float) -> None:
        """Fails or retries the request. It must call `Imports.leave`."""

    def import_drained(self, request_id: str, now: float) -> None:
        """Frees the request's pages, since a read that went on after `leave` is over."""


class Imports:
    def __init__(
        self, connector: PageMover, channel: Channel, owner: Owner, timeout: float, new_id: Callable[[], str]
    ) -> None:
        self._channel = channel
        self._connector = connector
        self._owner = owner
        self._timeout = timeout
        self._new_id = new_id
        self._imports: dict[str, _Import] = {}  # by transfer id
        # The request id of each transfer that the connector is reading. A read may outlive its import.
        self._in_flight: dict[str, str] = {}
        self._incarnations: dict[str, int] = {}  # each producer's latest known incarnation, by engine id

    def __len__(self) -> int:
        return len(self._imports.keys() | self._in_flight.keys())

    def register(self, request_id: str, ticket: Ticket) -> None:
        """Takes over a ticket. The caller must later call `leave` unless the import succeeds, even if this raises."""
        if ticket.transfer_id in self._imports or ticket.transfer_id in self._in_flight:
            raise BadTicket("its transfer id is in use")
        if not ticket.shards:
            raise BadTicket("it names no producer")
        self._imports[ticket.transfer_id] = _Import(ticket, request_id, self._new_id())
        if (ticket.payload is not None) != self._connector.carries_pages:
            raise BadTicket("it carries KV that should move out of band" if ticket.payload else "it carries no pages")
        if ticket.incarnation < self._incarnations.get(ticket.engine_id, 0):
            raise BadTicket("it is from before its producer's restart")
        self._incarnations[ticket.engine_id] = ticket.incarnation

    def start(self, transfer_id: str, pages: Moves, now: float) -> None:
        item = self._imports[transfer_id]
        item.deadline = now + self._timeout
        if pages:
            item.phase = Phase.READING
            self._in_flight[transfer_id] = item.request_id
            self._connector.read(item.ticket, pages)
        else:
            self._acknowledge(item, Phase.CONFIRMING, now)

    def leave(self, request_id: str, transfer_id: str, now: float) -> bool:
        """Gives up an import. Returns True if the transport may still write to its pages."""
        item = self._imports.get(transfer_id)
        if item and item.request_id == request_id and item.phase is not Phase.LEAVING:
            item.deadline = now + min(item.ticket.lease, self._timeout)
            self._acknowledge(item, Phase.LEAVING, now)
        return self._in_flight.get(transfer_id) == request_id

    def read_ended(self, transfer_id: str, error: str | None, now: float) -> None:
        request_id = self._in_flight.pop(transfer_id, None)
        if request_id is None:
            return
        item = self._imports.get(transfer_id)
        if item is None or item.phase is not Phase.READING:
            self._owner.import_drained(request_id, now)
        elif error is None:
            self._acknowledge(item, Phase.CONFIRMING, now)
        else:
            self._owner.import_lost(request_id, f"the read failed: {error}", now)

    def ack_replied(self, reply: AckReply, now: float) -> None:
        item = self._imports.get(reply.transfer_id)
        if item is None or item.read_id != reply.read_id:
            return
        del self._imports[reply.transfer_id]
        if item.phase is Phase.LEAVING:
            return
        if reply.held:
            self._owner.import_loaded(item.request_id, now)
        else:
            self._owner.import_lost(item.request_id, "the producer no longer held the pages", now)

    def peer_lost(self, address: bytes, now: float) -> None:
        for item in [item for item in self._imports.values() if item.producer == address]:
            del self._imports[item.ticket.transfer_id]
            if item.phase is not Phase.LEAVING:
                self._owner.import_lost(item.request_id, "the producer cannot be reached", now)

    def tick(self, now: float) -> None:
        renewals = defaultdict(list)
        for transfer_id, item in list(self._imports.items()):
            if now >= item.deadline and item.phase is Phase.LEAVING:
                del self._imports[transfer_id]  # the lease will free the pages
            elif now >= item.deadline:
                self._owner.import_lost(item.request_id, f"transfer_timeout of {self._timeout:g} s ran out", now)
            elif now >= item.next_message and item.phase in (Phase.QUEUED, Phase.READING):
                item.next_message = now + item.ticket.lease / RENEWALS_PER_LEASE
                renewals[item.producer].append(transfer_id)
            elif now >= item.next_message:
                self._acknowledge(item, item.phase, now)
        for producer, transfer_ids in renewals.items():
            if producer:
                self._channel.send(producer, Renew(tuple(transfer_ids)))

    def _acknowledge(self, item: _Import, phase: Phase, now: float) -> None:
        item.phase = phase
        item.next_message = now + RESEND_SECONDS
        if item.producer:
            self._channel.send(item.producer, Ack(item.ticket.transfer_id, item.read_id))
        else:  # the ticket carries its own copy of the pages, which no lease can take away
            self.ack_replied(AckReply(item.ticket.transfer_id, item.read_id, held=True), now)
