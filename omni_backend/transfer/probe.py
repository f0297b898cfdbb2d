"""Measures a connector's rate between two processes of this host."""

import multiprocessing
import queue
import time
from contextlib import closing
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

from omni_backend.config.settings import TransferConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Connector, Move
from omni_backend.transfer.nixl_build import load_nixl
from omni_backend.transfer.ticket import Shard, Ticket

if TYPE_CHECKING:  # NIXL must be loaded before torch
    from torch import Tensor

LAYOUT = Layout(layers=tuple(range(32)), heads=8, head_dim=128, block_size=16, dtype="bfloat16")
PAGES = 64  # 128 MiB in all
READS = 4
TIMEOUT_SECONDS = 120


class _End:
    """Holds one process's pool, filled with `value`, and its connector."""

    def __init__(self, config: TransferConfig, device: str, value: int) -> None:
        if config.kv_connector == "nixl":
            load_nixl()
        import torch

        from omni_backend.transfer.registry import make_connector

        self.memory: Tensor = torch.full((PAGES * LAYOUT.page_bytes,), value, dtype=torch.uint8, device=device)
        self.memory.sum().item()  # waits for the device, which a connector does not
        self.ended: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self.connector: Connector = make_connector(config, self.memory, LAYOUT)
        self.connector.start(self.read_ended)

    def read_ended(self, transfer_id: str, error: str | None) -> None:
        self.ended.put(error)


def _produce(config: TransferConfig, device: str, pipe: Connection) -> None:
    end = _End(config, device, 1)
    pipe.send(end.connector.address)
    pipe.poll(TIMEOUT_SECONDS * (READS + 1))


def measure_rate(config: TransferConfig, source: str, target: str) -> float:
    """Returns the bytes a second that move from a pool on the device `source` to one on `target`."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    producer = context.Process(target=_produce, args=(config, source, theirs), daemon=True)
    producer.start()
    theirs.close()
    try:
        consumer = _End(config, target, 0)
        with closing(consumer.connector):
            if not ours.poll(TIMEOUT_SECONDS):
                raise queue.Empty
            shard = Shard.of(0, LAYOUT, PAGES, ours.recv())
            ticket = Ticket(
                transfer_id="probe", engine_id="probe", incarnation=0, fingerprint="", lease=0, shards=(shard,), seqs=()
            )
            best = min(_time_read(consumer, ticket) for _ in range(READS))
        if not consumer.memory.all():
            raise StartError("kv_connector: a read brought the wrong bytes")
        return len(consumer.memory) / best
    except (queue.Empty, EOFError):
        raise StartError("kv_connector: the other process has died, or does not answer") from None
    finally:
        producer.kill()
        producer.join()


def _time_read(consumer: _End, ticket: Ticket) -> float:
    started = time.perf_counter()
    consumer.connector.read(ticket, [Move(page, page) for page in range(PAGES)])
    error = consumer.ended.get(timeout=TIMEOUT_SECONDS)
    if error:
        raise StartError(f"kv_connector: a read failed: {error}")
    return time.perf_counter() - started
