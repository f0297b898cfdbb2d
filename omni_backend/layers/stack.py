"""What runs a model's blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import ForwardBatch, KVMode
from omni_backend.layers.block import Layer, Shape
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.linear import Linear
from omni_backend.ops.device import Placement


class Stack(ABC):
    """For one thread at a time."""

    kernels: Kernels
    saturation: int | None = None  # tokens beyond which a step gets no faster for each, if that is known

    def __init__(self, shape: Shape, placement: Placement) -> None:
        self.shape = shape
        self.placement = placement
        self.block_bytes = 0  # of this rank's shards
        self.head_bytes = 0  # of the projections
        self.layers: list[Layer] = []  # if it has adapters: as they were read, but without their weights

    @property
    def weight_bytes(self) -> int:
        return self.block_bytes + self.head_bytes

    @abstractmethod
    def run(self, hidden: Tensor, batch: ForwardBatch, layers: range | None = None) -> Tensor:
        """`hidden` is [tokens, hidden_size], and is left as it is."""

    @abstractmethod
    def projection(self, norm: Tensor | None, linear: Linear) -> Callable[[Tensor], Tensor]:
        """An RMS norm and a linear layer, such as those that give logits. The result is in float32."""

    def rewrite_adapter(self, name: str, alias: str) -> None:
        """Takes in again an adapter whose tensors in `layers` have changed. From now on it also goes by `alias`."""
        raise NotImplementedError

    def capture(self, cache: KVCache, mode: KVMode, max_tokens: int) -> None:  # noqa: B027
        """Captures graphs for this pool, in place of any others, if it replays steps."""
