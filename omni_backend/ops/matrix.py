"""Holds a linear layer's weight on the device, and multiplies by it in plain torch."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.ops.fp8 import Scale, dequantize


class Matrix(nn.Module):
    """Holds one linear layer's weight, or those of all of a layer's experts.

    `values` is [outputs, inputs], with a leading axis for experts, unless `Ops.pack` has laid it out for a kernel.
    It and the scales are plain tensors, so they can be moved to the host or shared between processes.
    """

    values: Tensor
    scales: Tensor | None
    origin: str | None = None  # of a layer's final matrix. The memory plan tells by it which ones two stages share.
    # If this is set, a kernel may round the activations to int8. The weights are then integers without zero points.
    allows_rounded_inputs = False

    def __init__(self, values: Tensor, scale: Scale | None = None) -> None:
        super().__init__()
        self.outputs: int = values.shape[-2]
        self.inputs: int = values.shape[-1]
        self.scale_width = scale.width if scale else 0
        self.register_buffer("values", values)
        self.register_buffer("scales", scale.values if scale else None)

    @property
    def scale(self) -> Scale | None:
        """Returns the scale of weights in fp8 or int8. A `GroupedMatrix` has none of this kind."""
        return Scale(self.scales, self.scale_width) if self.scales is not None and self.scale_width else None

    @staticmethod
    def stack(experts: "list[Matrix]") -> "Matrix":
        values = torch.stack([expert.values for expert in experts])
        scales = [expert.scales for expert in experts if expert.scales is not None]
        if not scales:
            return Matrix(values)
        return Matrix(values, Scale(torch.stack(scales), experts[0].scale_width))

    def expert(self, index: int) -> "Matrix":
        if self.scales is None:
            return Matrix(self.values[index])
        return Matrix(self.values[index], Scale(self.scales[index], self.scale_width))

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return dequantize(self.values, self.scale, dtype)


def pack(matrix: Matrix) -> Matrix:
    """Lays a matrix out for `linear` and `experts`. The plain ops take it as it is."""
    return matrix


def linear(x: Tensor, matrix: Matrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Returns `x @ matrix.T + bias`, in `out` if that is given."""
    weight = matrix.values if matrix.scales is None else matrix.dequantized(x.dtype)
    if out is None:
        return F.linear(x, weight, bias)
    if bias is None:
        return torch.mm(x, weight.T, out=out)
    return torch.addmm(bias, x, weight.T, out=out)


def add_linear(y: Tensor, x: Tensor, matrix: Matrix) -> None:
    """Adds `x @ matrix.T` to `y`. The matrix is not quantized."""
    y.addmm_(x, matrix.values.T)
