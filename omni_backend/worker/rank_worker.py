"""The process of a further rank. It has its shard of the blocks and of the pool, and does what the first rank says."""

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
from omni_backend.distributed.commands import Allocate, Beat, Disconnect, Join, Load, Measure, Read, ReadEnded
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

BEAT_SECONDS = 1.0


class _RankWorker:
    _connector: Connector

    def __init__(self, line: Connection) -> None:
        self._line = line
        self._sending = threading.Lock()
        self._requests: queue.SimpleQueue[Any] = queue.SimpleQueue()  # the first rank waits for each

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            self._serve()
        except Exception as error:
            if not isinstance(error, StartError):
                log.exception("this rank failed")
            self._send(StartError(str(error) or repr(error)))
        exit_now(1)

    @torch.inference_mode()
    def _serve(self) -> None:
        load: Load = self._requests.get()
        loaded = load_rank(load.pipeline, load.stage, load.rank, load.gpu)
        config = load.pipeline.stages[load.stage]
        placement = loaded.placement
        layout = loaded.layout
        fallbacks = loaded.fallbacks
        rank = placement.rank
        model_runner = loaded.runner.spec.model_runner
        weight_bytes = loaded.runner.spec.weight_bytes
        assert rank is not None and model_runner is not None
        del loaded  # with the family's embeddings and encoders, which only the first rank runs
        gc.collect()
        gc.freeze()  # else each full collection would hold up a step for a third of a second
        gc.enable()
        placement.adopt_thread()
        meter = None if load.budget is None else MemoryMeter(placement.device)
        cache = KVCache(layout, 1, placement)  # for a profile run
        cache.memory.zero_()
        resident = meter.reset() if meter else 0
        self._send((layout, fallbacks))
        while True:
            match request := self._requests.get():
                case bytes():
                    model_runner.follow(request, cache)
                case Capture():
                    model_runner.capture(cache, request.mode, request.max_tokens)
                case WriteAdapter():
                    model_runner.adapters.follow(request)
                case Join():
                    model_runner.kernels.leave_out(request.fallbacks)
                    rank.join(request.store, placement.device)
                    self._send(None)
                case Measure():
                    needed = with_fragmentation(resident, meter.peak()) if meter else 0
                    self._send((pool_bytes(config, weight_bytes, load.budget, needed), layout.page_bytes))
                case Allocate():
                    if meter:
                        meter.reset()
                    cache = KVCache(layout, request.pages, placement)
                    self._connector = make_connector(load.pipeline.kv_transfer_config, cache.memory, layout)
                    if request.connects:
                        self._connector.start(self.read_ended)
                    self._send(self._connector.address)
                    threading.Thread(target=self._beat, daemon=True).start()

    def _listen(self) -> None:
        """Reads start from here, beside the passes."""
        try:
            while True:
                if isinstance(request := self._line.recv(), Read):
                    self._connector.read(request.ticket, request.pages)
                elif isinstance(request, Disconnect):
                    self._connector.disconnect(request.address)
                else:
                    self._requests.put(request)
        except (EOFError, OSError):  # the first rank has gone
            pass
        except Exception:
            log.exception("this rank failed")
        exit_now(0)

    def _beat(self) -> None:
        while True:
            time.sleep(BEAT_SECONDS)
            self._send(Beat())

    def _send(self, message: object) -> None:
        with self._sending:
            self._line.send(message)

    def read_ended(self, transfer_id: str, error: str | None) -> None:
        self._send(ReadEnded(transfer_id, error))


def main() -> None:
    model, rank, descriptor = sys.argv[1:]
    become_child(f"{model} rank {rank}")
    _RankWorker(Connection(int(descriptor))).run()
