"""Chooses where a stage runs, in which precision, and on which kernels."""

import logging
import os
from importlib.util import find_spec

import torch

from omni_backend.config.roles import KV, Role
from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError
from omni_backend.ops.device import Placement, capability, cores

log = logging.getLogger(__name__)


def wants_gpu(pipeline: PipelineConfig, stage: str) -> bool:
    devices = pipeline.stages[stage].devices
    if devices == "cpu" or pipeline.role(stage) is Role.SPEAK:
        return False
    return devices != "auto" or torch.cuda.device_count() > 0


def candidate_gpus(config: StageConfig, present: int) -> list[int]:
    if absent := [index for index in config.gpus if index >= present]:
        raise StartError(f"devices: there is no GPU {absent[0]}; torch sees {present}")
    if present < config.parallel.ranks:
        raise StartError(f"devices: the stage has {config.parallel.ranks} ranks, and torch sees {present} GPU(s)")
    return config.gpus or list(range(present))


def choose_placement(pipeline: PipelineConfig, stage: str, gpu: int | None) -> Placement:
    """`gpu` is the one that the memory plan has given this rank."""
    config = pipeline.stages[stage]
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    dtype = getattr(torch, choose_dtype(pipeline, stage))
    if config.quantization == "int8" and device.type != "cpu":
        raise StartError("quantization: int8 is for a CPU; on a GPU, use fp8")
    if config.quantization == "fp8" and not (dtype is torch.bfloat16 and capability(device) >= (8, 9)):
        raise StartError("quantization: fp8 needs bfloat16 and a GPU of compute capability 8.9; on a CPU, use int8")
    threads = config.cpu_threads or max(cores() // (config.num_replicas * config.parallel.ranks), 1)
    role = pipeline.role(stage)
    kernels = _choose_kernels(config, role, device, dtype) if role.paged or role is Role.DRAW else "torch"
    if config.cpu_offload and device.type == "cpu":
        raise StartError("cpu_offload: has no effect on a CPU")
    return Placement(
        device,
        dtype,
        threads,
        config.enforce_eager,
        config.quantization,
        kernels,
        keeps_fp8=kernels == "triton" and keeps_fp8(pipeline, stage),
        offloads=bool(config.cpu_offload),
    )


def choose_dtype(pipeline: PipelineConfig, stage: str) -> str:
    """Pages move between stages, so all that share them must come to the same choice."""
    name = pipeline.stages[stage].dtype
    if name == "auto":
        pairs = [(edge.source, edge.target) for edge in pipeline.edges if edge.type == KV]
        sharing = next((pair for pair in pairs if stage in pair), (stage,))
        name = "bfloat16" if all(_runs_bfloat16(pipeline, other) for other in sharing) else "float32"
    return name


def keeps_fp8(pipeline: PipelineConfig, stage: str) -> bool:
    """Whether a checkpoint's fp8 weights stay in fp8, which takes our kernels on a GPU that has that type."""
    config = pipeline.stages[stage]
    if config.quantization or not wants_gpu(pipeline, stage):
        return False
    gpus = candidate_gpus(config, torch.cuda.device_count())
    on_kernels = config.kernels == "triton" or (config.kernels == "auto" and not config.enforce_eager)
    return on_kernels and all(capability(torch.device("cuda", index)) >= (8, 9) for index in gpus)


def _runs_bfloat16(pipeline: PipelineConfig, stage: str) -> bool:
    if wants_gpu(pipeline, stage):
        gpus = candidate_gpus(pipeline.stages[stage], torch.cuda.device_count())
        return all(capability(torch.device("cuda", index)) >= (8, 0) for index in gpus)
    return pipeline.stages[stage].kernels != "triton" and bool(torch.cpu._is_avx512_bf16_supported())


def _choose_kernels(config: StageConfig, role: Role, device: torch.device, dtype: torch.dtype) -> str:
    if config.kernels == "native" and device.type != "cpu":
        raise StartError("kernels: native is for a CPU, and this stage is on a GPU")
    if config.kernels == "native" and dtype is torch.float16:
        raise StartError("kernels: native has no float16; set dtype to float32 or bfloat16")
    if config.kernels == "triton" and (cause := _against_triton(device, dtype)):
        raise StartError(f"kernels: triton {cause}")
    if config.kernels != "auto":
        return config.kernels
    if config.enforce_eager:
        return "torch"
    if device.type == "cpu":
        return "native" if _suits_native(role, dtype) else "torch"
    if cause := _against_triton(device, dtype):
        log.warning("running in plain torch, which is much slower, because the kernels' language, triton, %s", cause)
    return "torch" if cause else "triton"


def _suits_native(role: Role, dtype: torch.dtype) -> bool:
    """A diffusion transformer's time goes to large products, which in bfloat16 torch can give to a CPU's AMX units."""
    if role is Role.DRAW:
        return dtype is torch.float32
    return dtype is not torch.float16


def _against_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if find_spec("triton") is None:
        return "is not installed; it comes with a GPU's torch, and with omni-backend[dev]"
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type == "cpu" and not interpreted:
        return "runs on a CPU only in its interpreter; set TRITON_INTERPRET=1"
    if device.type == "cuda" and interpreted:
        return "would run in its interpreter; unset TRITON_INTERPRET"
    if interpreted and dtype is torch.bfloat16:
        return "has no bfloat16 in its interpreter; set dtype to float32"
    if device.type == "cuda" and capability(device) < (8, 0):
        return "needs a GPU of compute capability 8.0"
    return None
