"""Attention for a few queries, as in decoding. The lanes of a vector go to channels, or to keys."""

from typing import NamedTuple

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Floats, Ints
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
    Vectors,
    as_floats,
    inline,
    jit,
    lane_indices,
    load,
    offset,
    splat,
    stack_floats,
    stack_ints,
    stack_vectors,
    store,
)
from omni_backend.ops.native.kernels.pages import (
    CHUNK_KEYS,
    KEY_STRIDE,
    Chunk,
    Piece,
    copy_chunk,
    head_of,
    of_later_head,
    prefetch_keys,
    visible_keys,
    visible_to_any,
)
from omni_backend.ops.native.kernels.softmax import LOWEST_SCORE, initial_softmax, only_visible, soft_capped
from omni_backend.ops.native.kernels.vectors import (
    add_neighbours,
    exp,
    largest_lane,
    maximum,
    parts,
    read,
    sum_lanes,
    write,
)

FEW_QUERIES = LANES // 2  # of one KV head
MAX_QUERIES = 128  # of all of a task's KV heads
QUERY_FLOATS = MAX_QUERIES * MAX_HEAD_DIM
CHUNK_VECTORS = CHUNK_KEYS // LANES
TREE_NODES = 2 * LANES
VALUE_SUMS = 4  # independent sums, so that each addition need not wait for the one before


class Queries(NamedTuple):
    """Holds the running softmax of some queries."""

    channels: Floats  # [queries, head_dim], already scaled
    weighted: Floats  # [queries, head_dim]: the weighted sum of the values
    peaks: Vectors  # the highest score, in all lanes
    totals: Vectors  # the sum of the weights, spread over the lanes
    first_keys: Ints
    end_keys: Ints


@jit
def _score_keys(query: Floats, keys: Floats, head_dim: int) -> Vector:
    """Returns one query's scores with LANES keys."""
    tree = stack_vectors(TREE_NODES)  # the leaves are in the second half, and the root is at 1
    for key in range(LANES):
        tree[LANES + key] = splat(0)
    for channel in range(0, head_dim, LANES):
        channels = load(query, channel)
        for key in range(LANES):
            tree[LANES + key] += channels * load(keys, key * KEY_STRIDE + channel)
    for node in range(LANES - 1, 0, -1):
        tree[node] = add_neighbours(tree[2 * node], tree[2 * node + 1])
    return tree[1]


@jit
def _add_values(weighted: Floats, fade: Vector, weights: Floats, chunk: Chunk, head_dim: int) -> None:
    sums = stack_vectors(VALUE_SUMS)
    for channel in range(0, head_dim, LANES):
        for index in range(VALUE_SUMS):
            sums[index] = splat(0)
        for key in range(0, chunk.length, VALUE_SUMS):
            for index in range(VALUE_SUMS):
                sums[index] += load(chunk.values, (key + index) * KEY_STRIDE + channel) * weights[key + index]
        result = load(weighted, channel) * fade
        for index in range(VALUE_SUMS):
            result += sums[index]
        store(weighted, channel, result)


@inline
def _of_head(queries: Queries, piece: Piece, index: int) -> Queries:
    """Returns the queries of one of a task's KV heads."""
    first = index * piece.queries
    return Queries(
        channels=offset(queries.channels, first * piece.args.head_dim),
        weighted=offset(queries.weighted, first * piece.args.head_dim),
        peaks=offset(queries.peaks, first),
        totals=offset(queries.totals, first),
        first_keys=offset(queries.first_keys, first),
        end_keys=offset(queries.end_keys, first),
    )


@jit
def _start(piece: Piece, queries: Queries) -> None:
    args = piece.args
    for query in range(piece.queries):
        source = head_of(piece, args.q, query)
        for channel in range(0, args.head_dim, LANES):
            store(queries.channels, query * args.head_dim + channel, read(source, channel) * args.scale)
            store(queries.weighted, query * args.head_dim + channel, splat(0))
        peak, total = initial_softmax(piece, query)
        first_key, end_key = visible_keys(piece, query)
        queries.peaks[query] = splat(peak)
        queries.totals[query] = splat(total / LANES)
        queries.first_keys[query] = first_key
        queries.end_keys[query] = end_key


@jit
def _absorb(piece: Piece, kv_heads: int, queries: Queries, chunk: Chunk) -> None:
    """Adds one chunk to the running softmax of one KV head. Meanwhile it prefetches later keys for all of them."""
    head_dim = piece.args.head_dim
    soft_cap = piece.args.soft_cap
    scores = stack_vectors(CHUNK_VECTORS)
    vectors = parts(chunk.length, LANES)
    share = parts(CHUNK_KEYS, kv_heads * piece.queries * vectors)  # the keys to prefetch with each vector of scores
    ahead = chunk.prefetch_first
    for query in range(piece.queries):
        channels = offset(queries.channels, query * head_dim)
        first_key = splat(queries.first_keys[query] - chunk.first)
        end_key = splat(queries.end_keys[query] - chunk.first)
        peak = queries.peaks[query]
        for part in range(vectors):
            prefetch_keys(piece, kv_heads, ahead, min(ahead + share, chunk.prefetch_end))
            ahead += share
            score = _score_keys(channels, offset(chunk.keys, part * LANES * KEY_STRIDE), head_dim)
            scores[part] = soft_capped(score, soft_cap) if soft_cap else score
            key = lane_indices() + part * LANES
            peak = maximum(only_visible(scores[part], key, first_key, end_key, LOWEST_SCORE), peak)
        peak = splat(largest_lane(peak))
        fade = exp(queries.peaks[query] - peak)
        total = queries.totals[query] * fade
        for part in range(vectors):
            key = lane_indices() + part * LANES
            scores[part] = only_visible(exp(scores[part] - peak), key, first_key, end_key, 0)
            total += scores[part]
        queries.peaks[query] = peak
        queries.totals[query] = total
        _add_values(offset(queries.weighted, query * head_dim), fade, as_floats(scores), chunk, head_dim)


@jit
def _finish(piece: Piece, queries: Queries) -> None:
    args = piece.args
    for query in range(piece.queries):
        out = head_of(piece, args.out, query)
        total = sum_lanes(queries.totals[query])
        for channel in range(0, args.head_dim, LANES):
            write(out, channel, load(queries.weighted, query * args.head_dim + channel) / total)


@inline
def start_heads(piece: Piece, kv_heads: int, queries: Queries) -> None:
    for index in range(kv_heads):
        _start(of_later_head(piece, index), _of_head(queries, piece, index))


@inline
def finish_heads(piece: Piece, kv_heads: int, queries: Queries) -> None:
    for index in range(kv_heads):
        _finish(of_later_head(piece, index), _of_head(queries, piece, index))


@jit
def attend_few(piece: Piece, kv_heads: int, keys: Floats, values: Floats) -> None:
    """Attends with a piece's tokens in so many KV heads. All heads take a chunk in turn, since they share its pages."""
    queries = Queries(
        channels=stack_floats(QUERY_FLOATS),
        weighted=stack_floats(QUERY_FLOATS),
        peaks=stack_vectors(MAX_QUERIES),
        totals=stack_vectors(MAX_QUERIES),
        first_keys=stack_ints(MAX_QUERIES),
        end_keys=stack_ints(MAX_QUERIES),
    )
    start, end = visible_to_any(piece, 0, piece.queries)
    prefetch_keys(piece, kv_heads, start, min(start + CHUNK_KEYS, end))
    start_heads(piece, kv_heads, queries)
    for first in range(start, end, CHUNK_KEYS):
        count = min(CHUNK_KEYS, end - first)
        for index in range(kv_heads):
            prefetch_first = first + CHUNK_KEYS + index * CHUNK_KEYS // kv_heads
            prefetch_end = first + CHUNK_KEYS + (index + 1) * CHUNK_KEYS // kv_heads
            chunk = Chunk(keys, values, first, count, prefetch_first, min(prefetch_end, end))
            copy_chunk(of_later_head(piece, index), first, count, keys, values)
            _absorb(piece, kv_heads, _of_head(queries, piece, index), chunk)
    finish_heads(piece, kv_heads, queries)
