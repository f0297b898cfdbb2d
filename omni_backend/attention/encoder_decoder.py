"""Computes attention for a decoder whose sequences also keep an encoder's keys and values in their pages."""

from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, KVMode
from omni_backend.kv.layout import pages_for
from omni_backend.ops.registry import Ops


class EncoderDecoderAttention(AttentionBackend):
    """Plans one backend for self-attention, and one for cross-attention.

    A sequence's first pages hold the cross-attention's keys and values for `encoder_tokens` tokens. Its own tokens
    start in the page after those, and the metadata's contexts and KV lengths count only them.
    """

    def __init__(self, cache: KVCache, ops: Ops, backend_class: type[AttentionBackend], encoder_tokens: int) -> None:
        super().__init__(cache, ops)
        self._self_attention = backend_class(cache, ops)
        self.cross_attention = backend_class(cache, ops)
        self._encoder_tokens = encoder_tokens
        self._encoder_pages = pages_for(encoder_tokens, cache.layout.block_size)

    def plan(self, metadata: AttentionMetadata) -> None:
        self._self_attention.plan(metadata.without_first_pages(self._encoder_pages))
        self.cross_attention.plan(self._cross_metadata(metadata))
        self.slots = self._self_attention.slots

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        own_buffer, cross_buffer = buffer.chunk(2)
        if not self._self_attention.plan_static(metadata.without_first_pages(self._encoder_pages), tokens, own_buffer):
            return False
        self.slots = self._self_attention.slots
        return self.cross_attention.plan_static(self._cross_metadata(metadata), tokens, cross_buffer)

    def __call__(self, layer: int, *args: Any, **kwargs: Any) -> Tensor:
        return self._self_attention(layer, *args, **kwargs)

    def _cross_metadata(self, metadata: AttentionMetadata) -> AttentionMetadata:
        kv_lens = np.full_like(metadata.kv_lens, self._encoder_tokens)
        return replace(metadata.with_context(self._encoder_tokens), mode=KVMode.NONE, kv_lens=kv_lens)
