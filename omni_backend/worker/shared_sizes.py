"""Tells the memory plan which weights two ranks on one GPU would share."""

from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from torch import nn

from omni_backend.layers.model import Blocks, weight_bytes
from omni_backend.ops.matrix import Matrix
from omni_backend.sharing.origin import origin_of

SharedSizes = Mapping[str, int]  # the bytes of each piece of a rank's weights, by a key that is equal where they are


class Piece(NamedTuple):
    """Stands for a part of a whole stage's weights that is shared or not as a whole, such as a layer's matrix."""

    origin: str
    size: int  # in bytes
    block: int | None = None  # None if it is outside the blocks, where only the first rank has it

    def scaled(self, factor: float) -> "Piece":
        return self._replace(size=int(self.size * factor))


def pieces_of(model: nn.Module) -> list[Piece]:
    """Lists the matrices in a model's blocks, and all that it has outside them.

    The blocks' norms and biases are left out. They are shared too, but ranks do not split them as they do a matrix.
    """
    pieces = []
    for child in model.children():
        if not isinstance(child, Blocks):
            pieces += _matrices(child, block=None) + _other_tensors(child)
            continue
        for index, block in zip(child.indices, child, strict=True):
            pieces += _matrices(block, index)
    return list(dict.fromkeys(pieces))


def union(all_sizes: Iterable[SharedSizes]) -> dict[str, int]:
    return {key: size for sizes in all_sizes for key, size in sizes.items()}


def duplicate_bytes(all_sizes: Iterable[SharedSizes]) -> int:
    """Returns the bytes that the sum of several ranks' weights counts too often."""
    all_sizes = list(all_sizes)
    return sum(sum(sizes.values()) for sizes in all_sizes) - sum(union(all_sizes).values())


def _matrices(module: nn.Module, block: int | None) -> list[Piece]:
    matrices = [each for each in module.modules() if isinstance(each, Matrix)]
    return [Piece(matrix.origin, weight_bytes(matrix), block) for matrix in matrices if matrix.origin]


def _other_tensors(module: nn.Module) -> list[Piece]:
    layers = [each for each in module.modules() if not isinstance(each, Matrix)]
    tensors = [x for layer in layers for x in chain(layer.parameters(recurse=False), layer.buffers(recurse=False))]
    return [Piece(origin, tensor.nbytes) for tensor in tensors if (origin := origin_of(tensor))]
