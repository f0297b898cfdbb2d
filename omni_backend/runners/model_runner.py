"""Defines the model runner, through which every model family runs its model's blocks."""

from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import KVMode
from omni_backend.layers.model import Model
from omni_backend.loading.adapters import AdapterFiles
from omni_backend.runners.adapter_manager import AdapterManager
from omni_backend.runners.graphs import ExactGraphs, PaddedGraphs
from omni_backend.runners.model_input import ModelInput
from omni_backend.runners.model_pass import ModelPass
from omni_backend.runners.native_graphs import NativeGraphs
from omni_backend.runners.rank_steps import Capture, RankSteps

NATIVE_SATURATION = 128  # the tokens in a step at which one thread of the native CPU ops reaches its full throughput

M = TypeVar("M", bound=Model, covariant=True)


class ModelRunner(Generic[M]):
    """Runs a model's blocks, and handles its ranks, graphs, adapters and offloading. A model family only calls `run`.

    A step is replayed from a graph if one fits it, and otherwise runs eagerly. Only one thread at a time may use a
    model runner.
    """

    def __init__(self, model: M, adapter_files: AdapterFiles | None = None) -> None:
        self.model = model
        self.config = model.model_config
        self.placement = model.placement
        self.kernels = model.kernels
        if model.offloader:
            model.offloader.allocate()
        self.adapters = AdapterManager(adapter_files, model.placement, model)
        self.eager = ModelPass(model, self.adapters)
        self.replays = 0  # counts the passes that a graph has run
        self._paged_graphs: PaddedGraphs | NativeGraphs | None = None
        self._exact_graphs = ExactGraphs(self.eager) if self._uses_graphs or self._uses_native_graphs else None
        self._rank_steps = RankSteps(model.placement, self._run_shard) if model.placement.rank else None

    @property
    def _uses_graphs(self) -> bool:
        """Tells whether CUDA graphs are used. They would not help an offloaded model, which waits for its weights."""
        return self.placement.uses_graphs and not self.placement.offloads

    @property
    def _uses_native_graphs(self) -> bool:
        """Tells whether graphs of the native CPU kernels are used. Those cannot contain a collective between ranks."""
        parallel = self.model.ranks.parallel
        has_collectives = parallel.tensor * parallel.expert * parallel.sequence > 1
        return self.placement.uses_native and not self.placement.eager and not has_collectives

    @property
    def saturation(self) -> int | None:
        """Returns the number of tokens in a step that saturates the device, or None if that is not known."""
        if not self.placement.uses_native:
            return None
        return NATIVE_SATURATION * self.placement.threads * self.model.ranks.parallel.ranks

    def run(self, step: ModelInput) -> Tensor:
        """Returns the hidden states after the step's blocks. Only the first rank calls it."""
        if self._rank_steps:
            return self._rank_steps.lead(step)
        return self._run_shard(step)

    def follow(self, message: bytes, cache: KVCache) -> None:
        """Runs this rank's part of the pass that the first rank has sent in `message`. The other ranks call it."""
        assert self._rank_steps is not None
        self._rank_steps.follow(message, cache)

    @torch.inference_mode()
    def capture(self, cache: KVCache, mode: KVMode, max_tokens: int) -> None:
        """Captures the graphs for this KV cache, and drops any earlier ones. All ranks do so together."""
        rank = self.placement.rank
        if rank and rank.number == 0:
            rank.tell(Capture(mode, max_tokens))
        self._paged_graphs = None  # frees the old graphs' memory before the new ones are captured
        if self._uses_graphs and max_tokens and PaddedGraphs.supports(self.eager, mode):
            self._paged_graphs = PaddedGraphs(self.eager, cache, mode, max_tokens)
        elif self._uses_native_graphs and max_tokens:
            self._paged_graphs = NativeGraphs(self.eager, cache, mode)
        if rank:
            dist.barrier()

    def _run_shard(self, step: ModelInput) -> Tensor:
        if not self.eager.layers_of(step):
            return step.hidden
        if not torch.autograd.profiler._is_profiler_enabled:
            return self._run_blocks(step)
        with torch.profiler.record_function("omni::blocks"):  # the profiler does not see the native kernels
            return self._run_blocks(step)

    def _run_blocks(self, step: ModelInput) -> Tensor:
        graphs = self._paged_graphs if step.cache else self._exact_graphs
        output = graphs.replay(step) if graphs else None
        if output is None:
            return self.eager.forward(step.hidden, self.eager.prepare(step))
        self.replays += 1
        return output
