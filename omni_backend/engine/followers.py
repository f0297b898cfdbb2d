"""The first rank's hold on the others: it starts them, tells them each pass and read, and does not outlive any."""

import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from msgspec.structs import replace

from omni_backend.config.settings import PipelineConfig
from omni_backend.engine.follower import Allocate, Join, Load, Measure, Read, ReadEnded
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Connector, Listener, Moves
from omni_backend.transfer.ticket import Shard, Ticket
from omni_backend.worker.device import Placement

START_SECONDS = 3600.0
SILENCE_SECONDS = 20.0
_MAIN = "from omni_backend.engine.follower import main; main()"


class Followers:
    def __init__(self, pipeline: PipelineConfig, stage: str, replica: int) -> None:
        """They begin to load at once."""
        self.split = pipeline.stages[stage].split
        self.read_ended: Callable[[str, str | None], None] = lambda transfer_id, error: None
        self._die: Callable[[str], None] = lambda cause: None
        self._lines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sending = [threading.Lock() for _ in range(1, self.split.ranks)]
        self._closed = False
        self._leave: Callable[[], None] = lambda: None
        for rank in range(1, self.split.ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [sys.executable, "-c", _MAIN, pipeline.stage_model(stage, replica), str(rank)]
                self._processes.append(
                    subprocess.Popen([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()], stdout=2)
                )
            self._lines.append(Connection(ours.detach()))
            self.send(rank, Load(pipeline, stage, replica, rank))

    def join(self, placement: Placement) -> None:
        """Returns when all have loaded, and can run a pass together."""
        rank = placement.rank
        assert rank is not None
        self.layouts: list[Layout] = self._answers()
        with tempfile.TemporaryDirectory(prefix="omni-ranks-") as folder:
            self.tell(Join(f"{folder}/store"))
            placement.adopt_thread()
            rank.join(f"{folder}/store", placement.device)
            self._answers()
        rank.tell, rank.give_up, self._leave = self.tell, self.give_up, rank.leave

    def room(self) -> int:
        """In pages, in the rank that has least."""
        self.tell(Measure())
        return int(min(self._answers()))

    def allocate(self, pages: int, connects: bool) -> list[bytes]:
        """Their connectors' addresses."""
        self.tell(Allocate(pages, connects))
        return self._answers()

    def watch(self, die: Callable[[str], None]) -> None:
        self._die = die
        for rank in range(1, self.split.ranks):
            threading.Thread(target=self._listen, args=(rank,), name="omni-rank", daemon=True).start()

    def tell(self, request: object) -> None:
        for rank in range(1, self.split.ranks):
            self.send(rank, request)

    def send(self, rank: int, request: object) -> None:
        with self._sending[rank - 1], suppress(OSError):  # its death is heard on the same line
            self._lines[rank - 1].send(request)

    def give_up(self, cause: str) -> None:
        if not self._closed:
            self._kill()
            self._die(cause)

    def close(self) -> None:
        self._closed = True
        self._kill()
        for process in self._processes:
            process.wait()
        self._leave()

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()

    def _answers(self) -> list[Any]:
        return [self._next(rank, START_SECONDS) for rank in range(1, self.split.ranks)]

    def _next(self, rank: int, seconds: float) -> Any:
        line = self._lines[rank - 1]
        try:
            message = line.recv() if line.poll(seconds) else StartError(f"it has been silent for {seconds:g} s")
        except (EOFError, OSError):
            message = StartError("it has died")
        if isinstance(message, StartError):
            raise StartError(f"{message} (rank {rank})")
        return message

    def _listen(self, rank: int) -> None:
        try:
            while True:
                if isinstance(message := self._next(rank, SILENCE_SECONDS), ReadEnded):
                    self.read_ended(message.transfer_id, message.error)
        except StartError as error:
            self.give_up(f"a rank is lost: {error}")


@dataclass
class _Reading:
    ranks_left: int
    error: str | None = None


class RanksConnector:
    """All ranks' connectors as one. A read ends, and so is acknowledged, only when it has ended in every rank."""

    carries_pages = False
    _listener: Listener

    def __init__(self, own: Connector, layout: Layout, pages: int, followers: Followers, connects: bool) -> None:
        self._own, self._pages, self._followers = own, pages, followers
        self._layouts, self._addresses = [layout, *followers.layouts], followers.allocate(pages, connects)
        self._readings: dict[str, _Reading] = {}
        self._lock = threading.Lock()
        self.address, self.send, self.expect_notes, self.close = b"", own.send, own.expect_notes, own.close

    def start(self, listener: Listener) -> None:
        self._listener, self._followers.read_ended = listener, self.read_ended
        self.note_received, self.peer_lost = listener.note_received, listener.peer_lost
        self.expects_notes = listener.expects_notes
        self._own.start(self)
        self.address = self._own.address

    def export(self, ticket: Ticket) -> Ticket:
        shards = (
            Shard(rank, layout.layers, (layout.first_head, layout.first_head + layout.heads), self._pages, address)
            for rank, (layout, address) in enumerate(zip(self._layouts, [self.address, *self._addresses], strict=True))
        )
        return self._own.export(replace(ticket, shards=tuple(shards)))

    def read(self, ticket: Ticket, pages: Moves) -> None:
        split = self._followers.split
        lanes = [[move for move in pages if move.row % split.cfg == lane] for lane in range(split.cfg)]
        parts = {rank: moves for rank in range(split.ranks) if (moves := lanes[split.place(rank).cfg])}
        with self._lock:
            self._readings[ticket.transfer_id] = _Reading(len(parts))
        for rank, moves in parts.items():
            if rank:
                self._followers.send(rank, Read(ticket, moves))
            else:
                self._own.read(ticket, moves)

    def read_ended(self, transfer_id: str, error: str | None) -> None:
        with self._lock:
            reading = self._readings[transfer_id]
            reading.ranks_left, reading.error = reading.ranks_left - 1, reading.error or error
            if reading.ranks_left:
                return
            del self._readings[transfer_id]
        self._listener.read_ended(transfer_id, reading.error)
