"""Lets the first rank start the other ranks' processes, send them commands, and watch them."""

import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from omni_backend.config.settings import PipelineConfig
from omni_backend.distributed.commands import Allocate, Join, Load, Measure, ReadEnded, ServedReplica
from omni_backend.distributed.mesh import Rank
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout

START_SECONDS = 3600.0
SILENCE_SECONDS = 20.0
_LOAD_NIXL = "from omni_backend.transfer.nixl_build import load_nixl; load_nixl(); "
# The imports create millions of long-lived objects, so garbage collection is off until the rank has loaded.
_MAIN = "import gc; gc.disable(); from omni_backend.worker.rank_worker import main; main()"


def start_process(model: str, rank: int, channel: socket.socket, uses_nixl: bool) -> subprocess.Popen[bytes]:
    """Starts a rank worker, which gets its commands through `channel`."""
    program = _LOAD_NIXL + _MAIN if uses_nixl else _MAIN
    command = [sys.executable, "-X", "faulthandler", "-c", program, model, str(rank), str(channel.fileno())]
    return subprocess.Popen(command, pass_fds=[channel.fileno()], stdout=2)


class RankWorkers:
    """Manages all ranks but the first.

    If one dies or stops sending heartbeats, all are killed, and the stage restarts.
    """

    layouts: list[Layout]  # the layout of each rank's pool, set by `join`

    def __init__(
        self,
        pipeline: PipelineConfig,
        stage: str,
        replica: int,
        budgets: Sequence[tuple[int, int]],
        served: ServedReplica | None = None,
    ) -> None:
        """The ranks begin to load at once. On GPUs, `budgets` has each rank's GPU and its bytes there."""
        self.parallel = pipeline.stages[stage].parallel
        self.read_ended: Callable[[str, str | None], None] = lambda transfer_id, error: None
        self._ranks = range(1, self.parallel.ranks)
        self._fail_stage: Callable[[str], None] = lambda cause: None
        self._leave_group: Callable[[], None] = lambda: None
        self._connections: dict[int, Connection] = {}
        self._processes: list[subprocess.Popen[bytes]] = []
        self._send_locks = {rank: threading.Lock() for rank in self._ranks}
        self._closed = False
        model = pipeline.stage_model(stage, replica)
        for rank in self._ranks:
            ours, theirs = socket.socketpair()
            with theirs:
                self._processes.append(start_process(model, rank, theirs, pipeline.uses_nixl))
            self._connections[rank] = Connection(ours.detach())
            gpu, budget = budgets[rank] if budgets else (None, None)
            self.send(rank, Load(pipeline, stage, rank, gpu, budget, served))

    def join(self, rank: Rank, device: torch.device, fallbacks: dict[str, str]) -> dict[str, str]:
        """Waits until all ranks have joined the process group.

        Returns the kernels that failed their check on any rank.
        """
        self.layouts = []
        all_fallbacks: dict[str, str] = {}
        for layout, their_fallbacks in self._answers():
            self.layouts.append(layout)
            all_fallbacks |= their_fallbacks
        all_fallbacks |= fallbacks
        with tempfile.TemporaryDirectory(prefix="omni-ranks-") as folder:
            store = f"{folder}/store"
            self.tell(Join(store, all_fallbacks))
            rank.join(store, device)
            self._answers()
        rank.tell = self.tell
        rank.give_up = self.give_up
        self._leave_group = rank.leave
        return all_fallbacks

    def room(self) -> list[tuple[int, int]]:
        """Returns, for each rank, the bytes that its pool can have and the bytes of one page."""
        self.tell(Measure())
        return self._answers()

    def allocate(self, pages: int, connects: bool) -> list[bytes]:
        """Has each rank allocate its pool, and returns their connectors' addresses."""
        self.tell(Allocate(pages, connects))
        return self._answers()

    def watch(self, fail_stage: Callable[[str], None]) -> None:
        """Starts to listen to the ranks. `fail_stage` gets the cause if one is lost."""
        self._fail_stage = fail_stage
        for rank in self._ranks:
            threading.Thread(target=self._listen, args=(rank,), name="omni-rank", daemon=True).start()

    def tell(self, command: object) -> None:
        """Sends a command to every rank but the first."""
        for rank in self._ranks:
            self.send(rank, command)

    def send(self, rank: int, command: object) -> None:
        with self._send_locks[rank], suppress(OSError):  # the receiving side reports a rank's death
            self._connections[rank].send(command)

    def give_up(self, cause: str) -> None:
        """Kills the ranks, which ends any collective that waits for them, and fails the stage."""
        if not self._closed:
            self._kill()
            self._fail_stage(cause)

    def close(self) -> None:
        self._closed = True
        self._kill()
        for process in self._processes:
            process.wait()
        self._leave_group()

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()

    def _answers(self) -> list[Any]:
        return [self._receive(rank, START_SECONDS) for rank in self._ranks]

    def _receive(self, rank: int, seconds: float) -> Any:
        connection = self._connections[rank]
        try:
            if not connection.poll(seconds):
                raise StartError(f"it has been silent for {seconds:g} s (rank {rank})")
            message = connection.recv()
        except (EOFError, OSError):
            raise StartError(f"it has died (rank {rank})") from None
        if isinstance(message, StartError):
            raise StartError(f"{message} (rank {rank})")
        return message

    def _listen(self, rank: int) -> None:
        try:
            while True:
                message = self._receive(rank, SILENCE_SECONDS)
                if isinstance(message, ReadEnded):
                    self.read_ended(message.transfer_id, message.error)
        except StartError as error:
            self.give_up(f"a rank is lost: {error}")
