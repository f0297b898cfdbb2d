"""Repacks weights at load time into the layout that the native matmul kernel reads.

A matrix is split along its outputs into panels. A panel holds the weights of `Target.panel_outputs` outputs, ordered by
input, so the kernel reads it sequentially.

A lane is one four-byte element of a SIMD vector. It holds one output's weights for consecutive inputs: one float32, two
bfloat16 or four int8 values, or the codes of a `GroupedMatrix`.
"""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops.device import huge_pages
from omni_backend.ops.fp8 import dequantize
from omni_backend.ops.grouped import Codes, GroupedMatrix, GroupFormat
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.native.arguments import (
    FP4_CODES,
    INT4_CODES,
    INT8_CODES,
    NO_CODES,
    ROUNDED_INPUTS,
    Groups,
    Panels,
)
from omni_backend.ops.native.operands import NO_ARRAY, array, pointer, require
from omni_backend.ops.native.target import Target
from omni_backend.sharing.store import is_sharing

LANE_BYTES = 4
CACHE_LINE = 64  # bytes
# Matrices are allocated from shared arenas of this size, because most are too small to fill huge pages of their own.
ARENA_BYTES = 128 << 20
MIN_ARENA_MATRIX_BYTES = 256 << 10
LARGEST_REUSED_BYTES = 32 << 20  # glibc maps new memory for each larger allocation
NO_GROUPS = Groups(NO_CODES, size=0, scales=NO_ARRAY, zeros=NO_ARRAY, rounds_inputs=False, scratch=0)
KERNEL_CODES = {Codes.INT4: INT4_CODES, Codes.INT8: INT8_CODES, Codes.FP4: FP4_CODES}
MAX_CODES_PER_LANE = 8


class PackedMatrix(Matrix):
    """Holds a weight matrix in the panel layout.

    `values` is [panels, inputs / weights_per_lane, panel_outputs, weights_per_lane], with a leading axis for experts.
    The last panel is padded with zeros. `scales` is padded with zeros to a whole number of SIMD vectors.
    """

    def __init__(self, matrix: Matrix, values: Tensor, scales: Tensor | None) -> None:
        super().__init__(matrix.values, matrix.scale)
        self.values = values
        self.scales = scales
        self.allows_rounded_inputs = matrix.allows_rounded_inputs

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        rows = _rows_of(self.values, self.outputs)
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
            groups=NO_GROUPS._replace(rounds_inputs=self.allows_rounded_inputs and target.has_byte_dot),
        )


class PackedGroups(GroupedMatrix):
    """Holds a `GroupedMatrix` in the panel layout.

    `values` is as in `PackedMatrix`, with the four bytes of a lane last. `scales` and `zeros` are
    [panels, groups, panel_outputs, 1], in bfloat16 where that changes no value, and otherwise in float32.
    """

    def __init__(self, matrix: GroupedMatrix, values: Tensor, scales: Tensor, zeros: Tensor | None) -> None:
        super().__init__(matrix.codes, matrix.inputs, matrix.group_size, matrix.values, scales, zeros, matrix.order)
        self.values = values
        self.allows_rounded_inputs = matrix.allows_rounded_inputs
        self._format = matrix.format

    @property
    def format(self) -> GroupFormat:
        return self._format

    def in_rows(self, index: int | slice = slice(None)) -> GroupedMatrix:
        """Returns the matrix, or one expert's, in the layout that the plain ops take."""
        values, scales = (_rows_of(tensor[index], self.outputs) for tensor in (self.values, self.scales))
        zeros = None if self.zeros is None else _rows_of(self.zeros[index], self.outputs).byte()
        order = None if self.order is None else self.order[index]
        return GroupedMatrix(self.codes, self.inputs, self.group_size, values, scales, zeros, order)

    def expert(self, index: int) -> GroupedMatrix:
        return self.in_rows(index)

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self.in_rows().dequantized(dtype)

    def panels(self, target: Target, bias: Tensor | None, scratch: Tensor, experts: int = 1) -> Panels:
        """Is like `PackedMatrix.panels`. `scratch` must have room for one panel in float32 for each thread."""
        width = target.panel_outputs
        outputs = round_up(self.outputs, target.lanes)
        panels = experts * round_up(self.outputs, width) // width
        rows = panels * ceil(self.columns / self.group_size)
        require(scratch.shape[1:] == (self.columns, width) and self.values.shape[-2] == width)
        suits_rounding = self.group_size == ROUNDED_INPUTS and self.columns % ROUNDED_INPUTS == 0
        groups = Groups(
            codes=KERNEL_CODES[self.codes],
            size=self.group_size,
            scales=array(self.scales.view(-1, width), rows, width),
            zeros=array(None if self.zeros is None else self.zeros.view(-1, width), rows, width),
            rounds_inputs=self.allows_rounded_inputs and suits_rounding and target.has_byte_dot,
            scratch=scratch.data_ptr(),
        )
        return Panels(
            values=pointer(self.values, torch.uint8, panels * width * self.columns // self.codes.per_byte),
            weights_per_lane=LANE_BYTES * self.codes.per_byte,
            inputs=self.columns,
            outputs=outputs,
            scales=0,
            bias=array(bias, experts, outputs),
            groups=groups,
        )


Packed = PackedMatrix | PackedGroups


def _rows_of(panels: Tensor, outputs: int) -> Tensor:
    """Turns [panels, lanes, panel_outputs, values in a lane] back into [outputs, values]."""
    return panels.transpose(-3, -2).flatten(-2).flatten(-3, -2)[..., :outputs, :]


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class Packer:
    """Converts a model's matrices to the panel layout, and stores them in huge pages."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._arena = torch.empty(0, dtype=torch.uint8)  # the unused remainder of the current arena

    def pack(self, matrix: Matrix) -> Matrix:
        """Returns a packed matrix, or the unchanged matrix if the kernel does not support its shape or format."""
        if not self._supports(matrix):
            return matrix
        if isinstance(matrix, GroupedMatrix):
            return self._pack_groups(matrix)
        values = self._in_panels(_to_bfloat16_if_lossless(matrix.values), torch.int32)
        scales = matrix.scales
        if scales is not None:
            scale_padding = round_up(matrix.outputs, self._target.lanes) - matrix.outputs
            scales = F.pad(scales, (0, 0, 0, scale_padding))
        return PackedMatrix(matrix, values, scales)

    def _pack_groups(self, matrix: GroupedMatrix) -> PackedGroups:
        values = self._in_panels(matrix.values, torch.int32)
        scales = _to_bfloat16_if_lossless(matrix.float_scales())
        zeros = None if matrix.zeros is None else self._in_panels(matrix.zeros.bfloat16(), torch.bfloat16)
        return PackedGroups(matrix, values, self._in_panels(scales, scales.dtype), zeros)

    def _in_panels(self, rows: Tensor, lane_dtype: torch.dtype) -> Tensor:
        """Copies [outputs, values] to [panels, lanes, panel_outputs, values in a lane]. A lane has the dtype's size."""
        width = self._target.panel_outputs
        padding_rows = -rows.shape[-2] % width
        if padding_rows:
            rows = F.pad(rows, (0, 0, 0, padding_rows))
        # Copying each lane as one value is several times faster than copying its weights one by one.
        lanes = rows.contiguous().view(lane_dtype).unflatten(-2, (-1, width)).transpose(-2, -1)
        panels = self._allocate(lanes.nbytes).view(lane_dtype).view(lanes.shape).copy_(lanes)
        return panels.unsqueeze(-1).view(rows.dtype)

    def _supports(self, matrix: Matrix) -> bool:
        if matrix.inputs % self._target.lanes or not matrix.values.numel():
            return False
        has_experts = matrix.values.ndim == 3
        if has_experts and matrix.outputs % self._target.lanes:  # unlike `linear`, the experts op does not pad outputs
            return False
        if isinstance(matrix, GroupedMatrix):
            has_whole_lanes = matrix.group_size % MAX_CODES_PER_LANE == 0 and matrix.columns % MAX_CODES_PER_LANE == 0
            has_whole_vectors = matrix.columns % self._target.lanes == 0
            return has_whole_lanes and has_whole_vectors and not (has_experts and matrix.order is not None)
        if matrix.scales is None:
            return matrix.values.dtype in (torch.float32, torch.bfloat16)
        has_per_channel_scales = matrix.scales.shape[-1] == 1
        return matrix.values.dtype is torch.int8 and has_per_channel_scales

    def _allocate(self, size: int) -> Tensor:
        """Allocates `size` bytes.

        A small matrix gets ordinary memory, a large one its own huge pages, and any other a slice of the arena.
        One that is about to be copied to shared memory gets ordinary memory too, which the next one can use again.
        """
        if size < MIN_ARENA_MATRIX_BYTES or (is_sharing() and size <= LARGEST_REUSED_BYTES):
            return torch.empty(size, dtype=torch.uint8)
        if size > ARENA_BYTES // 2 or is_sharing():
            return huge_pages(size)
        if len(self._arena) < size:
            self._arena = huge_pages(ARENA_BYTES)
        taken = self._arena[:size]
        self._arena = self._arena[round_up(size, CACHE_LINE) :]
        return taken


def _to_bfloat16_if_lossless(weight: Tensor) -> Tensor:
    """Converts float32 weights to bfloat16 if no value changes, which halves their size.

    This applies to most models that run in float32, because their checkpoints are stored in bfloat16.
    """
    if weight.dtype is not torch.float32:
        return weight
    converted = weight.bfloat16()
    return converted if torch.equal(converted, weight) else weight
