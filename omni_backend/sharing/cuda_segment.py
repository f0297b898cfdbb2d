"""Shares a GPU's memory between processes, through the virtual memory functions of CUDA's driver.

torch's own sharing, with cudaIpcGetMemHandle, would not do. Its memory ends with the process that allocated it, comes
in whole blocks of the caching allocator, and cannot be mapped read-only. Memory from cuMemCreate is exported as a file
descriptor, and lasts until its last descriptor and mapping have gone.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor

from omni_backend.errors import StartError
from omni_backend.sharing.segment import Segment, round_up

# These constants and structures are those of cuda.h.
ERROR_OUT_OF_MEMORY = 2
ALLOCATION_TYPE_PINNED = 1
HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1
LOCATION_TYPE_DEVICE = 1
GRANULARITY_MINIMUM = 0
ACCESS_READ = 1
ACCESS_READ_WRITE = 3
NO_FLAGS = c_uint64(0)


class _Location(ctypes.Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class _AllocationProperties(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("requestedHandleTypes", c_int),
        ("location", _Location),
        ("win32HandleMetaData", c_void_p),
        ("allocFlags", ctypes.c_ubyte * 8),
    )


class _AccessDescription(ctypes.Structure):
    _fields_ = (("location", _Location), ("flags", c_int))


@cache
def driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    status = getattr(driver(), function)(*arguments)
    if status == ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"CUDA out of memory in {function}, while loading the weights")
    if status:
        raise StartError(
            f"share_weights: {function} gave CUDA's error {status}. With share_weights: false, each worker loads its "
            "own weights"
        )


class CudaSegment(Segment):
    """Maps memory that lies outside torch's allocator, so `torch.cuda.memory_reserved` does not count it."""

    def __init__(self, descriptor: int, size: int, device: torch.device) -> None:
        super().__init__(descriptor, size, device)
        torch.cuda.synchronize(device)  # makes torch's context, if this is the first use of the GPU
        handle = c_uint64()
        _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(descriptor), HANDLE_TYPE_POSIX_FILE_DESCRIPTOR)
        self._address = c_uint64()
        _call("cuMemAddressReserve", byref(self._address), c_size_t(size), c_size_t(0), c_uint64(0), NO_FLAGS)
        _call("cuMemMap", self._address, c_size_t(size), c_size_t(0), handle, NO_FLAGS)
        _call("cuMemRelease", handle)  # the mapping keeps the memory
        self._set_access(ACCESS_READ)

    @classmethod
    def allocate(cls, size: int, device: torch.device) -> Self:
        torch.cuda.synchronize(device)
        properties = _AllocationProperties(
            type=ALLOCATION_TYPE_PINNED,
            requestedHandleTypes=HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
            location=_Location(LOCATION_TYPE_DEVICE, device.index),
        )
        granularity = c_size_t()
        _call("cuMemGetAllocationGranularity", byref(granularity), byref(properties), GRANULARITY_MINIMUM)
        size = round_up(size, granularity.value)
        handle = c_uint64()
        try:
            _call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), NO_FLAGS)
        except torch.OutOfMemoryError:  # torch's allocator keeps the blocks that converting earlier weights has used
            torch.cuda.empty_cache()
            _call("cuMemCreate", byref(handle), c_size_t(size), byref(properties), NO_FLAGS)
        descriptor = c_int()
        _call("cuMemExportToShareableHandle", byref(descriptor), handle, HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, NO_FLAGS)
        os.set_inheritable(descriptor.value, False)
        segment = cls(descriptor.value, size, device)
        _call("cuMemRelease", handle)
        return segment

    @contextmanager
    def writing(self, start: int, stop: int) -> Iterator[None]:
        self._set_access(ACCESS_READ_WRITE)
        try:
            yield
        finally:
            self._set_access(ACCESS_READ)

    def view(self, start: int, stop: int) -> Tensor:
        # torch refuses an array that says that it is read-only.
        data = (self._address.value + start, False)
        interface = {"shape": (stop - start,), "typestr": "|u1", "data": data, "version": 2}
        return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=self.device)

    def close(self) -> None:
        torch.cuda.synchronize(self.device)
        _call("cuMemUnmap", self._address, c_size_t(self.size))
        _call("cuMemAddressFree", self._address, c_size_t(self.size))
        super().close()

    def _set_access(self, flags: int) -> None:
        torch.cuda.synchronize(self.device)  # the driver does not wait for the copies and kernels that use the memory
        access = _AccessDescription(_Location(LOCATION_TYPE_DEVICE, self.device.index), flags)
        _call("cuMemSetAccess", self._address, c_size_t(self.size), byref(access), c_size_t(1))
