"""Rotary position embedding: the cosines and sines of a step, and the layer that rotates queries and keys by them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import RopeUse
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.norm import QKNorm
from omni_backend.ops.device import upload
from omni_backend.ops.plain import KVStore


class RotaryEmbedding:
    """Computes a language model's cosines and sines on the host.

    It uses numpy: a step's weights flush the CPU's caches, after which any torch operation takes 30 microseconds.
    """

    def __init__(
        self,
        frequencies: Tensor,
        device: torch.device,
        scale: float | NDArray[np.float32] = 1.0,
        mrope_section: Sequence[int] = (),
    ) -> None:
        """`scale` multiplies the cosines and sines. It is one number, or one for each pair.

        `mrope_section` counts the pairs that follow an image token's time, row and column, which are interleaved.
        """
        self.rotary_dim = 2 * len(frequencies)
        self._frequencies = frequencies.float().numpy()
        self._device = device
        self._scale = scale
        self._axes = np.zeros(len(frequencies), int)  # for each pair: 0 for time, 1 for the row, 2 for the column
        for axis, pairs in enumerate(mrope_section[1:], start=1):
            self._axes[axis : 3 * pairs : 3] = axis

    @classmethod
    def side_by_side(cls, tables: Sequence["RotaryEmbedding"]) -> "RotaryEmbedding":
        """Joins the pairs of several embeddings, for a model whose layers each take one slice of the result."""
        frequencies = np.concatenate([table._frequencies for table in tables])
        scales = np.concatenate([np.full_like(table._frequencies, table._scale) for table in tables])
        joined = cls(torch.from_numpy(frequencies), tables[0]._device, scales)
        joined._axes = np.concatenate([table._axes for table in tables])
        return joined

    def __call__(self, positions: NDArray[np.number[Any]]) -> Tensor:
        """Returns [2, tokens, pairs], from positions as [tokens] or [3, tokens]."""
        return upload(self.on_host(positions), self._device)

    def on_host(self, positions: NDArray[np.number[Any]]) -> NDArray[np.float32]:
        by_pair = positions[:, None] if positions.ndim == 1 else positions[self._axes].T
        angles = by_pair.astype(np.float32) * self._frequencies
        return np.array([np.cos(angles), np.sin(angles)]) * self._scale


class RotateQK(nn.Module):
    """Splits a fused projection into heads, and norms and rotates the queries and keys, in one kernel.

    With sequence parallelism, it first exchanges this rank's tokens for all tokens of some heads.
    """

    def __init__(
        self,
        loader: LayerLoader,
        *,
        heads: int,
        kv_heads: int,
        head_dim: int,
        rotary_dim: int | None = None,
        qk_norm: QKNorm | None = None,
    ) -> None:
        """The heads are those of the whole model. RoPE rotates the first `rotary_dim` channels of each, or else all."""
        super().__init__()
        ranks = loader.ranks
        self.qk_norm = qk_norm
        self._ranks = ranks
        self._kernels = loader.kernels
        self._head_dim = head_dim
        self._projected_kv_heads = len(ranks.own_heads(kv_heads))
        self.heads = ranks.attending_heads(heads)
        self.kv_heads = ranks.attending_heads(kv_heads)
        use = RopeUse(
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=head_dim,
            pairs=(rotary_dim or head_dim) // 2,
            norm_groups=qk_norm.groups if qk_norm else 0,
            norm_after_rope=qk_norm is not None and qk_norm.after_rope,
        )
        loader.kernels.uses.ropes.add(use)

    def forward(
        self, qkv: Tensor, cos_sin: Tensor, batch: ForwardBatch, store: KVStore | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns queries, keys and values as [tokens, heads, head_dim]. The kernel also fills `store`."""
        qkv = qkv.unflatten(1, (-1, self._head_dim))
        qkv = self._ranks.tokens_to_heads(qkv, self._projected_kv_heads, batch.num_tokens)
        norm, rows = self.qk_norm.operands(batch.all_tokens) if self.qk_norm else (None, None)
        return self._kernels.ops.rope_store(qkv, self.kv_heads, cos_sin, norm, rows, store)
