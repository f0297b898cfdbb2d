"""Attention in the native kernel, which reads the pages where they lie."""

import torch
from torch import Tensor

from omni_backend.attention.backend import DEFAULT_SOFTMAX, Softmax
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode
from omni_backend.attention.torch_backend import TorchAttention
from omni_backend.ops.native import arguments
from omni_backend.ops.native.launch import empty
from omni_backend.ops.native.operands import NO_ARRAY, array, pointer, require, with_contiguous_rows
from omni_backend.ops.native.ops import WORK_PER_WEIGHT, attention_plan
from omni_backend.ops.registry import Ops


class NativeAttention(TorchAttention):
    """Launches the native kernel, or falls back to the plain backend for a head size that the kernel lacks."""

    def __init__(self, cache: KVCache, ops: Ops) -> None:
        super().__init__(cache, ops)
        assert ops.native is not None
        self._launcher = ops.native.launcher
        self._has_kernel = ops.native.supports_heads(cache.tensor)

    def plan(self, metadata: AttentionMetadata) -> None:
        if not self._has_kernel:
            super().plan(metadata)
            return
        tokens = len(metadata.kv_lens)
        plan = self._kernel_plan(metadata)
        self._fill(torch.empty(tokens + len(plan), dtype=torch.int64), metadata, tokens, plan)

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        """Leaves room for so many tokens. A CPU's graph computes only the step's own, so nothing is padded."""
        if not self._has_kernel:
            return False
        plan = self._kernel_plan(metadata)
        if len(metadata.kv_lens) > tokens or tokens + len(plan) > len(buffer):
            return False
        self._fill(buffer, metadata, tokens, plan)
        return True

    def _kernel_plan(self, metadata: AttentionMetadata) -> Ints:
        metadata.check(self.cache)
        return attention_plan(
            kv_lens=metadata.kv_lens,
            token_counts=metadata.counts,
            contexts=metadata.contexts,
            page_counts=metadata.page_counts,
            pages=metadata.pages,
        )

    def _fill(self, buffer: Tensor, metadata: AttentionMetadata, tokens: int, plan: Ints) -> None:
        """Writes each token's slot into the buffer, and the kernel's plan after the room for those."""
        self._metadata = metadata
        self._tokens = tokens
        self._buffer = buffer  # keeps the plan alive
        self._plan_address = buffer.data_ptr() + tokens * buffer.itemsize
        numbers = buffer.numpy()
        numbers[tokens : tokens + len(plan)] = plan
        if metadata.mode is KVMode.STORED:
            numbers[: len(metadata.kv_lens)] = metadata.slots(self.cache)
            self.slots = buffer[:tokens]

    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        window: int | None = None,
        softmax: Softmax = DEFAULT_SOFTMAX,
    ) -> Tensor:
        if not self._has_kernel:
            return super().__call__(layer, q, k, v, window, softmax)
        metadata = self._metadata
        layout = self.cache.layout
        tokens = self._tokens
        heads = q.shape[1]
        head_dim = layout.head_dim
        require(heads % layout.heads == 0 and 0 <= layer < layout.page_layers)
        q = with_contiguous_rows(q)
        own_keys = NO_ARRAY
        own_values = NO_ARRAY
        if metadata.mode is KVMode.UNCACHED:
            assert k is not None and v is not None
            k = with_contiguous_rows(k)
            v = with_contiguous_rows(v)
            require(k.dtype is v.dtype)
            own_keys = array(k, tokens, layout.heads, head_dim)
            own_values = array(v, tokens, layout.heads, head_dim)
        keys, values = self.cache.slots(layer)
        out = empty(tokens, heads, head_dim, dtype=q.dtype)
        args = arguments.Attention(
            out=array(out, tokens, heads, head_dim),
            q=array(q, tokens, heads, head_dim),
            k=own_keys,
            v=own_values,
            paged_keys=array(keys, keys.shape[0], layout.heads, head_dim),
            paged_values=array(values, values.shape[0], layout.heads, head_dim),
            plan=self._plan_address,
            tokens=tokens,
            is_stored=metadata.mode is KVMode.STORED,
            block_size=layout.block_size,
            page_stride=self.cache.page_stride,
            heads=heads,
            kv_heads=layout.heads,
            head_dim=head_dim,
            window=arguments.NO_WINDOW if window is None else window,
            scale=softmax.scale_for(head_dim),
            soft_cap=softmax.soft_cap or 0,
            sinks=pointer(softmax.sinks, torch.float32, heads),
        )
        self._launcher.launch(args, work=int(metadata.kv_lens.sum()) * heads * head_dim * WORK_PER_WEIGHT)
        return out
