"""Computes the online softmax over pages for both attention kernels, in base 2.

Its state has three parts for each query. `top` is the highest score so far. `mass` is the sum of the keys' weights,
which are exp2(score - top). `total` is the sum of their values, each times its weight.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.activation import tanh

LOG2_E = tl.constexpr(1.4426950408889634)
NO_WINDOW = 1 << 30
MIN_DOT_SIZE = 16  # of each side of `tl.dot`'s operands


class PagedKV(NamedTuple):
    """Holds one layer's pages, and tells how the step's queries attend to them."""

    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    pages: Tensor  # of all sequences, one after another
    kv_lens: Tensor  # for each token of the step
    page_stride: int  # in slots
    block_size: int
    window: int | None
    scale: float
    soft_cap: float | None
    sinks: Tensor | None  # [heads] in float32


def padded_dim(size: int) -> int:
    return max(triton.next_power_of_2(size), MIN_DOT_SIZE)


@triton.jit
def scores_of(q: tl.tensor, k: tl.tensor, scale: tl.tensor, soft_cap: tl.tensor) -> tl.tensor:
    """Returns [queries, keys] in base 2."""
    products = tl.dot(q, tl.trans(k), input_precision="ieee")
    if soft_cap is None:
        scores = products * (scale * LOG2_E)
    else:
        scores = tanh(products * (scale / soft_cap)) * (soft_cap * LOG2_E)
    return scores


@triton.jit
def accumulate(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor, scores: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds some keys to the state. `top` starts finite, so that keys which are all masked give no NaN."""
    new_top = tl.maximum(top, tl.max(scores, 1))
    weights = tl.exp2(scores - new_top[:, None])
    rescale = tl.exp2(top - new_top)
    total = tl.dot(weights.to(values.dtype), values, total * rescale[:, None], input_precision="ieee")
    return total, new_top, mass * rescale + tl.sum(weights, 1)


@triton.jit
def add_sink(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a logit that has no value to the state. A sink of minus infinity changes nothing."""
    score = sink * LOG2_E
    new_top = tl.maximum(top, score)
    rescale = tl.exp2(top - new_top)
    return total * rescale[:, None], new_top, mass * rescale + tl.exp2(score - new_top)


@triton.jit
def over_pages(
    total: tl.tensor,
    top: tl.tensor,
    mass: tl.tensor,
    q: tl.tensor,
    first_key: tl.tensor,
    kv_len: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    page_stride: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a sequence's keys from `start` to `stop` to the state.

    If MASKED, each query sees only those from its `first_key` to its `kv_len`. No key beyond `stop` is read, since a
    slot that was not written may hold a NaN.
    """
    channel = tl.arange(0, PADDED_DIM)[None, :]
    for first in range(start, stop, KEYS):
        position = first + tl.arange(0, KEYS)
        page = tl.load(pages + position // BLOCK_SIZE, position < stop, 0)
        slot = page * page_stride + position % BLOCK_SIZE
        offset = (slot * kv_heads)[:, None] * DIM + channel
        written = (position < stop)[:, None] & (channel < DIM)
        scores = scores_of(q, tl.load(keys + offset, written, 0.0), scale, soft_cap)
        if MASKED:
            visible = (position[None, :] >= first_key[:, None]) & (position[None, :] < kv_len[:, None])
            scores = tl.where(visible & (position < stop)[None, :], scores, float("-inf"))
        total, top, mass = accumulate(total, top, mass, scores, tl.load(values + offset, written, 0.0))
    return total, top, mass
