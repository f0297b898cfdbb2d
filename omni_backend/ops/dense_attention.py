"""Calls torch's kernels for attention without a mask directly, since its public function drops their log-sum-exp.

Each takes [batch, heads, tokens, head_dim]. The keys and values have fewer heads if query heads share them. Each
returns the output in the queries' shape, and the natural log-sum-exp as [batch, heads, tokens].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omni_backend.ops.device import Placement, capability

DenseAttention = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, compute_log_sumexp=True)[:2]
    return out, lse.flatten(2)


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[:2]
    return out, lse


def dense_kernels(placement: Placement, head_dim: int) -> list[DenseAttention]:
    """Returns the kernels that can run on this device at this size, the fastest first."""
    if placement.device.type != "cuda" or placement.dtype is torch.float32 or head_dim % 8 or head_dim > 256:
        return []
    if capability(placement.device) >= (9, 0) and head_dim <= 128:
        return [cudnn_attention, flash_attention]
    return [flash_attention]
