"""A layer's tensors as the checkpoint has them. They are memory-mapped, so a shard costs only its own bytes.

Each remembers which part of which saved layer it is. An adapter names saved layers, and is cut in the same way.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from omni_backend.ops.fp8 import Scale, dequantize
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.sharing.origin import Origin, derive, origin_of, select, values_of, with_origin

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
class SavedWeight:
    """Holds a linear layer's weight in the checkpoint's format."""

    values: Tensor
    scale: Scale | None = None  # if the weight is in fp8
    grouped: GroupedMatrix | None = None  # if the weight is in that form. `values` then has only its shape, on `meta`.

    @classmethod
    def of_grouped(cls, grouped: GroupedMatrix) -> "SavedWeight":
        return cls(torch.empty(grouped.outputs, grouped.inputs, device="meta"), grouped=grouped)

    def select_outputs(self, index: Index) -> "SavedWeight":
        return SavedWeight(
            values=self.values[index],
            scale=self.scale and Scale(self.scale.values[index], self.scale.width),
            grouped=self.grouped and self.grouped.select_outputs(index),
        )

    def select_inputs(self, start: int, stop: int) -> "SavedWeight":
        return SavedWeight(
            values=self.values[:, start:stop],
            scale=self.scale and self.scale.of_inputs(start, stop),
            grouped=self.grouped and self.grouped.select_inputs(start, stop),
        )

    def dequantized(self) -> "SavedWeight":
        if self.grouped:
            return SavedWeight(self.grouped.dequantized(torch.float32))
        if self.scale is None:
            return self
        return SavedWeight(dequantize(self.values, self.scale, torch.float32))

    def on_meta(self) -> "SavedWeight":
        return SavedWeight(
            values=self.values.to("meta"),
            scale=self.scale and Scale(self.scale.values.to("meta"), self.scale.width),
            grouped=self.grouped and self.grouped.on_meta(),
        )


@dataclass(frozen=True)
class SavedLinear:
    """Describes a part of a saved linear layer.

    Its weight is read only when it is asked for, and a layer that finds its `origin` in shared memory never asks.
    """

    source: LinearSource
    origin: Origin  # of the weight
    read: Callable[[], SavedWeight]
    bias: Tensor | None = None

    @classmethod
    def unread(
        cls, layer: str, shape: Sequence[int], origin: Origin, read: Callable[[], SavedWeight], bias: Tensor | None
    ) -> "SavedLinear":
        outputs, inputs = shape
        return cls(LinearSource(layer, torch.arange(outputs), range(inputs)), origin, read, bias)

    @classmethod
    def of(cls, layer: str, weight: Tensor, bias: Tensor | None = None) -> "SavedLinear":
        return cls.unread(layer, weight.shape, origin_of(weight), lambda: SavedWeight(values_of(weight)), bias)

    @classmethod
    def of_grouped(cls, layer: str, grouped: GroupedMatrix, bias: Tensor | None = None) -> "SavedLinear":
        origin = derive(grouped.format, grouped.inputs, *map(origin_of, grouped.buffers()))
        shape = (grouped.outputs, grouped.inputs)
        return cls.unread(layer, shape, origin, lambda: SavedWeight.of_grouped(grouped), bias)

    @property
    def outputs(self) -> int:
        return len(self.source.outputs)

    @property
    def inputs(self) -> int:
        return len(self.source.inputs)

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.outputs, self.inputs])

    @property
    def bias_origin(self) -> Origin:
        return derive("zeros", self.outputs) if self.bias is None else origin_of(self.bias)

    @cached_property
    def _saved(self) -> SavedWeight:
        return self.read()

    @property
    def weight(self) -> Tensor:
        return with_origin(self._saved.values, self.origin)

    @property
    def scale(self) -> Scale | None:
        return self._saved.scale

    @property
    def grouped(self) -> GroupedMatrix | None:
        return self._saved.grouped

    def changed(self, change: Callable[[SavedWeight], SavedWeight], *description: object) -> "SavedLinear":
        """Applies `change` to the weight when that is read. `description` must tell the change from any other."""
        return replace(self, origin=derive(self.origin, *description), read=lambda: change(self._saved))

    def select_outputs(self, index: Index) -> "SavedLinear":
        selected = self.changed(lambda saved: saved.select_outputs(index), "outputs", index)
        source = replace(self.source, outputs=self.source.outputs[index])
        return replace(selected, source=source, bias=None if self.bias is None else select(self.bias, index))

    def select_inputs(self, part: slice) -> "SavedLinear":
        start, stop, _ = part.indices(self.inputs)
        selected = self.changed(lambda saved: saved.select_inputs(start, stop), "inputs", start, stop)
        source = replace(self.source, inputs=self.source.inputs[start:stop])
        return replace(selected, source=source, bias=self.bias if source.has_bias else None)

    def split_outputs(self, *sizes: int) -> list["SavedLinear"]:
        bounds = accumulate(sizes, initial=0)
        return [self.select_outputs(slice(start, stop)) for start, stop in pairwise(bounds)]

    def dequantized(self) -> "SavedLinear":
        return self.changed(SavedWeight.dequantized, "dequantized")

    def on_meta(self) -> "SavedLinear":
        """Returns a copy that has the sizes and no values."""
        bias = None if self.bias is None else self.bias.to("meta")
        return replace(self, read=lambda: self._saved.on_meta(), bias=bias)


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
        return SavedVector(select(self.values, index), source)
