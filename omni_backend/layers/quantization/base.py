"""The interface between the layers and a quantization format."""

import torch
from torch import Tensor

from omni_backend.layers.kernels import Kernels
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.registry import Ops


class QuantMethod:
    """Stores a weight in one format, and multiplies by it. This base class keeps weights unquantized.

    The linear layers and the experts both use it. The experts' op takes any matrix that has scales for its inputs.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype  # of the activations

    def supports(self, matrix: Matrix) -> bool:
        """Tells whether the format can hold a matrix of this size. If not, the matrix stays unquantized."""
        return True

    def quantize(self, matrix: Matrix) -> Matrix:
        """Converts a matrix from the checkpoint's format. On the device `meta`, only the sizes must be right."""
        return Matrix(matrix.dequantized(self.dtype))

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
        """Records a linear layer's sizes, if `apply` launches a kernel that is checked at start."""

    def process_weights(self, matrix: Matrix, kernels: Kernels) -> Matrix:
        quantized = self.quantize(matrix)
        return quantized if quantized.values.is_meta else kernels.ops.pack(quantized)
