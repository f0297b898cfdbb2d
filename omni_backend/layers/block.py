"""The decoder block that the families share: RMS norm, attention with RoPE, and a gated MLP or experts.

A family gives each as a `Layer` of its checkpoint's tensors. The libraries' own modules are not run: they project
queries, keys and values apart, and spend more time between operations than a decode step has.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional as F

from omni_backend.layers.linear import Linear
from omni_backend.ops.experts import Experts
from omni_backend.ops.plain import Activation


@dataclass(frozen=True)
class Shape:
    num_layers: int
    hidden_size: int
    intermediate_size: int  # of the dense MLP
    heads: int
    kv_heads: int
    head_dim: int
    rms_norm_eps: float
    activation: Activation = F.silu
    rotary_dim: int | None = None  # if RoPE rotates only a head's first channels
    qk_norm: bool = False
    norm_after_rope: bool = False  # that of the queries and keys
    qk_norm_groups: int = 1
    experts: int = 0
    top_k: int = 0
    expert_size: int = 0  # each one's intermediate size
    branched: bool = False  # the blocks have a generation branch
    adapted: int = 0  # how many adapters the stage has

    @property
    def rope_pairs(self) -> int:
        return (self.rotary_dim or self.head_dim) // 2


@dataclass(frozen=True)
class Mlp:
    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Mixture:
    router: Tensor
    experts: Sequence[Mlp]
    top_k: int
    normalised: bool  # the chosen experts' weights add up to 1
    shared_gate: Tensor | None = None  # scales the layer's own MLP


@dataclass(frozen=True)
class Layer:
    """A block as a checkpoint has it. Its tensors are mapped, and not read until a rank takes its shard."""

    attention_norm: Tensor
    q: Linear
    k: Linear
    v: Linear
    out: Linear
    mlp_norm: Tensor
    mlp: Mlp | None  # beside a mixture, the expert that all tokens share
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    window: int | None = None
    mixture: Mixture | None = None
    generation: "Layer | None" = None  # other weights for some tokens, as in a mixture of transformers


@dataclass(frozen=True)
class Block:
    """One rank's shard of a layer, with the projections that share an input joined."""

    attention_norm: Tensor  # the norms have a line for each branch
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    qk_norm: Tensor | None = None  # [branches, query or key, head_dim]
    window: int | None = None  # how many keys a query sees
    experts: Experts | None = None  # beside the MLP, which may then be empty
    shared_gate: Tensor | None = None  # scales the MLP's output
    generation: "Block | None" = None
