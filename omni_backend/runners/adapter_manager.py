"""Manages a stage's LoRA adapters.

Fixed adapters are those in the setting `lora_modules`, and are read at start. Others are loaded while the stage serves.
They are known by their version, and share the spare slots, from which the least recently used is evicted.

An adapter can change two kinds of layer:

- For a layer from `omni_backend.layers`, its weights are written into one of that layer's slots.
- For a library layer, which is a module of transformers or diffusers, its weights stay in the `Adapter`, and forward
  hooks apply them.

The slots are allocated at start, so loading an adapter does not invalidate a CUDA graph.
"""

import pickle
import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.config.query import LoadedAdapter, Query
from omni_backend.errors import Code, RequestError, shown
from omni_backend.layers.linear import Linear
from omni_backend.layers.lora.hooks import hooked
from omni_backend.layers.lora.slots import LinearSlots, VectorSlots, joined_rank
from omni_backend.layers.lora.update import LayerUpdate, Updates
from omni_backend.layers.model import Model
from omni_backend.layers.norm import NormWeight
from omni_backend.layers.token_mapping import TokenAdapters
from omni_backend.loading.adapters import AdapterFiles, reading_at_start, reading_for_request
from omni_backend.ops.device import Placement

# Up to this many adapters, a layer may compute all slots in one matrix product, which `PaddedGraphs` needs. With more,
# it computes only the adapters in use, and a step with adapters is not replayed from those graphs.
MAX_JOINED_ADAPTERS = 16
EXTRA_SLOTS = 1  # in addition to max_loras, for an adapter that has been replaced while requests still use it


@dataclass(frozen=True)
class Adapter:
    name: str = ""  # an adapter that was loaded while serving has its version here
    slot: int = 0
    is_plain_lora: bool = True  # it has only LoRA matrices in the slots, and changes no bias or norm there
    library_updates: Mapping[nn.Module, LayerUpdate] = field(default_factory=dict)

    def applied(self, scale: float | None) -> AbstractContextManager[None]:
        """Returns a context in which the adapter applies to the library layers."""
        return hooked(self.library_updates, 1.0 if scale is None else scale)


@dataclass(frozen=True)
class WriteAdapter:
    """Tells the other ranks to write an adapter into a slot. The first rank sends it."""

    name: str
    slot: int
    updates: bytes  # pickled, since a pipe would send tensors through shared memory


class AdapterManager:
    def __init__(self, files: AdapterFiles | None, placement: Placement, model: Model | None = None) -> None:
        """Reads the adapters in the stage's settings. Without `files`, the stage has no adapters."""
        self._files = files
        self._placement = placement
        self._fixed = {"": Adapter()}
        self._loaded: OrderedDict[str, Adapter] = OrderedDict()  # by version, the least recently used first
        self._unwritten: dict[str, Updates] = {}  # by version: the adapters that have a slot, and wait for `write`
        self._lock = threading.Lock()
        # Held while an adapter's files are read, so that `_lock` is never held for long.
        self._reading_lock = threading.Lock()
        self._slots: list[LinearSlots | VectorSlots] = []
        self._spare_slots = range(0)
        self.writes = 0  # counts the adapters that have been put into a slot
        self.may_join = False  # the stage has adapters, and no more than `MAX_JOINED_ADAPTERS`
        modules = list(model.modules()) if model else []
        self._linears = [module for module in modules if isinstance(module, Linear)]
        self._norms = [module for module in modules if isinstance(module, NormWeight)]
        self._linear_keys = {source.layer for linear in self._linears for source in linear.sources}
        vectors = [source for norm in self._norms for source in norm.sources if source]
        self._norm_keys = {source.layer for source in vectors}
        self._norm_keys_with_bias = {source.layer for source in vectors if source.parameter == "bias"}
        if files and (files.fixed or files.max_loras):
            self._load_fixed(files)

    @property
    def takes_adapters(self) -> bool:
        return self._files is not None

    def spare_bytes(self, max_loras: int, max_rank: int) -> int:
        """Returns an upper bound on the memory of the adapters that can be loaded while the stage serves."""
        assert self._files is not None
        per_slot = 0
        for layer in self._files.library_layers.values():
            if isinstance(layer, nn.Linear | nn.Conv2d | nn.Conv3d):
                inputs_and_outputs = layer.weight.shape[1:].numel() + len(layer.weight)
                per_slot += max_rank * inputs_and_outputs * self._placement.dtype.itemsize
        for linear in self._linears:
            rank_bytes = (linear.inputs + linear.outputs) * self._placement.dtype.itemsize + torch.int64.itemsize
            per_slot += self._spare_rank(linear, max_rank) * rank_bytes
        return (max_loras + EXTRA_SLOTS) * per_slot

    def of(self, query: Query) -> Adapter:
        """Returns a request's adapter. For one that is loaded while serving, `reserve` must have been called."""
        return self._named(query.adapter.version if query.adapter else query.params.lora or "")

    def of_tokens(self, metadata: AttentionMetadata, scales: NDArray[np.float32] | None) -> TokenAdapters | None:
        """Returns each token's slot and scale, or None if no sequence of the step has an adapter."""
        if len(metadata.adapters) == 1 or not metadata.adapter_ids.any():
            return None
        slots = np.array([self._named(name).slot for name in metadata.adapters])[metadata.adapter_ids]
        if scales is None:
            scales = np.ones(len(slots), np.float32)
        return TokenAdapters(
            slots=slots.repeat(metadata.counts),
            scales=scales.repeat(metadata.counts),
            may_join=self.may_join,
            changes_norms=not self.are_plain_loras(metadata),
        )

    def are_plain_loras(self, metadata: AttentionMetadata) -> bool:
        return all(self._named(name).is_plain_lora for name in metadata.adapters)

    def reserve(self, loaded: LoadedAdapter, in_use: Callable[[], Collection[str]]) -> None:
        """Reads an adapter and assigns it a slot, unless it has one. It runs on a background thread, during steps.

        `write` later copies the weights into the slot. `in_use` returns the versions that the stage's requests use,
        including this one. Those are not evicted.
        """
        if self._touch(loaded.version):
            return
        with self._reading_lock:
            if self._touch(loaded.version):
                return
            assert self._files is not None
            with reading_for_request(loaded) as path:
                updates = self._checked(self._files.read(path, self._files.max_rank))
            library_updates = self._for_library(updates)
            slot_updates = self._for_slots(updates)
            with self._lock:
                slot = self._free_slot(in_use())
                self._loaded[loaded.version] = Adapter(
                    loaded.version, slot, _are_plain_loras(slot_updates), library_updates
                )
                self._unwritten[loaded.version] = slot_updates

    def write(self) -> None:
        """Copies the reserved adapters into their slots. The thread that runs the steps calls it before each step."""
        while self._unwritten:
            with self._lock:
                version, updates = self._unwritten.popitem()
                slot = self._loaded[version].slot
            rank = self._placement.rank
            if rank:
                rank.tell(WriteAdapter(version, slot, pickle.dumps(updates)))
            self._write(slot, updates)

    def follow(self, command: WriteAdapter) -> None:
        """Writes the adapter that the first rank has sent. The other ranks call it."""
        updates = pickle.loads(command.updates)
        for version, adapter in list(self._loaded.items()):
            if adapter.slot == command.slot:
                del self._loaded[version]
        self._loaded[command.name] = Adapter(command.name, command.slot, _are_plain_loras(updates))
        self._write(command.slot, updates)

    def _load_fixed(self, files: AdapterFiles) -> None:
        """Reads the fixed adapters, allocates all slots, and writes those adapters. Slot 0 stands for no adapter."""
        fixed = []
        for slot, (name, path) in enumerate(files.fixed.items(), start=1):
            with reading_at_start(name):
                updates = self._checked(files.read(path, None))
            slot_updates = self._for_slots(updates)
            self._fixed[name] = Adapter(name, slot, _are_plain_loras(slot_updates), self._for_library(updates))
            fixed.append(slot_updates)
        if files.max_loras:
            self._spare_slots = range(len(self._fixed), len(self._fixed) + files.max_loras + EXTRA_SLOTS)
        self.may_join = len(fixed) + files.max_loras <= MAX_JOINED_ADAPTERS
        self._allocate(fixed, files.max_rank)
        for slot, updates in enumerate(fixed, start=1):
            self._write(slot, updates)

    def _allocate(self, fixed: list[Updates], max_rank: int) -> None:
        """Gives slots to the layers that this rank runs. The others have no weights."""
        for linear in self._linears:
            if linear.matrix.values.is_meta or not linear.sources:
                continue
            fixed_ranks = [joined_rank(linear.sources, updates) for updates in fixed]
            spare_ranks = [self._spare_rank(linear, max_rank)] * len(self._spare_slots)
            linear.adapters = LinearSlots(linear.sources, [0, *fixed_ranks, *spare_ranks], self._placement)
            self._slots.append(linear.adapters)
        for norm in self._norms:
            if not norm.values.is_meta:
                norm.adapters = VectorSlots(norm.sources, norm.values)
                self._slots.append(norm.adapters)

    def _spare_rank(self, linear: Linear, max_rank: int) -> int:
        """Returns the LoRA rank of a spare slot in this layer: `max_rank` for each adaptable layer that it fuses."""
        assert self._files is not None
        layers = {source.layer for source in linear.sources if self._files.is_adaptable(source.layer)}
        return max_rank * len(layers)

    @torch.inference_mode()
    def _write(self, slot: int, updates: Updates) -> None:
        for slots in self._slots:
            slots.write(slot, updates)
        self.writes += 1

    def _checked(self, updates: Updates) -> Updates:
        """Returns the updates, or raises if one of them cannot be applied to its layer."""
        assert self._files is not None
        for key, update in updates.items():
            if key in self._linear_keys and update.weight is not None:
                raise ValueError(f"it changes the whole weight of {shown(key)}; in a block, only a norm's can be")
            if key in self._norm_keys and update.bias is not None and key not in self._norm_keys_with_bias:
                raise ValueError(f"it changes the bias of {shown(key)}, which has none")
            is_applied = key in self._linear_keys or key in self._norm_keys or key in self._files.library_layers
            if self._files.has_all_layers and not is_applied:
                raise ValueError(f"it changes {shown(key)}, which cannot be adapted")
        return updates

    def _for_slots(self, updates: Updates) -> Updates:
        return {key: update for key, update in updates.items() if key in self._linear_keys or key in self._norm_keys}

    def _for_library(self, updates: Updates) -> dict[nn.Module, LayerUpdate]:
        assert self._files is not None
        layers = self._files.library_layers
        return {
            layers[key]: update.to(self._placement.device, self._placement.dtype)
            for key, update in updates.items()
            if key in layers
        }

    def _named(self, name: str) -> Adapter:
        return self._fixed.get(name) or self._loaded[name]

    def _touch(self, version: str) -> bool:
        """Tells whether a version has a slot, and if so makes it the most recently used."""
        with self._lock:
            if version in self._loaded:
                self._loaded.move_to_end(version)
                return True
            return False

    def _free_slot(self, in_use: Collection[str]) -> int:
        """Returns an empty spare slot. If there is none, it evicts the least recently used adapter that is idle."""
        taken = {adapter.slot for adapter in self._loaded.values()}
        for slot in self._spare_slots:
            if slot not in taken:
                return slot
        for version in self._loaded:
            if version not in in_use:
                self._unwritten.pop(version, None)
                return self._loaded.pop(version).slot
        raise RequestError(Code.UNAVAILABLE, "lora: all of max_loras are in use, some by unloaded adapters")


def _are_plain_loras(updates: Updates) -> bool:
    return all(update.weight is None and update.bias is None for update in updates.values())
