"""The forms of the ops, and the attention backend, that one stage uses."""

from collections.abc import Mapping
from dataclasses import replace

from omni_backend.attention.backend import AttentionBackend
from omni_backend.attention.cache import KVCache
from omni_backend.attention.metadata import AttentionMetadata
from omni_backend.attention.registry import choose_backend
from omni_backend.layers.block import Shape
from omni_backend.layers.kernel_check import Uses, check_kernels
from omni_backend.ops.device import Placement
from omni_backend.ops.plain import KERNEL_ACTIVATIONS
from omni_backend.ops.registry import Forms, choose_ops


class Kernels:
    def __init__(self, shape: Shape, placement: Placement, name: str | None = None, own: Forms | None = None) -> None:
        """`shape` has the heads that this rank attends with. `own` forms go with how its stack keeps the weights."""
        self.shape, self.placement, self._own = shape, placement, own or {}
        self.name = name or ("triton" if placement.uses_triton else "torch")
        self.fallbacks: dict[str, str] = {}  # the fast forms that are left out, and why
        self.uses = Uses()
        self.others: list[Kernels] = []  # of further stacks that the stage runs, which share the fate of these
        self.leave_out({})

    def check(self, block_size: int, placement: Placement | None = None) -> dict[str, str | None]:
        """For each fast form, what is wrong with it, or None."""
        causes = check_kernels(self.shape, placement or self.placement, block_size, self.uses)
        for other in self.others:
            causes |= {op: cause or causes.get(op) for op, cause in other.check(block_size, placement).items()}
        return causes

    def leave_out(self, causes: Mapping[str, str]) -> None:
        self.fallbacks |= causes
        self.ops = replace(choose_ops(self.placement, self.shape.head_dim, self.fallbacks), **self._own)
        self.backend = choose_backend(self.placement, self.fallbacks)
        for other in self.others:
            other.leave_out(causes)

    @property
    def capturable(self) -> bool:
        """Only the kernels can skip a padding's slot, or find an expert's tokens, without asking the host."""
        if self.shape.experts and ("experts" in self.fallbacks or self.shape.activation not in KERNEL_ACTIVATIONS):
            return False
        return self.backend.capturable and self.placement.uses_triton and "rope_store" not in self.fallbacks

    def attention(self, cache: KVCache, plan: AttentionMetadata) -> AttentionBackend:
        attention = self.backend(cache, self.ops)
        attention.plan(plan)
        return attention
