"""Lists the quantization formats. To add one, subclass `QuantMethod` in this folder, and enter it in `METHODS`."""

from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.layers.quantization.fp8 import Fp8, Fp8Checkpoint
from omni_backend.layers.quantization.int8 import Int8
from omni_backend.ops.device import Placement
from omni_backend.ops.matrix import Matrix

METHODS: dict[str, type[QuantMethod]] = {"int8": Int8, "fp8": Fp8}  # by the value of the setting `quantization`


def method_for(placement: Placement, matrix: Matrix) -> QuantMethod:
    """Chooses how one linear layer, or one layer's experts, is stored and multiplied."""
    if placement.quantization:
        method = METHODS[placement.quantization](placement.dtype)
        if method.supports(matrix):
            return method
    if matrix.scale and placement.keeps_fp8:
        return Fp8Checkpoint(placement.dtype)
    return QuantMethod(placement.dtype)
