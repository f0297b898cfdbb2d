"""One stack over several processes.

The first rank runs the family's code. The others have only their shard of the blocks and of the pool. For each step
they get its plan as a few arrays, and its input embeddings in a broadcast on the device. So a family needs to know
nothing of ranks, and no two ranks can come to different conclusions. Each then runs, or replays, its own stack.
"""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch import distributed as dist

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, ForwardBatch, KVMode
from omni_backend.layers.block import Block, Layer, Shape
from omni_backend.layers.linear import Linear
from omni_backend.layers.sharding import check_parallel, shard_layer, shard_range, shard_shape
from omni_backend.layers.stack import Stack
from omni_backend.ops.device import Placement, upload

_STEP = struct.Struct("<?ii")  # before a step's plan: keys_only, and its range of layers


@dataclass(frozen=True)
class Capture:
    """Tells a further rank to capture its graphs, which all must do together."""

    mode: KVMode
    max_tokens: int


class RankStack(Stack):
    def __init__(
        self,
        shape: Shape,
        read: Callable[[int], Layer],
        placement: Placement,
        stack_of: Callable[[Shape, Iterable[Block], Placement], Stack],
    ) -> None:
        super().__init__(shape, placement)
        assert placement.rank is not None
        self._rank, parallel, place = placement.rank, placement.rank.parallel, placement.rank.place
        check_parallel(shape, parallel, seqs=parallel.cfg)  # the runner knows its rows only later
        self._layers = shard_range(shape.num_layers, place.pipeline, parallel.pipeline)
        blocks = (shard_layer(read(layer), shape, parallel, place) for layer in self._layers)
        self._own = stack_of(shard_shape(shape, parallel, place), blocks, placement)
        self.kernels, self.block_bytes = self._own.kernels, self._own.block_bytes
        self.saturation = self._own.saturation and self._own.saturation * parallel.ranks

    def run(self, hidden: Tensor, batch: ForwardBatch, layers: range | None = None) -> Tensor:
        layers, batch = (
            layers or range(self.shape.num_layers),
            replace(batch, cos_sin=batch.cos_sin.float().contiguous()),
        )
        hidden = hidden.to(self.placement.dtype).contiguous()
        try:
            self._rank.tell(_STEP.pack(batch.keys_only, layers.start, layers.stop) + batch.plan.to_bytes())
            return self._run(hidden, batch, layers)
        except Exception as error:  # the ranks no longer agree on which exchange comes next
            self._rank.give_up(f"a pass over the ranks failed: {error!r}")
            raise

    def follow(self, step: bytes, cache: KVCache) -> None:
        (keys_only, start, stop), plan = _STEP.unpack_from(step), AttentionMetadata.from_bytes(step[_STEP.size :])
        tokens, device = len(plan.kv_lens), self.placement.device
        hidden = torch.empty(tokens, self.shape.hidden_size, dtype=self.placement.dtype, device=device)
        cos_sin = torch.empty(2, tokens, self.shape.rope_pairs, device=device)
        self._run(hidden, ForwardBatch(cache, plan, cos_sin, keys_only), range(start, stop))

    def projection(self, norm: Tensor | None, linear: Linear) -> Callable[[Tensor], Tensor]:
        if self._rank.number:  # only the first calls it
            return torch.clone
        project = self._own.projection(norm, linear)
        self.head_bytes = self._own.head_bytes
        return project

    def capture(self, cache: KVCache, mode: KVMode, max_tokens: int) -> None:
        if not self._rank.number:
            self._rank.tell(Capture(mode, max_tokens))
        self._own.capture(cache, mode, max_tokens)
        dist.barrier()

    def _run(self, hidden: Tensor, batch: ForwardBatch, layers: range) -> Tensor:
        parallel = self._rank.parallel
        dist.broadcast(hidden, 0)
        dist.broadcast(batch.cos_sin, 0)
        scattered = parallel.cfg * parallel.pipeline > 1
        result = (self._run_in_parts if scattered else self._own.run)(hidden, batch, layers)
        # Also where the first rank needs nothing: it must not hand over pages that another is still writing.
        dist.reduce(result if scattered and not batch.keys_only else result.new_zeros(1), 0)
        return result

    def _run_in_parts(self, hidden: Tensor, batch: ForwardBatch, layers: range) -> Tensor:
        """This rank's rows, in as many parts as the pipeline has ranks, so that all of those work at once."""
        rank, parallel, place = self._rank, self._rank.parallel, self._rank.place
        stride, last = parallel.sequence * parallel.expert * parallel.tensor, place.pipeline == parallel.pipeline - 1
        first, end = max(layers.start, self._layers.start), min(layers.stop, self._layers.stop)
        own_layers = range(first - self._layers.start, end - self._layers.start)
        lane, result = np.flatnonzero(batch.plan.seqs % parallel.cfg == place.cfg), torch.zeros_like(hidden)
        for part in filter(len, np.array_split(lane, parallel.pipeline)):
            plan, places = batch.plan.select(part)
            tokens = upload(places, hidden.device)
            x = hidden[tokens]
            if place.pipeline:
                dist.recv(x, rank.number - stride)
            if own_layers:
                own = ForwardBatch(batch.cache, plan, batch.cos_sin[:, tokens], batch.keys_only and last)
                x = self._own.run(x, own, own_layers)
            if not last:
                dist.send(x.contiguous(), rank.number + stride)
            elif rank.number % stride == 0:
                result[tokens] = x
        return result
