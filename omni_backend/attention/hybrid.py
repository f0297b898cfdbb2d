"""Plans a step of a model that has both attention and recurrent layers."""

import numpy as np
import torch
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.grouped import GroupedAttention
from omni_backend.attention.metadata import AttentionMetadata, Ints
from omni_backend.ops.device import upload, upload_into
from omni_backend.ops.recurrent import StatePlan, StateStore
from omni_backend.ops.registry import Ops


class HybridAttention(GroupedAttention):
    """Adds to the attention layers' plan where each sequence's recurrent state lies."""

    def __init__(self, cache: KVCache, ops: Ops, backend_class: type[AttentionBackend]) -> None:
        super().__init__(cache, ops, backend_class)
        layout = cache.layout
        self._pool = cache.memory.view(torch.float32).view(cache.pages, -1)
        self._state_indices = {layout.layers.index(layer): index for index, layer in enumerate(layout.state_layers)}
        self._state_pages = layout.state_pages

    def plan(self, metadata: AttentionMetadata) -> None:
        super().plan(metadata)
        tokens = len(metadata.kv_lens)
        rows, numbers = self._numbers(metadata, tokens)
        self._plan = StatePlan.of(rows, upload(numbers, self._pool.device), tokens)

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        """Relies on a GPU's attention backend to refuse a step in which a sequence has several tokens."""
        for_attention, for_states = buffer.chunk(2)
        if not super().plan_static(metadata, tokens, for_attention):
            return False
        rows, numbers = self._numbers(metadata, tokens)
        if len(numbers) > len(for_states):
            return False
        upload_into(for_states, numbers)
        self._plan = StatePlan.of(rows, for_states, tokens)._replace(decodes=tokens)
        return True

    def states(self, layer: int) -> list[StateStore]:
        """Returns where each part of a recurrent layer's state lies."""
        index = self._state_indices[layer]
        return [
            StateStore(self._pool, self._plan, part.pages.start, index * len(part.heads), part.heads_per_page)
            for part in self.cache.layout.state_parts
        ]

    def _numbers(self, metadata: AttentionMetadata, tokens: int) -> tuple[Ints, Ints]:
        """Lays out the plan. It raises if a state is not within the pool, since the kernels check nothing."""
        pages = metadata.state_pages
        if pages is None:  # as when a graph is captured, which is with no sequences
            pages = np.zeros((0, 2, self._state_pages), np.int64)
        is_whole = len(pages) == len(metadata.counts) and pages.shape[2] >= self._state_pages
        # As unsigned, a negative page number is too large.
        if not is_whole or (pages.view(np.uint64) >= self.cache.pages).any() or not metadata.counts.all():
            raise ValueError("this step reaches outside its pages")
        return StatePlan.numbers(metadata.counts, metadata.contexts, pages[:, :, : self._state_pages], tokens)
