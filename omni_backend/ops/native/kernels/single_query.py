"""Attention for one token whose heads each have a KV head of their own, as in Whisper's decoding.

Such a query uses each key and value once, so this reads them where they lie, and is bound by memory alone. It takes a
block of up to LANES keys in all of its heads, and then the block's values. Meanwhile it prefetches the next block.
"""

from omni_backend.ops.native.arguments import Array, Floats
from omni_backend.ops.native.kernels.few_queries import (
    MAX_QUERIES,
    QUERY_FLOATS,
    TREE_NODES,
    VALUE_SUMS,
    Queries,
    finish_heads,
    start_heads,
)
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
    inline,
    jit,
    lane_indices,
    load,
    offset,
    prefetch,
    splat,
    stack_floats,
    stack_ints,
    stack_vectors,
    store,
    where,
)
from omni_backend.ops.native.kernels.pages import Piece, Run, run_at, visible_keys
from omni_backend.ops.native.kernels.softmax import soft_capped
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    add_neighbours,
    exp,
    from_column,
    largest_lane,
    maximum,
    read,
    row_of,
    with_itemsize,
)


@inline
def _read_ahead(rows: Array, row: int, column: int, ahead: int) -> Vector:
    """Reads a vector, and prefetches what lies `ahead` bytes after it."""
    source = from_column(row_of(rows, row), column)
    prefetch(source.address + ahead)
    return read(source, 0)


@inline
def _scores(query: Floats, keys: Array, count: int, head_dim: int, ahead: int) -> Vector:
    """Returns one head's scores. The lanes from `count` on repeat the last key's."""
    tree = stack_vectors(TREE_NODES)  # the leaves are in the second half, and the root is at 1
    for key in range(LANES):
        tree[LANES + key] = splat(0)
    for channel in range(0, head_dim, LANES):
        channels = load(query, channel)
        for key in range(LANES):
            tree[LANES + key] += channels * _read_ahead(keys, min(key, count - 1), channel, ahead)
    for node in range(LANES - 1, 0, -1):
        tree[node] = add_neighbours(tree[2 * node], tree[2 * node + 1])
    return tree[1]


@inline
def _add_values(
    weighted: Floats, fade: Vector, weights: Floats, values: Array, count: int, head_dim: int, ahead: int
) -> None:
    sums = stack_vectors(VALUE_SUMS)
    for channel in range(0, head_dim, LANES):
        for index in range(VALUE_SUMS):
            sums[index] = splat(0)
        for key in range(LANES):
            sums[key % VALUE_SUMS] += _read_ahead(values, min(key, count - 1), channel, ahead) * weights[key]
        result = load(weighted, channel) * fade
        for index in range(VALUE_SUMS):
            result += sums[index]
        store(weighted, channel, result)


@inline
def _absorb(piece: Piece, heads: int, queries: Queries, block: Run, count: int, ahead: int, itemsize: int) -> None:
    """Adds a block to each head's running softmax. `itemsize` must be a constant."""
    head_dim = piece.args.head_dim
    soft_cap = piece.args.soft_cap
    weights = stack_floats(LANES)
    is_key = lane_indices() < splat(count)
    for head in range(heads):
        column = head * head_dim
        keys = from_column(with_itemsize(block.keys, itemsize), column)
        values = from_column(with_itemsize(block.values, itemsize), column)
        scores = _scores(offset(queries.channels, column), keys, count, head_dim, ahead)
        if soft_cap:
            scores = soft_capped(scores, soft_cap)
        peak = splat(largest_lane(maximum(scores, queries.peaks[head])))
        fade = exp(queries.peaks[head] - peak)
        own_weights = where(is_key, exp(scores - peak), 0)
        queries.peaks[head] = peak
        queries.totals[head] = queries.totals[head] * fade + own_weights
        store(weights, 0, own_weights)
        _add_values(offset(queries.weighted, column), fade, weights, values, count, head_dim, ahead)


@jit
def attend_single(piece: Piece, heads: int) -> None:
    """Attends with a piece's one query in so many heads."""
    queries = Queries(
        channels=stack_floats(QUERY_FLOATS),
        weighted=stack_floats(QUERY_FLOATS),
        peaks=stack_vectors(MAX_QUERIES),
        totals=stack_vectors(MAX_QUERIES),
        first_keys=stack_ints(MAX_QUERIES),
        end_keys=stack_ints(MAX_QUERIES),
    )
    start_heads(piece, heads, queries)
    first, end = visible_keys(piece, 0)
    while first < end:
        block = run_at(piece, first, min(first + LANES, end))
        first += block.length
        ahead = run_at(piece, first, end).keys.address - block.keys.address if first < end else 0
        is_bfloat16 = block.keys.itemsize == BFLOAT16_BYTES
        if is_bfloat16 and block.length == LANES:  # a constant count makes the rows' addresses cheaper
            _absorb(piece, heads, queries, block, LANES, ahead, BFLOAT16_BYTES)
        elif is_bfloat16:
            _absorb(piece, heads, queries, block, block.length, ahead, BFLOAT16_BYTES)
        else:
            _absorb(piece, heads, queries, block, block.length, ahead, FLOAT32_BYTES)
    finish_heads(piece, heads, queries)
