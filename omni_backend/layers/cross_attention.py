"""Attention from a sequence's tokens to a context, such as its prompt, that does not pass through the blocks."""

from torch import Tensor, nn

from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.ops.joint_attention import cross_attention


class CrossAttention(nn.Module):
    """Every sequence rank has the whole context, so the ranks exchange nothing here."""

    def __init__(self, head_dim: int) -> None:
        super().__init__()
        self._head_dim = head_dim

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """Takes projections as [tokens, channels], and returns the input of the output projection."""
        num_seqs = len(batch.seq_lens)
        q = self._heads(q)
        k = self._heads(k).unflatten(0, (num_seqs, -1))
        v = self._heads(v).unflatten(0, (num_seqs, -1))
        return cross_attention(q, k, v, batch.seq_runs).flatten(1)

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self._head_dim))
