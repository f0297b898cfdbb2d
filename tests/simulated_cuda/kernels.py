"""Kernels in Triton's language. They are launched under a GPU's rules, and computed in Triton's interpreter."""

import dataclasses
import inspect
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tests.simulated_cuda.state import fail, hardware, lock, product_line, record
from tests.simulated_cuda.streams import launch, thread
from tests.simulated_cuda.tensor import on_host

MAX_GRID = (2**31 - 1, 65_535, 65_535)

_compile_and_launch = JITFunction.run
_patch_language = interpreter._patch_lang
_patched_modules = set()


class _Driver:
    """Answers what Triton asks of CUDA's driver before it compiles a kernel."""

    def get_current_target(self):
        major, minor = hardware.capability
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self):
        return thread.device

    def get_current_stream(self, device):
        return 0


def install():
    triton.runtime.driver.set_active(_Driver())
    JITFunction.run = _launch_kernel
    JITFunction.__call__ = _call_from_kernel
    interpreter._patch_lang = _patch_language_once
    # The overflow checks take two thirds of each integer operation's time, and report only in Triton's debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def interpret(kernel, grid, arguments, options):
    """Computes one launch. The interpreter has no bfloat16, so it gets copies in float32, which are rounded back."""
    copies = {}

    def in_float32(value):
        if not (isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16):
            return value
        storage = value.untyped_storage()
        if storage._cdata not in copies:
            original = torch.empty(0, dtype=torch.bfloat16).set_(storage)
            copies[storage._cdata] = original, original.float()
        _, copy = copies[storage._cdata]
        return copy.as_strided(value.shape, value.stride(), value.storage_offset())

    arguments = {name: in_float32(value) for name, value in arguments.items()}
    with np.errstate(all="ignore"):  # a graph's padding may hold any value
        _interpreted(kernel.fn).run(grid=grid, warmup=False, **arguments)
    for original, copy in copies.values():
        # Only what the kernel changed is written, since NIXL may be filling other pages of the same pool.
        changed = copy.view(torch.int32) != original.float().view(torch.int32)
        original[changed] = copy[changed].bfloat16()


def compile_only(kernel, grid, arguments, options):
    """Compiles the kernel for the simulated GPU's capability, and returns Triton's result."""
    return _compile_and_launch(kernel, grid=grid, warmup=True, **arguments, **options)


_compute = interpret


@contextmanager
def computing_with(compute):
    """Replaces `interpret`. Launches are still checked and recorded."""
    global _compute
    before, _compute = _compute, compute
    try:
        yield
    finally:
        _compute = before


def _launch_kernel(kernel, *args, grid, warmup, **kwargs):
    arguments = dict(zip(kernel.arg_names, args, strict=False))
    arguments |= {name: value for name, value in kwargs.items() if name in kernel.arg_names}
    options = {name: value for name, value in kwargs.items() if name not in kernel.arg_names}
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    for name, tensor in tensors.items():
        if tensor.device != torch.device("cuda", thread.device):
            fail(f"{kernel.__name__} runs on cuda:{thread.device}, but its argument {name} is on {tensor.device}")
    if any(size > most for size, most in zip(grid, MAX_GRID, strict=False)):
        fail(f"the grid {grid} of {kernel.__name__} is too large")

    arguments = on_host(arguments)

    def work():
        _compute(kernel, grid, arguments, options)

    with lock, torch.inference_mode():
        record.compiled.setdefault(_variant(kernel, arguments, options), product_line())
        # Which of its tensors a kernel writes is not known, so all count as read.
        launch(kernel.__name__, thread.device, tensors.values(), [], work)
        if not thread.capture:
            work()


def _variant(kernel, arguments, options):
    """Returns what Triton itself tells compiled kernels apart by: types, constants, alignments and options."""
    bind = kernel.device_caches[thread.device][-1]
    _, specialization, _ = bind(**arguments)
    return kernel.__name__, thread.device, str(specialization), str(options)


_interpreted = cache(interpreter.InterpretedFunction)


def _call_from_kernel(function, *args, **kwargs):
    return _interpreted(function.fn)(*args, **kwargs)


def _patch_language_once(function):
    """The interpreter patches `triton.language` at every call of a kernel or a helper, which takes most of its time."""
    module = inspect.getmodule(function)
    if module not in _patched_modules:
        _patched_modules.add(module)
        _patch_language(function)
    return SimpleNamespace(restore=lambda: None)
