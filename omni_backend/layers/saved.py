"""A layer's tensors as the checkpoint has them. They are memory-mapped, so a shard costs only its own bytes.

Each remembers which part of which saved layer it is. An adapter names saved layers, and is cut in the same way.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from omni_backend.ops.fp8 import Scale, dequantize
from omni_backend.ops.grouped import GroupedMatrix

Index = slice | Tensor

WEIGHT_NAMES = ("weight", "qweight", "weight_packed")  # a saved linear layer has one of these, by its format


@dataclass(frozen=True)
class LinearSource:
    """Names a part of a saved linear layer."""

    layer: str
    outputs: Tensor  # indices into the saved layer's outputs
    inputs: range

    @property
    def has_bias(self) -> bool:
        """The results of a layer's input parts are added up, so only the first part adds the bias."""
        return self.inputs.start == 0


@dataclass(frozen=True)
class SavedLinear:
    source: LinearSource
    weight: Tensor
    bias: Tensor | None = None
    scale: Scale | None = None  # if the weight is in fp8
    grouped: GroupedMatrix | None = None  # if the weight is in that form. `weight` then has only its shape, on `meta`.

    @classmethod
    def of(cls, layer: str, weight: Tensor, bias: Tensor | None = None) -> "SavedLinear":
        outputs, inputs = weight.shape
        return cls(LinearSource(layer, torch.arange(outputs), range(inputs)), weight, bias)

    @classmethod
    def of_grouped(cls, layer: str, grouped: GroupedMatrix, bias: Tensor | None = None) -> "SavedLinear":
        shape_only = torch.empty(grouped.outputs, grouped.inputs, device="meta")
        return replace(cls.of(layer, shape_only, bias), grouped=grouped)

    @property
    def outputs(self) -> int:
        return self.weight.shape[0]

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    def select_outputs(self, index: Index) -> "SavedLinear":
        return SavedLinear(
            source=replace(self.source, outputs=self.source.outputs[index]),
            weight=self.weight[index],
            bias=None if self.bias is None else self.bias[index],
            scale=self.scale and Scale(self.scale.values[index], self.scale.width),
            grouped=self.grouped and self.grouped.select_outputs(index),
        )

    def select_inputs(self, part: slice) -> "SavedLinear":
        start, stop, _ = part.indices(self.inputs)
        source = replace(self.source, inputs=self.source.inputs[start:stop])
        return SavedLinear(
            source=source,
            weight=self.weight[:, start:stop],
            bias=self.bias if source.has_bias else None,
            scale=self.scale and self.scale.of_inputs(start, stop),
            grouped=self.grouped and self.grouped.select_inputs(start, stop),
        )

    def split_outputs(self, *sizes: int) -> list["SavedLinear"]:
        bounds = accumulate(sizes, initial=0)
        return [self.select_outputs(slice(start, stop)) for start, stop in pairwise(bounds)]

    def dequantized(self) -> "SavedLinear":
        if self.grouped:
            return replace(self, weight=self.grouped.dequantized(torch.float32), grouped=None)
        if self.scale is None:
            return self
        return replace(self, weight=dequantize(self.weight, self.scale, torch.float32), scale=None)

    def on_meta(self) -> "SavedLinear":
        """Returns a copy that has the sizes and no values."""
        return SavedLinear(
            source=self.source,
            weight=self.weight.to("meta"),
            bias=None if self.bias is None else self.bias.to("meta"),
            scale=self.scale and Scale(self.scale.values.to("meta"), self.scale.width),
            grouped=self.grouped and self.grouped.on_meta(),
        )


@dataclass(frozen=True)
class VectorSource:
    """Names a part of a saved norm's weight or bias."""

    layer: str
    parameter: str  # "weight" or "bias"
    channels: Tensor  # indices into the saved vector


@dataclass(frozen=True)
class SavedVector:
    values: Tensor
    source: VectorSource | None = None  # None for a computed vector, which no adapter can change

    def select(self, index: Index) -> "SavedVector":
        source = self.source and replace(self.source, channels=self.source.channels[index])
        return SavedVector(self.values[index], source)
