"""Attention for rows with several queries: prompts, and images that are being denoised."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.device import capability
from omni_backend.ops.kernels.launch import launch
from omni_backend.ops.kernels.softmax import (
    LOG2_E,
    NO_WINDOW,
    TILE_COLUMNS,
    PagedKV,
    accumulate,
    over_pages,
    padded_dim,
)

_LOG2_E = tl.constexpr(LOG2_E)
_STRIDES = ["q_stride", "k_stride", "v_stride", "page_stride"]
_DENSE_STRIDES = ["dense_row", "dense_head", "dense_token", "lse_row", "lse_head", "lse_token"]


class Tiling(NamedTuple):
    rows: int  # queries in a tile
    keys: int  # in one turn of its loop
    warps: int
    stages: int


def tiling(head_dim: int, itemsize: int, device: torch.device) -> Tiling:
    """What fits the GPU's shared memory and, by the compiler's report, its registers. None has been timed."""
    if itemsize == 4:  # exact products of float32 run outside the tensor cores
        return Tiling(16, 16, 4, 1)
    if padded_dim(head_dim) > 128:
        return Tiling(64, 32, 4, 2)
    roomy = capability(device) in ((9, 0), (10, 0), (10, 3))  # these have 227 KB of shared memory
    return Tiling(128, 64, 8, 3) if roomy else Tiling(128, 32, 8, 2)


@triton.jit(do_not_specialize=[*_STRIDES, *_DENSE_STRIDES, "merges", "window", "heads", "kv_heads"])
def _attend(
    queries: tl.tensor,
    own_keys: tl.tensor,
    own_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    kv_lens: tl.tensor,
    tiles: tl.tensor,
    dense: tl.tensor,
    lse: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    page_stride: tl.tensor,
    dense_row: tl.tensor,
    dense_head: tl.tensor,
    dense_token: tl.tensor,
    lse_row: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    merges: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    head = tl.program_id(0)
    tile = tiles + (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_COLUMNS  # a prompt's longest tiles start first
    count = tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    paged = tl.load(tile + 3).to(tl.int32)
    row_start = tl.load(tile + 4)
    row = tl.arange(0, ROWS)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    token = tl.load(tile) + tl.minimum(row, count - 1)
    inside = (row < count)[:, None] & (channel < DIM)
    q = tl.load(queries + (token[:, None] * q_stride + head) * DIM + channel, inside, 0.0)
    kv_len = tl.load(kv_lens + token).to(tl.int32)
    shortest, longest = tl.min(kv_len), tl.max(kv_len)
    oldest = tl.maximum(shortest - window, 0)
    kv_head = head // (heads // kv_heads)

    # A dense call's output and log-sum-exp are an online softmax's state, with a mass of 1.
    batch = tl.where(merges > 0, tl.load(tile + 5), -1)
    merged = row < tl.where(batch >= 0, count, 0)
    place = token - row_start
    at = (batch * dense_row + head * dense_head + place[:, None] * dense_token) * DIM + channel
    total = tl.load(dense + at, merged[:, None] & (channel < DIM), 0.0).to(tl.float32)
    top = tl.load(lse + batch * lse_row + head * lse_head + place * lse_token, merged, -1e30) * _LOG2_E
    mass = merged.to(tl.float32)

    # Every query sees the keys before `common`, so those need no mask.
    common = tl.where(longest > window, oldest, tl.minimum(shortest, paged) // KEYS * KEYS)
    keys, values, pages = keys + kv_head * DIM, values + kv_head * DIM, pages + tl.load(tile + 2)
    total, top, mass = over_pages(
        total, top, mass, q, kv_len, window, keys, values, pages, page_stride, oldest, common, scale,
        kv_heads, DIM, BLOCK_SIZE, KEYS, PADDED_DIM, False,
    )  # fmt: skip
    total, top, mass = over_pages(
        total, top, mass, q, kv_len, window, keys, values, pages, page_stride, common, tl.minimum(longest, paged),
        scale, kv_heads, DIM, BLOCK_SIZE, KEYS, PADDED_DIM, True,
    )  # fmt: skip

    own_stop = tl.where(batch >= 0, 0, longest)
    for first in range(tl.maximum(oldest, paged), own_stop, KEYS):
        number = first + tl.arange(0, KEYS)
        own = (row_start + number - paged)[:, None]
        present = (number < own_stop)[:, None] & (channel < DIM)
        k = tl.load(own_keys + (own * k_stride + kv_head) * DIM + channel, present, 0.0)
        v = tl.load(own_values + (own * v_stride + kv_head) * DIM + channel, present, 0.0)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        distance = kv_len[:, None] - number[None, :]
        scores = tl.where((distance > 0) & (distance <= window), scores, float("-inf"))
        total, top, mass = accumulate(total, top, mass, scores, v)
    tl.store(out + (token[:, None] * heads + head) * DIM + channel, total / tl.maximum(mass, 1e-30)[:, None], inside)


def tiled_attention(
    q: Tensor,
    paged: PagedKV,
    tiles: Tensor,
    out: Tensor,
    own: tuple[Tensor, Tensor] | None = None,
    dense: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Over the pages, and then over the step's `own` keys and values.

    `dense` is the output and log-sum-exp of a dense call over those. Tiles that name a row of it go on from there.
    """
    (_, heads, dim), sizes = q.shape, tiling(q.shape[2], q.itemsize, q.device)
    # What is absent has a stand-in that is never read, so that one compiled kernel serves every kind of step.
    (k, v), (found, lse) = own or (q, q), dense or (q[None], q.new_empty((1, 1, 1), dtype=torch.float32))
    launch(
        _attend,
        (heads, len(tiles)),
        *(q, k, v, paged.keys, paged.values, paged.pages, paged.kv_lens, tiles, found, lse, out),
        *(q.stride(0) // dim, k.stride(0) // dim, v.stride(0) // dim, paged.page_stride),
        *(stride // dim for stride in found.stride()[:3]),
        *(*lse.stride(), int(dense is not None), paged.window or NO_WINDOW, dim**-0.5 * LOG2_E),
        *(heads, paged.keys.shape[1], dim, paged.block_size, sizes.rows, sizes.keys, padded_dim(dim)),
        num_warps=sizes.warps,
        num_stages=sizes.stages,
    )
