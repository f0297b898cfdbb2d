"""Converts a matrix to the form that the kernels read. That final form is what the stages on a device share."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from omni_backend.layers.loader import LayerLoader
from omni_backend.layers.quantization import method_for
from omni_backend.layers.quantization.base import QuantMethod
from omni_backend.ops.matrix import Matrix
from omni_backend.sharing.origin import Origin, derive, origin_of


class FinalWeight(NamedTuple):
    method: QuantMethod
    matrix: Matrix


def final_weight(loader: LayerLoader, origin: Origin, place: Callable[[], Matrix]) -> FinalWeight:
    """Quantizes and packs the matrix that `place` puts on the device. Only one worker has to do that."""
    origin = _final_origin(loader, origin)
    weight = loader.shared(origin, lambda: _convert(loader, place()))
    weight.matrix.origin = origin
    return weight


def tied_weight(loader: LayerLoader, embedding: Tensor) -> FinalWeight:
    """Is like `final_weight`, for a tensor that is on the device already. It is copied only to convert it."""
    tied = Matrix(embedding)

    def convert() -> FinalWeight | None:
        weight = _convert(loader, tied)
        return None if weight.matrix is tied else weight

    converted = loader.shared(_final_origin(loader, origin_of(embedding)), convert)
    return converted or FinalWeight(_method(loader, tied), tied)


def _final_origin(loader: LayerLoader, origin: Origin) -> Origin:
    return derive("matrix", origin, loader.placement.weight_format, loader.is_outside_blocks)


def _method(loader: LayerLoader, matrix: Matrix) -> QuantMethod:
    method = method_for(loader.placement, matrix)
    return method.outside_blocks() if loader.is_outside_blocks else method


def _convert(loader: LayerLoader, matrix: Matrix) -> FinalWeight:
    method = _method(loader, matrix)
    return FinalWeight(method, method.process_weights(matrix, loader.kernels))
