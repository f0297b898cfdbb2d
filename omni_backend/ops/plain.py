"""The ops between a block's matrix products, in plain torch. These define what a kernel must compute.

A norm's weight has a line for each branch of the block. `branches` gives each token's line; without it, all take the
first.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

Activation = Callable[[Tensor], Tensor]
KERNEL_ACTIVATIONS = (F.silu, F.relu)  # which are all that the published models use


class QkNorm(NamedTuple):
    """An RMS norm over each head of the queries and keys."""

    weight: Tensor  # [branches, query or key, head_dim]
    eps: float
    after_rope: bool = False
    groups: int = 1  # RoPE's pairs fall into so many equal parts, which are normed apart


class KVStore(NamedTuple):
    """Where a step's keys and values go in one layer."""

    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    slots: Tensor  # for each token. A graph pads with -1, which only the kernel skips.


def add_rms_norm(
    hidden: Tensor, delta: Tensor | None, weight: Tensor, eps: float, branches: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`hidden + delta`, and its norm."""
    total = hidden if delta is None else hidden + delta
    if branches is None:
        return total, F.rms_norm(total, total.shape[1:], weight[0], eps)
    return total, (F.rms_norm(total.float(), total.shape[1:], eps=eps) * weight[branches]).to(total.dtype)


def gated_activation(gate_up: Tensor, activation: Activation) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return activation(gate) * up


def gelu_(x: Tensor) -> Tensor:
    """In place, as approximated by tanh."""
    return torch.ops.aten.gelu_(x, approximate="tanh")


def rope_store(
    qkv: Tensor,
    kv_heads: int,
    cos_sin: Tensor,
    norm: QkNorm | None = None,
    branches: Tensor | None = None,
    store: KVStore | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Norms and rotates the queries and keys of [tokens, heads, head_dim], and stores the keys and values."""
    heads = qkv.shape[1] - 2 * kv_heads
    qk, v = qkv[:, :-kv_heads].float(), qkv[:, -kv_heads:]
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
    """`cos_sin` is [2, tokens, pairs]. Channel i rotates with channel i + pairs, and any beyond those stay."""
    (cos, sin), pairs = cos_sin[:, :, None], cos_sin.shape[2]
    low, high, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], dim=2)
    return torch.cat([torch.addcmul(low * cos, high, sin, value=-1), torch.addcmul(high * cos, low, sin), rest], dim=2)


def _qk_norm(qk: Tensor, heads: int, norm: QkNorm, branches: Tensor | None) -> Tensor:
    parts = qk.unflatten(2, (2, norm.groups, -1))
    normed = (parts * (parts.square().mean((2, 4), keepdim=True) + norm.eps).rsqrt()).flatten(2)
    weight = norm.weight[:1] if branches is None else norm.weight[branches]
    normed[:, :heads] *= weight[:, :1]
    normed[:, heads:] *= weight[:, 1:]
    return normed
