"""Attention over the paged KV cache."""

from torch import Tensor, nn

from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import AttentionUse
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.norm import QKNorm
from omni_backend.layers.rotary import RotateQK


class KeysStored(Exception):  # noqa: N818
    """Ends a pass whose hidden states nobody wants, as soon as its last keys and values are in their pages."""


class Attention(nn.Module):
    """Applies RoPE, stores the step's keys and values in their pages, and attends to each sequence's pages."""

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
    ) -> None:
        """The heads are those of the whole model. With a `window`, a query sees only so many keys."""
        super().__init__()
        self.rotate = RotateQK(
            loader, heads=heads, kv_heads=kv_heads, head_dim=head_dim, rotary_dim=rotary_dim, qk_norm=qk_norm
        )
        self.window = window
        self._layer = loader.cache_layer
        self._ranks = loader.ranks
        loader.kernels.uses.attentions.add(AttentionUse(self.rotate.heads, self.rotate.kv_heads, head_dim))

    def forward(self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch) -> Tensor:
        """Takes the output of a `QKVParallelLinear`, and returns the input of the output projection."""
        backend = batch.attention
        assert backend is not None
        q, k, v = self.rotate(qkv, cos_sin, batch, backend.store(self._layer))
        if self._layer == batch.last_cache_layer:
            raise KeysStored
        attended = backend(self._layer, q, k, v, self.window)
        return self._ranks.heads_to_tokens(attended).flatten(1)
