"""Attention for sequences with one query.

Each sequence's keys are split over programs in proportion to their number. So a few sequences fill the GPU, and one
long sequence among many short ones does not set the step's time. A second kernel merges each sequence's splits.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.ops.device import multiprocessors
from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.kernels.softmax import LOG2_E, NO_WINDOW, PagedKV, over_pages, padded_dim

PROGRAMS_PER_MULTIPROCESSOR = 4
MIN_SPLIT_KEYS = 64
MAX_SPLITS = 64  # of one sequence

# The table of splits has a line for each, and a sequence's lines follow each other. Its columns:
#   0  the sequence's query among the step's tokens
#   1  the number of the sequence's splits; 0 in a graph's padding
#   2  where the sequence's pages start in `PagedKV.pages`
#   3  this split's index among the sequence's
SPLIT_COLUMNS = tl.constexpr(4)

Ints = NDArray[np.int64]


def target_splits(device: torch.device, kv_heads: int) -> int:
    """Returns how many splits keep the device busy. Each split is one program for every head of keys."""
    return -(-PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device) // kv_heads)


def max_splits(sequences: int, target: int) -> int:
    """Returns the most lines that `plan_splits` makes for so many sequences."""
    return min(sequences + target, sequences * MAX_SPLITS)


def plan_splits(tokens: Ints, first_pages: Ints, kv_lens: Ints, target: int) -> Ints:
    """Returns the table of splits. The arrays have an entry for each sequence."""
    split_keys = max(-(-int(kv_lens.sum()) // target), MIN_SPLIT_KEYS)
    counts = (-(-kv_lens // split_keys)).clip(1, MAX_SPLITS)
    first_lines = counts.cumsum() - counts
    table = np.column_stack([tokens, counts, first_pages, -first_lines]).repeat(counts, axis=0)
    table[:, 3] += np.arange(len(table))
    return table


@triton.jit(do_not_specialize=["q_stride", "page_stride", "window", "group", "kv_heads"])
def _decode(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    pages: tl.tensor,
    kv_lens: tl.tensor,
    table: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    q_stride: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """The heads that share keys stand where a tile's queries would."""
    kv_head = tl.program_id(0)
    entry = table + tl.program_id(1) * SPLIT_COLUMNS
    splits = tl.load(entry + 1).to(tl.int32)
    if splits == 0:
        return
    token = tl.load(entry)
    split = tl.load(entry + 3).to(tl.int32)
    row = tl.arange(0, ROWS)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    head = kv_head * group + row
    inside = (row < group)[:, None] & (channel < DIM)
    q = tl.load(queries + (token * q_stride + head[:, None]) * DIM + channel, inside, 0.0)
    kv_len = tl.load(kv_lens + token).to(tl.int32)
    oldest = tl.maximum(kv_len - window, 0)
    each = ((kv_len - oldest + splits - 1) // splits + KEYS - 1) // KEYS * KEYS
    start = oldest + split * each
    total, top, mass = over_pages(
        tl.full((ROWS, PADDED_DIM), 0.0, tl.float32), tl.full((ROWS,), -1e30, tl.float32),
        tl.full((ROWS,), 0.0, tl.float32), q, tl.full((ROWS,), 0, tl.int32) + kv_len, window,
        keys + kv_head * DIM, values + kv_head * DIM, pages + tl.load(entry + 2), page_stride,
        start, tl.minimum(kv_len, start + each), scale, kv_heads, DIM, BLOCK_SIZE, KEYS, PADDED_DIM, True,
    )  # fmt: skip
    mass = tl.maximum(mass, 1e-30)  # a split may have no keys
    line = tl.program_id(1) * kv_heads * group + head
    tl.store(parts + line[:, None] * DIM + channel, total / mass[:, None], inside)
    tl.store(lse + line, top + tl.log2(mass), row < group)


@triton.jit(do_not_specialize=["heads"])
def _merge_splits(
    parts: tl.tensor,
    lse: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """The program of a sequence's first split merges them all."""
    entry = table + tl.program_id(0) * SPLIT_COLUMNS
    splits = tl.load(entry + 1).to(tl.int32)
    if (splits == 0) | (tl.load(entry + 3) > 0):
        return
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    split = tl.arange(0, MAX_SPLITS)[None, :]
    channel = tl.arange(0, PADDED_DIM)[None, :]
    line = (tl.program_id(0) + split) * heads + head
    present = (head < heads) & (split < splits)
    logs = tl.load(lse + line, present, -3e30)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    at = line[:, :, None] * DIM + channel[:, None, :]
    found = tl.load(parts + at, present[:, :, None] & (channel < DIM)[:, None, :], 0.0)
    merged = tl.sum(found * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + (tl.load(entry) * heads + head) * DIM + channel, merged, (head < heads) & (channel < DIM))


def decode_attention(q: Tensor, paged: PagedKV, table: Tensor, out: Tensor) -> None:
    """The launch depends only on the length of the table of splits, so one graph serves every length of sequence."""
    _, heads, dim = q.shape
    kv_heads = paged.keys.shape[1]
    group = heads // kv_heads
    padded = padded_dim(dim)
    parts = q.new_empty(len(table), heads, dim, dtype=torch.float32)
    lse = q.new_empty(len(table), heads, dtype=torch.float32)
    keys = 16 if q.itemsize == 4 else 64 if padded <= 128 else 32  # in one turn of the loop
    launch(
        _decode,
        (kv_heads, len(table)),
        *(q, paged.keys, paged.values, paged.pages, paged.kv_lens, table, parts, lse),
        *(q.stride(0) // dim, paged.page_stride, paged.window or NO_WINDOW, dim**-0.5 * LOG2_E),
        *(group, kv_heads, dim, paged.block_size, padded_dim(group), keys, padded),
        num_warps=4,
        num_stages=2,
    )
    rows = rows_per_program(MAX_SPLITS * padded, 8192)
    grid = len(table), triton.cdiv(heads, rows)
    launch(_merge_splits, grid, parts, lse, table, out, heads, dim, rows, padded, MAX_SPLITS)
