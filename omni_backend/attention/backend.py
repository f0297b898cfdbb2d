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
    sinks: Tensor | None = None  # attention sinks, [heads] in float32: an extra logit in each head's softmax

    def scale_for(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale


DEFAULT_SOFTMAX = Softmax()


class AttentionBackend(ABC):
    """Computes attention for one step. It plans the batch once, and is then called for each layer."""

    capturable = False  # whether a CUDA graph can capture it, which needs `plan_static`

    def __init__(self, cache: KVCache, ops: Ops) -> None:
        self.cache = cache
        self.ops = ops
        self.slots: Tensor | None = None  # each token's slot in the KV cache, if the step stores keys and values

    @abstractmethod
    def plan(self, metadata: AttentionMetadata) -> None:
        """Prepares the step's calls, and sets `slots` if the step stores its keys and values."""

    def plan_static(self, metadata: AttentionMetadata, tokens: int, buffer: Tensor) -> bool:
        """Plans a step for a CUDA graph, padded to `tokens` tokens. Returns False if the plan does not fit in `buffer`.

        `buffer` is static, and gets all that varies between steps. The kernels that are then launched, and their
        arguments, must depend only on `tokens` and `metadata.mode`.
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
        """Computes one layer's attention. The tensors are [tokens, heads, head_dim].

        If the step stores its keys and values, they must already be in the KV cache.

        A query sees the keys whose index is below its KV length. With a sliding `window`, the first key that it sees is
        `min(kv_len, position + 1) - window`. So for an image's token, which also sees later tokens, the window is
        measured back from its own position.
        """

    def store(self, layer: int) -> KVStore | None:
        """Returns where this layer stores the step's keys and values, or None if the step stores none."""
        if self.slots is None:
            return None
        keys, values = self.cache.slots(layer)
        return KVStore(keys, values, self.slots)
