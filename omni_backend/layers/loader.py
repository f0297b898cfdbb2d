"""Gives a layer its tensors from the checkpoint, and tells it where and how this rank runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from omni_backend.distributed.collectives import Collectives
from omni_backend.errors import StartError
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.saved import WEIGHT_NAMES, SavedLinear, SavedVector, VectorSource
from omni_backend.ops.device import Placement
from omni_backend.sharing.origin import Origin, derive
from omni_backend.sharing.store import place, shared

T = TypeVar("T")

META = torch.device("meta")


class SavedTensors(Protocol):
    """Gives a checkpoint's tensors by name. Dummy weights use the size arguments to generate random tensors."""

    def tensor(self, name: str, *sizes: int) -> Tensor: ...

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> SavedLinear: ...

    def fused_linears(self, name: str, weights: Tensor, transposed: bool) -> list[SavedLinear]: ...

    def has(self, name: str) -> bool: ...

    def layer_key(self, name: str) -> str: ...


@dataclass(frozen=True)
class LayerLoader:
    """Reads the tensors whose names start with `prefix`. Every layer's constructor takes one."""

    weights: SavedTensors
    prefix: str
    placement: Placement
    kernels: Kernels
    ranks: Collectives
    cache_layer: int = 0  # in a block's loader: the block's layer index in this rank's KV cache
    is_outside_blocks: bool = False

    def at(self, name: str | int) -> "LayerLoader":
        """Returns the loader of a submodule."""
        return replace(self, prefix=self.name(str(name)))

    def name(self, name: str) -> str:
        """Returns a tensor's whole name in the checkpoint."""
        return ".".join(part for part in (self.prefix, name) if part)

    def without_values(self) -> "LayerLoader":
        """Returns a loader for layers that this rank never runs. They get their sizes, and take no memory."""
        return replace(self, placement=replace(self.placement, device=META))

    def outside_blocks(self) -> "LayerLoader":
        """Returns a loader for layers such as the LM head, which a quantization format may round less."""
        return replace(self, is_outside_blocks=True)

    def for_first_rank(self) -> "LayerLoader":
        """Returns a loader for the layers outside the blocks, which only the first rank runs."""
        loader = self.outside_blocks()
        return loader if self.ranks.is_first else loader.without_values()

    def has(self, name: str) -> bool:
        return self.weights.has(self.name(name))

    def has_linear(self, name: str) -> bool:
        """Tells whether a linear layer is saved, quantized or not."""
        return any(self.has(f"{name}.{part}") for part in WEIGHT_NAMES)

    def tensor(self, name: str, *sizes: int) -> Tensor:
        tensor = self.weights.tensor(self.name(name), *sizes)
        self._check_sizes(name, tensor.shape, sizes)
        return tensor.to(META) if self.placement.device == META else tensor

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> SavedLinear:
        saved = self.weights.linear(self.name(name), outputs, inputs, bias)
        self._check_sizes(f"{name}.weight", saved.shape, (outputs, inputs))
        return saved.on_meta() if self.placement.device == META else saved

    def fused_linears(self, name: str, count: int, outputs: int, inputs: int, transposed: bool) -> list[SavedLinear]:
        """Reads `count` experts' layers from one tensor, which is [count, inputs, outputs] if it is `transposed`."""
        sizes = (inputs, outputs) if transposed else (outputs, inputs)
        linears = self.weights.fused_linears(self.name(name), self.tensor(name, count, *sizes), transposed)
        return [linear.on_meta() for linear in linears] if self.placement.device == META else linears

    def vector(self, name: str, size: int, parameter: str = "weight") -> SavedVector:
        """Reads the weight or the bias of the norm `name`."""
        source = VectorSource(self.weights.layer_key(self.name(name)), parameter, torch.arange(size))
        return SavedVector(self.tensor(f"{name}.{parameter}", size), source)

    def place(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Copies a tensor to the device. The copy may be shared with other stages, so it must never be written."""
        return place(tensor, self.placement.device, dtype or self.placement.dtype)

    def shared(self, origin: Origin, make: Callable[[], T]) -> T:
        """Returns what `make` computes from the saved weights that `origin` names, unless another worker has it."""
        return shared(derive(origin, self.placement.dtype), self.placement.device, make)

    def _check_sizes(self, name: str, shape: torch.Size, sizes: tuple[int, ...]) -> None:
        if shape != sizes:
            raise StartError(f"model: {self.name(name)} has the shape {list(shape)}, and its config says {list(sizes)}")
