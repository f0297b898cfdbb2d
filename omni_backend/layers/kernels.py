"""Chooses the implementation of each op, and the attention backend, for one model."""

from collections.abc import Mapping

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.encoder_decoder import EncoderDecoderAttention
from omni_backend.attention.grouped import GroupedAttention
from omni_backend.attention.hybrid import HybridAttention
from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.attention.registry import choose_backend
from omni_backend.layers.kernel_check import check_kernels
from omni_backend.layers.kernel_uses import KernelUses
from omni_backend.ops.device import Placement
from omni_backend.ops.plain import kernel_activation
from omni_backend.ops.registry import choose_ops


class Kernels:
    """Holds a model's ops and its attention backend.

    The layers look their ops up here at each call, so a kernel that fails its check can be replaced.
    """

    def __init__(self, placement: Placement, head_dim: int) -> None:
        self.placement = placement
        self.name = placement.kernels
        self.uses = KernelUses()
        self.fallbacks: dict[str, str] = {}  # the kernels that are left out, and why
        self.others: list[Kernels] = []  # of the stage's further models, which leave out the same kernels
        self.encoder_tokens = 0  # in a decoder with cross-attention: how many of an encoder's tokens it attends to
        self._head_dim = head_dim
        self.leave_out({})

    def check(self, block_size: int, placement: Placement | None = None) -> dict[str, str | None]:
        """Returns what is wrong with each kernel, or None for one that equals the plain op."""
        causes = check_kernels(self.uses, placement or self.placement, block_size, self._head_dim)
        for other in self.others:
            for op, cause in other.check(block_size, placement).items():
                causes[op] = cause or causes.get(op)
        return causes

    def leave_out(self, causes: Mapping[str, str]) -> None:
        """Replaces these kernels by their plain ops. `causes` tells why, for each kernel."""
        self.fallbacks |= causes
        self.ops = choose_ops(self.placement, self._head_dim, self.fallbacks)
        self.backend = choose_backend(self.placement, self.fallbacks)
        for other in self.others:
            other.leave_out(causes)

    @property
    def capturable(self) -> bool:
        """Tells whether a padded step can be a graph. Only the kernels skip padding, and route without the host."""
        if self.uses.experts and "experts" in self.fallbacks:
            return False
        if self.uses.delta_nets and self.fallbacks.keys() & {"causal_conv", "gated_delta_rule"}:
            return False
        if any(kernel_activation(use.activation) is None for use in self.uses.experts):
            return False
        return self.backend.capturable and self.placement.uses_triton and "rope_store" not in self.fallbacks

    def new_attention(self, cache: KVCache) -> AttentionBackend:
        """Returns a backend for one step, which has yet to be planned."""
        if self.encoder_tokens:
            return EncoderDecoderAttention(cache, self.ops, self.backend, self.encoder_tokens)
        if cache.layout.state:
            return HybridAttention(cache, self.ops, self.backend)
        if cache.layout.groups:
            return GroupedAttention(cache, self.ops, self.backend)
        return self.backend(cache, self.ops)

    def attention(self, cache: KVCache, metadata: AttentionMetadata) -> AttentionBackend:
        """Returns a backend that has planned this step."""
        attention = self.new_attention(cache)
        attention.plan(metadata)
        return attention
