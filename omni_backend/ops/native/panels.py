"""A matrix's weights as matmul.h reads them."""

import ctypes

import torch
from torch import Tensor

from omni_backend.ops.native.build import Unavailable


class Panels:
    """For one build of the kernel."""

    def __init__(self, kernel: ctypes.CDLL, head_dim: int, *sizes: int) -> None:
        """Raises Unavailable, unless a head fills whole vectors and each of `sizes` whole panels."""
        self.lanes = ctypes.c_long.in_dll(kernel, "lanes").value
        self.tile = ctypes.c_long.in_dll(kernel, "tile_size").value  # a product's scratch needs so many spare rows
        self.outputs = 2 * self.lanes  # in one panel
        if head_dim % max(self.lanes, 8) or any(size % self.outputs for size in sizes):
            raise Unavailable(f"this model's sizes do not fill its vectors of {self.lanes}")

    def of(self, weight: Tensor) -> Tensor:
        """A view as [panels, inputs / pack, outputs, pack], where a lane of four bytes holds `pack` weights."""
        pack = 4 // weight.itemsize
        return weight.reshape(-1, self.outputs, weight.shape[1] // pack, pack).transpose(1, 2)


def narrowed(weight: Tensor) -> Tensor:
    """In bfloat16 if that loses nothing, as with most checkpoints: the same sums, from half the bytes."""
    narrow = weight.bfloat16()
    return narrow if torch.equal(narrow, weight) else weight
