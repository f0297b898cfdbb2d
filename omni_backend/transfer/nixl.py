"""Moves pages with NIXL READs, and carries notes in NIXL's notifications."""

import logging
import os
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
import torch

# The bindings rather than `_api`, whose agent has a progress thread that spins while idle.
from nixl_cu12 import _bindings as nixl

from omni_backend.config.settings import ConnectorConfig
from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Listener, PagePairs
from omni_backend.transfer.extents import extents
from omni_backend.transfer.notes import Note
from omni_backend.transfer.ticket import Ticket

log = logging.getLogger(__name__)

# NIXL has nothing to wait on, for a read or a notification. So we look again, ever more slowly.
FIRST_LOOK, LAST_LOOK, IDLE_LOOK = 0.0002, 0.005, 0.25
MAX_UNSENT_NOTES = 10_000


class _Address(msgspec.Struct, frozen=True, array_like=True):
    metadata: bytes
    base: int
    gpu: int | None


_decode_address = msgspec.msgpack.Decoder(_Address).decode
_decode_letter = msgspec.msgpack.Decoder(tuple[bytes, Note]).decode


def _descriptors(at: _Address, offsets: Any, lengths: Any) -> Any:
    rows = np.stack([offsets + at.base, lengths, np.full_like(lengths, at.gpu or 0)], axis=1)
    return nixl.nixlXferDList(nixl.DRAM_SEG if at.gpu is None else nixl.VRAM_SEG, rows.astype(np.uint64))


class _Peer:
    """Each peer has a thread of its own, so that one which is stuck holds up no other."""

    def __init__(self, address: bytes, run: Callable[["_Peer"], None]) -> None:
        self.address = address
        self.name: bytes | None = None  # its agent's, once connected
        self.notes: deque[Note] = deque(maxlen=MAX_UNSENT_NOTES)
        self.reads: deque[tuple[Ticket, PagePairs]] = deque()
        self.in_flight: dict[str, int] = {}
        self.broken = False
        self.wake = threading.Event()
        self.thread = threading.Thread(target=run, args=(self,), name="omni-nixl-peer", daemon=True)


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
        self._wake = threading.Event()
        self._mail = threading.Thread(target=self._collect_notes, name="omni-nixl-notes", daemon=True)

    def start(self, listener: Listener) -> None:
        if self._agent is not None or self._closed:
            return
        self._listener = listener
        os.environ["UCX_NET_DEVICES"] = self._config.net_devices or os.environ.get("UCX_NET_DEVICES", "lo")
        if self._config.transport == "tcp":
            os.environ["UCX_TLS"] = "tcp,cuda_copy" if self._memory.is_cuda else "tcp"
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.pthrDelay = 100_000  # microseconds of sleep, which traffic cuts short
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        gpu = self._memory.device.index if self._memory.is_cuda else None
        region = (self._memory.data_ptr(), self._memory.numel(), gpu or 0, "")
        self._region = nixl.nixlRegDList(nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG, [region])
        try:
            # A new name at each start: peers never have to tell two lives of one agent apart.
            agent = nixl.nixlAgent(f"omni-{secrets.token_hex(8)}", config)
            agent.createBackend("UCX", {})
            agent.registerMem(self._region, [])
        except Exception as error:
            devices = os.environ["UCX_NET_DEVICES"]
            raise StartError(f"kv_connector: NIXL did not start on net_devices {devices}: {error}") from error
        self._agent = agent
        self._self = _Address(agent.getLocalMD(), self._memory.data_ptr(), gpu)
        self.address = msgspec.msgpack.encode(self._self)
        self._mail.start()

    def export(self, ticket: Ticket) -> Ticket:
        self._wake.set()
        return ticket

    def read(self, ticket: Ticket, pages: PagePairs) -> None:
        self._post(ticket.shards[0].address, lambda peer: peer.reads.append((ticket, pages)))

    def send(self, address: bytes, note: Note) -> None:
        self._post(address, lambda peer: peer.notes.append(note))

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
            peers = list(self._peers.values())
        if self._agent is None:
            return
        self._wake.set()
        for peer in peers:
            peer.wake.set()
        deadline = time.monotonic() + 2
        threads = [self._mail, *(peer.thread for peer in peers)]
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in threads):
            # A read cannot be cancelled. Its thread keeps this object, and so the memory, alive.
            log.warning("closed with a read still in flight")
            return
        self._agent.deregisterMem(self._region, [])
        self._agent = None

    def _post(self, address: bytes, add: Callable[[_Peer], None]) -> None:
        with self._lock:
            if self._closed:
                return
            if address not in self._peers:
                self._peers[address] = _Peer(address, self._serve)
                self._peers[address].thread.start()
            add(self._peers[address])
            self._peers[address].wake.set()

    def _collect_notes(self) -> None:
        pause = FIRST_LOOK
        while not self._closed:
            letters = [letter for batch in self._agent.getNotifs({}, []).values() for letter in batch]
            for letter in letters:
                with suppress(msgspec.DecodeError):
                    self._listener.note_received(*_decode_letter(letter))
            woken = self._wake.wait(pause if self._listener.expects_notes() else IDLE_LOOK)
            if woken:
                self._wake.clear()
            pause = FIRST_LOOK if woken or letters else min(pause * 1.5, LAST_LOOK)

    def _serve(self, peer: _Peer) -> None:
        pause = FIRST_LOOK
        while peer.in_flight or not self._closed:
            woken = peer.wake.wait(pause if peer.in_flight else 60)
            if woken:
                peer.wake.clear()
            pause = FIRST_LOOK if woken else min(pause * 1.5, LAST_LOOK)
            self._send_notes(peer)
            while peer.reads and not self._closed:
                self._start_read(peer, *peer.reads.popleft())
                self._send_notes(peer)
            for transfer_id in list(peer.in_flight):
                self._follow(peer, transfer_id, self._agent.getXferStatus)
            with self._lock:
                # A peer that has died never says so, hence an idle one is forgotten too.
                if (peer.broken or not woken) and not (peer.in_flight or peer.reads or peer.notes):
                    if peer.broken:
                        self._disconnect(peer)
                    del self._peers[peer.address]
                    return

    def _connect(self, peer: _Peer) -> bytes:
        if peer.name is None:
            peer.name = self._agent.loadRemoteMD(_decode_address(peer.address).metadata)
        return peer.name

    def _disconnect(self, peer: _Peer) -> None:
        if peer.name is not None:
            with suppress(Exception):  # NIXL may have dropped it already
                self._agent.invalidateRemoteMD(peer.name)

    def _send_notes(self, peer: _Peer) -> None:
        while peer.notes:
            try:
                self._agent.genNotif(self._connect(peer), msgspec.msgpack.encode((self.address, peer.notes.popleft())))
            except Exception:  # NIXL's errors have no base class of their own
                peer.broken = True
                peer.notes.clear()
                self._listener.peer_lost(peer.address)
            self._wake.set()

    def _start_read(self, peer: _Peer, ticket: Ticket, pages: PagePairs) -> None:
        try:
            theirs, ours, lengths = extents(pages, ticket.shards[0].layers, self._layout).T
            local = _descriptors(self._self, ours, lengths)
            remote = _descriptors(_decode_address(peer.address), theirs, lengths)
            handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, self._connect(peer), b"", [])
        except Exception as error:
            peer.broken = True
            self._listener.read_ended(ticket.transfer_id, str(error))
            return
        peer.in_flight[ticket.transfer_id] = handle
        self._follow(peer, ticket.transfer_id, lambda handle: self._agent.postXferReq(handle, b""))

    def _follow(self, peer: _Peer, transfer_id: str, status_of: Callable[[int], Any]) -> None:
        """Releasing a handle in flight does not stop its data, so a read ends only when NIXL says so."""
        try:
            status = status_of(peer.in_flight[transfer_id])
            if status == nixl.NIXL_IN_PROG:
                return
            failure = None if status == nixl.NIXL_SUCCESS else str(status)
        except Exception as error:
            peer.broken, failure = True, str(error)
        with suppress(Exception):
            self._agent.releaseXferReq(peer.in_flight.pop(transfer_id))
        self._listener.read_ended(transfer_id, failure)
