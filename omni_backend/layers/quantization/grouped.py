"""Weights with a scale for each group of inputs: a checkpoint's, and those that `quantization: int4` rounds."""

from math import ceil

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.layers.kernel_uses import GroupedLinearUse
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.ops import grouped
from omni_backend.ops.grouped import Codes, GroupedMatrix, GroupFormat
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import Ops

GROUP_SIZE = 32
SCALE_DTYPE = torch.bfloat16


class GroupedCheckpoint(QuantMethod):
    """Keeps a checkpoint's codes, scales and zero points as they are. The activations are not rounded."""

    def quantize(self, matrix: Matrix) -> Matrix:
        return matrix

    def apply(self, ops: Ops, x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor | None) -> Tensor:
        return ops.grouped_linear(x, matrix, bias, out)

    def note_use(self, matrix: Matrix, has_bias: bool, kernels: Kernels) -> None:
        if isinstance(matrix, GroupedMatrix) and not matrix.values.is_meta:
            form = matrix.format._replace(has_order=False)  # the inputs are put in order before the kernel
            kernels.uses.grouped_linears.add(GroupedLinearUse(matrix.outputs, matrix.columns, form, has_bias))


class Int4(GroupedCheckpoint):
    """Rounds weights to 4 bits. Those that a checkpoint has in 4 bits stay as they are."""

    codes = Codes.INT4

    def outside_blocks(self) -> QuantMethod:
        return GroupedInt8(self.dtype)

    def quantize(self, matrix: Matrix) -> Matrix:
        if isinstance(matrix, GroupedMatrix) and matrix.codes.bits <= self.codes.bits:
            return matrix
        if matrix.values.is_meta:
            form = GroupFormat(self.codes, GROUP_SIZE, SCALE_DTYPE)
            return grouped.random_matrix(form, (*matrix.values.shape[:-1], matrix.inputs), matrix.values.device)
        weight = matrix.dequantized(self.dtype)
        rows_at_once = ceil(grouped.WEIGHTS_AT_ONCE / matrix.inputs)  # rounding makes float32 copies
        parts = [round_weights(rows, self.codes) for rows in weight.split(rows_at_once)]
        return grouped.concatenate(parts, weight.device)

    def stack(self, experts: list[Matrix]) -> Matrix:
        return grouped.stack([expert for expert in experts if isinstance(expert, GroupedMatrix)])


class GroupedInt8(Int4):
    """Rounds the LM head of a model in int4 to 8 bits, as llama.cpp does. Its errors go straight into the logits."""

    codes = Codes.INT8


def round_weights(weight: Tensor, codes: Codes) -> GroupedMatrix:
    """Rounds each weight to the nearest code, without zero points.

    The codes reach one step further below 0 than above it. So, as in llama.cpp's Q4_0, each group's scale gets the sign
    that gives the lowest code to the weight of the largest magnitude.
    """
    inputs = weight.shape[1]
    middle = codes.default_zero
    groups = F.pad(weight.float(), (0, -inputs % GROUP_SIZE)).unflatten(1, (-1, GROUP_SIZE))
    lowest = groups.amin(2, keepdim=True)
    highest = groups.amax(2, keepdim=True)
    scales = (torch.where(highest > -lowest, highest, lowest) / -middle).to(SCALE_DTYPE)
    steps = (groups / scales).nan_to_num_(0.0).round_()  # a group of zeros has the scale 0
    unpacked = steps.clamp_(-middle, middle - 1).add_(middle).to(torch.uint8).flatten(1)[:, :inputs]
    rounded = GroupedMatrix(codes, inputs, GROUP_SIZE, grouped.pack_codes(unpacked, codes), scales[..., 0])
    rounded.allows_rounded_inputs = True
    return rounded
