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

os.environ.setdefault("MC_LOG_LEVEL", "ERROR")  # read at the import
try:
    from mooncake.engine import TransferEngine
except ImportError as error:
    raise StartError(
        f"kv_connector: mooncake needs `pip install 'omni-backend[mooncake]'` and the system's libibverbs1: {error}"
    ) from error

IN_FLIGHT = 32  # ranges of one thread; Mooncake fails what its queue has no room for
# Each range costs a round trip. So small ones are fetched with the gaps between them, and put in place from a buffer.
SMALL_BYTES, SMALL_RANGES = 16 << 10, 2048
COMPLETED, FAILED = 1, -1

_starting = threading.Lock()


class _Address(msgspec.Struct, frozen=True, array_like=True):
    segment: str
    base: int


def _open_listeners() -> dict[int, socket.socket]:
    """Copies of this process's sockets that listen on every interface, by inode."""
    found = {}
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                # The flag only keeps Python from imposing its default timeout on the original.
                each = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=os.dup(int(name)))
                if (
                    each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                    and each.family in (socket.AF_INET, socket.AF_INET6)
                    and each.getsockname()[0] in ("0.0.0.0", "::")
                ):
                    found[os.fstat(each.fileno()).st_ino] = each
                else:
                    each.close()
    return found


class _Engine:
    """Mooncake listens on every interface, and lets anyone read and write. So we tie its two ports to one device."""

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

    def read(self, at: _Address, base: int, found: Extents) -> None:
        """A batch for each range, as no other status means that all is over.

        The blocking calls spin, and give up at a timeout or a batch's first failure while data still lands.
        """
        waiting, failed = deque(found.tolist()), False
        batches: deque[int] = deque()
        while batches or (waiting and not failed):
            while waiting and not failed and len(batches) < IN_FLIGHT:
                theirs, ours, size = waiting.popleft()
                if batch := self._engine.batch_transfer_async_read(
                    at.segment, [base + ours], [at.base + theirs], [size]
                ):
                    batches.append(batch)
                else:
                    failed = True
            if batches:
                batch, pause = batches.popleft(), pauses()
                while (status := self._engine.transfer_check_status(batch)) not in (COMPLETED, FAILED):
                    time.sleep(next(pause))
                failed |= status == FAILED
        if failed:
            raise RuntimeError(f"Mooncake could not read from {at.segment}")

    def close(self) -> None:
        """The destructor holds the GIL until `accept` times out. So that gets a millisecond, in place of a second."""
        for port in self._ports:
            port.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 0, 1000))
            port.close()
        self._engine.send_probe(self.segment)
        del self._engine


class _Link(NamedTuple):
    at: _Address
    free: deque[_Engine]


class MooncakeTransport(Transport[_Link]):
    """One engine serves. Others read, each from one peer until it fails.

    An engine greets a peer under a lock that all its reads need, never forgets what it learnt of a host and port, and
    after a timeout may fail a read from a peer that is well again.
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
            engine.read(link.at, self._memory.data_ptr(), extents[extents[:, 2] >= SMALL_BYTES])
            for first in range(0, len(small), SMALL_RANGES):
                self._gather(engine, link.at, small[first : first + SMALL_RANGES])
        except Exception:
            engine.close()
            raise
        link.free.append(engine)

    def disconnect(self, link: _Link) -> None:
        for engine in link.free:
            engine.close()

    def close(self) -> None:
        self._server.close()

    def _gather(self, engine: _Engine, at: _Address, found: Extents) -> None:
        """Small ranges, in the order of the peer's memory."""
        theirs, ours, sizes = found.T
        ends = np.maximum.accumulate(theirs + sizes)
        gaps = theirs - np.concatenate([[0], ends[:-1]])
        opens = gaps > SMALL_BYTES
        opens[0] = True
        buffered = theirs - np.cumsum(gaps * opens)
        buffer = np.empty((buffered + sizes).max(), np.uint8)
        starts = buffered[opens]
        engine.read(
            at, buffer.ctypes.data, np.column_stack([theirs[opens], starts, np.diff(starts, append=len(buffer))])
        )
        for size in np.unique(sizes):
            these, pool = sizes == size, sliding_window_view(self._memory.numpy(), size, writeable=True)
            pool[ours[these]] = sliding_window_view(buffer, size)[buffered[these]]
