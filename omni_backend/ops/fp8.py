"""Weights that a checkpoint has in fp8, in plain torch. They are widened, and the inputs are never rounded."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FP8 = torch.float8_e4m3fn


class Scale(NamedTuple):
    values: Tensor  # [..., outputs, runs] in float32
    width: int  # the inputs in a run, which share a value

    def of_inputs(self, start: int, stop: int) -> "Scale":
        if self.values.shape[-1] == 1:
            return self
        width = gcd(self.width, start)
        values = self.values.repeat_interleave(self.width // width, dim=-1)
        return Scale(values[..., start // width : -(-stop // width)].contiguous(), width)


def dequantize(weight: Tensor, scale: Scale | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return weight.to(dtype)
    values = scale.values if scale.values.shape[-1] == 1 else scale.values.repeat_interleave(scale.width, dim=-1)
    return weight.float().mul_(values[..., : weight.shape[-1]]).to(dtype)


def scaled_linear(x: Tensor, weight: Tensor, scale: Scale, bias: Tensor | None) -> Tensor:
    return F.linear(x, dequantize(weight, scale, x.dtype), bias)
