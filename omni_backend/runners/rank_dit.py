"""A diffusion transformer's blocks over several processes. As in `rank_stack`, only the first runs the family."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch import distributed as dist

from omni_backend.attention.cache import KVCache
from omni_backend.layers.block import Shape
from omni_backend.layers.dit.batch import DitRow
from omni_backend.layers.dit.block import DitLayer
from omni_backend.layers.dit.stack import DitStack
from omni_backend.layers.sharding import check_parallel
from omni_backend.ops.device import Placement


class RankDitStack(DitStack):
    def __init__(self, shape: Shape, read: Callable[[int], DitLayer], placement: Placement) -> None:
        assert placement.rank is not None
        self._rank = placement.rank
        check_parallel(shape, self._rank.parallel, seqs=2)
        super().__init__(shape, read, placement)

    def run(self, seqs: Sequence[DitRow], layers: range) -> list[Tensor]:
        seqs = [_mapped(seq, Tensor.contiguous) for seq in seqs]
        try:
            self._rank.tell(pickle.dumps(([_mapped(seq, lambda x: x.to("meta")) for seq in seqs], layers)))
            return self._run(seqs, layers)
        except Exception as error:  # the ranks no longer agree on which exchange comes next
            self._rank.give_up(f"a pass over the ranks failed: {error!r}")
            raise

    def follow(self, step: bytes, cache: KVCache) -> None:
        seqs, layers = pickle.loads(step)
        self._run([_mapped(seq, lambda x: torch.empty_like(x, device=self.placement.device)) for seq in seqs], layers)

    def _run(self, seqs: Sequence[DitRow], layers: range) -> list[Tensor]:
        """The rows are dealt out to the lanes of CFG parallelism, and each lane's first rank sends its results."""
        parallel, number = self._rank.parallel, self._rank.number
        for seq in seqs:
            for x in (seq.hidden, seq.cos_sin, seq.conditioning, *seq.contexts):
                dist.broadcast(x, 0)
        own, stride = seqs[self._rank.place.cfg :: parallel.cfg], parallel.ranks // parallel.cfg
        results = super().run(own, layers) if own else []
        if number:
            for result in [] if number % stride else results:
                dist.send(result, 0)
            return results
        found = []
        for index, seq in enumerate(seqs):
            turn, lane = divmod(index, parallel.cfg)
            found.append(torch.empty_like(seq.hidden) if lane else results[turn])
            if lane:
                dist.recv(found[-1], lane * stride)
        return found


def make_dit_stack(shape: Shape, read: Callable[[int], DitLayer], placement: Placement) -> DitStack:
    return (RankDitStack if placement.rank else DitStack)(shape, read, placement)


def _mapped(seq: DitRow, change: Callable[[Tensor], Tensor]) -> DitRow:
    hidden, cos_sin, conditioning, *contexts = map(change, (seq.hidden, seq.cos_sin, seq.conditioning, *seq.contexts))
    return replace(seq, hidden=hidden, cos_sin=cos_sin, conditioning=conditioning, contexts=tuple(contexts))
