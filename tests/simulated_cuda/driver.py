"""The driver's virtual memory functions, as cuda.h describes them, over a memfd.

So processes really share the memory, it lasts as long as a descriptor or a mapping does, and an access that
cuMemSetAccess has not allowed ends the process with SIGSEGV.
"""

import ctypes
import mmap
import os
from itertools import count

import torch

from tests.simulated_cuda import memory
from tests.simulated_cuda.state import fail, hardware
from tests.simulated_cuda.tensor import DeviceTensor

GRANULARITY = 2 << 20
SUCCESS, OUT_OF_MEMORY = 0, 2
POSIX_FILE_DESCRIPTOR = 1
PROTECTIONS = {1: mmap.PROT_READ, 3: mmap.PROT_READ | mmap.PROT_WRITE}
MAP_FIXED = 0x10
NAME = "omni-weights-on-gpu-"

_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_void_p
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_numbers = count(1)
_handles = {}  # the descriptor of each
_reserved = {}  # the size at each address
_mapped = {}  # the size and the GPU at each address
_as_tensor = torch.as_tensor


def _require(condition, message):
    if not condition:
        fail(message)


def _gpu_of(descriptor):
    return int(os.readlink(f"/proc/self/fd/{descriptor}").split(NAME)[1].split()[0])


def _new_handle(pointer, descriptor):
    pointer._obj.value = next(_numbers)
    _handles[pointer._obj.value] = descriptor
    return SUCCESS


def _check_properties(pointer):
    properties = pointer._obj
    _require(ctypes.sizeof(properties) == 32, "CUmemAllocationProp has 32 bytes")
    _require(properties.type == 1 and properties.location.type == 1, "memory must be pinned, and on a device")
    _require(properties.location.id < hardware.gpus, "there is no such GPU")
    return properties


class Driver:
    def cuMemGetAllocationGranularity(self, granularity, properties, option):
        _check_properties(properties)
        granularity._obj.value = GRANULARITY
        return SUCCESS

    def cuMemCreate(self, handle, size, properties, flags):
        properties = _check_properties(properties)
        _require(size.value % GRANULARITY == 0, "cuMemCreate takes a multiple of the granularity")
        _require(properties.requestedHandleTypes == POSIX_FILE_DESCRIPTOR, "this memory could not be exported")
        if size.value > memory.mem_get_info(properties.location.id)[0]:
            return OUT_OF_MEMORY
        descriptor = _libc.memfd_create(f"{NAME}{properties.location.id}".encode(), 1)
        os.ftruncate(descriptor, size.value)
        return _new_handle(handle, descriptor)

    def cuMemExportToShareableHandle(self, descriptor, handle, kind, flags):
        _require(kind == POSIX_FILE_DESCRIPTOR, "the handle's type is not the one that was requested")
        descriptor._obj.value = os.dup(_handles[handle.value])
        return SUCCESS

    def cuMemImportFromShareableHandle(self, handle, descriptor, kind):
        _require(kind == POSIX_FILE_DESCRIPTOR, "the handle's type is not the one that was exported")
        return _new_handle(handle, os.dup(descriptor.value))

    def cuMemRelease(self, handle):
        os.close(_handles.pop(handle.value))
        return SUCCESS

    def cuMemAddressReserve(self, address, size, alignment, wanted, flags):
        address._obj.value = _libc.mmap(None, size.value, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        _reserved[address._obj.value] = size.value
        return SUCCESS

    def cuMemMap(self, address, size, offset, handle, flags):
        descriptor = _handles[handle.value]
        _require(offset.value == 0 and size.value == os.fstat(descriptor).st_size, "cuMemMap maps a whole allocation")
        _require(_reserved.get(address.value) == size.value, "the addresses are not reserved")
        _libc.mmap(address.value, size.value, 0, mmap.MAP_SHARED | MAP_FIXED, descriptor, 0)  # with no access yet
        _mapped[address.value] = size.value, _gpu_of(descriptor)
        memory.mapped_bytes[_gpu_of(descriptor)] += size.value
        return SUCCESS

    def cuMemSetAccess(self, address, size, access, number):
        access = access._obj
        _require(_mapped.get(address.value) == (size.value, access.location.id), "no such mapping is on that GPU")
        _libc.mprotect(address, size, PROTECTIONS[access.flags])
        return SUCCESS

    def cuMemUnmap(self, address, size):
        mapped_size, gpu = _mapped.pop(address.value)
        _require(size.value == mapped_size, "cuMemUnmap takes a whole mapping")
        memory.mapped_bytes[gpu] -= mapped_size
        _libc.mmap(address.value, size.value, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_FIXED, -1, 0)
        return SUCCESS

    def cuMemAddressFree(self, address, size):
        _require(_reserved.pop(address.value) == size.value and address.value not in _mapped, "it is still mapped")
        _libc.munmap(address, size)
        return SUCCESS


def as_tensor(data, *args, **kwargs):
    """Is `torch.as_tensor`, which wraps an object's `__cuda_array_interface__` without a copy."""
    if isinstance(data, torch.Tensor) or not hasattr(data, "__cuda_array_interface__"):
        return _as_tensor(data, *args, **kwargs)
    interface = data.__cuda_array_interface__
    address, is_read_only = interface["data"]
    _require(not is_read_only, "torch does not support the read-only flag")
    _require(interface["typestr"] == "|u1", "only bytes are simulated")
    (size,) = interface["shape"]
    gpus = [gpu for start, (length, gpu) in _mapped.items() if start <= address and address + size <= start + length]
    _require(gpus, "these addresses are not mapped")
    with torch.inference_mode(False):
        host = torch.frombuffer((ctypes.c_ubyte * size).from_address(address), dtype=torch.uint8)
    allocation = memory.outside_allocator(host, gpus[0])
    tensor = DeviceTensor(host, gpus[0])
    assert tensor.allocation is allocation
    return tensor


def install():
    from omni_backend.sharing import cuda_segment

    torch.as_tensor = as_tensor
    cuda_segment.driver = Driver
