"""The interface of a checkpoint format with integer weights, and the checks that all such formats share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any

import torch
from torch import Tensor

from omni_backend.errors import StartError, shown
from omni_backend.ops.grouped import Codes, GroupedMatrix, GroupFormat

CODES_BY_BITS = {4: Codes.INT4, 8: Codes.INT8}
WORD_BITS = 32  # the formats pack their codes into int32
ALL_INPUTS = -1  # as a group size: each output has one scale
FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class SavedLayer:
    """Gives the tensors of one linear layer, whose sizes the model's config has set."""

    name: str
    outputs: int
    inputs: int
    optional: Callable[[str], Tensor | None]  # looks a tensor up by its whole name

    def find(self, part: str) -> Tensor | None:
        return self.optional(f"{self.name}.{part}")

    def tensor(self, part: str, dtypes: Collection[torch.dtype], *shapes: Sequence[int]) -> Tensor:
        """Returns a tensor that must have one of these dtypes, and one of these shapes."""
        tensor = self.find(part)
        if tensor is None:
            raise StartError(f"model: the quantized layer {self.name} lacks its {part}")
        if tensor.dtype not in dtypes:
            raise StartError(f"model: {self.name}.{part} is in {tensor.dtype}, which its format does not have")
        if tensor.shape not in shapes:
            expected = " or ".join(str(list(shape)) for shape in shapes)
            found = list(tensor.shape)
            raise StartError(f"model: {self.name}.{part} has the shape {found}, and its config says {expected}")
        return tensor

    def group_size(self, configured: int) -> int:
        return self.inputs if configured == ALL_INPUTS else min(configured, self.inputs)

    def matrix(
        self,
        codes: Codes,
        group_size: int,
        values: Tensor,
        scales: Tensor,
        zeros: Tensor | None,
        group_of_input: Tensor | None = None,
    ) -> GroupedMatrix:
        """Builds the layer's matrix. The words of `values` may end in padding. `group_of_input` is GPTQ's `g_idx`."""
        if zeros is not None and bool((zeros == codes.default_zero).all()):
            zeros = None
        values = values[:, : ceil(self.inputs / codes.per_byte)]
        matrix = GroupedMatrix(codes, self.inputs, group_size, values, scales, zeros)
        inputs = torch.arange(self.inputs)
        if group_of_input is None or bool((group_of_input == inputs // group_size).all()):
            return matrix
        if group_of_input.min() < 0 or group_of_input.max() >= scales.shape[1]:
            raise StartError(f"model: the g_idx of {self.name} names a group that has no scale")
        return matrix.regrouped(inputs, group_of_input.long(), inputs, self.inputs)


class IntegerFormat(ABC):
    """Holds what a checkpoint's `quantization_config` says of its integer weights, and reads them."""

    @abstractmethod
    def has(self, layer: SavedLayer) -> bool:
        """Tells whether the checkpoint has a layer in this format, without reading its values."""

    @abstractmethod
    def read(self, layer: SavedLayer) -> GroupedMatrix: ...

    @abstractmethod
    def expected(self, layer: SavedLayer) -> GroupFormat | None:
        """Returns the format that the config gives a layer. Only dummy weights need this."""

    def check_names(self, names: Collection[str]) -> None:  # noqa: B027
        """Refuses a checkpoint that has tensors which change its results, and which `read` would leave out."""


def read_bits(config: Mapping[str, Any], key: str, method: str) -> Codes:
    bits = config.get(key)
    if not isinstance(bits, int) or bits not in CODES_BY_BITS:
        raise StartError(f"model: {method} is supported in 4 and 8 bits, and its {key} is {shown(bits)}")
    return CODES_BY_BITS[bits]


def read_group_size(size: Any) -> int:
    if not isinstance(size, int) or not (size > 0 or size == ALL_INPUTS):
        raise StartError(f"model: its quantization's group_size is {shown(size)}, and must be positive or -1")
    return size


def words_for(count: int, codes: Codes) -> int:
    return ceil(count * codes.bits / WORD_BITS)


def as_bytes(words: Tensor) -> Tensor:
    """Views int32 words as bytes. All formats fill a word from its low bits, which are its first byte."""
    return words.contiguous().view(-1).view(torch.uint8).view(len(words), -1)
