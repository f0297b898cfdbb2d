"""What ranks exchange inside a block. With one rank, each of these returns its input.

Tensor and expert ranks add up their parts of each layer. Sequence ranks each take some tokens, and in attention swap
those for some heads (Ulysses). No size depends on a value, so a graph can replay them.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F

from omni_backend.distributed.mesh import Rank


class Collectives:
    def __init__(self, rank: Rank | None) -> None:
        self._rank = rank
        self._sharded = rank.parallel.tensor * rank.parallel.expert if rank else 1
        self._sequence, self._place = (rank.parallel.sequence, rank.place.sequence) if rank else (1, 0)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._sharded > 1:
            dist.all_reduce(x, group=self._group("heads"))
        return x

    def own_channels(self, x: Tensor) -> Tensor:
        """For a layer whose inputs the tensor ranks share out."""
        index, size = self._rank.place.tensor if self._rank else 0, x.shape[1]
        return x[:, index * size // self._sharded : (index + 1) * size // self._sharded]

    def attention_heads(self, heads: int, kv_heads: int) -> tuple[int, int]:
        return heads // self._sequence, max(kv_heads // self._sequence, 1)

    def own_places(self, tokens: int) -> NDArray[np.int64] | None:
        """Of this rank's tokens among the step's, with the last one for padding. None if it has all."""
        if self._sequence == 1:
            return None
        each = -(-tokens // self._sequence)
        return np.minimum(self._place * each + np.arange(each), tokens - 1)

    def own_tokens(self, x: Tensor) -> Tensor:
        return x if self._sequence == 1 else self._by_rank(x)[self._place]

    def all_tokens(self, x: Tensor, tokens: int) -> Tensor:
        if self._sequence == 1:
            return x
        gathered = x.new_empty(self._sequence * len(x), x.shape[1])
        dist.all_gather(list(gathered.chunk(self._sequence)), x, group=self._group("sequence"))
        return gathered[:tokens]

    def tokens_to_heads(self, qkv: Tensor, kv_heads: int, tokens: int) -> Tensor:
        """From this rank's tokens with all heads, to all tokens with its heads."""
        if self._sequence == 1:
            return qkv
        q, k, v = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        k, v = (x.repeat_interleave(max(self._sequence // kv_heads, 1), dim=1) for x in (k, v))
        by_rank = torch.cat([x.unflatten(1, (self._sequence, -1)).transpose(0, 1) for x in (q, k, v)], dim=2)
        return self._swapped(by_rank).flatten(0, 1)[:tokens]

    def heads_to_tokens(self, x: Tensor) -> Tensor:
        return x if self._sequence == 1 else self._swapped(self._by_rank(x)).transpose(0, 1).flatten(1, 2)

    def _by_rank(self, x: Tensor) -> Tensor:
        padding = (0, 0) * (x.ndim - 1) + (0, -len(x) % self._sequence)
        return F.pad(x, padding).unflatten(0, (self._sequence, -1))

    def _swapped(self, x: Tensor) -> Tensor:
        dist.all_to_all_single(found := x.new_empty(x.shape), x.contiguous(), group=self._group("sequence"))
        return found

    def _group(self, name: str) -> dist.ProcessGroup:
        assert self._rank is not None
        return self._rank.mesh.get_group(name)
