"""Device allocations, and pinned host memory."""

import weakref
from collections import Counter

import torch

from tests.simulated_cuda.state import fail, hardware, product_line
from tests.simulated_cuda.streams import device_index, thread

CONTEXT_BYTES = 500 << 20  # what CUDA itself takes of a GPU
POISON_INTEGER = 113
MAX_POISONED_BYTES = 1 << 26  # a larger allocation is left untouched, so that a large pool costs no RAM

_allocations = weakref.WeakValueDictionary()  # by the identity of the host storage that has their bytes
_allocated_bytes = Counter()  # of each device
_peak_bytes = Counter()
mapped_bytes = Counter()  # of each device, through the driver and not through torch's allocator
_pinned_ranges = {}  # from the first address of each to its end


class Allocation:
    """Memory on a device. Only the program's tensors keep it alive; a graph that uses it does not."""

    def __init__(self, device, size):
        if size > mem_get_info(device)[0]:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on GPU {device}")
        self.line = product_line()
        self.made_in_capture = thread.capture is not None
        self.accesses = {}  # for each stream, the latest launch that read or wrote each range of bytes
        _allocated_bytes[device] += size
        _peak_bytes[device] = max(_peak_bytes[device], _allocated_bytes[device])
        weakref.finalize(self, _allocated_bytes.subtract, {device: size})


def allocation_of(host_tensor, device):
    """Returns the allocation that a tensor shares with its views, and makes one if the storage is new."""
    storage = host_tensor.untyped_storage()
    allocation = _allocations.get(storage._cdata)
    if allocation is None:
        allocation = _allocations[storage._cdata] = Allocation(device, storage.nbytes())
        if thread.capture:
            thread.capture.pool.storages[allocation] = storage
    return allocation


def outside_allocator(host_tensor, device):
    """Makes the allocation of a tensor whose memory torch's allocator does not count."""
    allocation = _allocations[host_tensor.untyped_storage()._cdata] = Allocation(device, 0)
    return allocation


def allocated_bytes(device=None):
    return _allocated_bytes[device_index(device)]


def peak_bytes(device=None):
    return _peak_bytes[device_index(device)]


def reset_peak(device=None):
    _peak_bytes[device_index(device)] = allocated_bytes(device)


def mem_get_info(device=None):
    """Returns the free and the total bytes. Other processes' allocations are not seen."""
    used = CONTEXT_BYTES + allocated_bytes(device) + mapped_bytes[device_index(device)]
    if device_index(device) == 0:
        used += hardware.used_by_others
    return hardware.memory_bytes - used, hardware.memory_bytes


def poison(host_tensor):
    """Fills memory whose content is undefined with values that spoil any result."""
    if host_tensor.nbytes > MAX_POISONED_BYTES:
        return
    if host_tensor.is_floating_point() or host_tensor.is_complex():
        host_tensor.fill_(torch.nan)
    elif host_tensor.dtype is torch.uint8:  # raw bytes, which are then NaN in every floating-point type
        host_tensor.fill_(255)
    else:
        host_tensor.fill_(POISON_INTEGER)


def is_pinned(tensor):
    if not tensor.is_cpu:
        return False
    address = tensor.data_ptr()
    return any(start <= address < end for start, end in _pinned_ranges.copy().items())


def pin_memory(tensor):
    if tensor.is_cuda:
        fail("only a CPU tensor can be pinned")
    if is_pinned(tensor):
        return tensor
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    pinned.copy_(tensor)  # which refuses an expanded tensor, as the real function does
    storage = pinned.untyped_storage()
    register_host_memory(storage.data_ptr(), storage.nbytes())
    weakref.finalize(storage, unregister_host_memory, storage.data_ptr())
    return pinned


def register_host_memory(address, size, flags=0):
    _pinned_ranges[address] = address + size


def unregister_host_memory(address):
    _pinned_ranges.pop(address, None)
