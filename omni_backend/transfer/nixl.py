"""Moves pages with NIXL READs, and carries notes in NIXL's notifications, or chunks in shared memory on one host."""

import logging
import os
import queue
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import torch

# The bindings rather than `_api`, whose agent has a progress thread that spins while idle.
from nixl_cu12 import _bindings as nixl

from omni_backend.config.settings import ConnectorConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Listener, Moves
from omni_backend.transfer.doorbell import Doorbell
from omni_backend.transfer.extents import Extents, extents
from omni_backend.transfer.notes import Chunk, Note, Want
from omni_backend.transfer.ticket import Ticket

log = logging.getLogger(__name__)

# NIXL has nothing to wait on, for a read or a notification. So we look again, ever more slowly.
FIRST_LOOK, LAST_LOOK, IDLE_LOOK = 0.00002, 0.005, 1.0
RUNG_SECONDS = 0.002  # after a ring, in which its note is about to arrive
MAX_UNSENT_NOTES = 10_000
# Within a host a read is a copy by the calling thread, and one core cannot keep the memory busy.
LANES, SPLIT_BYTES = 2, 4 << 20


class _Address(msgspec.Struct, frozen=True, array_like=True):
    metadata: bytes
    base: int
    gpu: int | None
    doorbell: str


_decode_address = msgspec.msgpack.Decoder(_Address).decode
_decode_letter = msgspec.msgpack.Decoder(tuple[bytes, Note]).decode


def _descriptors(at: _Address, found: Extents, side: int) -> Any:
    rows = np.column_stack([at.base + found[:, side], found[:, 2], np.full(len(found), at.gpu or 0)]).astype(np.uint64)
    return nixl.nixlXferDList(nixl.DRAM_SEG if at.gpu is None else nixl.VRAM_SEG, rows)


@dataclass
class _Read:
    ticket: Ticket
    parts_left: int
    failure: str | None = None


class _Peer:
    """Each peer has threads of its own, so that one which is stuck holds up no other."""

    def __init__(self, address: bytes, write: Callable[["_Peer"], None], read: Callable[["_Peer"], None]) -> None:
        self.address = address
        self.connecting = threading.Lock()
        self.name: bytes | None = None  # its agent's, once connected
        self.notes: deque[Note] = deque(maxlen=MAX_UNSENT_NOTES)
        self.parts: queue.SimpleQueue[tuple[_Read, Extents] | None] = queue.SimpleQueue()
        self.reads = 0  # parts that have not ended
        self.broken = False
        self.wake = threading.Event()
        self.threads = [
            threading.Thread(target=run, args=(self,), name="omni-nixl-peer", daemon=True)
            for run in (write, *[read] * LANES)
        ]


class NixlConnector:
    carries_pages = False
    _listener: Listener

    def __init__(self, memory: torch.Tensor, layout: Layout, config: ConnectorConfig) -> None:
        self.address = b""
        self._memory = memory
        self._layout = layout
        self._config = config
        self._agent: Any = None
        self._lock = threading.Lock()
        self._peers: dict[bytes, _Peer] = {}
        self._closed = False
        self._dozing = False
        self._mail = threading.Thread(target=self._collect_notes, name="omni-nixl-notes", daemon=True)

    def start(self, listener: Listener) -> None:
        if self._agent is not None or self._closed:
            return
        self._listener = listener
        os.environ["UCX_NET_DEVICES"] = self._config.net_devices or os.environ.get("UCX_NET_DEVICES", "lo")
        if self._config.transport == "tcp":
            os.environ["UCX_TLS"] = "tcp,cuda_copy" if self._memory.is_cuda else "tcp"
        if not self._memory.numel():  # an agent needs a region
            self._memory = torch.zeros(64, dtype=torch.uint8)
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 250_000  # microseconds of sleep, which traffic cuts short
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        gpu = self._memory.device.index if self._memory.is_cuda else None
        region = (self._memory.data_ptr(), self._memory.numel(), gpu or 0, "")
        self._region = nixl.nixlRegDList(nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG, [region])
        try:
            # A new name at each start: peers never have to tell two lives of one agent apart.
            agent = nixl.nixlAgent(f"omni-{secrets.token_hex(8)}", config)
            agent.createBackend("UCX", {"num_workers": str(2 * LANES)})  # each lane must get its own
            agent.registerMem(self._region, [])
        except Exception as error:
            devices = os.environ["UCX_NET_DEVICES"]
            raise StartError(f"kv_connector: NIXL did not start on net_devices {devices}: {error}") from error
        self._agent = agent
        self._bell = Doorbell()
        self._self = _Address(agent.getLocalMD(), self._memory.data_ptr(), gpu, self._bell.name)
        self.address = msgspec.msgpack.encode(self._self)
        self._mail.start()

    def export(self, ticket: Ticket) -> Ticket:
        self.expect_notes()
        return ticket

    def read(self, ticket: Ticket, pages: Moves) -> None:
        size = -(-len(pages) // LANES) if len(pages) * self._layout.page_bytes >= SPLIT_BYTES else len(pages)
        lanes = [pages[first : first + size] for first in range(0, len(pages), size)]
        parts = [part for lane in lanes for part in extents(lane, ticket.shards, self._layout).items()]
        read = _Read(ticket, len(parts))
        with self._lock:
            for shard, found in parts:
                if peer := self._peer(shard.address):
                    peer.reads += 1
                    peer.parts.put((read, found))

    def send(self, address: bytes, note: Note) -> None:
        with self._lock:
            if peer := self._peer(address):
                peer.notes.append(note)
                peer.wake.set()

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            peers = list(self._peers.values())
        if self._agent is None:
            return
        self._bell.ring(self._bell.name)
        for peer in peers:
            peer.wake.set()
        deadline = time.monotonic() + 2
        threads = [self._mail, *(thread for peer in peers for thread in peer.threads)]
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            # A read cannot be cancelled. Its thread keeps this object, and so the memory, alive.
            log.warning("closed with a read still in flight")
            return
        self._bell.close()
        self._agent.deregisterMem(self._region, [])
        self._agent = None

    def _peer(self, address: bytes) -> _Peer | None:
        if self._closed:
            return None
        if address not in self._peers:
            self._peers[address] = _Peer(address, self._write_to, self._read_from)
            for thread in self._peers[address].threads:
                thread.start()
        return self._peers[address]

    def expect_notes(self) -> None:
        """A peer on another host cannot ring."""
        if self._dozing:
            self._dozing = False
            self._bell.ring(self._bell.name)

    def _collect_notes(self) -> None:
        rung_until = 0.0
        while not self._closed:
            for letter in [letter for batch in self._agent.getNotifs({}, []).values() for letter in batch]:
                rung_until = 0.0
                self._open(letter)
            if time.monotonic() < rung_until:
                time.sleep(FIRST_LOOK)
                continue
            self._dozing = True  # before asking, so that no `expect_notes` is missed
            if self._listener.expects_notes():
                self._dozing = False
            for letter in self._bell.wait(IDLE_LOOK if self._dozing else LAST_LOOK):
                if letter:
                    self._open(letter)
                else:
                    rung_until = time.monotonic() + RUNG_SECONDS

    def _open(self, letter: bytes) -> None:
        with suppress(msgspec.DecodeError):
            self._listener.note_received(*_decode_letter(letter))

    def _write_to(self, peer: _Peer) -> None:
        while not self._closed:
            woken = peer.wake.wait(60)
            peer.wake.clear()
            self._send_notes(peer)
            with self._lock:
                # A peer that has died never says so, hence an idle one is forgotten too.
                if (peer.broken or not woken) and not (peer.reads or peer.notes):
                    if peer.broken and peer.name is not None:
                        with suppress(Exception):  # NIXL may have dropped it already
                            self._agent.invalidateRemoteMD(peer.name)
                    del self._peers[peer.address]
                    break
        for _ in range(LANES):
            peer.parts.put(None)

    def _connect(self, peer: _Peer) -> bytes:
        with peer.connecting:
            if peer.name is None:
                peer.name = self._agent.loadRemoteMD(_decode_address(peer.address).metadata)
            return peer.name

    def _send_notes(self, peer: _Peer) -> None:
        while peer.notes:
            try:
                note, doorbell = peer.notes.popleft(), _decode_address(peer.address).doorbell
                letter = msgspec.msgpack.encode((self.address, note))
                # Not UCX's own shared memory: with that, a dead peer's segments stay mapped for good.
                nearby = isinstance(note, Chunk | Want) and self._config.transport == "auto"
                if not (nearby and self._bell.hand_in(doorbell, letter)):
                    self._agent.genNotif(self._connect(peer), letter)
                    self._bell.ring(doorbell)
            except Exception:  # NIXL's errors have no base class of their own
                peer.broken = True
                peer.notes.clear()
                self._listener.peer_lost(peer.address)
            self.expect_notes()

    def _read_from(self, peer: _Peer) -> None:
        while (part := peer.parts.get()) and not self._closed:
            read, found = part
            try:
                self._transfer(peer, found)
            except Exception as error:
                peer.broken, read.failure = True, str(error)
            with self._lock:
                read.parts_left -= 1
                ended = not read.parts_left
                peer.reads -= 1
            if ended:
                self._listener.read_ended(read.ticket.transfer_id, read.failure)

    def _transfer(self, peer: _Peer, found: Extents) -> None:
        """Releasing a handle in flight does not stop its data, so this returns only when NIXL says that it is over."""
        remote, local = _descriptors(_decode_address(peer.address), found, 0), _descriptors(self._self, found, 1)
        handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, self._connect(peer), b"", [])
        try:
            status, pause = self._agent.postXferReq(handle, b""), FIRST_LOOK
            while status == nixl.NIXL_IN_PROG:
                time.sleep(pause)
                status, pause = self._agent.getXferStatus(handle), min(pause * 1.2, LAST_LOOK)
        finally:
            with suppress(Exception):
                self._agent.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise RuntimeError(str(status))
