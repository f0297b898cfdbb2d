"""Attention without pages or masks, over packed rows.

Tensors are [tokens, heads, head_dim].
"""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops.dense_attention import cudnn_attention, flash_attention

CUDNN_LENGTH_MULTIPLE = 512  # tokens


def joint_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    """Each row's text and image attend to all of that row. Neighbours of one length share a call."""
    alike = [(len(list(rows)), length) for length, rows in groupby(lengths)]
    parts = zip(alike, *(x.split([count * length for count, length in alike]) for x in (q, k, v)), strict=True)
    return _joined([_attend(*(x.unflatten(0, size) for x in qkv)) for size, *qkv in parts])


def cudnn_joint_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    """Equals `joint_attention`, with most of the work in cuDNN, which is reported to be the fastest on an H100.

    cuDNN builds a plan for each new shape, and a row's length depends on its prompt. So cuDNN gets only the bulk of a
    row, whose length is a multiple of CUDNN_LENGTH_MULTIPLE. FlashAttention, which needs no plan, does the rest.
    """
    rows = zip(q.split(list(lengths)), k.split(list(lengths)), v.split(list(lengths)), strict=True)
    return _joined([part for row in rows for part in _bulk_and_rest(*row)])


def _bulk_and_rest(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Returns the outputs for one row's bulk and for its rest, if it has them."""
    length = len(q)
    bulk = slice(0, length - length % CUDNN_LENGTH_MULTIPLE)
    rest = slice(bulk.stop, length)

    def batch_of_one(x: Tensor, tokens: slice = slice(None)) -> Tensor:
        return x[tokens][None].transpose(1, 2)

    outputs = []
    if bulk.stop:
        queries = batch_of_one(q, bulk)
        output, lse = cudnn_attention(queries, batch_of_one(k, bulk), batch_of_one(v, bulk))
        if bulk.stop < length:
            rest_output, rest_lse = flash_attention(queries, batch_of_one(k, rest), batch_of_one(v, rest))
            rest_share = (rest_lse - lse).sigmoid().to(q.dtype)  # of each query's softmax
            output.lerp_(rest_output, rest_share[..., None])
        outputs.append(output)
    if bulk.stop < length:
        output, _ = flash_attention(batch_of_one(q, rest), batch_of_one(k), batch_of_one(v))
        outputs.append(output)
    return [output[0].transpose(0, 1) for output in outputs]


def cross_attention(q: Tensor, k: Tensor, v: Tensor, rows: Sequence[tuple[slice, int]]) -> Tensor:
    """Each run of queries attends to its row's context. Keys and values are [rows, tokens, heads, head_dim]."""
    return _joined([_attend(q[None, tokens], k[None, row], v[None, row]) for tokens, row in rows])


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
