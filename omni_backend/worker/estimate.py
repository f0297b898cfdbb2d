"""Plans stages' memory from their configs."""

from collections.abc import Iterable, Sequence

import torch
from msgspec import structs
from msgspec.structs import replace

from omni_backend.config.settings import BLOCK_SIZE, PipelineConfig, StageConfig
from omni_backend.host.memory import available_bytes
from omni_backend.kv.layout import Layout
from omni_backend.models.registry import find_family
from omni_backend.ops.device import capability
from omni_backend.worker.checkpoints import locate, saved_adapter_elements
from omni_backend.worker.footprint import Footprint
from omni_backend.worker.load_runner import load_on_meta
from omni_backend.worker.memory_plan import Gpu, MemoryPlan, ReplicaFootprint, plan_memory
from omni_backend.worker.placement import candidate_gpus, choose_dtype, wants_gpu
from omni_backend.worker.sizing import asked_length
from omni_backend.worker.weights_version import checkpoint_version

# A family that cannot be loaded from its configs is assumed to need about what a model of 8B does.
UNKNOWN_LAYOUT = Layout(layers=tuple(range(32)), heads=8, head_dim=128, block_size=BLOCK_SIZE, dtype="bfloat16")
UNKNOWN_WORKSPACE_BYTES = 2 << 30
FUNCTION_GPU_SHARE = 0.1  # for a function whose stage does not set gpu_memory_utilization


def visible_gpus() -> list[Gpu]:
    """Describes each GPU. That opens it, which takes some of its memory until the process ends."""
    gpus = []
    for index in range(torch.cuda.device_count()):
        free, total = torch.cuda.mem_get_info(index)
        has_fp8 = capability(torch.device("cuda", index)) >= (8, 9)
        gpus.append(Gpu(name=torch.cuda.get_device_name(index), total=total, free=free, has_fp8=has_fp8))
    return gpus


def footprint_of(pipeline: PipelineConfig, stage: str) -> Footprint:
    """Returns a stage's sizes: from its configs if its family loads from those alone, and else from its files."""
    family, module, checkpoint = find_family(pipeline, stage)
    if family.loads_dummy:
        config = pipeline.stages[stage]
        runner = load_on_meta(module, checkpoint, pipeline, stage)
        if runner.spec.kv_layers:
            asked_length(config, runner, wants_gpu(pipeline, stage))  # refuses a length that the model cannot take
        dtype = choose_dtype(pipeline, stage)
        footprint = Footprint.of(runner, config, dtype, saved_adapter_elements(config))
        return footprint.with_remainder(f"{module} {pipeline.role(stage)} {dtype} {footprint.other_bytes}")
    _, checkpoint = locate(pipeline, stage)
    return Footprint(
        other_bytes=sum(path.stat().st_size for path in checkpoint.files(family.weights)),
        layout=UNKNOWN_LAYOUT if pipeline.role(stage).paged else None,
        max_model_len=BLOCK_SIZE,
        workspace_bytes=UNKNOWN_WORKSPACE_BYTES,
    )


def _function_footprint(config: StageConfig) -> Footprint:
    """Sets a share of a GPU aside for a function, whose real needs are unknown."""
    gpus = visible_gpus()
    total = min(gpus[index].total for index in candidate_gpus(config, len(gpus)))
    return Footprint(other_bytes=int((config.gpu_memory_utilization or FUNCTION_GPU_SHARE) * total))


def replica_footprints(pipeline: PipelineConfig, stage: str, numbers: Iterable[int]) -> list[ReplicaFootprint]:
    """Describes these replicas of a stage. The list is empty if the stage runs on the CPU."""
    if not wants_gpu(pipeline, stage):
        return []
    config = pipeline.stages[stage]
    if config.function:
        footprint = _function_footprint(config)
        config = replace(config, gpu_memory_utilization=None)  # In the plan, it would limit the whole pipeline.
    else:
        footprint = footprint_of(pipeline, stage)
    return [
        ReplicaFootprint(
            model=pipeline.stage_model(stage, number),
            pipeline=pipeline.name,
            stage=stage,
            number=number,
            config=config,
            footprint=footprint,
            checkpoint=checkpoint_version(pipeline, stage),
        )
        for number in numbers
    ]


def without_sharing(pipeline: PipelineConfig) -> PipelineConfig:
    """Returns the pipeline as it is to be planned outside a server, where there is no weight holder."""
    stages = {name: structs.replace(config, share_weights=False) for name, config in pipeline.stages.items()}
    return structs.replace(pipeline, stages=stages)


def plan_pipelines(pipelines: Sequence[PipelineConfig]) -> MemoryPlan:
    """Plans a server that has only these pipelines."""
    replicas = []
    for pipeline in pipelines:
        for stage, config in pipeline.stages.items():
            replicas += replica_footprints(pipeline, stage, range(config.num_replicas))
    if not replicas:
        return {}
    return plan_memory(replicas, visible_gpus(), available_bytes())
