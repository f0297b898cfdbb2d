"""What an adapter adds to the saved layers of a model."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lora:
    """Adds `up @ down` to a weight."""

    down: Tensor
    up: Tensor  # already multiplied by alpha / rank


@dataclass(frozen=True)
class LayerUpdate:
    """Holds all that an adapter adds to one layer."""

    lora: Lora | None = None
    weight: Tensor | None = None  # is added to the whole weight, which is usually a norm's
    bias: Tensor | None = None

    def to(self, device: torch.device, dtype: torch.dtype) -> "LayerUpdate":
        return LayerUpdate(
            lora=self.lora and Lora(self.lora.down.to(device, dtype), self.lora.up.to(device, dtype)),
            weight=None if self.weight is None else self.weight.to(device, dtype),
            bias=None if self.bias is None else self.bias.to(device, dtype),
        )


Updates = Mapping[str, LayerUpdate]  # by the layers' keys, which `Weights.layer_key` gives
