"""What an attention backend provides."""

from abc import ABC, abstractmethod

from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.ops.plain import KVStore
from omni_backend.ops.registry import Ops


class AttentionBackend(ABC):
    """One object for each step: it plans the batch once, and is then called for each layer."""

    capturable = False  # it has `plan_static`

    def __init__(self, cache: KVCache, ops: Ops) -> None:
        self.cache, self.ops = cache, ops
        self.slots: Tensor | None = None  # of the step's tokens, if they are stored

    @abstractmethod
    def plan(self, plan: AttentionMetadata) -> None: ...

    def plan_static(self, plan: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        """For a graph: plans into `buffer`, padded to so many tokens. False if the plan does not fit.

        The kernels that are then launched, and their arguments, must depend only on `tokens` and the plan's mode.
        """
        return False

    @abstractmethod
    def __call__(
        self, layer: int, q: Tensor, k: Tensor | None = None, v: Tensor | None = None, window: int | None = None
    ) -> Tensor:
        """All are [tokens, heads, head_dim]. With a `window`, a query sees only its last so many keys.

        Keys and values that are stored are in their pages by now.
        """

    def store(self, layer: int) -> KVStore | None:
        return None if self.slots is None else KVStore(*self.cache.slots(layer), self.slots)
