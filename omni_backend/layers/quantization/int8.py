"""Weights in int8, with one scale for each output. The activations are not rounded."""

import torch
from torch import Tensor, nn

from omni_backend.errors import StartError
from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.ops.fp8 import Scale
from omni_backend.ops.matrix import Matrix


class Int8(QuantMethod):
    def quantize(self, matrix: Matrix) -> Matrix:
        weight = matrix.dequantized(self.dtype)
        if weight.is_meta:
            values = weight.to(torch.int8)
            scales = weight[..., 0]
        else:
            values, scales = _round_with_torchao(weight.flatten(0, -2))
        scales = scales.float().reshape(*weight.shape[:-1], 1)
        return Matrix(values.view(weight.shape), Scale(scales, matrix.inputs))


def _round_with_torchao(weight: Tensor) -> tuple[Tensor, Tensor]:
    try:
        from torchao.quantization import Int8WeightOnlyConfig, quantize_
    except ImportError:
        raise StartError("quantization: int8 needs torchao; install omni-backend[quantization]") from None
    holder = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    holder.weight = nn.Parameter(weight, requires_grad=False)
    quantize_(holder, Int8WeightOnlyConfig(version=2, set_inductor_config=False))
    return holder.weight.qdata, holder.weight.scale  # type: ignore[attr-defined]
