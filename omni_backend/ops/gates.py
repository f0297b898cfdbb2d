"""Implements output gates in plain torch. These are the reference for the faster kernels."""

from torch import Tensor
from torch.nn import functional as F


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies an RMS norm to each head, and multiplies by the SiLU of `gate`.

    `x` and `gate` are [tokens, heads * head_dim], and `weight` is [head_dim] in float32.
    """
    heads = x.float().unflatten(1, (-1, len(weight)))
    normed = F.rms_norm(heads, weight.shape, weight, eps).flatten(1)
    return (normed * F.silu(gate.float())).to(x.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor, added: Tensor | None = None) -> Tensor:
    """Returns `x * sigmoid(gate) + added`. `gate` has a value for each of a token's channels, or one for all."""
    gated = x * gate.sigmoid()
    return gated if added is None else gated + added
