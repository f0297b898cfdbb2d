"""Moves pages with NIXL READs."""

import os
import secrets
import time
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch

from omni_backend.config.settings import ConnectorConfig
from omni_backend.errors import StartError
from omni_backend.transfer.extents import Extents
from omni_backend.transfer.nixl_build import load_nixl
from omni_backend.transfer.peers import LANES, pauses
from omni_backend.transfer.transport import Transport

nixl = load_nixl()


class _Address(msgspec.Struct, frozen=True, array_like=True):
    metadata: bytes
    base: int
    gpu: int | None


class _Link(NamedTuple):
    agent: bytes
    at: _Address


def _descriptors(at: _Address, found: Extents, side: int) -> Any:
    seqs = np.column_stack([at.base + found[:, side], found[:, 2], np.full(len(found), at.gpu or 0)]).astype(np.uint64)
    return nixl.nixlXferDList(nixl.DRAM_SEG if at.gpu is None else nixl.VRAM_SEG, seqs)


class NixlTransport(Transport[_Link]):
    def __init__(self, memory: torch.Tensor, config: ConnectorConfig) -> None:
        os.environ["UCX_NET_DEVICES"] = config.net_devices or os.environ.get("UCX_NET_DEVICES", "lo")
        if config.transport == "tcp":
            os.environ["UCX_TLS"] = "tcp,cuda_copy"  # on a host with a GPU, NIXL refuses to start without the second
        # Between GPUs without NVLink, and within one of those, UCX would otherwise read over TCP.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # UCX's cache keeps a peer's pool mapped until this process exits, even after the peer has died or been
        # reloaded. That pool's GPU memory would stay taken, and the peer's successor would not fit.
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
        os.environ.setdefault("UCX_WARN_UNUSED_ENV_VARS", "n")  # as those two are, without a GPU
        options = nixl.nixlAgentConfig()
        options.useProgThread = True
        options.pthrDelay = 250_000  # microseconds of sleep, which traffic cuts short
        options.syncMode = nixl.NIXL_THREAD_SYNC_RW
        gpu = memory.device.index if memory.is_cuda else None
        region = (memory.data_ptr(), memory.numel(), gpu or 0, "")
        self._region = nixl.nixlRegDList(nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG, [region])
        try:
            # A new name at each start: peers never have to tell two lives of one agent apart.
            self._agent = nixl.nixlAgent(f"omni-{secrets.token_hex(8)}", options)
            self._agent.createBackend("UCX", {"num_workers": str(2 * LANES)})  # each lane must get its own
            self._agent.registerMem(self._region, [])
        except Exception as error:
            devices = os.environ["UCX_NET_DEVICES"]
            raise StartError(f"kv_connector: NIXL did not start on net_devices {devices}: {error}") from error
        self._self = _Address(self._agent.getLocalMD(), memory.data_ptr(), gpu)
        self.address = msgspec.msgpack.encode(self._self)

    def connect(self, address: bytes) -> _Link:
        at = msgspec.msgpack.decode(address, type=_Address)
        return _Link(self._agent.loadRemoteMD(at.metadata), at)

    def read(self, link: _Link, extents: Extents) -> None:
        """Releasing a handle in flight does not stop its data, so this returns only when NIXL says that it is over."""
        remote, local = _descriptors(link.at, extents, 0), _descriptors(self._self, extents, 1)
        handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, link.agent, b"", [])
        try:
            status, pause = self._agent.postXferReq(handle, b""), pauses()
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
