"""Puts adapters into a stack while it serves.

The stack was built with blank adapters, whose memory its graphs know. A new adapter is written over one of those.
"""

import threading
from collections.abc import Callable, Collection

import torch

from omni_backend.config.query import LoadedAdapter
from omni_backend.errors import Code, RequestError
from omni_backend.layers.linear import Lora
from omni_backend.layers.stack import Stack
from omni_backend.loading.adapters import read_peft, reading_for_request
from omni_backend.loading.checkpoint import SpareAdapters


class AdapterSlots:
    def __init__(self, spare: SpareAdapters, stack: Stack) -> None:
        self._spare = spare
        self._stack = stack
        self._slots: dict[str, str] = {}  # of each version, the longest unused first
        self._unwritten: dict[str, dict[str, Lora]] = {}
        self._reading = threading.Lock()
        self._lock = threading.Lock()

    def reserve(self, adapter: LoadedAdapter, in_use: Callable[[], Collection[str]]) -> None:
        """Beside the steps. `in_use` gives the versions that the stage's requests have, this one's too."""
        with self._lock:
            if adapter.version in self._slots:
                self._slots[adapter.version] = self._slots.pop(adapter.version)
                return
        with self._reading:
            if adapter.version not in self._slots:
                loras = self._read(adapter)
                with self._lock:
                    self._slots[adapter.version] = self._free(in_use())
                    self._unwritten[adapter.version] = loras

    @torch.inference_mode()
    def write(self) -> None:
        """From the steps' thread, before a step."""
        while self._unwritten:
            with self._lock:
                version, loras = self._unwritten.popitem()
                for name, blank in self._spare.layers.items():
                    _fill(blank, loras.get(name))
                self._stack.rewrite_adapter(self._slots[version], version)

    def _free(self, in_use: Collection[str]) -> str:
        if unused := [name for name in self._spare.names if name not in self._slots.values()]:
            return unused[0]
        if (oldest := next((version for version in self._slots if version not in in_use), None)) is None:
            raise RequestError(Code.UNAVAILABLE, "lora: all of max_loras are in use, some by unloaded adapters")
        self._unwritten.pop(oldest, None)
        return self._slots.pop(oldest)

    def _read(self, adapter: LoadedAdapter) -> dict[str, Lora]:
        def weight_of(name: str) -> torch.Tensor | None:
            blank = self._spare.layers.get(name.removesuffix(".weight"))
            return blank and torch.empty(len(blank.up), blank.down.shape[1], device="meta")

        with reading_for_request(adapter) as path:
            return read_peft(path, self._spare.adaptable, weight_of, self._spare.rank)


def _fill(blank: Lora, lora: Lora | None) -> None:
    blank.down.zero_()
    blank.up.zero_()
    if lora:
        rank = len(lora.down)
        blank.down[:rank] = lora.down
        blank.up[:, :rank] = lora.up
