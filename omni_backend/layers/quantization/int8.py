"""Weights in int8, with one scale for each output. A family may also let the kernels round the activations to int8."""

import torch

from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.ops.fp8 import Scale
from omni_backend.ops.matrix import Matrix

LOWEST = -128
HIGHEST = 127
SMALLEST_SCALE = torch.finfo(torch.float32).eps


class Int8(QuantMethod):
    """Rounds weights as torchao's `Int8WeightOnlyConfig` does."""

    def quantize(self, matrix: Matrix) -> Matrix:
        weight = matrix.dequantized(self.dtype)
        peaks = weight.abs().amax(-1, keepdim=True)
        scales = (peaks / ((HIGHEST - LOWEST) / 2)).float().clamp_(min=SMALLEST_SCALE)
        values = (weight * (1 / scales)).round_().clamp_(LOWEST, HIGHEST).to(torch.int8)
        return Matrix(values, Scale(scales, matrix.inputs))


class Int8WithActivations(Int8):
    """Also lets the native kernels round the activations, on a CPU with VNNI. A language model loses too much by it."""

    def quantize(self, matrix: Matrix) -> Matrix:
        rounded = super().quantize(matrix)
        rounded.allows_rounded_inputs = True
        return rounded
