"""Computes attention for decoding, where each sequence has one query. The method is split-KV, or flash-decoding.

Each sequence's keys are cut into splits, and a longer sequence gets more splits. The splits run in parallel. So even a
few sequences fill the GPU, and one long sequence among many short ones does not determine the step's time. A second
kernel merges each sequence's splits.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from omni_backend.ops.device import multiprocessors
from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.kernels.softmax import NO_WINDOW, PagedKV, add_sink, over_pages, padded_dim

PROGRAMS_PER_MULTIPROCESSOR = 4
MIN_SPLIT_KEYS = 64
MAX_SPLITS = 64  # the most splits of one sequence
MERGED_ELEMENTS = 8192  # the elements that one program of `_merge_splits` loads

# The table of splits has one row for each split. A sequence's rows are consecutive. The columns are:
#   0  the index of the sequence's query among the step's tokens
#   1  the number of the sequence's splits; 0 in a graph's padding
#   2  where the sequence's pages start in `PagedKV.pages`
#   3  this split's index within its sequence
SPLIT_COLUMNS = tl.constexpr(4)

Ints = NDArray[np.int64]


def target_splits(device: torch.device, kv_heads: int) -> int:
    """Returns how many splits keep the device busy. Each split launches one program for each KV head."""
    return -(-PROGRAMS_PER_MULTIPROCESSOR * multiprocessors(device) // kv_heads)


def max_splits(sequences: int, target: int) -> int:
    """Returns the most rows that `plan_splits` makes for so many sequences."""
    return min(sequences + target, sequences * MAX_SPLITS)


def plan_splits(tokens: Ints, first_pages: Ints, kv_lens: Ints, target: int) -> Ints:
    """Returns the table of splits. The arrays have an entry for each sequence."""
    split_keys = max(-(-int(kv_lens.sum()) // target), MIN_SPLIT_KEYS)
    counts = (-(-kv_lens // split_keys)).clip(1, MAX_SPLITS)
    first_rows = counts.cumsum() - counts
    table = np.column_stack([tokens, counts, first_pages, -first_rows]).repeat(counts, axis=0)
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
    sinks: tl.tensor,
    parts: tl.tensor,
    lse: tl.tensor,
    q_stride: tl.tensor,
    page_stride: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor,
    group: tl.tensor,
    kv_heads: tl.tensor,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> None:
    """Computes attention over one split, for the `group` query heads that share one KV head.

    Each of those heads is one row of the tile. The split's output goes to `parts`, and its log-sum-exp to `lse`.
    """
    kv_head = tl.program_id(0)
    entry = table + tl.program_id(1) * SPLIT_COLUMNS
    splits = tl.load(entry + 1).to(tl.int32)
    if splits == 0:
        return
    token = tl.load(entry)
    pages += tl.load(entry + 2)
    split = tl.load(entry + 3).to(tl.int32)

    row = tl.arange(0, ROWS)
    channel = tl.arange(0, PADDED_DIM)[None, :]
    head = kv_head * group + row
    inside = (row < group)[:, None] & (channel < DIM)
    q = tl.load(queries + (token * q_stride + head[:, None]) * DIM + channel, inside, 0.0)
    kv_len = tl.load(kv_lens + token).to(tl.int32)
    first_key = tl.maximum(kv_len - window, 0)
    # The keys in each split: an equal share of the visible keys, rounded up to a multiple of KEYS.
    split_keys = ((kv_len - first_key + splits - 1) // splits + KEYS - 1) // KEYS * KEYS
    start = first_key + split * split_keys
    stop = tl.minimum(kv_len, start + split_keys)

    # The state of the online softmax: the weighted sum of values, the highest score, and the sum of weights.
    total = tl.full((ROWS, PADDED_DIM), 0.0, tl.float32)
    top = tl.full((ROWS,), -1e30, tl.float32)
    mass = tl.full((ROWS,), 0.0, tl.float32)
    zeros = tl.full((ROWS,), 0, tl.int32)
    keys += kv_head * DIM
    values += kv_head * DIM
    total, top, mass = over_pages(
        total, top, mass, q, zeros + first_key, zeros + kv_len, keys, values, pages, page_stride,
        start=start, stop=stop, scale=scale, soft_cap=soft_cap, kv_heads=kv_heads,
        DIM=DIM, BLOCK_SIZE=BLOCK_SIZE, KEYS=KEYS, PADDED_DIM=PADDED_DIM, MASKED=True,
    )  # fmt: skip
    if sinks is not None:  # only a sequence's first split counts its sinks
        sink = tl.load(sinks + head, (row < group) & (split == 0), float("-inf"))
        total, top, mass = add_sink(total, top, mass, sink)

    mass = tl.maximum(mass, 1e-30)  # a split may have no keys
    part = tl.program_id(1) * kv_heads * group + head
    tl.store(parts + part[:, None] * DIM + channel, total / mass[:, None], inside)
    tl.store(lse + part, top + tl.log2(mass), row < group)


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
    """Merges each sequence's splits by their log-sum-exp. The program of the sequence's first split does it."""
    entry = table + tl.program_id(0) * SPLIT_COLUMNS
    splits = tl.load(entry + 1).to(tl.int32)
    if (splits == 0) | (tl.load(entry + 3) > 0):
        return
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    split = tl.arange(0, MAX_SPLITS)[None, :]
    channel = tl.arange(0, PADDED_DIM)[None, :]
    part = (tl.program_id(0) + split) * heads + head
    present = (head < heads) & (split < splits)
    logs = tl.load(lse + part, present, -3e30)
    weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
    offset = part[:, :, None] * DIM + channel[:, None, :]
    outputs = tl.load(parts + offset, present[:, :, None] & (channel < DIM)[:, None, :], 0.0)
    merged = tl.sum(outputs * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(out + (tl.load(entry) * heads + head) * DIM + channel, merged, (head < heads) & (channel < DIM))


def _keys_per_iteration(itemsize: int, padded_head_dim: int) -> int:
    if itemsize == 4:
        return 16
    return 64 if padded_head_dim <= 128 else 32


def decode_attention(q: Tensor, paged: PagedKV, table: Tensor, out: Tensor) -> None:
    """Writes the attention of the queries that `table` names into `out`.

    The launches depend only on the table's length, so one graph serves every length of sequence.
    """
    _, heads, dim = q.shape
    kv_heads = paged.keys.shape[1]
    group = heads // kv_heads
    padded = padded_dim(dim)
    parts = q.new_empty(len(table), heads, dim, dtype=torch.float32)
    lse = q.new_empty(len(table), heads, dtype=torch.float32)
    launch(
        _decode,
        (kv_heads, len(table)),
        queries=q,
        keys=paged.keys,
        values=paged.values,
        pages=paged.pages,
        kv_lens=paged.kv_lens,
        table=table,
        sinks=paged.sinks,
        parts=parts,
        lse=lse,
        q_stride=q.stride(0) // dim,
        page_stride=paged.page_stride,
        window=paged.window or NO_WINDOW,
        scale=paged.scale,
        soft_cap=paged.soft_cap,
        group=group,
        kv_heads=kv_heads,
        DIM=dim,
        BLOCK_SIZE=paged.block_size,
        ROWS=padded_dim(group),
        KEYS=_keys_per_iteration(q.itemsize, padded),
        PADDED_DIM=padded,
        num_warps=4,
        num_stages=2,
    )
    rows = rows_per_program(MAX_SPLITS * padded, MERGED_ELEMENTS)
    launch(
        _merge_splits,
        (len(table), triton.cdiv(heads, rows)),
        parts=parts,
        lse=lse,
        table=table,
        out=out,
        heads=heads,
        DIM=dim,
        ROWS=rows,
        PADDED_DIM=padded,
        MAX_SPLITS=MAX_SPLITS,
    )
