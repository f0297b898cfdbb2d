"""Computes attention for sequences with several queries: prompts, and images that are being denoised."""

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
    PagedKV,
    accumulate,
    add_sink,
    over_pages,
    padded_dim,
    scores_of,
)

NO_DENSE_CALL = -1
LARGE_SHARED_MEMORY = ((9, 0), (10, 0), (10, 3))  # the compute capabilities that have 227 KB of it
_STRIDES = ["q_stride", "k_stride", "v_stride", "page_stride"]
_DENSE_STRIDES = ["dense_seq", "dense_head", "dense_token", "lse_seq", "lse_head", "lse_token"]


class Tile(NamedTuple):
    """Names the queries that one program takes. It is a row of the table of tiles."""

    first_token: int  # among the step's
    num_queries: int  # 0 in a graph's padding
    first_page: int  # of its sequence, in `PagedKV.pages`
    paged_len: int  # how many of its sequence's keys lie in pages. Any later keys are the step's own.
    first_position: int  # of its first query, in the sequence
    dense_index: int  # of its sequence in the dense call over the step's own keys, or NO_DENSE_CALL


TILE_COLUMNS = tl.constexpr(len(Tile._fields))


class Tiling(NamedTuple):
    queries: int  # in a tile
    keys: int  # in one iteration of its loop
    warps: int
    stages: int


def tiling(head_dim: int, itemsize: int, device: torch.device) -> Tiling:
    """Chooses sizes that fit the GPU's shared memory and, by the compiler's report, its registers. None was timed."""
    if itemsize == 4:  # exact products of float32 run outside the tensor cores
        return Tiling(queries=16, keys=16, warps=4, stages=1)
    if padded_dim(head_dim) > 128:
        return Tiling(queries=64, keys=32, warps=4, stages=2)
    if capability(device) in LARGE_SHARED_MEMORY:
        return Tiling(queries=128, keys=64, warps=8, stages=3)
    return Tiling(queries=128, keys=32, warps=8, stages=2)


@triton.jit(do_not_specialize=[*_STRIDES, *_DENSE_STRIDES, "has_dense", "window", "heads", "kv_heads"])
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
    sinks: tl.tensor,
    out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    page_stride: tl.tensor,
    dense_seq: tl.tensor,
    dense_head: tl.tensor,
    dense_token: tl.tensor,
    lse_seq: tl.tensor,
    lse_head: tl.tensor,
    lse_token: tl.tensor,
    has_dense: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Attends with one head of one tile's queries."""
    head = tl.program_id(0)
    kv_head = head // (heads // kv_heads)
    tile = tiles + (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_COLUMNS  # a prompt's longest tiles start first
    count = tl.load(tile + 1).to(tl.int32)
    if count == 0:
        return
    first_token = tl.load(tile)
    pages += tl.load(tile + 2)
    paged_len = tl.load(tile + 3).to(tl.int32)
    first_position = tl.load(tile + 4).to(tl.int32)
    dense_index = tl.where(has_dense > 0, tl.load(tile + 5), -1)

    row = tl.arange(0, ROWS)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    inside = (row < count)[:, None] & (channel < DIM)
    token = first_token + tl.minimum(row, count - 1)
    position = first_position + tl.minimum(row, count - 1)
    q = tl.load(queries + (token[:, None] * q_stride + head) * DIM + channel, inside, 0.0)
    kv_len = tl.load(kv_lens + token).to(tl.int32)
    first_key = tl.maximum(tl.minimum(kv_len, position + 1) - window, 0)
    start = tl.min(first_key)
    stop = tl.max(kv_len)

    # A dense call's output and log-sum-exp are an online softmax's state, with a mass of 1.
    from_dense = row < tl.where(dense_index >= 0, count, 0)
    in_image = (position - paged_len).to(tl.int64)
    dense_offset = (dense_index * dense_seq + head * dense_head + in_image[:, None] * dense_token) * DIM + channel
    lse_offset = dense_index * lse_seq + head * lse_head + in_image * lse_token
    total = tl.load(dense + dense_offset, from_dense[:, None] & (channel < DIM), 0.0).to(tl.float32)
    top = tl.load(lse + lse_offset, from_dense, -1e30) * LOG2_E
    mass = from_dense.to(tl.float32)

    # Unless the window cuts some keys off, every query sees those before `unmasked_stop`.
    seen_by_all = tl.minimum(tl.min(kv_len), paged_len) // KEYS * KEYS
    unmasked_stop = tl.where(tl.max(first_key) > 0, start, seen_by_all)
    keys += kv_head * DIM
    values += kv_head * DIM
    total, top, mass = over_pages(
        total, top, mass, q, first_key, kv_len, keys, values, pages, page_stride,
        start=start, stop=unmasked_stop, scale=scale, soft_cap=soft_cap, kv_heads=kv_heads,
        DIM=DIM, BLOCK_SIZE=BLOCK_SIZE, KEYS=KEYS, PADDED_DIM=PADDED_DIM, MASKED=False,
    )  # fmt: skip
    total, top, mass = over_pages(
        total, top, mass, q, first_key, kv_len, keys, values, pages, page_stride,
        start=unmasked_stop, stop=tl.minimum(stop, paged_len), scale=scale, soft_cap=soft_cap, kv_heads=kv_heads,
        DIM=DIM, BLOCK_SIZE=BLOCK_SIZE, KEYS=KEYS, PADDED_DIM=PADDED_DIM, MASKED=True,
    )  # fmt: skip

    own_stop = tl.where(dense_index >= 0, 0, stop)
    for first in range(tl.maximum(start, paged_len), own_stop, KEYS):
        key_position = first + tl.arange(0, KEYS)
        key_token = (first_token + key_position - first_position)[:, None]
        present = (key_position < own_stop)[:, None] & (channel < DIM)
        k = tl.load(own_keys + (key_token * k_stride + kv_head) * DIM + channel, present, 0.0)
        v = tl.load(own_values + (key_token * v_stride + kv_head) * DIM + channel, present, 0.0)
        visible = (key_position[None, :] >= first_key[:, None]) & (key_position[None, :] < kv_len[:, None])
        scores = tl.where(visible, scores_of(q, k, scale, soft_cap), float("-inf"))
        total, top, mass = accumulate(total, top, mass, scores, v)

    if sinks is not None:
        total, top, mass = add_sink(total, top, mass, tl.load(sinks + head))
    tl.store(out + (token[:, None] * heads + head) * DIM + channel, total / tl.maximum(mass, 1e-30)[:, None], inside)


def tiled_attention(
    q: Tensor,
    paged: PagedKV,
    tiles: Tensor,
    out: Tensor,
    own: tuple[Tensor, Tensor] | None = None,
    dense: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Attends to the pages, and then to the step's `own` keys and values.

    `dense` is the output and the log-sum-exp of a dense call over `own`. Tiles with a `dense_index` start from those.
    """
    _, heads, dim = q.shape
    sizes = tiling(dim, q.itemsize, q.device)
    # An absent tensor has a stand-in that is never read, so that one compiled kernel serves every kind of step.
    k, v = own or (q, q)
    dense_out, lse = dense or (q[None], q.new_empty((1, 1, 1), dtype=torch.float32))
    launch(
        _attend,
        (heads, len(tiles)),
        queries=q,
        own_keys=k,
        own_values=v,
        keys=paged.keys,
        values=paged.values,
        pages=paged.pages,
        kv_lens=paged.kv_lens,
        tiles=tiles,
        dense=dense_out,
        lse=lse,
        sinks=paged.sinks,
        out=out,
        q_stride=q.stride(0) // dim,
        k_stride=k.stride(0) // dim,
        v_stride=v.stride(0) // dim,
        page_stride=paged.page_stride,
        dense_seq=dense_out.stride(0) // dim,
        dense_head=dense_out.stride(1) // dim,
        dense_token=dense_out.stride(2) // dim,
        lse_seq=lse.stride(0),
        lse_head=lse.stride(1),
        lse_token=lse.stride(2),
        has_dense=int(dense is not None),
        window=paged.window or NO_WINDOW,
        scale=paged.scale,
        soft_cap=paged.soft_cap,
        heads=heads,
        kv_heads=paged.keys.shape[1],
        DIM=dim,
        BLOCK_SIZE=paged.block_size,
        ROWS=sizes.queries,
        KEYS=sizes.keys,
        PADDED_DIM=padded_dim(dim),
        num_warps=sizes.warps,
        num_stages=sizes.stages,
    )
