"""Turns tensors into a kernel's arguments. The kernels check no sizes, so whatever does not fit is refused here."""

import torch
from torch import Tensor

from omni_backend.ops.native.arguments import Array

DTYPES = (torch.float32, torch.bfloat16)
NO_ARRAY = Array(0, 0, 0)


def require(fits: bool) -> None:
    if not fits:
        raise ValueError("these operands do not fit the op")


def has_contiguous_rows(tensor: Tensor) -> bool:
    if tensor.ndim == 2:
        return tensor.stride(1) == 1
    return tensor.stride()[1:] == (tensor.shape[2], 1) or tensor[:1].is_contiguous()


def with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if has_contiguous_rows(tensor) else tensor.contiguous()


def array(tensor: Tensor | None, *shape: int) -> Array:
    """Describes a tensor of two or three axes, which must have this shape. The caller keeps the tensor alive."""
    if tensor is None:
        return NO_ARRAY
    require(tensor.shape == shape and tensor.dtype in DTYPES and tensor.is_cpu and has_contiguous_rows(tensor))
    itemsize = tensor.itemsize
    return Array(tensor.data_ptr(), tensor.stride(0) * itemsize, itemsize)


def pointer(tensor: Tensor | None, dtype: torch.dtype, size: int) -> int:
    """Returns the address of a contiguous tensor, which must have so many elements, or 0 for none."""
    if tensor is None:
        return 0
    require(tensor.dtype is dtype and tensor.numel() == size and tensor.is_cpu and tensor.is_contiguous())
    return tensor.data_ptr()
