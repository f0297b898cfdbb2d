"""Defines the interface of an attention backend."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.ops.plain import KVStore
from omni_backend.ops.registry import Ops


class Softmax(NamedTuple):
    """Describes how one layer turns the products of queries and keys into attention weights."""

    scale: float | None = None  # multiplies the products. The default is head_dim ** -0.5.
    soft_cap: float | None = None  # a scaled product x becomes soft_cap * tanh(x / soft_cap)
    sinks: Tensor | None = None  # [heads] in float32: one more logit for each head, which has no value

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


DEFAULT_SOFTMAX = Softmax()


class AttentionBackend(ABC):
    """Computes attention for one step. It plans the batch once, and is then called for each layer."""

    capturable = False  # whether it implements `plan_static`

    def __init__(self, cache: KVCache, ops: Ops) -> None:
        self.cache = cache
        self.ops = ops
        self.slots: Tensor | None = None  # of the step's tokens, if they are stored

    @abstractmethod
    def plan(self, metadata: AttentionMetadata) -> None:
        """Prepares the step's calls, and sets `slots` if the step stores its keys and values."""

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        """Plans a graph's step into `buffer`, padded to so many tokens. Returns False if the step does not fit.

        The kernels that are then launched, and their arguments, must depend only on `tokens` and `metadata.mode`.
        """
        return False

    @abstractmethod
    def __call__(
        self,
        layer: int,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | None = None,
        window: int | None = None,
        softmax: Softmax = DEFAULT_SOFTMAX,
    ) -> Tensor:
        """Attends in one layer. The tensors are [tokens, heads, head_dim], and stored keys are already in their pages.

        A query sees the keys before its KV length. With a `window`, the first of those is
        `min(kv_len, position + 1) - window`. So an image's token, which also sees later tokens, looks back from itself.
        """

    def store(self, layer: int) -> KVStore | None:
        """Returns where this layer stores the step's keys and values, or None if the step stores none."""
        if self.slots is None:
            return None
        keys, values = self.cache.slots(layer)
        return KVStore(keys, values, self.slots)
