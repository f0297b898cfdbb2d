"""Loads one rank's part of a stage's model."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from omni_backend.config.settings import PipelineConfig
from omni_backend.distributed.mesh import Rank
from omni_backend.kv.layout import Layout
from omni_backend.layers.sharding import shard_layout
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Runner
from omni_backend.worker.adapter_slots import AdapterSlots
from omni_backend.worker.checkpoints import locate
from omni_backend.worker.load_runner import load_runner
from omni_backend.worker.placement import choose_placement


@dataclass(frozen=True)
class LoadedRank:
    runner: Runner[Any]
    placement: Placement
    whole: Layout  # of all ranks' pages together
    layout: Layout
    digest: str  # of the checkpoint
    checks: dict[str, str | None]  # on a GPU, for each fast form: what is wrong with it, or None
    adapter_slots: AdapterSlots | None = None

    @property
    def fallbacks(self) -> dict[str, str]:
        return {op: cause for op, cause in self.checks.items() if cause}


def load_rank(pipeline: PipelineConfig, stage: str, number: int = 0, gpu: int | None = None) -> LoadedRank:
    config, placement = pipeline.stages[stage], choose_placement(pipeline, stage, gpu)
    if config.parallel.ranks > 1:
        placement = replace(placement, rank=Rank(config.parallel, number))
    if gpu is not None:
        placement.adopt_thread()  # or the libraries would open the first GPU too
        # On an H100 torch would give any attention to cuDNN, which builds a plan for each new length of prompt.
        # Our own ops call cuDNN directly, on shapes that do not follow the prompt.
        torch.backends.cuda.enable_cudnn_sdp(False)
    module, checkpoint = locate(pipeline, stage)
    digest = checkpoint.digest()  # while it still has its adapters
    runner = load_runner(module, checkpoint, pipeline, stage, placement)
    own = whole = runner.layout(config, placement.dtype_name)
    if placement.rank:
        own = shard_layout(whole, config.parallel, placement.rank.place)
    checks = runner.kernels.check(whole.block_size) if gpu is not None and runner.kernels else {}
    slots = AdapterSlots(checkpoint.spare, runner.stack) if checkpoint.spare and runner.stack else None
    return LoadedRank(
        runner, placement, whole, own if number else own.widened(runner.side_width), digest, checks, slots
    )
