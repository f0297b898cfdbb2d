"""torch's own kernels for attention with no mask, called for their log-sum-exp, which its public function drops.

Each takes [batch, heads, tokens, head_dim], with fewer heads for keys and values if they are shared. It returns the
output in that shape, and the natural log-sum-exp as [batch, heads, tokens].
"""

from collections.abc import Callable

import torch
from torch import Tensor

from omni_backend.ops.device import Placement, capability

DenseAttention = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)[:2]
    return out, lse.flatten(2)


def flash_attention(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v)[:2]
    return out, lse


def dense_kernels(placement: Placement, head_dim: int) -> list[DenseAttention]:
    """Those that can run there, the fastest first."""
    if placement.device.type != "cuda" or placement.dtype is torch.float32 or head_dim % 8 or head_dim > 256:
        return []
    if capability(placement.device) >= (9, 0) and head_dim <= 128:
        return [cudnn_attention, flash_attention]
    return [flash_attention]
