"""Weights in fp8: those that a checkpoint has, and those that the setting `quantization` rounds at load time."""

import torch
from torch import Tensor

from omni_backend.layers.kernel_uses import ScaledLinearUse
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.ops.fp8 import FP8, Scale
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import Ops

LARGEST = torch.finfo(FP8).max
SMALLEST_PEAK = 1e-12  # a row of zeros would get the scale 0, and dividing by that gives NaN
SIZE_MULTIPLE = 16  # of both sides of a matrix, for the GPU's fp8 product
ROWS_AT_ONCE = 4096  # rounding makes a float32 copy, which would take gigabytes for all the tokens of a video


class Fp8Checkpoint(QuantMethod):
    """Keeps a checkpoint's fp8 weights and scales as they are. The activations are not rounded."""

    def quantize(self, matrix: Matrix) -> Matrix:
        return matrix

    def apply(self, ops: Ops, x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor | None) -> Tensor:
        y = ops.scaled_linear(x, matrix.values, matrix.scale, bias)
        return y if out is None else out.copy_(y)

    def note_use(self, matrix: Matrix, has_bias: bool, kernels: Kernels) -> None:
        kernels.uses.scaled_linears.add(ScaledLinearUse(matrix.outputs, matrix.inputs, matrix.scale_width, has_bias))


class Fp8(QuantMethod):
    """Rounds weights with one scale for each output. A linear layer also rounds each token, with a scale of its own."""

    def supports(self, matrix: Matrix) -> bool:
        is_experts = matrix.values.ndim == 3  # their kernel takes any size
        return is_experts or (matrix.outputs % SIZE_MULTIPLE == 0 and matrix.inputs % SIZE_MULTIPLE == 0)

    def quantize(self, matrix: Matrix) -> Matrix:
        values, scales = _round_rows(matrix.dequantized(self.dtype))
        return Matrix(values, Scale(scales, matrix.inputs))

    def apply(self, ops: Ops, x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor | None) -> Tensor:
        assert matrix.scales is not None
        rounded, scales = _round_rows(x.contiguous())
        y = torch._scaled_mm(
            rounded, matrix.values.T, scales, matrix.scales.view(1, -1), bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return y if out is None else out.copy_(y)


def _round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x` in fp8, and the float32 scale of each row."""
    peaks = torch.linalg.vector_norm(x, ord=torch.inf, dim=-1, keepdim=True).float()
    scales = peaks.clamp_(min=SMALLEST_PEAK).div_(LARGEST)
    rounded = torch.empty_like(x, dtype=FP8)
    for start in range(0, len(x), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        rounded[rows].copy_((x[rows] / scales[rows]).clamp_(-LARGEST, LARGEST))
    return rounded, scales
