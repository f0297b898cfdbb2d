"""Tells a layer which shard is its rank's, and exchanges tensors between the ranks. A single rank needs no exchange.

Tensor and expert parallelism all-reduce each layer's output. With sequence parallelism (Ulysses), a rank has a share of
the tokens, and an all-to-all before attention gives it all tokens for a share of the heads. No size depends on a
tensor's values, so a graph can replay every collective.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from omni_backend.config.parallel import ParallelConfig, shard_range
from omni_backend.distributed.mesh import Rank


class Collectives:
    def __init__(self, rank: Rank | None) -> None:
        self._rank = rank
        self.parallel = rank.parallel if rank else ParallelConfig()
        self._place = self.parallel.place(rank.number if rank else 0)
        self.is_first = rank is None or rank.number == 0
        # Attention and the dense MLPs are split over the tensor and the expert ranks alike, so one all-reduce covers
        # both.
        self._shards = self.parallel.tensor * self.parallel.expert
        self._shard = self._place.expert * self.parallel.tensor + self._place.tensor
        self._sequence = self.parallel.sequence

    def shard(self, size: int) -> slice:
        """Returns this rank's share of a dense layer's channels."""
        return _share(size, self._shard, self._shards)

    def tensor_shard(self, size: int) -> slice:
        """Returns this rank's share of one expert's channels."""
        return _share(size, self._place.tensor, self.parallel.tensor)

    def own_heads(self, heads: int) -> range:
        """Returns the heads that this rank projects."""
        return shard_range(heads, self._shard, self._shards)

    def attending_heads(self, heads: int) -> int:
        """Counts the heads that this rank attends with, after `tokens_to_heads`."""
        return max(len(self.own_heads(heads)) // self._sequence, 1)

    def attending_slice(self, heads: int) -> slice:
        """Returns the query heads that this rank attends with, after `tokens_to_heads`."""
        return _share(heads, self._shard * self._sequence + self._place.sequence, self._shards * self._sequence)

    def own_experts(self, experts: int) -> range:
        return shard_range(experts, self._place.expert, self.parallel.expert)

    def own_layers(self, layers: int) -> range:
        return shard_range(layers, self._place.pipeline, self.parallel.pipeline)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums `x` in place over the tensor and the expert ranks."""
        if self._shards > 1:
            dist.all_reduce(x, group=self._group("heads"))
        return x

    def own_token_indices(self, tokens: int) -> NDArray[np.int64] | None:
        """Returns this rank's tokens among the step's, with the last token for padding. None means all of them."""
        if self._sequence == 1:
            return None
        per_rank = -(-tokens // self._sequence)
        return np.minimum(self._place.sequence * per_rank + np.arange(per_rank), tokens - 1)

    def own_tokens(self, x: Tensor) -> Tensor:
        """Returns this rank's share of the step's tokens, padded with zeros so that all ranks have equally many."""
        return x if self._sequence == 1 else self._by_rank(x)[self._place.sequence]

    def all_tokens(self, x: Tensor, tokens: int) -> Tensor:
        """Gathers the step's tokens from the sequence ranks, and drops the padding."""
        if self._sequence == 1:
            return x
        gathered = x.new_empty(self._sequence * len(x), x.shape[1])
        dist.all_gather(list(gathered.chunk(self._sequence)), x, group=self._group("sequence"))
        return gathered[:tokens]

    def tokens_to_heads(self, qkv: Tensor, kv_heads: int, tokens: int) -> Tensor:
        """Exchanges this rank's tokens of all heads for all tokens of its heads."""
        if self._sequence == 1:
            return qkv
        q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        copies = max(self._sequence // kv_heads, 1)  # every rank needs a KV head
        k = k.repeat_interleave(copies, dim=1)
        v = v.repeat_interleave(copies, dim=1)
        by_rank = [x.unflatten(1, (self._sequence, -1)).transpose(0, 1) for x in (q, k, v)]
        return self._all_to_all(torch.cat(by_rank, dim=2)).flatten(0, 1)[:tokens]

    def share_heads(self, x: Tensor, tokens: int) -> Tensor:
        """Does the same as `tokens_to_heads`, for one tensor of [tokens, heads, ...] whose heads divide evenly."""
        if self._sequence == 1:
            return x
        return self._all_to_all(x.unflatten(1, (self._sequence, -1)).transpose(0, 1)).flatten(0, 1)[:tokens]

    def heads_to_tokens(self, x: Tensor) -> Tensor:
        """Exchanges all tokens of this rank's heads for its own tokens of all heads."""
        if self._sequence == 1:
            return x
        return self._all_to_all(self._by_rank(x)).transpose(0, 1).flatten(1, 2)

    def _by_rank(self, x: Tensor) -> Tensor:
        """Pads the tokens with zeros, and gives them a leading axis of sequence ranks."""
        padding = (0, 0) * (x.ndim - 1) + (0, -len(x) % self._sequence)
        return F.pad(x, padding).unflatten(0, (self._sequence, -1))

    def _all_to_all(self, x: Tensor) -> Tensor:
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=self._group("sequence"))
        return received

    def _group(self, name: str) -> dist.ProcessGroup:
        assert self._rank is not None
        return self._rank.mesh.get_group(name)


def _share(size: int, index: int, parts: int) -> slice:
    return slice(index * size // parts, (index + 1) * size // parts)
