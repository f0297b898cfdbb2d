"""Lists the quantization formats. To add one, subclass `QuantMethod` in this folder, and enter it in `METHODS`."""

from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.layers.quantization.fp8 import Fp8, Fp8Checkpoint
from omni_backend.layers.quantization.grouped import GroupedCheckpoint, Int4
from omni_backend.layers.quantization.int8 import Int8, Int8WithActivations
from omni_backend.ops.device import Placement
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.ops.matrix import Matrix

# The keys are the values of the setting `quantization`.
METHODS: dict[str, type[QuantMethod]] = {"int4": Int4, "int8": Int8, "fp8": Fp8}


def method_for(placement: Placement, matrix: Matrix) -> QuantMethod:
    """Chooses how one linear layer, or one layer's experts, is stored and multiplied."""
    if isinstance(matrix, GroupedMatrix) and placement.quantization != "int4":  # 8 bits would not make it smaller
        return GroupedCheckpoint(placement.dtype)
    if placement.quantization == "int8" and placement.rounds_activations:
        return Int8WithActivations(placement.dtype)
    if placement.quantization:
        method = METHODS[placement.quantization](placement.dtype)
        if method.supports(matrix):
            return method
    if matrix.scale and placement.keeps_fp8:
        return Fp8Checkpoint(placement.dtype)
    return QuantMethod(placement.dtype)
