"""Plans stages' memory from their configs."""

from collections.abc import Iterable, Sequence

import torch

from omni_backend.config.settings import BLOCK_SIZE, PipelineConfig
from omni_backend.host.memory import available_bytes
from omni_backend.kv.layout import Layout
from omni_backend.models.registry import find_family
from omni_backend.ops.device import capability
from omni_backend.worker.checkpoints import locate, saved_adapter_elements
from omni_backend.worker.footprint import Footprint
from omni_backend.worker.load_runner import load_on_meta
from omni_backend.worker.memory_plan import Gpu, MemoryPlan, ReplicaFootprint, plan_memory
from omni_backend.worker.placement import choose_dtype, wants_gpu
from omni_backend.worker.sizing import asked_length

# For a family that cannot be loaded from its configs: about what a model of 8B has.
UNKNOWN_LAYOUT = Layout(tuple(range(32)), 8, 128, BLOCK_SIZE, "bfloat16")
UNKNOWN_WORKSPACE_BYTES = 2 << 30


def visible_gpus() -> list[Gpu]:
    """This opens each of them, which costs memory there until the process ends."""
    gpus = []
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        gpus.append(
            Gpu(torch.cuda.get_device_name(index), total, free, capability(torch.device("cuda", index)) >= (8, 9))
        )
    return gpus


def footprint_of(pipeline: PipelineConfig, stage: str) -> Footprint:
    family, module, checkpoint = find_family(pipeline, stage)
    if family.loads_dummy:
        runner, config = load_on_meta(module, checkpoint, pipeline, stage), pipeline.stages[stage]
        if runner.spec.kv_layers:
            asked_length(config, runner, wants_gpu(pipeline, stage))  # which refuses one that the model cannot take
        return Footprint.of(runner, config, choose_dtype(pipeline, stage), saved_adapter_elements(config))
    size = sum(path.stat().st_size for path in locate(pipeline, stage)[1].files(family.weights))
    layout = UNKNOWN_LAYOUT if pipeline.role(stage).paged else None
    return Footprint(other_bytes=size, layout=layout, max_model_len=BLOCK_SIZE, workspace_bytes=UNKNOWN_WORKSPACE_BYTES)


def tenants_of(pipeline: PipelineConfig, stage: str, replicas: Iterable[int]) -> list[ReplicaFootprint]:
    """There are none if the stage runs on the CPU."""
    if not wants_gpu(pipeline, stage):
        return []
    config, footprint = pipeline.stages[stage], footprint_of(pipeline, stage)
    return [
        ReplicaFootprint(pipeline.stage_model(stage, each), pipeline.name, stage, each, config, footprint)
        for each in replicas
    ]


def plan_pipelines(pipelines: Sequence[PipelineConfig]) -> MemoryPlan:
    """For a server that has just these."""
    tenants = [
        tenant
        for pipeline in pipelines
        for stage, config in pipeline.stages.items()
        for tenant in tenants_of(pipeline, stage, range(config.num_replicas))
    ]
    return plan_memory(tenants, visible_gpus(), available_bytes()) if tenants else {}
