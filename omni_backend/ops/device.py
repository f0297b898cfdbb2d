"""Describes where a stage's ops run, and moves tensors between the host and the device.

The GPU's path through `ops`, `attention` and `layers` imports only torch, numpy and Triton's language, so that it can
be tested wherever there is a GPU.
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
    """Says on which device, in which precision and with which kernels one rank runs."""

    device: torch.device
    dtype: torch.dtype
    threads: int
    eager: bool = False  # no step is replayed from a graph
    quantization: str | None = None
    kernels: str = "torch"  # or "triton" or "native"
    rank: Rank | None = field(default=None, repr=False)  # None if the stage has only one rank
    keeps_fp8: bool = False  # if False, a checkpoint's fp8 weights are dequantized at load time
    offloads: bool = False  # the blocks' weights stay in host memory, and are copied in for each step
    rounds_activations: bool = False  # to int8, in the layers whose weights are in int8. A family chooses this.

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
    def weight_format(self) -> tuple[object, ...]:
        """Returns the settings that decide in which form a saved matrix lies on the device."""
        return self.dtype, self.quantization, self.rounds_activations, self.keeps_fp8, self.uses_native

    @property
    def uses_graphs(self) -> bool:
        """Tells whether steps are replayed from CUDA graphs."""
        return self.uses_triton and self.device.type == "cuda" and not self.eager

    def adopt_thread(self) -> None:
        """Sets the calling thread's CUDA device, and its number of torch threads."""
        torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)


def upload(values: Any, device: torch.device) -> torch.Tensor:
    """Puts a list, an array or a tensor on the device, without waiting for the device."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)  # a copy from unpinned memory would wait
    return tensor


def upload_into(target: torch.Tensor, values: Any) -> None:
    """Copies values to the start of a static buffer, without waiting for the device."""
    tensor = torch.as_tensor(values)
    if target.is_cuda:
        tensor = tensor.pin_memory()
    target[: len(tensor)].copy_(tensor, non_blocking=True)


def download(tensor: torch.Tensor) -> torch.Tensor:
    """Starts a copy to the host. The result may be read only after waiting for a later `Stream.fence`."""
    return tensor.to("cpu", non_blocking=True)


class Stream:
    """Lets the host wait for the work that it has launched on the device."""

    def __init__(self, placement: Placement) -> None:
        self._device = placement.device
        self.asynchronous = placement.device.type == "cuda"  # a launch returns before its work is done

    def fence(self) -> Callable[[], object]:
        """Returns a function that waits for all that has been launched so far, and for nothing later."""
        if self._device.type != "cuda":
            return lambda: None
        return torch.cuda.current_stream(self._device).record_event().synchronize


class CopyStream:
    """Copies from the host to a GPU on a separate CUDA stream, so that the copies overlap with computation."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)

    def host_memory(self, size: int) -> torch.Tensor:
        """Allocates `size` bytes of pinned memory. torch's own allocator would round the size up to a power of two."""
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
        """Makes all later work on the current stream wait for the copies that have been started."""
        torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)


def huge_pages(size: int) -> torch.Tensor:
    """Allocates host memory in huge pages, which avoid most TLB misses. It takes no RAM until it is touched."""
    if not size:
        return torch.empty(0, dtype=torch.uint8)
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(OSError):  # the system has no huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


class MemoryMeter:
    """Measures the bytes of a GPU that this process's allocator holds."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def reset(self) -> int:
        """Frees the allocator's cache and resets the peak. Returns the bytes that the allocator still holds."""
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(self._device)
        return torch.cuda.memory_reserved(self._device)

    def peak(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)


def cores() -> int:
    """Counts the cores that this process can use. A container sees all of the host's, so its CPU quota is applied."""
    seen = min(len(os.sched_getaffinity(0)), torch.get_num_threads())
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):  # there is no quota
        return seen
    return max(min(seen, quota // period), 1)
