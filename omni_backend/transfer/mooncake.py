"""Moves pages with the Mooncake transfer engine over TCP."""

import os
import socket
import struct
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from omni_backend.config.settings import ConnectorConfig
from omni_backend.errors import StartError
from omni_backend.host.network import ipv4_addresses
from omni_backend.transfer.extents import Extents
from omni_backend.transfer.peers import pauses
from omni_backend.transfer.transport import Transport

os.environ.setdefault("MC_LOG_LEVEL", "ERROR")  # Mooncake reads it as it is imported
try:
    from mooncake.engine import TransferEngine
except ImportError as error:
    raise StartError(
        f"kv_connector: mooncake needs `pip install 'omni-backend[mooncake]'` and the system's libibverbs1: {error}"
    ) from error

IN_FLIGHT = 32  # the ranges that one thread reads at once. Mooncake fails those that its queue has no room for.
# Each range costs a round trip. So small ranges are read into a buffer with the gaps between them, and copied from it.
SMALL_BYTES = 16 << 10
SMALL_RANGES = 2048  # in one buffer
# Mooncake's statuses of a batch.
COMPLETED = 1
FAILED = -1

_starting = threading.Lock()


class _Address(msgspec.Struct, frozen=True, array_like=True):
    segment: str  # the host and port of its engine
    base: int  # the address of the pool in its process


def _open_listeners() -> dict[int, socket.socket]:
    """Returns copies of this process's sockets that listen on every interface, by inode."""
    listeners = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            # SOCK_NONBLOCK only keeps Python from imposing its default timeout on the original.
            copy = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(int(name)))
            if _listens_everywhere(copy):
                listeners[os.fstat(copy.fileno()).st_ino] = copy
            else:
                copy.close()
    return listeners


def _listens_everywhere(sock: socket.socket) -> bool:
    if not sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
        return False
    return sock.family in (socket.AF_INET, socket.AF_INET6) and sock.getsockname()[0] in ("0.0.0.0", "::")


class _Engine:
    """Wraps a Mooncake engine, and ties its two ports to one network device.

    By itself, the engine listens on every interface, and lets anyone read and write.
    """

    def __init__(self, device: str, host: str) -> None:
        with _starting:
            before = _open_listeners()
            self._engine = TransferEngine()
            failed = self._engine.initialize(host, "P2PHANDSHAKE", "tcp", "")
            after = _open_listeners()
        self._ports = [after.pop(inode) for inode in after.keys() - before.keys()]
        for other in [*before.values(), *after.values()]:
            other.close()
        if failed or len(self._ports) != 2:
            raise RuntimeError(f"its engine returned {failed}, and opened {len(self._ports)} ports of 2")
        for port in self._ports:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        self.segment = f"{host}:{self._engine.get_rpc_port()}"

    def serve(self, base: int, size: int) -> None:
        if self._engine.register_memory(base, size):
            raise RuntimeError("its engine refused the pool")

    def read(self, peer: _Address, base: int, extents: Extents) -> None:
        """Reads each range as a batch of its own, since only then does a batch's status mean that all of it is over.

        Mooncake's blocking calls spin, and give up at a timeout or a batch's first failure while data still arrives.
        """
        waiting = deque(extents.tolist())
        batches: deque[int] = deque()
        failed = False
        while batches or (waiting and not failed):
            while waiting and not failed and len(batches) < IN_FLIGHT:
                theirs, ours, size = waiting.popleft()
                target = base + ours
                batch = self._engine.batch_transfer_async_read(peer.segment, [target], [peer.base + theirs], [size])
                if batch:
                    batches.append(batch)
                else:
                    failed = True
            if batches and self._wait_for(batches.popleft()) == FAILED:
                failed = True
        if failed:
            raise RuntimeError(f"Mooncake could not read from {peer.segment}")

    def _wait_for(self, batch: int) -> int:
        pause = pauses()
        while True:
            status: int = self._engine.transfer_check_status(batch)
            if status in (COMPLETED, FAILED):
                return status
            time.sleep(next(pause))

    def close(self) -> None:
        """Destroys the engine. That holds the GIL until `accept` times out, so the timeout is cut to a millisecond."""
        for port in self._ports:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 1000))
            port.close()
        self._engine.send_probe(self.segment)
        del self._engine


class _Link(NamedTuple):
    peer: _Address
    free: deque[_Engine]  # the engines that have read from this peer, and are idle


class MooncakeTransport(Transport[_Link]):
    """Serves the pool with one engine, and reads with others. Each of those reads from one peer, until a read fails.

    One engine would not do. It does its handshakes under a lock that all its reads need, and it never forgets what it
    learnt of a host and port. After a timeout, it may also fail a read from a peer that has recovered.
    """

    def __init__(self, memory: torch.Tensor, config: ConnectorConfig) -> None:
        if memory.is_cuda:
            raise StartError("kv_connector: mooncake moves pages only in CPU memory; use nixl for a stage on a GPU")
        self._memory = memory
        self._device = config.net_devices or os.environ.get("UCX_NET_DEVICES", "lo")
        self._host = ipv4_addresses().get(self._device, "")
        if not self._host:
            raise StartError(f"net_devices: mooncake needs one interface with an IPv4 address, not {self._device}")
        os.environ.update(MC_FORCE_TCP="1", MC_TCP_ENABLE_CONNECTION_POOL="1")
        try:
            self._server = _Engine(self._device, self._host)
            self._server.serve(memory.data_ptr(), memory.numel())
        except (OSError, RuntimeError) as error:
            raise StartError(f"kv_connector: Mooncake did not start on net_devices {self._device}: {error}") from error
        self.address = msgspec.msgpack.encode(_Address(self._server.segment, memory.data_ptr()))

    def connect(self, address: bytes) -> _Link:
        return _Link(msgspec.msgpack.decode(address, type=_Address), deque())

    def read(self, link: _Link, extents: Extents) -> None:
        try:
            engine = link.free.pop()
        except IndexError:
            engine = _Engine(self._device, self._host)
        small = extents[extents[:, 2] < SMALL_BYTES]
        small = small[small[:, 0].argsort()]
        try:
            engine.read(link.peer, self._memory.data_ptr(), extents[extents[:, 2] >= SMALL_BYTES])
            for first in range(0, len(small), SMALL_RANGES):
                self._gather(engine, link.peer, small[first : first + SMALL_RANGES])
        except Exception:
            engine.close()
            raise
        link.free.append(engine)

    def disconnect(self, link: _Link) -> None:
        for engine in link.free:
            engine.close()

    def close(self) -> None:
        self._server.close()

    def _gather(self, engine: _Engine, peer: _Address, extents: Extents) -> None:
        """Reads small ranges, which are sorted by their offset in the peer's pool, through a buffer."""
        theirs, ours, sizes = extents.T
        ends = np.maximum.accumulate(theirs + sizes)
        gaps = theirs - np.concatenate([[0], ends[:-1]])
        starts_read = gaps > SMALL_BYTES  # a larger gap is left out, and the range after it starts a new read
        starts_read[0] = True
        in_buffer = theirs - np.cumsum(np.where(starts_read, gaps, 0))
        buffer = np.empty((in_buffer + sizes).max(), np.uint8)
        read_starts = in_buffer[starts_read]
        read_sizes = np.diff(read_starts, append=len(buffer))
        engine.read(peer, buffer.ctypes.data, np.column_stack([theirs[starts_read], read_starts, read_sizes]))
        for size in np.unique(sizes):
            of_this_size = sizes == size
            pool = sliding_window_view(self._memory.numpy(), size, writeable=True)
            pool[ours[of_this_size]] = sliding_window_view(buffer, size)[in_buffer[of_this_size]]
