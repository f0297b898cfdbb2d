"""The interface between the layers and a quantization format."""

import torch
from torch import Tensor

from omni_backend.layers.kernels import Kernels
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import Ops


class QuantMethod:
    """Stores a weight in one format, and multiplies by it. This base class keeps weights unquantized.

    Linear layers use all of its methods. `FusedMoE` uses it only to store its weights: it multiplies through
    `Ops.experts`, which takes a `GroupedMatrix`, and any `Matrix` whose scales apply to blocks of input channels.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of the activations

    def outside_blocks(self) -> "QuantMethod":
        """Returns the method for the layers outside a model's blocks, such as the LM head."""
        return self

    def supports(self, matrix: Matrix) -> bool:
        """Tells whether the format can hold a matrix of this size. If not, the matrix stays unquantized."""
        return True

    def quantize(self, matrix: Matrix) -> Matrix:
        """Converts a matrix from the checkpoint's format, or returns the same object if it needs no conversion.

        On the device `meta`, only the sizes must be right.
        """
        if matrix.scales is None and matrix.values.dtype == self.dtype:
            return matrix
        return Matrix(matrix.dequantized(self.dtype))

    def stack(self, experts: list[Matrix]) -> Matrix:
        """Joins what `quantize` has returned for each of a layer's experts."""
        return Matrix.stack(experts)

    def apply(self, ops: Ops, x: Tensor, matrix: Matrix, bias: Tensor | None, out: Tensor | None) -> Tensor:
        """Computes a linear layer, into `out` if that is given."""
        return ops.linear(x, matrix, bias, out)

    def add_to(self, ops: Ops, y: Tensor, x: Tensor, matrix: Matrix) -> None:
        """Adds a linear layer's product to `y`."""
        if matrix.scales is None:
            ops.add_linear(y, x, matrix)
        else:
            y.add_(self.apply(ops, x, matrix, None, None))

    def note_use(self, matrix: Matrix, has_bias: bool, kernels: Kernels) -> None:
        """Records a linear layer's sizes in `kernels.uses`, so that the format's kernel is checked with them at start.

        A format without a kernel of its own records nothing.
        """

    def process_weights(self, matrix: Matrix, kernels: Kernels) -> Matrix:
        """Converts a linear layer's matrix, or those of a layer's experts, and lays it out for the kernels."""
        if matrix.values.is_meta:
            return self.quantize(matrix)
        if matrix.values.ndim == 3:
            return kernels.ops.pack(self._quantize_experts(matrix))
        return kernels.ops.pack(self.quantize(matrix))

    def _quantize_experts(self, matrix: Matrix) -> Matrix:
        """Converts one expert at a time. A conversion makes float32 copies, which for all experts take gigabytes."""
        parts = []
        for index in range(len(matrix.values)):
            expert = matrix.expert(index)
            converted = self.quantize(expert)
            if converted is expert:
                return matrix
            parts.append(converted)
        return self.stack(parts)
