"""The op between two layers of a diffusion transformer, in plain torch: a gated sum, and its modulated norm."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

FLOAT16_MAX = torch.finfo(torch.float16).max


class TokenRows(NamedTuple):
    """Tells which row of the gate, the scale and the shift each token takes."""

    runs: Sequence[tuple[slice, int]]  # on the host: adjacent tokens, and their row
    of_tokens: Tensor | None  # the same on the device, with a row for each token. None gives all the first row.


FIRST_ROW_FOR_ALL = TokenRows([(slice(None), 0)], None)


def add_modulate(
    hidden: Tensor,
    delta: Tensor | None,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    token_rows: TokenRows,
    eps: float,
    sandwich: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns `total = hidden + gate * delta`, and `layer_norm(total) * scale + shift`.

    The gate, the scale and the shift are [rows, width] in float32. With `sandwich`, the norm is an RMS norm without a
    shift, and `delta` goes through such a norm too.
    """
    norm = F.rms_norm if sandwich else F.layer_norm
    norm_shape = hidden.shape[1:]
    total = hidden
    if delta is not None:
        if sandwich:
            delta = F.rms_norm(delta, norm_shape, eps=eps)
        total = _add_gated(hidden, delta, gate, token_rows)
    normed = norm(total, norm_shape, eps=eps)
    for tokens, row in token_rows.runs:
        normed[tokens].mul_(scale[row].to(hidden.dtype))
        if not sandwich:
            normed[tokens].add_(shift[row].to(hidden.dtype))
    return total, normed


def _add_gated(hidden: Tensor, delta: Tensor, gate: Tensor, token_rows: TokenRows) -> Tensor:
    total = torch.empty_like(hidden)
    for tokens, row in token_rows.runs:
        torch.addcmul(hidden[tokens], delta[tokens], gate[row].to(hidden.dtype), out=total[tokens])
    if hidden.dtype is torch.float16:  # FLUX's text tokens would overflow
        total.clamp_(-FLOAT16_MAX, FLOAT16_MAX)
    return total
