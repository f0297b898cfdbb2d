"""Describes the machine and its packages, without opening a GPU in this process."""

import platform
import subprocess
from importlib import metadata

import torch

from tools.gpu_check.report import table

PACKAGES = (
    "torch",
    "triton",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "nvidia-nccl-cu12",
    "nvidia-nccl-cu13",
    "nixl-cu12",
    "nixl-cu13",
    "nvidia-pytriton",
    "transformers",
    "diffusers",
    "torchao",
    "numpy",
)


def has_gpu() -> bool:
    return torch.cuda.device_count() > 0


def describe_machine(small: bool) -> str:
    rows = [
        ("Commit", _output_of("git", "describe", "--always", "--dirty")),
        ("GPUs", _output_of("nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader")),
        ("CUDA", torch.version.cuda or "none"),
        ("Python", platform.python_version()),
    ]
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions() if each.name}
    rows += [(name, installed[name]) for name in PACKAGES if name in installed]
    warning = "This run was in small sizes, so its figures say nothing of a GPU's speed.\n\n" if small else ""
    return warning + table(("Part of the machine", "Version"), rows)


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return f"unknown, since {command[0]} did not run"
