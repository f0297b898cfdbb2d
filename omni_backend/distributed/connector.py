"""Joins the connectors of a stage that has several ranks."""

import threading
from dataclasses import dataclass

from omni_backend.distributed.commands import Disconnect, Read
from omni_backend.distributed.rank_workers import RankWorkers
from omni_backend.kv.layout import Layout
from omni_backend.kv.states import STATE_GROUP
from omni_backend.transfer.connector import Connector, Moves, ReadEnded
from omni_backend.transfer.ticket import Shard, Ticket


@dataclass
class _Reading:
    ranks_left: int
    error: str | None = None


class RanksConnector:
    """Presents all ranks' connectors as one. A read ends, and is acknowledged, only when it has ended in every rank."""

    carries_pages = False

    def __init__(self, own: Connector, layout: Layout, pages: int, rank_workers: RankWorkers, connects: bool) -> None:
        """Also has the further ranks allocate their pools, and start their connectors if the stage `connects`."""
        self.address = b""
        self._own = own
        self._pages = pages
        self._rank_workers = rank_workers
        self._layouts = [layout, *rank_workers.layouts]
        self._other_addresses = rank_workers.allocate(pages, connects)
        self._readings: dict[str, _Reading] = {}  # by transfer id
        self._lock = threading.Lock()

    @property
    def shards(self) -> tuple[Shard, ...]:
        addresses = [self.address, *self._other_addresses]
        return tuple(Shard.of(rank, layout, self._pages, addresses[rank]) for rank, layout in enumerate(self._layouts))

    def start(self, read_ended: ReadEnded) -> None:
        self._read_ended = read_ended
        self._rank_workers.read_ended = self.read_ended
        self._own.start(self.read_ended)
        self.address = self._own.address

    def export(self, ticket: Ticket) -> Ticket:
        return self._own.export(ticket)

    def close(self) -> None:
        self._own.close()

    def disconnect(self, address: bytes) -> None:
        self._own.disconnect(address)
        self._rank_workers.tell(Disconnect(address))

    def read(self, ticket: Ticket, pages: Moves) -> None:
        parallel = self._rank_workers.parallel
        parts = {}
        for rank, layout in enumerate(self._layouts):
            cfg_rank = parallel.place(rank).cfg
            moves = [move for move in _kept_by(layout, pages) if move.seq % parallel.cfg == cfg_rank]
            if moves:
                parts[rank] = moves
        with self._lock:
            self._readings[ticket.transfer_id] = _Reading(len(parts))
        for rank, moves in parts.items():
            if rank:
                self._rank_workers.send(rank, Read(ticket, moves))
            else:
                self._own.read(ticket, moves)

    def read_ended(self, transfer_id: str, error: str | None) -> None:
        """Notes that one rank has ended its part of a read."""
        with self._lock:
            reading = self._readings[transfer_id]
            reading.ranks_left -= 1
            reading.error = reading.error or error
            if reading.ranks_left:
                return
            del self._readings[transfer_id]
        self._read_ended(transfer_id, reading.error)


def _kept_by(layout: Layout, moves: Moves) -> Moves:
    """Returns the moves that concern a rank. A pipeline rank may have no layer of some groups, and a smaller state."""
    layers = layout.layers_by_group
    state_pages = layout.state_pages
    of_groups = [move for move in moves if move.group != STATE_GROUP and layers[move.group]]
    of_state = [move for move in moves if move.group == STATE_GROUP and move.state_index < state_pages]
    return of_groups + of_state
