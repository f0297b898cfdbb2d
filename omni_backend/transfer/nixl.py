"""Moves pages with NIXL READs."""

import os
import secrets
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from omni_backend.config.settings import ConnectorConfig
from omni_backend.errors import StartError
from omni_backend.transfer.extents import Extents
from omni_backend.transfer.nixl_build import load_nixl
from omni_backend.transfer.peers import READ_THREADS, pauses
from omni_backend.transfer.transport import Transport

nixl = load_nixl()

PROGRESS_SLEEP_MICROSECONDS = 250_000  # traffic cuts this sleep short


class _Address(msgspec.Struct, frozen=True, array_like=True):
    metadata: bytes  # the NIXL agent's metadata
    base: int  # the address of the pool in its process
    gpu: int | None

    def descriptors(self, offsets: NDArray[np.int64], lengths: NDArray[np.int64]) -> Any:
        """Describes ranges of this pool to NIXL."""
        devices = np.full(len(offsets), self.gpu or 0)
        table = np.column_stack([self.base + offsets, lengths, devices]).astype(np.uint64)
        return nixl.nixlXferDList(_memory_type(self.gpu), table)


class _Link(NamedTuple):
    agent: bytes
    pool: _Address


def _memory_type(gpu: int | None) -> Any:
    return nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG


class NixlTransport(Transport[_Link]):
    def __init__(self, memory: torch.Tensor, config: ConnectorConfig) -> None:
        os.environ["UCX_NET_DEVICES"] = config.net_devices or os.environ.get("UCX_NET_DEVICES", "lo")
        if config.transport == "tcp":
            os.environ["UCX_TLS"] = "tcp,cuda_copy"  # on a host with a GPU, NIXL does not start without cuda_copy
        # Between GPUs without NVLink, and within one such GPU, UCX would otherwise read over TCP.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # UCX's cache keeps a peer's pool mapped until this process exits, even after the peer has died or been
        # reloaded. That pool's GPU memory would stay taken, and the peer's successor would not fit.
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")  # without a GPU, UCX would warn of the two above
        options = nixl.nixlAgentConfig()
        options.useProgThread = True
        options.pthrDelay = PROGRESS_SLEEP_MICROSECONDS
        options.syncMode = nixl.NIXL_THREAD_SYNC_RW
        gpu = memory.device.index if memory.is_cuda else None
        region = (memory.data_ptr(), memory.numel(), gpu or 0, "")
        self._region = nixl.nixlRegDList(_memory_type(gpu), [region])
        try:
            # The name is new at each start, so peers never mistake a restarted agent for the old one.
            self._agent = nixl.nixlAgent(f"omni-{secrets.token_hex(8)}", options)
            self._agent.createBackend("UCX", {"num_workers": str(2 * READ_THREADS)})  # each thread needs its own
            self._agent.registerMem(self._region, [])
        except Exception as error:
            devices = os.environ["UCX_NET_DEVICES"]
            raise StartError(f"kv_connector: NIXL did not start on net_devices {devices}: {error}") from error
        self._pool = _Address(self._agent.getLocalMD(), memory.data_ptr(), gpu)
        self.address = msgspec.msgpack.encode(self._pool)

    def connect(self, address: bytes) -> _Link:
        pool = msgspec.msgpack.decode(address, type=_Address)
        return _Link(self._agent.loadRemoteMD(pool.metadata), pool)

    def read(self, link: _Link, extents: Extents) -> None:
        """Waits until NIXL says that the read is over, since releasing a handle in flight does not stop its data."""
        theirs, ours, lengths = extents.T
        remote = link.pool.descriptors(theirs, lengths)
        local = self._pool.descriptors(ours, lengths)
        handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, link.agent, b"", [])
        try:
            status = self._agent.postXferReq(handle, b"")
            pause = pauses()
            while status == nixl.NIXL_IN_PROG:
                time.sleep(next(pause))
                status = self._agent.getXferStatus(handle)
        finally:
            with suppress(Exception):
                self._agent.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise RuntimeError(str(status))

    def disconnect(self, link: _Link) -> None:
        with suppress(Exception):  # NIXL may have dropped it already
            self._agent.invalidateRemoteMD(link.agent)

    def close(self) -> None:
        self._agent.deregisterMem(self._region, [])
        del self._agent
