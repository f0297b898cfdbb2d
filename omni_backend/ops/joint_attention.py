"""Computes a diffusion transformer's attention over packed sequences, without pages or masks.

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
    """Lets each token attend to all of its sequence. Adjacent sequences of one length share a call."""
    outputs = []
    start = 0
    for length, equal_lengths in groupby(lengths):
        count = len(list(equal_lengths))
        tokens = slice(start, start + count * length)
        batched = [x[tokens].unflatten(0, (count, length)) for x in (q, k, v)]
        outputs.append(_attend(*batched))
        start = tokens.stop
    return _joined(outputs)


def cudnn_joint_attention(q: Tensor, k: Tensor, v: Tensor, lengths: Sequence[int]) -> Tensor:
    """Equals `joint_attention`, with most of the work in cuDNN, which is reported to be the fastest on an H100.

    cuDNN builds a plan for each new shape, and a sequence's length depends on its prompt. So cuDNN gets only a
    sequence's bulk, which is a multiple of CUDNN_LENGTH_MULTIPLE. FlashAttention, which needs no plan, does the rest.
    """
    sizes = list(lengths)
    outputs = []
    for seq_q, seq_k, seq_v in zip(q.split(sizes), k.split(sizes), v.split(sizes), strict=True):
        outputs += _bulk_and_rest(seq_q, seq_k, seq_v)
    return _joined(outputs)


def _bulk_and_rest(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Returns the outputs for one sequence's bulk and for its rest, if it has them."""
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


def cross_attention(q: Tensor, k: Tensor, v: Tensor, seq_runs: Sequence[tuple[slice, int]]) -> Tensor:
    """Lets each run of queries attend to its sequence's context. `k` and `v` have a leading axis of sequences."""
    return _joined([_attend(q[None, tokens], k[None, seq], v[None, seq]) for tokens, seq in seq_runs])


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
