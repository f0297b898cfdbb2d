"""Where ops run. Every move between devices is here.

This package, `attention`, `layers` and the graphs import only torch, numpy and Triton's language, so that they can be
tested wherever there is a GPU.
"""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from omni_backend.distributed.mesh import Rank


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    threads: int
    eager: bool = False  # no graphs
    quantization: str | None = None
    kernels: str = "torch"  # or "triton" or "native"
    rank: Rank | None = field(default=None, repr=False)  # if the stage has several
    keeps_fp8: bool = False  # else a checkpoint's fp8 weights are widened as they load
    offloads: bool = False  # its weights wait in host memory

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def uses_triton(self) -> bool:
        return self.kernels == "triton"

    @property
    def uses_native(self) -> bool:
        return self.kernels == "native" and self.device.type == "cpu"

    @property
    def uses_graphs(self) -> bool:
        """Tells whether steps are replayed from CUDA graphs."""
        return self.uses_triton and self.device.type == "cuda" and not self.eager

    def adopt_thread(self) -> None:
        torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """A list, an array or a tensor. A copy from memory that is not pinned would wait for the GPU."""
    tensor = torch.as_tensor(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" and tensor.is_cpu else tensor


def upload_into(target: torch.Tensor, values: Any) -> None:
    """To the start of a static buffer."""
    tensor = torch.as_tensor(values)
    target[: len(tensor)].copy_(tensor.pin_memory() if target.is_cuda else tensor, non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the host, which is there once the next fence has been waited for."""
    return tensor.to("cpu", non_blocking=True)


class Stream:
    """The device's queue of work."""

    def __init__(self, placement: Placement) -> None:
        self._device = placement.device
        self.asynchronous = placement.device.type == "cuda"  # a launch returns before its work is done

    def fence(self) -> Callable[[], object]:
        """A function that waits for all that has been launched so far, and for nothing later."""
        if self._device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self._device).record_event().synchronize


class CopyStream:
    """Copies from the host to a GPU, beside the GPU's other work."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def host_memory(self, size: int) -> torch.Tensor:
        """Returns pinned bytes to copy from. torch's own pinned memory would round the size up to a power of two."""
        memory = huge_pages(size)
        cudart: Any = torch.cuda.cudart()
        torch.cuda.check_error(cudart.cudaHostRegister(memory.data_ptr(), size, 0))
        weakref.finalize(memory, cudart.cudaHostUnregister, memory.data_ptr()).atexit = False
        return memory

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Starts a copy, which runs once all that has been launched so far is done."""
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)

    def join(self) -> None:
        """Makes what is launched from now on wait for the copies so far."""
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


def huge_pages(size: int) -> torch.Tensor:
    """Bytes that cost no RAM until they are touched. In small pages, a step would miss the TLB throughout."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # a system without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


class MemoryMeter:
    """What this process's allocator holds of a GPU, in bytes."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def reset(self) -> int:
        """Gives back what is only cached, and returns what stays. The peak starts again from there."""
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_reserved(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)


def cores() -> int:
    """A container sees all of its host's cores, and threads beyond its quota only wait for each other."""
    seen = min(len(os.sched_getaffinity(0)), torch.get_num_threads())
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return seen
    return max(min(seen, quota // period), 1)
