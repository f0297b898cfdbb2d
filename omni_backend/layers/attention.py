"""Attention over the paged KV cache."""

import torch
from torch import Tensor, nn

from omni_backend.attention.backend import Softmax
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import AttentionUse
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.norm import QKNorm
from omni_backend.layers.rotary import RotateQK


class KeysStored(Exception):
    """Ends a forward pass early, once its last layer has written its keys and values to the KV cache.

    It is raised only if the step's hidden states are not needed. `ModelPass.forward` catches it.
    """


class Attention(nn.Module):
    """Applies RoPE, stores the step's keys and values in their pages, and attends to each sequence's pages."""

    sinks: Tensor | None

    def __init__(
        self,
        loader: LayerLoader,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rotary_dim: int | None = None,
        qk_norm: QKNorm | None = None,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """`heads`, `kv_heads` and `sinks` are those of the whole model, before it is sharded.

        `window` is the size of the sliding window, which includes the query's own token. `scale`, `soft_cap` and
        `sinks` are explained in `Softmax`.
        """
        super().__init__()
        self.rotate = RotateQK(
            loader, heads=heads, kv_heads=kv_heads, head_dim=head_dim, rotary_dim=rotary_dim, qk_norm=qk_norm
        )
        self.window = window
        self._layer = loader.cache_layer
        self._ranks = loader.ranks
        self._softmax = Softmax(scale, soft_cap)
        if sinks is not None:
            sinks = loader.place(sinks[loader.ranks.attending_slice(heads)], torch.float32)
        self.register_buffer("sinks", sinks)
        self._has_sinks = sinks is not None  # spares `forward` the lookup of a buffer, which takes a microsecond
        # The GPU's kernels are checked at start, with the sizes that the layers record here.
        use = AttentionUse(
            heads=self.rotate.heads,
            kv_heads=self.rotate.kv_heads,
            head_dim=head_dim,
            scale=scale,
            soft_cap=soft_cap,
            has_sinks=self._has_sinks,
        )
        loader.kernels.uses.attentions.add(use)

    def forward(self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch) -> Tensor:
        """Takes the output of a `QKVParallelLinear`, and returns the input of the output projection."""
        backend = batch.attention
        assert backend is not None
        q, k, v = self.rotate(qkv, cos_sin, batch, backend.store(self._layer))
        if self._layer == batch.last_cache_layer:
            raise KeysStored
        softmax = self._softmax._replace(sinks=self.sinks) if self._has_sinks else self._softmax
        attended = backend(self._layer, q, k, v, self.window, softmax)
        return self._ranks.heads_to_tokens(attended).flatten(1)
