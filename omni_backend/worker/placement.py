"""Chooses where a stage runs, in which precision, and on which kernels."""

import logging
import os
from importlib.util import find_spec

import torch

from omni_backend.config.roles import CHUNKS, KV, Role
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError
from omni_backend.host.child import CLUSTER_VARIABLE
from omni_backend.ops.device import Placement, capability, cores

log = logging.getLogger(__name__)

BFLOAT16_CAPABILITY = (8, 0)  # our kernels need it too
FP8_CAPABILITY = (8, 9)


def wants_gpu(pipeline: PipelineConfig, stage: str) -> bool:
    devices = pipeline.stages[stage].devices
    if devices == "cpu" or pipeline.role(stage) is Role.SPEAK:
        return False
    if not (pipeline.role(stage).is_model or pipeline.stages[stage].function_asks_for_gpu):
        return False
    return devices != "auto" or torch.cuda.device_count() > 0


def candidate_gpus(config: StageConfig, present: int) -> list[int]:
    """Returns the GPUs that a stage may be put on, in a machine that has so many."""
    absent = [index for index in config.gpus if index >= present]
    if absent:
        raise StartError(f"devices: there is no GPU {absent[0]}; torch sees {present}")
    if present < config.parallel.ranks:
        raise StartError(f"devices: the stage has {config.parallel.ranks} ranks, and torch sees {present} GPU(s)")
    return config.gpus or list(range(present))


def choose_placement(pipeline: PipelineConfig, stage: str, gpu: int | None) -> Placement:
    """Returns the placement of one rank. `gpu` is the one that the memory plan has given it."""
    config = pipeline.stages[stage]
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    dtype = getattr(torch, choose_dtype(pipeline, stage))
    if config.quantization == "int8" and device.type != "cpu":
        raise StartError("quantization: int8 is for a CPU; on a GPU, use fp8 or int4")
    if config.quantization == "fp8" and not (dtype is torch.bfloat16 and capability(device) >= FP8_CAPABILITY):
        raise StartError("quantization: fp8 needs bfloat16 and a GPU of compute capability 8.9; int4 runs anywhere")
    threads = config.cpu_threads or max(cores() // processes_sharing_cores(pipeline, stage), 1)
    role = pipeline.role(stage)
    uses_our_layers = role.paged or role in (Role.DRAW, Role.EMBED, Role.VOCODE)
    kernels = _choose_kernels(config, role, device, dtype) if uses_our_layers else "torch"
    if config.cpu_offload and device.type == "cpu":
        raise StartError("cpu_offload: has no effect on a CPU")
    return Placement(
        device=device,
        dtype=dtype,
        threads=threads,
        eager=config.enforce_eager,
        quantization=config.quantization,
        kernels=kernels,
        keeps_fp8=kernels == "triton" and keeps_fp8(pipeline, stage),
        offloads=bool(config.cpu_offload),
    )


def processes_sharing_cores(pipeline: PipelineConfig, stage: str) -> int:
    """Returns by how many a stage divides the cores, if it does not set `cpu_threads`.

    A talker that reads text and its codec each take half. The talker is bound by memory and the codec by arithmetic, so
    they are faster side by side than in turns. On a cluster the other stage may be on another host, so they do not.
    """
    config = pipeline.stages[stage]
    processes = config.num_replicas * config.parallel.ranks
    if CLUSTER_VARIABLE in os.environ:
        return processes
    for edge in pipeline.edges:
        ends = (edge.source, edge.target)
        is_talker_and_codec = edge.type == CHUNKS and pipeline.role(edge.source) is Role.SYNTHESIZE
        if is_talker_and_codec and stage in ends and not any(wants_gpu(pipeline, each) for each in ends):
            return 2 * processes
    return processes


def choose_dtype(pipeline: PipelineConfig, stage: str) -> str:
    """Returns the name of a stage's dtype. With `auto`, two stages that share KV pages get the same one."""
    name = pipeline.stages[stage].dtype
    if name != "auto":
        return name
    if all(_runs_bfloat16(pipeline, each) for each in _stages_sharing_pages(pipeline, stage)):
        return "bfloat16"
    return "float32"


def _stages_sharing_pages(pipeline: PipelineConfig, stage: str) -> list[str]:
    for edge in pipeline.edges:
        if edge.type == KV and stage in (edge.source, edge.target):
            return [edge.source, edge.target]
    return [stage]


def keeps_fp8(pipeline: PipelineConfig, stage: str) -> bool:
    """Tells whether a checkpoint's fp8 weights stay in fp8. That needs our kernels, and a GPU that has that type."""
    config = pipeline.stages[stage]
    if config.quantization or not wants_gpu(pipeline, stage):
        return False
    gpus = candidate_gpus(config, torch.cuda.device_count())
    on_kernels = config.kernels == "triton" or (config.kernels == "auto" and not config.enforce_eager)
    return on_kernels and all(capability(torch.device("cuda", index)) >= FP8_CAPABILITY for index in gpus)


def _runs_bfloat16(pipeline: PipelineConfig, stage: str) -> bool:
    if wants_gpu(pipeline, stage):
        gpus = candidate_gpus(pipeline.stages[stage], torch.cuda.device_count())
        return all(capability(torch.device("cuda", index)) >= BFLOAT16_CAPABILITY for index in gpus)
    if pipeline.role(stage) is Role.EMBED:  # Embeddings are stored, and compared with those of other programs.
        return False
    return pipeline.stages[stage].kernels != "triton" and bool(torch.cpu._is_avx512_bf16_supported())


def _choose_kernels(config: StageConfig, role: Role, device: torch.device, dtype: torch.dtype) -> str:
    if config.kernels == "native" and device.type != "cpu":
        raise StartError("kernels: native is for a CPU, and this stage is on a GPU")
    if config.kernels == "native" and dtype is torch.float16:
        raise StartError("kernels: native has no float16; set dtype to float32 or bfloat16")
    if config.kernels == "triton":
        cause = _why_triton_cannot_run(device, dtype)
        if cause:
            raise StartError(f"kernels: triton {cause}")
    if config.kernels != "auto":
        return config.kernels
    if config.enforce_eager:
        return "torch"
    if device.type == "cpu":
        return "native" if _suits_native(role, dtype) else "torch"
    cause = _why_triton_cannot_run(device, dtype)
    if cause:
        log.warning("running in plain torch, which is much slower, because the kernels' language, triton, %s", cause)
        return "torch"
    return "triton"


def _suits_native(role: Role, dtype: torch.dtype) -> bool:
    if role is Role.DRAW:  # its time goes to large products, for which torch can use a CPU's AMX units in bfloat16
        return dtype is torch.float32
    return dtype is not torch.float16


def _why_triton_cannot_run(device: torch.device, dtype: torch.dtype) -> str | None:
    if find_spec("triton") is None:
        return "is not installed; it comes with a GPU's torch, and with omni-backend[dev]"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cpu" and not interpreted:
        return "runs on a CPU only in its interpreter; set TRITON_INTERPRET=1"
    if device.type == "cuda" and interpreted:
        return "would run in its interpreter; unset TRITON_INTERPRET"
    if interpreted and dtype is torch.bfloat16:
        return "has no bfloat16 in its interpreter; set dtype to float32"
    if device.type == "cuda" and capability(device) < BFLOAT16_CAPABILITY:
        return "needs a GPU of compute capability 8.0"
    return None
