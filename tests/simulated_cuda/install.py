"""Puts the simulated devices into torch, for the rest of the process."""

import ctypes
import json
import os
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import torch

from omni_backend.transfer.nixl_build import load_nixl
from tests.simulated_cuda import driver, generators, graphs, kernels, memory, nccl, streams
from tests.simulated_cuda.state import HARDWARE_VARIABLE, hardware
from tests.simulated_cuda.tensor import dispatch

DEVICE_NAME = "Simulated GPU"
# These make a tensor on a device without being given one there, so no DeviceTensor would hear of them.
FACTORY_OPS = (
    "_local_scalar_dense",
    "_to_copy",
    "arange",
    "arange.start",
    "arange.start_step",
    "empty.memory_format",
    "empty_strided",
    "eye",
    "eye.m",
    "linspace",
    "randperm",
    "randperm.generator",
    "tril_indices",
    "triu_indices",
)
CUDA_DEVICE_TYPE = 1  # in c10::DeviceType
PRIVATE_DEVICE_TYPE = 20

_registrations = []  # torch drops a registration when its Python object is freed


@cache
def install():
    vars(hardware).update(json.loads(os.environ.get(HARDWARE_VARIABLE, "{}")))
    hardware.capability = tuple(hardware.capability)
    _replace_torch_cuda()
    _register_device_guard()
    _register_factory_ops()
    torch.version.cuda = "13.0"  # torchao offers fp8 only if this is set
    torch.Generator = generators.Generator
    torch.Tensor.pin_memory = memory.pin_memory
    torch.Tensor.is_pinned = memory.is_pinned
    torch.__future__.set_swap_module_params_on_conversion(True)  # a parameter changes its class when it is moved
    driver.install()
    kernels.install()
    nccl.install()
    # The real NIXL moves the pages. It is told that they are host memory, which they are.
    nixl = load_nixl()
    nixl.VRAM_SEG = nixl.DRAM_SEG


def child_environment():
    """Returns the variables under which a new Python process gets the simulated devices when it imports torch."""
    folder = Path(__file__).parent
    paths = [str(folder / "site"), str(folder.parents[1])]
    return {"PYTHONPATH": os.pathsep.join(paths), HARDWARE_VARIABLE: json.dumps(vars(hardware))}


def _properties(device=None):
    major, minor = hardware.capability
    return SimpleNamespace(
        name=DEVICE_NAME,
        major=major,
        minor=minor,
        total_memory=hardware.memory_bytes,
        multi_processor_count=hardware.multiprocessors,
    )


def _replace_torch_cuda():
    runtime = SimpleNamespace(
        cudaHostRegister=memory.register_host_memory, cudaHostUnregister=memory.unregister_host_memory
    )
    vars(torch.cuda).update(
        # Devices
        is_available=lambda: True,
        device_count=lambda: hardware.gpus,
        current_device=streams.device_index,
        set_device=streams.set_device,
        device=streams.using_device,
        get_device_capability=lambda device=None: hardware.capability,
        get_device_name=lambda device=None: DEVICE_NAME,
        get_device_properties=_properties,
        is_bf16_supported=lambda including_emulation=True: True,
        _lazy_init=lambda: None,
        # The global generator, which is the CPU's
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device="cuda": torch.get_rng_state(),
        set_rng_state=lambda state, device="cuda": torch.set_rng_state(state),
        # Memory
        mem_get_info=memory.mem_get_info,
        memory_allocated=memory.allocated_bytes,
        memory_reserved=lambda device=None: memory.allocated_bytes(device),
        max_memory_reserved=memory.peak_bytes,
        reset_peak_memory_stats=memory.reset_peak,
        empty_cache=lambda: None,
        cudart=lambda: runtime,
        check_error=lambda code: None,
        # Streams
        Stream=streams.Stream,
        Event=streams.Event,
        current_stream=streams.current_stream,
        stream=streams.using_stream,
        synchronize=streams.synchronize,
        set_sync_debug_mode=streams.set_sync_debug_mode,
        # Graphs
        CUDAGraph=graphs.CUDAGraph,
        graph=graphs.capture,
        graph_pool_handle=graphs.MemoryPool,
        is_current_stream_capturing=lambda: streams.thread.capture is not None,
    )


class _DeviceGuard(torch._C._acc.DeviceGuard):
    def type_(self):
        return torch._C._autograd.DeviceType.CUDA


def _register_device_guard():
    """torch needs a guard for every device that it uses, and a CPU build has none for CUDA.

    Python can register one only for the private device type. So it is registered there, and then moved to CUDA's
    entry in torch's table of guards.
    """
    _registrations.append(_DeviceGuard())
    torch._C._acc.register_python_privateuseone_device_guard(_registrations[-1])
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    table_type = ctypes.c_void_p * (PRIVATE_DEVICE_TYPE + 1)
    guards = table_type.in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[CUDA_DEVICE_TYPE] = guards[PRIVATE_DEVICE_TYPE]
    guards[PRIVATE_DEVICE_TYPE] = None


def _register_factory_ops():
    library = torch.library.Library("aten", "IMPL")
    _registrations.append(library)
    for name in FACTORY_OPS:
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        library.impl(name, partial(dispatch, op), "CUDA")
