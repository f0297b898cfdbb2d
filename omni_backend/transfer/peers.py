"""Makes a connector of a transport. Each peer has threads of its own, so that a stuck one blocks no other."""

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
from omni_backend.transfer.ticket import Ticket
from omni_backend.transfer.transport import Transport

log = logging.getLogger(__name__)

# No transport has anything to wait on for a read. So we look again, ever more slowly.
FIRST_LOOK, LAST_LOOK = 0.00002, 0.005
# Within a host NIXL's read is a copy by the calling thread, and one core cannot keep the memory busy.
LANES, SPLIT_BYTES = 2, 4 << 20
# Bytes a second in one lane, below which a large read has taken a slow path, such as TCP between GPUs.
SLOW_RATE, LARGE_BYTES = {"cuda": 2e9, "cpu": 1e8}, 16 << 20


def pauses() -> Iterator[float]:
    pause = FIRST_LOOK
    while True:
        yield pause
        pause = min(pause * 1.2, LAST_LOOK)


@dataclass
class _Read:
    ticket: Ticket
    parts_left: int
    failure: str | None = None


@dataclass(eq=False)
class _Peer:
    address: bytes
    link: Any = None  # the transport's, once connected
    connecting: threading.Lock = field(default_factory=threading.Lock)
    parts: queue.SimpleQueue[tuple[_Read, Extents] | None] = field(default_factory=queue.SimpleQueue)
    reads: int = 0  # parts that have not ended
    broken: bool = False
    slow_reads: int = 0
    thread: threading.Thread = field(init=False)  # outlives those that read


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
        size = -(-len(pages) // LANES) if len(pages) * self._layout.page_bytes >= SPLIT_BYTES else len(pages)
        lanes = [pages[first : first + size] for first in range(0, len(pages), size)]
        parts = [part for lane in lanes for part in extents(lane, ticket.shards, self._layout).items()]
        read = _Read(ticket, len(parts))
        with self._changed:
            for shard, found in () if self._closed else parts:
                peer = self._peers.get(shard.address) or self._meet(shard.address)
                peer.reads += 1
                peer.parts.put((read, found))

    def disconnect(self, address: bytes) -> None:
        with self._changed:
            if peer := self._peers.get(address):
                peer.broken = True
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            if self._closed:
                return
            self._closed = True
            self._changed.notify_all()
            threads = [peer.thread for peer in self._peers.values()]
        deadline = time.monotonic() + 2
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            # A read cannot be cancelled. Its thread keeps this object, and so the memory, alive.
            log.warning("closed with a read still in flight")
        elif self.address:
            self._transport.close()

    def _adopt_thread(self) -> None:
        """A transport calls CUDA from whichever thread calls it."""
        if self._memory.is_cuda:
            torch.cuda.set_device(self._memory.device)

    def _note_rate(self, peer: _Peer, size: int, seconds: float) -> None:
        """Warns once for each peer, and not for its first read, whose time includes connecting."""
        if size >= LARGE_BYTES and size < SLOW_RATE[self._memory.device.type] * seconds:
            peer.slow_reads += 1
            if peer.slow_reads == LANES + 1:
                log.warning(
                    "pages move at only %.2f GB/s in each of %d lanes. Check that the stages see each other's GPUs, "
                    "and transport and net_devices in kv_connector_extra_config: lo, the default, rules out RDMA",
                    *(size / seconds / 1e9, LANES),
                )

    def _meet(self, address: bytes) -> _Peer:
        peer = self._peers[address] = _Peer(address)
        peer.thread = threading.Thread(target=self._attend, args=(peer,), name="omni-peer", daemon=True)
        peer.thread.start()
        return peer

    def _attend(self, peer: _Peer) -> None:
        self._adopt_thread()
        lanes = [
            threading.Thread(target=self._read_from, args=(peer,), name="omni-read", daemon=True) for _ in range(LANES)
        ]
        for lane in lanes:
            lane.start()
        while not self._let_go(peer):
            pass
        for _ in lanes:
            peer.parts.put(None)
        for lane in lanes:
            lane.join()

    def _let_go(self, peer: _Peer) -> bool:
        """Waits until its link is of no more use, and ends that. False if a new read has come meanwhile."""
        with self._changed:
            self._changed.wait_for(lambda: (peer.broken or self._closed) and not peer.reads)
            peer.broken = False
            peer.connecting.acquire()
        try:
            link, peer.link = peer.link, None
            if link is not None:
                self._transport.disconnect(link)
        finally:
            peer.connecting.release()
        with self._changed:
            if peer.reads or peer.link is not None:
                return False
            del self._peers[peer.address]
            return True

    def _read_from(self, peer: _Peer) -> None:
        self._adopt_thread()
        while part := peer.parts.get():
            read, found = part
            try:
                started = time.monotonic()
                with peer.connecting:
                    if peer.link is None:
                        peer.link = self._transport.connect(peer.address)
                self._transport.read(peer.link, found)
                self._note_rate(peer, int(found[:, 2].sum()), time.monotonic() - started)
            except Exception as error:  # NIXL's errors have no base class of their own
                peer.broken, read.failure = True, str(error) or repr(error)
            with self._changed:
                read.parts_left -= 1
                ended = not read.parts_left
                peer.reads -= 1
                if peer.broken or self._closed:
                    self._changed.notify_all()
            if ended:
                self._read_ended(read.ticket.transfer_id, read.failure)
