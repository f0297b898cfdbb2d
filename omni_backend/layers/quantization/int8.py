"""Weights in int8, with one scale for each output. On a CPU with VNNI, bfloat16 activations are rounded to int8 too."""

from dataclasses import replace

import torch

from omni_backend.config.settings import StageConfig
from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.ops.device import Placement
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


def with_int8_by_default(placement: Placement, config: StageConfig) -> Placement:
    """Chooses int8 on a CPU that multiplies it in integers, unless the settings name a dtype or a quantization.

    It is for a family whose accuracy in int8 has been measured.
    """
    if config.dtype != "auto" or placement.quantization:
        return placement
    if placement.uses_native and placement.dtype is torch.bfloat16 and torch.cpu._is_vnni_supported():
        return replace(placement, quantization="int8")
    return placement
