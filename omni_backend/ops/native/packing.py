"""Repacks weights at load time into the layout that the native matmul kernel reads.

A matrix is split along its outputs into panels. A panel holds the weights of `Target.panel_outputs` outputs, ordered by
input, so the kernel reads it sequentially.

A lane is one four-byte element of a SIMD vector. It holds one output's weights for consecutive inputs: one float32, two
bfloat16 or four int8 values.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops.device import huge_pages
from omni_backend.ops.fp8 import dequantize
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.native.arguments import Panels
from omni_backend.ops.native.operands import array, pointer, require
from omni_backend.ops.native.target import Target

LANE_BYTES = 4
# Matrices are allocated from shared arenas of this size, because most are too small to fill huge pages of their own.
ARENA_BYTES = 128 << 20
MIN_ARENA_MATRIX_BYTES = 256 << 10


class PackedMatrix(Matrix):
    """Holds a weight matrix in the panel layout.

    `values` is [panels, inputs / weights_per_lane, panel_outputs, weights_per_lane], with a leading axis for experts.
    The last panel is padded with zeros. `scales` is padded with zeros to a whole number of SIMD vectors.
    """

    def __init__(self, matrix: Matrix, values: Tensor, scales: Tensor | None) -> None:
        super().__init__(matrix.values, matrix.scale)
        self.values = values
        self.scales = scales

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        panels = self.values.transpose(-3, -2).flatten(-2)  # [panels, panel_outputs, inputs]
        padded_rows = panels.flatten(-3, -2)  # [padded outputs, inputs]
        rows = padded_rows[..., : self.outputs, :]
        scale = self.scale
        if scale:
            scale = scale._replace(values=scale.values[..., : self.outputs, :])
        return dequantize(rows, scale, dtype)

    def panels(self, target: Target, bias: Tensor | None, experts: int = 1) -> Panels:
        """Returns the kernel argument that points to this matrix and its bias.

        The number of outputs is padded to a whole number of SIMD vectors. `bias` must be [experts, padded outputs].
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
    """Converts a model's matrices to the panel layout, and stores them in huge pages."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._arena = torch.empty(0, dtype=torch.uint8)  # the unused remainder of the current arena

    def pack(self, matrix: Matrix) -> Matrix:
        """Returns a `PackedMatrix`, or the unchanged matrix if the kernel does not support its shape or format."""
        if not self._supports(matrix):
            return matrix
        weight = _to_bfloat16_if_lossless(matrix.values)
        width = self._target.panel_outputs
        per_lane = LANE_BYTES // weight.itemsize
        panels = round_up(matrix.outputs, width) // width
        shape = torch.Size([*weight.shape[:-2], panels, matrix.inputs // per_lane, width, per_lane])
        values = self._allocate(shape.numel() * weight.itemsize).view(weight.dtype).view(shape)
        padding_rows = panels * width - matrix.outputs
        if padding_rows:
            weight = F.pad(weight, (0, 0, 0, padding_rows))
        # Copying each lane as one int32 is several times faster than copying its weights one by one.
        lanes = weight.contiguous().view(torch.int32).unflatten(-2, (panels, width))
        values.view(torch.int32).squeeze(-1).copy_(lanes.transpose(-2, -1))
        scales = matrix.scales
        if scales is not None:
            scale_padding = round_up(matrix.outputs, self._target.lanes) - matrix.outputs
            scales = F.pad(scales, (0, 0, 0, scale_padding))
        return PackedMatrix(matrix, values, scales)

    def _supports(self, matrix: Matrix) -> bool:
        if isinstance(matrix, GroupedMatrix) or matrix.inputs % self._target.lanes or not matrix.values.numel():
            return False
        has_experts = matrix.values.ndim == 3
        if has_experts and matrix.outputs % self._target.lanes:  # unlike `linear`, the experts op does not pad outputs
            return False
        if matrix.scales is None:
            return matrix.values.dtype in (torch.float32, torch.bfloat16)
        has_per_channel_scales = matrix.scales.shape[-1] == 1
        return matrix.values.dtype is torch.int8 and has_per_channel_scales

    def _allocate(self, size: int) -> Tensor:
        """Allocates `size` bytes.

        A small matrix gets ordinary memory, a large one its own huge pages, and any other a slice of the arena.
        """
        if size < MIN_ARENA_MATRIX_BYTES:
            return torch.empty(size, dtype=torch.uint8)
        if size > ARENA_BYTES // 2:
            return huge_pages(size)
        if len(self._arena) < size:
            self._arena = huge_pages(ARENA_BYTES)
        taken = self._arena[:size]
        self._arena = self._arena[size:]
        return taken


def _to_bfloat16_if_lossless(weight: Tensor) -> Tensor:
    """Converts float32 weights to bfloat16 if no value changes, which halves their size.

    This applies to most models that run in float32, because their checkpoints are stored in bfloat16.
    """
    if weight.dtype is not torch.float32:
        return weight
    converted = weight.bfloat16()
    return converted if torch.equal(converted, weight) else weight
