"""Implements the norms, activations and RoPE in plain torch. These are the reference for the faster kernels.

A norm's weight is a table with one or more rows. It has a row for each branch (set of weights) of the block, and
further rows if adapters change the weight. The argument `branches` gives each token's row. If it is None, all tokens
take the first row. The weight may be in float32 while the activations are in 16 bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class ClampedSwiGLU:
    """Computes `gate * sigmoid(alpha * gate) * (up + 1)`, with `gate` at most `limit`, and `up` within +-`limit`."""

    alpha: float
    limit: float


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


Activation = Callable[[Tensor], Tensor] | ClampedSwiGLU  # a function is applied to the gate alone

# The kinds of activation that the kernels compute.
SILU = 0
RELU = 1
GELU_TANH = 2
CLAMPED_SWIGLU = 3


class KernelActivation(NamedTuple):
    """Describes an activation by numbers, which a kernel can take as arguments."""

    kind: int
    alpha: float = 0.0
    limit: float = 0.0


_KERNEL_FUNCTIONS: dict[Activation, KernelActivation] = {
    F.silu: KernelActivation(SILU),
    F.relu: KernelActivation(RELU),
    gelu_tanh: KernelActivation(GELU_TANH),
}


def kernel_activation(activation: Activation) -> KernelActivation | None:
    """Returns the kernels' description of an activation, or None if only the plain ops can compute it."""
    if isinstance(activation, ClampedSwiGLU):
        return KernelActivation(CLAMPED_SWIGLU, float(activation.alpha), float(activation.limit))
    return _KERNEL_FUNCTIONS.get(activation)


class QkNorm(NamedTuple):
    """Describes an RMS norm over each head of the queries and keys."""

    weight: Tensor  # [branches, query or key, head_dim]
    eps: float
    after_rope: bool = False
    # Each head's RoPE pairs are split into this many equal groups, and each group is normalized separately.
    groups: int = 1


class KVStore(NamedTuple):
    """Tells where a step's keys and values are stored in one layer."""

    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    slots: Tensor  # each token's slot. A graph's padding has -1, which the kernels skip and `rope_store` here does not.


def add_rms_norm(
    hidden: Tensor, delta: Tensor | None, weight: Tensor, eps: float, branches: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `hidden + delta`, and the norm of that sum."""
    total = hidden if delta is None else hidden + delta
    if branches is None and weight.dtype is total.dtype:
        return total, F.rms_norm(total, total.shape[1:], weight[0], eps)
    token_weights = weight[0] if branches is None else weight[branches]
    normed = F.rms_norm(total.float(), total.shape[1:], eps=eps) * token_weights
    return total, normed.to(total.dtype)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    if not isinstance(activation, ClampedSwiGLU):
        return activation(gate) * up
    gate = gate.clamp(max=activation.limit)
    up = up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + 1)


def gelu_(x: Tensor, exact: bool = False) -> Tensor:
    """Applies GELU in place, by default in its tanh approximation."""
    return torch.ops.aten.gelu_(x, approximate="none" if exact else "tanh")


def rope_store(
    qkv: Tensor,
    kv_heads: int,
    cos_sin: Tensor,
    norm: QkNorm | None = None,
    branches: Tensor | None = None,
    store: KVStore | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Applies the QK norm and RoPE, and writes the keys and values to `store`. Returns the queries, keys and values.

    `qkv` is [tokens, heads + 2 * kv_heads, head_dim].
    """
    heads = qkv.shape[1] - 2 * kv_heads
    qk = qkv[:, :-kv_heads].float()
    v = qkv[:, -kv_heads:]
    if norm and not norm.after_rope:
        qk = _qk_norm(qk, heads, norm, branches)
    qk = apply_rope(qk, cos_sin)
    if norm and norm.after_rope:
        qk = _qk_norm(qk, heads, norm, branches)
    q, k = qk.to(qkv.dtype).split([heads, kv_heads], dim=1)
    if store:
        store.keys.index_copy_(0, store.slots, k)
        store.values.index_copy_(0, store.slots, v)
    return q, k, v


def apply_rope(x: Tensor, cos_sin: Tensor) -> Tensor:
    """Applies RoPE in the NeoX style, where channel i is paired with channel i + pairs.

    `cos_sin` is [2, tokens, pairs]. The channels from 2 * pairs on are not rotated.
    """
    cos, sin = cos_sin[:, :, None]
    pairs = cos_sin.shape[2]
    low, high, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], dim=2)
    rotated_low = torch.addcmul(low * cos, high, sin, value=-1)
    rotated_high = torch.addcmul(high * cos, low, sin)
    return torch.cat([rotated_low, rotated_high, rest], dim=2)


def _qk_norm(qk: Tensor, heads: int, norm: QkNorm, branches: Tensor | None) -> Tensor:
    parts = qk.unflatten(2, (2, norm.groups, -1))
    mean_squares = parts.square().mean((2, 4), keepdim=True)
    normed = (parts * (mean_squares + norm.eps).rsqrt()).flatten(2)
    weight = norm.weight[:1] if branches is None else norm.weight[branches]
    normed[:, :heads] *= weight[:, :1]
    normed[:, heads:] *= weight[:, 1:]
    return normed
