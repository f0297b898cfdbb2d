"""Computes attention for a model whose layers are split into groups, each with pages of its own."""

from typing import Any

from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.ops.plain import KVStore
from omni_backend.ops.registry import Ops


class GroupedAttention(AttentionBackend):
    """Plans one backend for each group, and passes each layer's calls on to the backend of its group."""

    def __init__(self, cache: KVCache, ops: Ops, backend_class: type[AttentionBackend]) -> None:
        super().__init__(cache, ops)
        self._backends: dict[int, AttentionBackend] = {}  # by group. A pipeline rank may have no layer of some groups.
        by_layer = {}
        for group, layers in enumerate(cache.layout.layers_by_group):
            if layers:
                self._backends[group] = backend_class(cache, ops)
            for index_in_page, layer in enumerate(layers):
                by_layer[layer] = (self._backends[group], index_in_page)
        if not self._backends:  # all of this rank's layers are recurrent, and its experts still need `slots`
            self._backends[0] = backend_class(cache, ops)
        self._layers = {index: by_layer[layer] for index, layer in enumerate(cache.layout.layers) if layer in by_layer}

    def plan(self, metadata: AttentionMetadata) -> None:
        for group, backend in self._backends.items():
            backend.plan(metadata.of_group(group, self.cache.layout))
            self.slots = backend.slots  # any group's slots tell the experts which tokens are padding

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        share = len(buffer) // len(self._backends)
        share -= share % 2  # the kernels are compiled for buffers that start at a multiple of 16 bytes
        for (group, backend), part in zip(self._backends.items(), buffer.split(share), strict=False):
            if not backend.plan_static(metadata.of_group(group, self.cache.layout), tokens, part):
                return False
            self.slots = backend.slots
        return True

    def __call__(self, layer: int, *args: Any, **kwargs: Any) -> Tensor:
        backend, index_in_page = self._layers[layer]
        return backend(index_in_page, *args, **kwargs)

    def store(self, layer: int) -> KVStore | None:
        backend, index_in_page = self._layers[layer]
        return backend.store(index_in_page)
