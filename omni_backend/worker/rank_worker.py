"""Runs the process of a further rank, which has a shard of the blocks and of the pool, and follows the first rank."""

import gc
import logging
import queue
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import torch

from omni_backend.attention.cache import KVCache
from omni_backend.distributed.commands import Allocate, Disconnect, Heartbeat, Join, Load, Measure, Read, ReadEnded
from omni_backend.errors import StartError
from omni_backend.host.child import become_child, exit_now
from omni_backend.ops.device import MemoryMeter
from omni_backend.runners.adapter_manager import WriteAdapter
from omni_backend.runners.rank_steps import Capture
from omni_backend.transfer.connector import Connector
from omni_backend.transfer.registry import make_connector
from omni_backend.worker.load import load_rank
from omni_backend.worker.profile_run import with_fragmentation
from omni_backend.worker.sizing import pool_bytes

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 1.0


class RankWorker:
    _connector: Connector

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock = threading.Lock()
        # The queue stays short, since the first rank waits for each pass.
        self._commands: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self) -> None:
        """Serves until the first rank has gone or this one fails, and then ends the process."""
        threading.Thread(target=self._receive, daemon=True).start()
        try:
            with torch.inference_mode():
                self._load(self._commands.get())
                while True:
                    self._handle(self._commands.get())
        except Exception as error:
            if not isinstance(error, StartError):
                log.exception("this rank failed")
            self._send(StartError(str(error) or repr(error)))
        exit_now(1)

    def _load(self, command: Load) -> None:
        loaded = load_rank(command.pipeline, command.stage, command.rank, command.gpu, command.served)
        spec = loaded.runner.spec
        assert spec.model_runner is not None
        self._pipeline = command.pipeline
        self._config = command.pipeline.stages[command.stage]
        self._budget = command.budget
        self._model_runner = spec.model_runner
        self._weight_bytes = spec.weight_bytes
        self._placement = loaded.placement
        self._layout = loaded.layout
        fallbacks = loaded.fallbacks
        store = loaded.store
        del loaded, spec  # frees the family's encoders and decoders, which only the first rank runs
        gc.collect()
        if store:
            store.finish_loading()
        if store and self._budget is not None:
            self._budget -= store.budget_bytes
        gc.freeze()  # else each full collection would hold up a step for a third of a second
        gc.enable()
        self._placement.adopt_thread()
        self._meter = None if command.budget is None else MemoryMeter(self._placement.device)
        self._cache = KVCache(self._layout, 1, self._placement)  # for the profile run
        self._cache.memory.zero_()
        self._resident_bytes = self._meter.reset() if self._meter else 0
        self._send((self._layout, fallbacks))

    def _handle(self, command: object) -> None:
        match command:
            case bytes():
                self._model_runner.follow(command, self._cache)
            case Capture():
                self._model_runner.capture(self._cache, command.mode, command.max_tokens)
            case WriteAdapter():
                self._model_runner.adapters.follow(command)
            case Join():
                assert self._placement.rank is not None
                self._model_runner.kernels.leave_out(command.fallbacks)
                self._placement.rank.join(command.store, self._placement.device)
                self._send(None)
            case Measure():
                needed = with_fragmentation(self._resident_bytes, self._meter.peak()) if self._meter else 0
                room = pool_bytes(self._config, self._weight_bytes, self._budget, needed)
                self._send((room, self._layout.page_bytes))
            case Allocate():
                self._allocate(command)

    def _allocate(self, command: Allocate) -> None:
        if self._meter:
            self._meter.reset()
        self._cache = KVCache(self._layout, command.pages, self._placement)
        self._connector = make_connector(self._pipeline.kv_transfer_config, self._cache.memory, self._layout)
        if command.connects:
            self._connector.start(self._read_ended)
        self._send(self._connector.address)
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def _receive(self) -> None:
        """Receives the first rank's commands. It starts reads of pages itself, so that they overlap the passes."""
        try:
            while True:
                command = self._connection.recv()
                if isinstance(command, Read):
                    self._connector.read(command.ticket, command.pages)
                elif isinstance(command, Disconnect):
                    self._connector.disconnect(command.address)
                else:
                    self._commands.put(command)
        except (EOFError, OSError):  # the first rank has gone
            pass
        except Exception:
            log.exception("this rank failed")
        exit_now(0)

    def _send_heartbeats(self) -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            self._send(Heartbeat())

    def _read_ended(self, transfer_id: str, error: str | None) -> None:
        self._send(ReadEnded(transfer_id, error))

    def _send(self, message: object) -> None:
        with self._send_lock:
            self._connection.send(message)


def main() -> None:
    model, rank, descriptor = sys.argv[1:]
    become_child(f"{model} rank {rank}")
    RankWorker(Connection(int(descriptor))).run()
