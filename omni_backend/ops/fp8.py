"""Multiplies by quantized weights in plain torch. The weights are dequantized, and the inputs are never rounded."""

from math import gcd
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FP8 = torch.float8_e4m3fn


class Scale(NamedTuple):
    """Holds the factors that dequantize a weight. Each output has one for every block of adjacent inputs."""

    values: Tensor  # [..., outputs, blocks] in float32
    width: int  # the number of inputs in a block

    def of_inputs(self, start: int, stop: int) -> "Scale":
        """Returns the scale of a slice of the inputs. Its blocks are narrower if the slice starts inside one."""
        if self.values.shape[-1] == 1:
            return self
        width = gcd(self.width, start)
        values = self.values.repeat_interleave(self.width // width, dim=-1)
        return Scale(values[..., start // width : -(-stop // width)].contiguous(), width)


def dequantize(weight: Tensor, scale: Scale | None, dtype: torch.dtype) -> Tensor:
    if scale is None:
        return weight.to(dtype)
    factors = scale.values
    if factors.shape[-1] > 1:
        factors = factors.repeat_interleave(scale.width, dim=-1)
    return weight.float().mul_(factors[..., : weight.shape[-1]]).to(dtype)


def scaled_linear(x: Tensor, weight: Tensor, scale: Scale, bias: Tensor | None) -> Tensor:
    return F.linear(x, dequantize(weight, scale, x.dtype), bias)
