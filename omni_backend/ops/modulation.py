"""What a diffusion transformer does between two layers, in plain torch: a gated sum, and a modulated norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Lines(NamedTuple):
    """Which line of the gate, scale and shift each token takes, in two forms."""

    runs: Sequence[tuple[slice, int]]
    of_tokens: Tensor


def add_modulate(
    hidden: Tensor,
    delta: Tensor | None,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    lines: Lines,
    eps: float,
    sandwich: bool = False,
) -> tuple[Tensor, Tensor]:
    """`hidden + gate * delta`, and its layer norm times `scale` plus `shift`. Those are [lines, width] in float32.

    In a `sandwich` the norm is an RMS norm with no shift, and `delta` goes through one too.
    """
    total, width, dtype = hidden, hidden.shape[1:], hidden.dtype
    if delta is not None:
        total, delta = torch.empty_like(hidden), F.rms_norm(delta, width, eps=eps) if sandwich else delta
        for tokens, line in lines.runs:
            torch.addcmul(hidden[tokens], delta[tokens], gate[line].to(dtype), out=total[tokens])
        if dtype is torch.float16:  # FLUX's text overflows it
            total.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    normed = F.rms_norm(total, width, eps=eps) if sandwich else F.layer_norm(total, width, eps=eps)
    for tokens, line in lines.runs:
        own = normed[tokens].mul_(scale[line].to(dtype))
        if not sandwich:
            own.add_(shift[line].to(dtype))
    return total, normed
