"""The connector of a stage that has several ranks."""

import threading
from dataclasses import dataclass

from omni_backend.distributed.commands import Disconnect, Read
from omni_backend.distributed.rank_workers import RankWorkers
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Connector, Moves, ReadEnded
from omni_backend.transfer.ticket import Shard, Ticket


@dataclass
class _Reading:
    ranks_left: int
    error: str | None = None


class RanksConnector:
    """All ranks' connectors as one. A read ends, and so is acknowledged, only when it has ended in every rank."""

    carries_pages = False

    def __init__(self, own: Connector, layout: Layout, pages: int, rank_workers: RankWorkers, connects: bool) -> None:
        self._own, self._pages, self._rank_workers = own, pages, rank_workers
        self._layouts, self._addresses = [layout, *rank_workers.layouts], rank_workers.allocate(pages, connects)
        self._readings: dict[str, _Reading] = {}
        self._lock = threading.Lock()
        self.address, self.export, self.close = b"", own.export, own.close

    @property
    def shards(self) -> tuple[Shard, ...]:
        pools = enumerate(zip(self._layouts, [self.address, *self._addresses], strict=True))
        return tuple(Shard.of(rank, layout, self._pages, address) for rank, (layout, address) in pools)

    def start(self, read_ended: ReadEnded) -> None:
        self._read_ended, self._rank_workers.read_ended = read_ended, self.read_ended
        self._own.start(self.read_ended)
        self.address = self._own.address

    def disconnect(self, address: bytes) -> None:
        self._own.disconnect(address)
        self._rank_workers.tell(Disconnect(address))

    def read(self, ticket: Ticket, pages: Moves) -> None:
        parallel = self._rank_workers.parallel
        parts = {}
        for rank, layout in enumerate(self._layouts):
            cfg_rank = parallel.place(rank).cfg
            layers = layout.layers_by_group  # a pipeline rank may have no layer of some groups
            moves = [move for move in pages if move.seq % parallel.cfg == cfg_rank and layers[move.group]]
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
        with self._lock:
            reading = self._readings[transfer_id]
            reading.ranks_left, reading.error = reading.ranks_left - 1, reading.error or error
            if reading.ranks_left:
                return
            del self._readings[transfer_id]
        self._read_ended(transfer_id, reading.error)
