"""The first rank's hold on the others: it starts them, tells them each pass and read, and does not outlive any."""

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
from omni_backend.distributed.commands import Allocate, Join, Load, Measure, ReadEnded
from omni_backend.distributed.mesh import Rank
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout

START_SECONDS = 3600.0
SILENCE_SECONDS = 20.0
_LOAD_NIXL = "from omni_backend.transfer.nixl_build import load_nixl; load_nixl(); "
# The imports make millions of objects that all stay, so the collector is off until the rank has loaded.
_MAIN = "import gc; gc.disable(); from omni_backend.worker.rank_worker import main; main()"


class RankWorkers:
    def __init__(self, pipeline: PipelineConfig, stage: str, replica: int, budgets: Sequence[tuple[int, int]]) -> None:
        """They begin to load at once. On GPUs, `budgets` has each rank's GPU and its bytes there."""
        self.parallel = pipeline.stages[stage].parallel
        self.read_ended: Callable[[str, str | None], None] = lambda transfer_id, error: None
        self._die: Callable[[str], None] = lambda cause: None
        self._lines: list[Connection] = []
        self._processes: list[subprocess.Popen[bytes]] = []
        self._sending = [threading.Lock() for _ in range(1, self.parallel.ranks)]
        self._closed = False
        self._leave: Callable[[], None] = lambda: None
        program = _LOAD_NIXL + _MAIN if pipeline.uses_nixl else _MAIN
        for rank in range(1, self.parallel.ranks):
            ours, theirs = socket.socketpair()
            with theirs:
                command = [
                    sys.executable,
                    "-X",
                    "faulthandler",
                    "-c",
                    program,
                    pipeline.stage_model(stage, replica),
                    str(rank),
                ]
                self._processes.append(
                    subprocess.Popen([*command, str(theirs.fileno())], pass_fds=[theirs.fileno()], stdout=2)
                )
            self._lines.append(Connection(ours.detach()))
            self.send(rank, Load(pipeline, stage, rank, *(budgets[rank] if budgets else (None, None))))

    def join(self, rank: Rank, device: torch.device, fallbacks: dict[str, str]) -> dict[str, str]:
        """Returns when all have loaded and can run a pass together, with the kernels that any has had to leave out."""
        answers: list[tuple[Layout, dict[str, str]]] = self._answers()
        self.layouts = [layout for layout, _ in answers]
        fallbacks = {op: cause for _, theirs in answers for op, cause in theirs.items()} | fallbacks
        with tempfile.TemporaryDirectory(prefix="omni-ranks-") as folder:
            self.tell(Join(f"{folder}/store", fallbacks))
            rank.join(f"{folder}/store", device)
            self._answers()
        rank.tell, rank.give_up, self._leave = self.tell, self.give_up, rank.leave
        return fallbacks

    def room(self) -> list[tuple[int, int]]:
        self.tell(Measure())
        return self._answers()

    def allocate(self, pages: int, connects: bool) -> list[bytes]:
        """Their connectors' addresses."""
        self.tell(Allocate(pages, connects))
        return self._answers()

    def watch(self, die: Callable[[str], None]) -> None:
        self._die = die
        for rank in range(1, self.parallel.ranks):
            threading.Thread(target=self._listen, args=(rank,), name="omni-rank", daemon=True).start()

    def tell(self, request: object) -> None:
        for rank in range(1, self.parallel.ranks):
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
        return [self._next(rank, START_SECONDS) for rank in range(1, self.parallel.ranks)]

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
