"""A linear layer, with its LoRA adapters."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_backend.ops import fp8
from omni_backend.ops.device import Placement
from omni_backend.ops.fp8 import Scale


@dataclass(frozen=True)
class Lora:
    down: Tensor
    up: Tensor  # with the adapter's scale in it

    def to(self, placement: Placement) -> "Lora":
        return Lora(*(x.to(placement.device, placement.dtype) for x in (self.down, self.up)))


class Adapters(NamedTuple):
    """A step's."""

    numbers: Tensor  # [tokens, 1]: that of each one's adapter, or 0
    present: Collection[int] | None = None  # where a stack has too many to run all for every step


@dataclass(frozen=True)
class Loras:
    """All of a layer's adapters side by side, so that any mix of them takes the same few operations."""

    down: Tensor
    up: Tensor
    owners: Tensor  # for each line of `down`, its adapter's number
    lines: Mapping[int, slice]  # and each adapter's

    def add(self, y: Tensor, x: Tensor, adapters: Adapters) -> None:
        present = adapters.present
        for own in [slice(None)] if present is None else [self.lines[each] for each in present if each in self.lines]:
            inner = F.linear(x, self.down[own]).where(adapters.numbers == self.owners[own], 0)
            y.addmm_(inner, self.up[:, own].T)


@dataclass(frozen=True)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    adapters: Mapping[str, Lora] = field(default_factory=dict)
    scale: Scale | None = None  # if the weight is in fp8
    loras: Loras | None = None  # in a stack, in place of `adapters`

    @classmethod
    def of(cls, module: nn.Linear) -> "Linear":
        return cls(module.weight, module.bias, getattr(module, "adapters", {}))

    def __call__(
        self, x: Tensor, adapters: Adapters | None = None, scaled_linear: Callable[..., Tensor] = fp8.scaled_linear
    ) -> Tensor:
        y = scaled_linear(x, self.weight, self.scale, self.bias) if self.scale else F.linear(x, self.weight, self.bias)
        if self.loras and adapters:
            self.loras.add(y, x, adapters)
        return y

    def widened(self, dtype: torch.dtype = torch.float32) -> "Linear":
        return replace(self, weight=fp8.widened(self.weight, self.scale, dtype), scale=None) if self.scale else self

    def pick(self, outputs: slice | Tensor) -> "Linear":
        adapters = {name: Lora(lora.down, lora.up[outputs]) for name, lora in self.adapters.items()}
        scale = self.scale and Scale(self.scale.values[outputs], self.scale.width)
        return Linear(self.weight[outputs], None if self.bias is None else self.bias[outputs], adapters, scale)

    def split(self, *sizes: int) -> list["Linear"]:
        """By its outputs."""
        return [self.pick(slice(sum(sizes[:index]), sum(sizes[: index + 1]))) for index in range(len(sizes))]
