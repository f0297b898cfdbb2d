"""Where a stage runs, and in which precision."""

import os
from dataclasses import dataclass

import torch

from omni_backend.config.settings import PipelineConfig, StageConfig
from omni_backend.errors import StartError


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    threads: int

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


def device_of(config: StageConfig) -> torch.device:
    if config.devices == "cpu" or (config.devices == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = 0 if config.devices == "auto" else int(config.devices)
    if index >= torch.cuda.device_count():
        raise StartError(f"devices: there is no GPU {index}; torch sees {torch.cuda.device_count()}")
    return torch.device("cuda", index)


def choose_placement(pipeline: PipelineConfig, stage: str) -> Placement:
    config = pipeline.stages[stage]
    name = config.dtype
    if name == "auto":  # pages move between the stages, so all must come to the same choice
        fast = all(_runs_bfloat16(device_of(other)) for other in pipeline.stages.values())
        name = "bfloat16" if fast else "float32"
    return Placement(device_of(config), getattr(torch, name), config.cpu_threads or _cores())


def _runs_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu._is_avx512_bf16_supported())


def _cores() -> int:
    """A container sees all of its host's cores, and threads beyond its quota only wait for each other."""
    cores = min(len(os.sched_getaffinity(0)), torch.get_num_threads())
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(min(cores, quota // period), 1)
