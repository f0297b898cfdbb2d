"""Builds a connector on a transport. Each peer has threads of its own, so that a stuck peer blocks no other."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Moves, ReadEnded
from omni_backend.transfer.extents import Extents, extents
from omni_backend.transfer.ticket import Shard, Ticket
from omni_backend.transfer.transport import Transport

log = logging.getLogger(__name__)

# No transport has an event to wait on for a read, so it is polled, ever more slowly. The pauses are in seconds.
FIRST_PAUSE = 0.00002
LONGEST_PAUSE = 0.005
PAUSE_GROWTH = 1.2

# Within a host, NIXL's read is a copy by the calling thread, and one core cannot keep the memory busy.
READ_THREADS = 2  # for each peer
SPLIT_BYTES = 4 << 20  # a read of this size or more is split over the threads

# A large read that moves fewer bytes a second in one thread has taken a slow path, such as TCP between GPUs.
SLOW_RATE = {"cuda": 2e9, "cpu": 1e8}
LARGE_BYTES = 16 << 20

CLOSE_SECONDS = 2.0  # `close` waits this long for the reads in flight


def pauses() -> Iterator[float]:
    """Yields the times to sleep between polls of a read."""
    pause = FIRST_PAUSE
    while True:
        yield pause
        pause = min(pause * PAUSE_GROWTH, LONGEST_PAUSE)


@dataclass
class _Read:
    ticket: Ticket
    parts_left: int
    failure: str | None = None


@dataclass(eq=False)
class _Peer:
    address: bytes
    link: Any = None  # the transport's connection to the peer, once it is open
    connecting: threading.Lock = field(default_factory=threading.Lock)
    parts: queue.SimpleQueue[tuple[_Read, Extents] | None] = field(default_factory=queue.SimpleQueue)
    unfinished_parts: int = 0  # the parts of reads that are queued or running
    broken: bool = False  # the link is to be closed, since a read failed or the peer has gone
    slow_reads: int = 0
    thread: threading.Thread = field(init=False)  # it outlives the threads that read


class PeerConnector:
    carries_pages = False
    _transport: Transport[Any]

    def __init__(self, memory: torch.Tensor, layout: Layout, open_transport: Callable[[], Transport[Any]]) -> None:
        self.address = b""
        self._memory = memory
        self._layout = layout
        self._open_transport = open_transport
        self._changed = threading.Condition()
        self._peers: dict[bytes, _Peer] = {}
        self._closed = False

    def start(self, read_ended: ReadEnded) -> None:
        if not (self.address or self._closed):
            self._read_ended = read_ended
            self._adopt_thread()
            self._transport = self._open_transport()
            self.address = self._transport.address

    def export(self, ticket: Ticket) -> Ticket:
        return ticket

    def read(self, ticket: Ticket, pages: Moves) -> None:
        threads = READ_THREADS if len(pages) * self._layout.page_bytes >= SPLIT_BYTES else 1
        share = -(-len(pages) // threads)
        parts: list[tuple[Shard, Extents]] = []
        for first in range(0, len(pages), share):
            parts += extents(pages[first : first + share], ticket.shards, self._layout, ticket.state).items()
        read = _Read(ticket, len(parts))
        with self._changed:
            if self._closed:
                return
            for shard, ranges in parts:
                peer = self._peers.get(shard.address) or self._add_peer(shard.address)
                peer.unfinished_parts += 1
                peer.parts.put((read, ranges))

    def disconnect(self, address: bytes) -> None:
        with self._changed:
            peer = self._peers.get(address)
            if peer:
                peer.broken = True
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
            threads = [peer.thread for peer in self._peers.values()]
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            # A read cannot be cancelled. Its thread keeps this object, and so the memory, alive.
            log.warning("closed with a read still in flight")
        elif self.address:
            self._transport.close()

    def _adopt_thread(self) -> None:
        """Selects the pool's GPU for this thread, since a transport calls CUDA from whichever thread calls it."""
        if self._memory.is_cuda:
            torch.cuda.set_device(self._memory.device)

    def _note_rate(self, peer: _Peer, size: int, seconds: float) -> None:
        """Warns once for each peer if its reads are slow.

        One slow read for each thread is tolerated, since a thread's first read includes the time to connect.
        """
        if size < LARGE_BYTES or size >= SLOW_RATE[self._memory.device.type] * seconds:
            return
        peer.slow_reads += 1
        if peer.slow_reads == READ_THREADS + 1:
            log.warning(
                "pages move at only %.2f GB/s in each of %d threads. Check that the stages see each other's GPUs, "
                "and transport and net_devices in kv_connector_extra_config: lo, the default, rules out RDMA",
                size / seconds / 1e9,
                READ_THREADS,
            )

    def _add_peer(self, address: bytes) -> _Peer:
        peer = _Peer(address)
        self._peers[address] = peer
        peer.thread = threading.Thread(target=self._run_peer, args=(peer,), name="omni-peer", daemon=True)
        peer.thread.start()
        return peer

    def _run_peer(self, peer: _Peer) -> None:
        """Starts a peer's reading threads, and stops them once the peer is removed."""
        self._adopt_thread()
        readers = []
        for _ in range(READ_THREADS):
            reader = threading.Thread(target=self._read_from, args=(peer,), name="omni-read", daemon=True)
            reader.start()
            readers.append(reader)
        while not self._remove_when_unused(peer):
            pass
        for _ in readers:
            peer.parts.put(None)
        for reader in readers:
            reader.join()

    def _remove_when_unused(self, peer: _Peer) -> bool:
        """Waits until the peer's link is of no more use, and closes it. Returns False if a new read came meanwhile."""
        with self._changed:
            self._changed.wait_for(lambda: (peer.broken or self._closed) and not peer.unfinished_parts)
            peer.broken = False
            peer.connecting.acquire()
        try:
            link = peer.link
            peer.link = None
            if link is not None:
                self._transport.disconnect(link)
        finally:
            peer.connecting.release()
        with self._changed:
            if peer.unfinished_parts or peer.link is not None:
                return False
            del self._peers[peer.address]
            return True

    def _read_from(self, peer: _Peer) -> None:
        self._adopt_thread()
        while part := peer.parts.get():
            read, ranges = part
            try:
                started = time.monotonic()
                with peer.connecting:
                    if peer.link is None:
                        peer.link = self._transport.connect(peer.address)
                self._transport.read(peer.link, ranges)
                lengths = ranges[:, 2]
                self._note_rate(peer, int(lengths.sum()), time.monotonic() - started)
            except Exception as error:  # NIXL's errors have no base class of their own
                peer.broken = True
                read.failure = str(error) or repr(error)
            with self._changed:
                read.parts_left -= 1
                ended = not read.parts_left
                peer.unfinished_parts -= 1
                if peer.broken or self._closed:
                    self._changed.notify_all()
            if ended:
                self._read_ended(read.ticket.transfer_id, read.failure)
