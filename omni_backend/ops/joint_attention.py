"""Attention without pages or masks, over packed rows. torch chooses its fastest dense kernel.

Tensors are [tokens, heads, head_dim].
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional as F


def joint_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each row's text and image attend to all of that row. Neighbours of one length share a call."""
    alike = [(len(list(rows)), length) for length, rows in groupby(lengths)]
    parts = zip(alike, *(x.split([count * length for count, length in alike]) for x in (q, k, v)), strict=True)
    return _joined([_attend(*(x.unflatten(0, size) for x in qkv)) for size, *qkv in parts])


def cross_attention(q: Tensor, k: Tensor, v: Tensor, rows: Sequence[tuple[slice, int]]) -> Tensor:
    """Each run of queries attends to its row's context. Keys and values are [rows, tokens, heads, head_dim]."""
    return _joined([_attend(q[None, tokens], k[None, row], v[None, row]) for tokens, row in rows])


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
