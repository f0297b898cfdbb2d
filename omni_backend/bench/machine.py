"""Measures what the machine can do at best, and works out what a model needs at least."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch.nn import functional as F

from omni_backend.bench.contest import Machine
from omni_backend.bench.options import Options
from omni_backend.errors import StartError
from omni_backend.layers.config import ModelConfig
from omni_backend.ops.device import Placement, cores
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import choose_ops


def check_device(options: Options) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise StartError("torch sees no GPU; on a CPU, give the gpu suite --small, and the others --device cpu")


def placement_of(options: Options) -> Placement:
    device = torch.device("cuda", 0) if options.device == "cuda" else torch.device("cpu")
    return Placement(
        device, getattr(torch, options.dtype), cores(), kernels="triton" if device.type == "cuda" else "auto"
    )


def block_weights(shape: ModelConfig) -> int:
    attention = 2 * (shape.heads + shape.kv_heads) * shape.head_dim
    return shape.num_layers * shape.hidden_size * (attention + 3 * shape.intermediate_size)


def flops(shape: ModelConfig, tokens: float, keys: float) -> float:
    """Returns the floating-point operations for `tokens` tokens, each of which attends to `keys` keys."""
    return tokens * (2 * block_weights(shape) + 4 * keys * shape.num_layers * shape.heads * shape.head_dim)


@torch.inference_mode()
def measure_machine(options: Options) -> Machine:
    """Measures the machine's peak FLOPs and memory bandwidth.

    It takes the fastest of torch's, oneDNN's and our own kernel, since a low peak would overstate our utilization.
    """
    placement = placement_of(options)
    on_gpu = placement.device.type == "cuda"

    def best_seconds(rows: int, inputs: int, outputs: int) -> float:
        x, weight = (torch.ones(n, inputs, dtype=placement.dtype, device=placement.device) for n in (rows, outputs))
        ways: list[Callable[[], object]] = [partial(F.linear, x, weight)]
        if not on_gpu:
            ops = choose_ops(placement, head_dim=64)
            ways.append(partial(ops.linear, x, ops.pack(Matrix(weight))))
            with suppress(RuntimeError, AttributeError):
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, rows)
                ways.append(partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], ""))
        return min(_seconds(way, on_gpu) for _ in range(12) for way in ways)

    size = 8192 if on_gpu else 1024
    rows = 2**21 if on_gpu else 2**17  # enough that neither a cache nor the launch counts
    rate = 2 * size**3 / best_seconds(size, size, size)
    bandwidth = 1024 * rows * placement.dtype.itemsize / best_seconds(1, 1024, rows)
    names = [line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line]
    cpu = f"{names[0] if names else os.uname().machine}, {placement.threads} cores"
    return Machine(torch.cuda.get_device_name() if on_gpu else cpu, rate, bandwidth)


def _seconds(action: Callable[[], object], on_gpu: bool) -> float:
    started = time.perf_counter()
    action()
    if on_gpu:
        torch.cuda.synchronize()
    return time.perf_counter() - started
