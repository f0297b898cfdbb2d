"""Runs one pass over several processes.

The first rank runs the family's code. The others have only their shard of the blocks and of the pool. For each pass
they get its metadata through a pipe, and its tensors in a broadcast on the device. So a family needs to know nothing
of ranks, and no two ranks can come to different conclusions.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import distributed as dist

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata, Ints, KVMode
from omni_backend.ops.device import Placement
from omni_backend.runners.model_input import ModelInput


@dataclass(frozen=True)
class Capture:
    """Tells a further rank to capture its graphs."""

    mode: KVMode
    max_tokens: int


class _Announcement(NamedTuple):
    """Holds a `ModelInput` without its tensors."""

    tensors: list[tuple[tuple[int, ...], torch.dtype]]
    metadata: bytes
    has_cache: bool
    layers: range | None
    keys_only: bool
    conditioning_rows: Ints | None
    adapter_scales: NDArray[np.float32] | None


class RankSteps:
    def __init__(self, placement: Placement, run_shard: Callable[[ModelInput], Tensor]) -> None:
        assert placement.rank is not None
        self._rank = placement.rank
        self._device = placement.device
        self._run_shard = run_shard

    def lead(self, step: ModelInput) -> Tensor:
        step = step.with_tensors([tensor.contiguous() for tensor in step.tensors])
        announcement = _Announcement(
            tensors=[(tuple(tensor.shape), tensor.dtype) for tensor in step.tensors],
            metadata=step.metadata.to_bytes(),
            has_cache=step.cache is not None,
            layers=step.layers,
            keys_only=step.keys_only,
            conditioning_rows=step.conditioning_rows,
            adapter_scales=step.adapter_scales,
        )
        try:
            self._rank.tell(pickle.dumps(announcement))
            return self._run(step)
        except Exception as error:  # the ranks no longer agree on which exchange comes next
            self._rank.give_up(f"a pass over the ranks failed: {error!r}")
            raise

    def follow(self, message: bytes, cache: KVCache) -> None:
        announced: _Announcement = pickle.loads(message)
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in announced.tensors]
        step = ModelInput(
            hidden=tensors[0],
            cos_sin=tensors[1],
            metadata=AttentionMetadata.from_bytes(announced.metadata),
            cache=cache if announced.has_cache else None,
            layers=announced.layers,
            keys_only=announced.keys_only,
            conditioning_rows=announced.conditioning_rows,
            adapter_scales=announced.adapter_scales,
        )
        self._run(step.with_tensors(tensors))

    def _run(self, step: ModelInput) -> Tensor:
        for tensor in step.tensors:
            dist.broadcast(tensor, 0)
        parallel = self._rank.parallel
        is_scattered = parallel.cfg * parallel.pipeline > 1  # the first rank does not compute the whole result
        result = self._run_micro_batches(step) if is_scattered else self._run_shard(step)
        # The first rank waits also if it needs no result: it must not hand over pages that another is still writing.
        needs_result = is_scattered and not step.keys_only
        dist.reduce(result if needs_result else result.new_zeros(1), 0)
        return result

    def _run_micro_batches(self, step: ModelInput) -> Tensor:
        """Runs this CFG rank's sequences, in as many parts as the pipeline has ranks, so that all work at once.

        The result is zero except where this rank contributes it, so a sum over the ranks gives the whole.
        """
        rank = self._rank
        parallel = rank.parallel
        pipeline_stride = parallel.sequence * parallel.expert * parallel.tensor
        is_last = rank.place.pipeline == parallel.pipeline - 1
        own_seqs = np.flatnonzero(step.metadata.seqs % parallel.cfg == rank.place.cfg)
        result = torch.zeros_like(step.hidden)
        for seqs in np.array_split(own_seqs, parallel.pipeline):
            if len(seqs) == 0:
                continue
            part, tokens = step.select(seqs)
            if rank.place.pipeline > 0:
                dist.recv(part.hidden, rank.number - pipeline_stride)
            hidden = self._run_shard(replace(part, keys_only=step.keys_only and is_last))
            if not is_last:
                dist.send(hidden.contiguous(), rank.number + pipeline_stride)
            elif rank.number % pipeline_stride == 0:
                result[tokens] = hidden
        return result
