"""Attention without a KV cache, in which all tokens of a sequence, of its text and of its images, see each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_backend.layers.branches import branched
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernel_uses import AttentionUse
from omni_backend.layers.linear import QKVParallelLinear, RowParallelLinear
from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.norm import QKNorm
from omni_backend.layers.rotary import RotateQK
from omni_backend.layers.saved import SavedLinear, SavedVector

# diffusers' names of the layers, in the order of `SavedAttention`.
IMAGE_NAMES = ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")
TEXT_NAMES = ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "norm_added_q", "norm_added_k")


class SavedAttention(NamedTuple):
    q: SavedLinear
    k: SavedLinear
    v: SavedLinear
    out: SavedLinear
    q_norm: SavedVector  # of one head, or of all heads together
    k_norm: SavedVector

    def with_rope_pairs_apart(self, head_dim: int) -> "SavedAttention":
        """Reorders the channels of the queries and keys, which leaves their products as they are.

        Diffusion transformers rotate neighbouring channels together, and our op those that are half a head apart.
        """
        order = torch.arange(self.q.outputs).view(-1, head_dim // 2, 2).transpose(1, 2).flatten()
        norm_order = order[: len(self.q_norm.values)]
        return self._replace(
            q=self.q.select_outputs(order),
            k=self.k.select_outputs(order),
            q_norm=self.q_norm.select(norm_order),
            k_norm=self.k_norm.select(norm_order),
        )


def read_attention(
    loader: LayerLoader, width: int, norm_size: int, names: Sequence[str] = IMAGE_NAMES, bias: bool = False
) -> SavedAttention:
    q, k, v, out, q_norm, k_norm = names
    return SavedAttention(
        q=loader.linear(q, width, width, bias),
        k=loader.linear(k, width, width, bias),
        v=loader.linear(v, width, width, bias),
        out=loader.linear(out, width, width, bias),
        q_norm=loader.vector(q_norm, norm_size),
        k_norm=loader.vector(k_norm, norm_size),
    )


class DenseAttention(nn.Module):
    """Applies RoPE, and attends within each sequence, without a mask."""

    def __init__(self, loader: LayerLoader, *, heads: int, head_dim: int, qk_norm: QKNorm | None = None) -> None:
        """The heads are those of the whole model."""
        super().__init__()
        self.rotate = RotateQK(loader, heads=heads, kv_heads=heads, head_dim=head_dim, qk_norm=qk_norm)
        self._ranks = loader.ranks
        self._kernels = loader.kernels
        use = AttentionUse(heads=self.rotate.heads, kv_heads=self.rotate.kv_heads, head_dim=head_dim)
        loader.kernels.uses.joint_attentions.add(use)

    def forward(self, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        """Takes the output of a `QKVParallelLinear`, and returns the input of the output projection."""
        q, k, v = self.rotate(qkv, batch.cos_sin, batch)
        attended = self._kernels.ops.joint_attention(q, k, v, batch.seq_lens)
        return self._ranks.heads_to_tokens(attended).flatten(1)


class JointAttention(nn.Module):
    """Dense attention with its projections, and with an RMS norm over each head of the queries and keys."""

    def __init__(self, loader: LayerLoader, *branches: SavedAttention, head_dim: int, eps: float) -> None:
        """A double-stream block has the image's weights and then the text's."""
        super().__init__()
        reordered = [saved.with_rope_pairs_apart(head_dim) for saved in branches]
        qk_norm = QKNorm(loader, *[(saved.q_norm, saved.k_norm) for saved in reordered], eps=eps)
        heads = branches[0].q.outputs // head_dim
        self.to_qkv = branched([QKVParallelLinear(loader, saved.q, saved.k, saved.v, head_dim) for saved in reordered])
        self.attn = DenseAttention(loader, heads=heads, head_dim=head_dim, qk_norm=qk_norm)
        self.to_out = branched([RowParallelLinear(loader, saved.out) for saved in reordered])

    def compute(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns this rank's part of the result, to which a block may add more before it calls `reduce`."""
        qkv = self.to_qkv(hidden, batch.tokens)
        attended = self.attn(qkv, batch)
        return self.to_out.compute(attended, batch.tokens)

    def reduce(self, output: Tensor) -> Tensor:
        return self.to_out.reduce(output)

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.reduce(self.compute(hidden, batch))
