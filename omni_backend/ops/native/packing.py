"""Lays weights out in the panels that the native matrix product reads."""

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops.device import huge_pages
from omni_backend.ops.fp8 import dequantize
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.native.arguments import Panels
from omni_backend.ops.native.operands import array, pointer, require
from omni_backend.ops.native.target import Target

LANE_BYTES = 4
ARENA_BYTES = 128 << 20  # matrices share these, since most are smaller than a few huge pages
MIN_ARENA_MATRIX_BYTES = 256 << 10


class PackedMatrix(Matrix):
    """Holds a matrix whose `values` are [panels, inputs / n, outputs of a panel, n], where n weights fill four bytes.

    Experts have a leading axis. The last panel is padded with zeros, and the scales to a whole vector.
    """

    def __init__(self, matrix: Matrix, values: Tensor, scales: Tensor | None) -> None:
        super().__init__(matrix.values, matrix.scale)
        self.values = values
        self.scales = scales

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        rows = self.values.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., : self.outputs, :]
        scale = self.scale
        if scale:
            scale = scale._replace(values=scale.values[..., : self.outputs, :])
        return dequantize(rows, scale, dtype)

    def panels(self, target: Target, bias: Tensor | None, experts: int = 1) -> Panels:
        """Describes the matrix to a kernel, with its outputs rounded up to a whole vector.

        `bias` is [experts, rounded outputs].
        """
        values = self.values
        outputs = round_up(self.outputs, target.lanes)
        size = experts * round_up(self.outputs, target.panel_outputs) * self.inputs
        require(values.shape[-2] == target.panel_outputs)
        return Panels(
            values=pointer(values, values.dtype, size),
            weights_per_lane=LANE_BYTES // values.itemsize,
            inputs=self.inputs,
            outputs=outputs,
            scales=pointer(self.scales, torch.float32, experts * outputs),
            bias=array(bias, experts, outputs),
        )


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class Packer:
    """Packs a model's matrices, into memory that it takes from huge pages."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._arena = torch.empty(0, dtype=torch.uint8)  # what is left of it

    def pack(self, matrix: Matrix) -> Matrix:
        """Returns the matrix in panels, or as it is if the kernel cannot multiply it."""
        if not self._supports(matrix):
            return matrix
        weight = _narrowed(matrix.values)
        width = self._target.panel_outputs
        per_lane = LANE_BYTES // weight.itemsize
        panels = round_up(matrix.outputs, width) // width
        shape = torch.Size([*weight.shape[:-2], panels, matrix.inputs // per_lane, width, per_lane])
        values = self._allocate(shape.numel() * weight.itemsize).view(weight.dtype).view(shape)
        missing = panels * width - matrix.outputs
        if missing:
            weight = F.pad(weight, (0, 0, 0, missing))
        # Copying whole lanes is several times quicker than copying their weights one by one.
        lanes = weight.contiguous().view(torch.int32).unflatten(-2, (panels, width))
        values.view(torch.int32).squeeze(-1).copy_(lanes.transpose(-2, -1))
        scales = matrix.scales
        if scales is not None:
            scales = F.pad(scales, (0, 0, 0, -matrix.outputs % self._target.lanes))
        return PackedMatrix(matrix, values, scales)

    def _supports(self, matrix: Matrix) -> bool:
        if matrix.inputs % self._target.lanes or not matrix.values.numel():
            return False
        if matrix.values.ndim == 3 and matrix.outputs % self._target.lanes:  # the experts' kernel pads nothing
            return False
        if matrix.scales is None:
            return matrix.values.dtype in (torch.float32, torch.bfloat16)
        return matrix.values.dtype is torch.int8 and matrix.scales.shape[-1] == 1

    def _allocate(self, size: int) -> Tensor:
        """Returns bytes in huge pages, unless they are few."""
        if size < MIN_ARENA_MATRIX_BYTES:
            return torch.empty(size, dtype=torch.uint8)
        if size > ARENA_BYTES // 2:
            return huge_pages(size)
        if len(self._arena) < size:
            self._arena = huge_pages(ARENA_BYTES)
        taken = self._arena[:size]
        self._arena = self._arena[size:]
        return taken


def _narrowed(weight: Tensor) -> Tensor:
    """Returns float32 weights in bfloat16 if that loses nothing, as with most checkpoints. That halves their bytes."""
    if weight.dtype is not torch.float32:
        return weight
    narrow = weight.bfloat16()
    return narrow if torch.equal(narrow, weight) else weight
