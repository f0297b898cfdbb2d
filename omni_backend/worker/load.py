"""Loads one rank's part of a stage's model."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from omni_backend.config.settings import PipelineConfig
from omni_backend.distributed.commands import ServedReplica
from omni_backend.distributed.mesh import Rank
from omni_backend.host.rundir import RunDir
from omni_backend.kv.layout import Layout
from omni_backend.layers.sharding import shard_layout
from omni_backend.ops.device import Placement
from omni_backend.runners.base import Runner
from omni_backend.sharing.connect import decline_sharing
from omni_backend.sharing.origin import derive
from omni_backend.sharing.protocol import Hello
from omni_backend.sharing.store import WeightStore
from omni_backend.worker.checkpoints import locate
from omni_backend.worker.code_version import code_version
from omni_backend.worker.load_runner import load_runner
from omni_backend.worker.placement import choose_placement
from omni_backend.worker.weights_version import digest_of, files_version


@dataclass(frozen=True)
class LoadedRank:
    """Holds one rank's runner, before its pool has been sized."""

    runner: Runner[Any]
    placement: Placement
    whole: Layout  # of all ranks' pages together
    layout: Layout  # of this rank's pages
    digest: str  # of the checkpoint
    checks: dict[str, str | None]  # on a GPU, for each kernel: what is wrong with it, or None
    store: WeightStore | None = None  # if its weights are shared. Call `finish_loading` once the model is final.

    @property
    def fallbacks(self) -> dict[str, str]:
        return {op: cause for op, cause in self.checks.items() if cause}


def load_rank(
    pipeline: PipelineConfig, stage: str, number: int = 0, gpu: int | None = None, served: ServedReplica | None = None
) -> LoadedRank:
    """With `served`, the weights are shared with the other workers of that server."""
    config = pipeline.stages[stage]
    placement = choose_placement(pipeline, stage, gpu)
    if config.parallel.ranks > 1:
        placement = replace(placement, rank=Rank(config.parallel, number))
    if gpu is not None:
        placement.adopt_thread()  # or the libraries would open the first GPU too
        # On an H100 torch would give any attention to cuDNN, which builds a plan for each new length of prompt.
        # Our own ops call cuDNN directly, on shapes that do not follow the prompt.
        torch.backends.cuda.enable_cudnn_sdp(False)
    module, checkpoint = locate(pipeline, stage)
    store = None
    if served and config.share_weights and not placement.offloads:
        settings = (placement.weight_format, config.parallel, config.devices)
        version = derive(files_version(checkpoint), code_version(), settings)
        hello = Hello(served.model, number, str(version), code_version())
        planned_bytes = served.shared_bytes[number] if served.shared_bytes else 0
        store = WeightStore(RunDir(served.server_pid), hello, placement.device, planned_bytes)
    elif served:
        decline_sharing(RunDir(served.server_pid), served.model, number)
    with store.loading() if store else nullcontext():
        digest = digest_of(checkpoint)
        runner = load_runner(module, checkpoint, pipeline, stage, placement)
    whole = runner.spec.layout(config, placement.dtype_name)
    own = whole
    if placement.rank:
        own = shard_layout(whole, config.parallel, placement.rank.place)
    if number == 0:
        own = own.with_side_layers(runner.spec.side_width)
    checks = {}
    if gpu is not None and runner.spec.kernels:
        checks = runner.spec.kernels.check(whole.block_size)
    return LoadedRank(
        runner=runner, placement=placement, whole=whole, layout=own, digest=digest, checks=checks, store=store
    )
