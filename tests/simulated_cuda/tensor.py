"""A tensor on a simulated device, and how an op runs on it."""

import sys
from functools import cache, partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.simulated_cuda import memory, op_rules
from tests.simulated_cuda.state import PRODUCT, fail, lock, product_line
from tests.simulated_cuda.streams import current_stream, device_index, launch, on_completion, thread

aten = torch.ops.aten
CPU = torch.device("cpu")
# torch would split these into smaller ops, but on a GPU each is one kernel.
FUSED_OPS = {aten.scaled_dot_product_attention.default, aten.rms_norm.default}


class DeviceTensor(torch.Tensor):
    """Reports a CUDA device, and keeps its values in `host`, a CPU tensor with the same strides."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device=None, requires_grad=False):
        if device is None:  # accelerate makes a parameter by calling the class of the one that it replaces
            return torch.nn.Parameter(host, requires_grad)
        with torch.inference_mode(False):
            self = cls._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=f"cuda:{device}"
            )
        self.host = host
        self.allocation = memory.allocation_of(host, device)
        return self

    def __init__(self, *args, **kwargs):
        pass

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return dispatch(op, *args, **kwargs or {})

    def byte_range(self):
        """Returns the offsets in its allocation of its first byte, and of the byte after its last."""
        host = self.host
        start = host.storage_offset()
        if not host.numel():
            return 0, 0
        last = start + sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
        return start * host.itemsize, (last + 1) * host.itemsize

    # The rest replaces the methods of Tensor that do not go through the dispatcher.

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host
        self.allocation = other.allocation

    def __repr__(self):
        return f"{self.host!r} on {self.device}"

    def __deepcopy__(self, memo):
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(self.clone(), self.requires_grad)
        return self.clone()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device} | options)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, force=False):
        if not force:
            fail("a CUDA tensor cannot be converted to numpy")
        return self.detach().cpu().numpy()

    def data_ptr(self):
        """Libraries compare addresses to find tied weights. In the product only NIXL may have a device's."""
        caller = sys._getframe(1).f_code.co_filename
        if PRODUCT in caller and not caller.endswith("/transfer/nixl.py"):
            fail("code on the host would read a device pointer")
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()


def on_host(tree):
    """Replaces each device tensor in nested lists, tuples and dicts by the CPU tensor that has its values."""
    return tree_map_only(DeviceTensor, lambda tensor: tensor.host, tree)


def dispatch(op, *args, **kwargs):
    if _is_composite(op):
        return op.decompose(*args, **kwargs)
    with lock, torch.no_grad():
        if op is aten._to_copy.default:
            return _to_copy(*args, **kwargs)
        if op is aten.copy_.default:
            return _copy(*args, **kwargs)
        return _run(op, args, kwargs)


@cache
def _is_composite(op):
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
    return is_composite and op not in FUSED_OPS


def _to_copy(source, device=None, non_blocking=False, pin_memory=None, layout=None, **options):
    device = device or source.device
    if device.type == "meta":
        return torch.empty_like(on_host(source), device=device, **options)
    with torch.inference_mode(False):
        target = torch.empty_like(on_host(source), device=CPU, **options)
    if device.type == "cuda":
        target = DeviceTensor(target, device_index(device))
    elif non_blocking:  # torch then chooses pinned memory
        target = memory.pin_memory(target)
    return _copy(target, source, non_blocking)


def _copy(target, source, non_blocking=False):
    host_target, host_source = on_host((target, source))
    work = partial(host_target.copy_, host_source)
    if source.is_meta or target.is_meta or not target.numel():
        work()
        return target
    device = target.device if target.is_cuda else source.device
    crosses_bus = target.is_cuda != source.is_cuda
    asynchronous = non_blocking and (memory.is_pinned(source) or memory.is_pinned(target))
    if thread.capture and crosses_bus and not asynchronous:
        fail("a graph cannot capture a copy that blocks, or one with memory that is not pinned")
    launch("copy", device, _on_device([source]), _on_device([target]), work)
    if thread.capture:
        return target
    if asynchronous and source.is_cuda:
        # The values arrive only when the host has waited for them.
        on_completion(device, partial(host_target.data.copy_, host_source.clone()))
        memory.poison(host_target)
        return target
    work()
    if asynchronous:
        on_completion(device, partial(_check_unchanged, host_source, _bytes_of(host_source), product_line()))
    elif crosses_bus and (source.is_cuda or not non_blocking):
        current_stream(device).synchronize()
    return target


def _bytes_of(host_tensor):
    return host_tensor.clone(memory_format=torch.contiguous_format).reshape(-1).view(torch.uint8)


def _check_unchanged(pinned, copied_bytes, line):
    if not _bytes_of(pinned).equal(copied_bytes):
        fail(f"pinned memory was reused before the copy from it at {line} had run")


def _on_device(values):
    return [value for value in values if isinstance(value, DeviceTensor)]


def _run(op, args, kwargs):
    name = op.overloadpacket.__name__
    leaves = tree_leaves((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    generator = next((leaf for leaf in leaves if isinstance(leaf, torch._C.Generator)), None)
    device = op_rules.device_of(name, op, args, kwargs, tensors)
    op_rules.check_arguments(name, device, tensors, generator)
    op_rules.note_cudnn_plan(name, tensors)
    if op_rules.makes_host_wait(name, op, args, kwargs):
        current_stream(device).synchronize()

    written = _on_device(_written_arguments(op, args, kwargs))
    only_metadata = op.is_view or torch.Tag.inplace_view in op.tags or name == "_unsafe_view"
    compute = _host_computation(name, op, args, kwargs)
    if thread.capture and written and not only_metadata:
        result = written[0].host  # a capture changes no tensor that was there before it
    else:
        with torch.inference_mode(False), torch.no_grad():
            result = compute()
    if device.type != "cuda":
        return result

    outputs = _wrapped(result, written, device_index(device))
    if "empty" in name and thread.capture:
        result.zero_()  # the rest of the capture computes on it, and may use it as indices
    elif "empty" in name:
        memory.poison(result)
    elif not only_metadata:
        work = compute if written else partial(_compute_into, result, compute)
        launch(name, device, _on_device(tensors), written + _on_device(tree_leaves(outputs)), work)
    return outputs


def _written_arguments(op, args, kwargs):
    if not op._schema.is_mutable:
        return []
    parameters = op._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    names = [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]
    return tree_leaves([given.get(name) for name in names])


def _host_computation(name, op, args, kwargs):
    """Returns a function that computes the op on the CPU."""

    def host_value(tensor):
        if isinstance(tensor, DeviceTensor):
            return tensor.host
        return thread.capture.freeze(tensor) if thread.capture else tensor

    args, kwargs = tree_map_only(torch.Tensor, host_value, (args, kwargs))
    if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
        kwargs["device"] = CPU
    if name in op_rules.FUSED_ATTENTION_OPS:
        return partial(_fused_attention, name, *args[:3])
    return partial(op, *args, **kwargs)


def _fused_attention(name, query, key, value):
    """Gives the output and the log-sum-exp in the shapes that cuDNN's and FlashAttention's ops give them."""
    output, lse = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)
    lse = lse.contiguous()
    if "cudnn" in name:
        lse = lse[..., None]
    return output, lse, None, None, 0, 0, None, None, None


def _wrapped(result, written, device):
    """Puts an op's results on the device. One that the op wrote in place is the tensor that it was given."""
    for tensor in written:
        if (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):  # as after unsqueeze_
            tensor.data = DeviceTensor(tensor.host, device)
    given = {id(tensor.host): tensor for tensor in written}

    def wrap(host):
        return given[id(host)] if id(host) in given else DeviceTensor(host, device)

    return tree_map_only(torch.Tensor, wrap, result)


def _compute_into(result, compute):
    for old, new in zip(tree_leaves(result), tree_leaves(compute()), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
