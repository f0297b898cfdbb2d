"""What CUDA refuses of an op's arguments though a CPU takes it, and which ops make the host wait."""

import threading

import torch

from tests.simulated_cuda.generators import device_type_of
from tests.simulated_cuda.state import fail, hardware, record

aten = torch.ops.aten

# The host needs their result, or the size of their result.
WAITING_OPS = {
    "_local_scalar_dense",
    "_unique2",
    "allclose",
    "bincount",
    "equal",
    "masked_select",
    "nonzero",
    "unique_consecutive",
    "unique_dim",
}
INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
FLOAT_ONLY_OPS = {"addmm", "baddbmm", "bmm", "convolution", "dot", "mm", "mv"}
ONE_DTYPE_OPS = {"native_group_norm", "native_layer_norm"}
FUSED_ATTENTION_OPS = {"_scaled_dot_product_cudnn_attention", "_scaled_dot_product_flash_attention"}


def device_of(name, op, args, kwargs, tensors):
    """Returns the device that an op runs on, and fails if its tensors are on several."""
    if name in INDEXING_OPS and args[0].is_cuda:  # torch copies indices from the host by itself
        host_indices = {id(index) for index in args[1] if index is not None and index.is_cpu}
        tensors = [tensor for tensor in tensors if id(tensor) not in host_indices]
    writes_to_host = op._schema.is_mutable and tensors[0].is_cpu
    if name not in ("cat", "stack") and not writes_to_host:  # a host tensor without dimensions counts as a number
        tensors = [tensor for tensor in tensors if tensor.ndim or not tensor.is_cpu]
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        fail(f"{op} expected all tensors to be on the same device, but found {sorted(map(str, devices))}")
    return kwargs.get("device") or devices.pop()


def check_arguments(name, device, tensors, generator):
    if generator is not None and device_type_of(generator) != device.type:
        fail(f"{name} expected a '{device.type}' generator, but found a '{device_type_of(generator)}' one")
    if name in FLOAT_ONLY_OPS and not (tensors[0].is_floating_point() or tensors[0].is_complex()):
        fail(f"{name} is not implemented for {tensors[0].dtype}")
    if name in ONE_DTYPE_OPS and len({tensor.dtype for tensor in tensors}) > 1:
        fail(f"{name} expected its weights in {tensors[0].dtype} too")
    if name in FUSED_ATTENTION_OPS and not _suits_fused_attention(tensors[0]):
        fail(f"{name} takes only 16-bit heads that are contiguous and a multiple of 8")


def makes_host_wait(name, op, args, kwargs):
    if op is aten.repeat_interleave.Tensor:
        return kwargs.get("output_size") is None
    if name in INDEXING_OPS and args[0].is_cuda:
        indices = [index for index in args[1] if index is not None]
        masks = [index for index in indices if index.dtype is torch.bool]
        fills_under_mask = name != "index" and args[2].is_cpu and len(indices) == len(masks) == 1
        # A mask's true values must be counted, unless torch can turn the op into masked_fill.
        return any(index.is_cpu for index in indices) or (bool(masks) and not fills_under_mask)
    return name in WAITING_OPS


def note_cudnn_plan(name, tensors):
    """cuDNN builds a plan for each new shape, which takes long. torch keeps the plans of each thread apart."""
    if name == "scaled_dot_product_attention" and _torch_prefers_cudnn(tensors[0]):
        name = "_scaled_dot_product_cudnn_attention"
    if name in ("convolution", "_scaled_dot_product_cudnn_attention"):
        layouts = tuple((tuple(tensor.shape), tensor.stride()) for tensor in tensors)
        record.cudnn_plans[threading.get_native_id(), name, layouts] += 1


def _suits_fused_attention(query):
    return query.itemsize == 2 and query.stride(-1) == 1 and query.shape[-1] % 8 == 0


def _torch_prefers_cudnn(query):
    return hardware.capability >= (9, 0) and torch.backends.cuda.cudnn_sdp_enabled() and _suits_fused_attention(query)
