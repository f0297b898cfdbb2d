"""Measures what the memory plan needs to foresee a model's size in another `quantization`, or on a CPU."""

from dataclasses import dataclass
from itertools import chain

from torch import nn

from omni_backend.layers.model import weight_bytes
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.ops.matrix import Matrix


@dataclass(frozen=True)
class QuantizedSizes:
    fp8_bytes: int = 0  # of the weights in fp8, which a CPU dequantizes
    grouped_bytes: int = 0  # of the weights in integers or MXFP4, which stay as they are on a CPU
    tied_weights: int = 0  # counts those that the LM head shares with the embedding. Quantizing makes a copy of them.

    @classmethod
    def of(cls, model: nn.Module) -> "QuantizedSizes":
        matrices = [module for module in model.modules() if isinstance(module, Matrix)]
        others = [module for module in model.modules() if not isinstance(module, Matrix)]
        other_tensors = {id(x) for each in others for x in chain(each.parameters(False), each.buffers(False))}
        return cls(
            fp8_bytes=weight_bytes(*(matrix for matrix in matrices if matrix.scale)),
            grouped_bytes=weight_bytes(*(matrix for matrix in matrices if isinstance(matrix, GroupedMatrix))),
            tied_weights=sum(matrix.values.numel() for matrix in matrices if id(matrix.values) in other_tensors),
        )
