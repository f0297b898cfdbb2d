"""Finds the queries, keys and values of one task of attention."""

from typing import NamedTuple

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Array, Attention, Floats, Ints
from omni_backend.ops.native.kernels.language import (
    CACHE_LINE,
    LANES,
    inline,
    jit,
    offset,
    prefetch,
    splat,
    store,
)
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    from_column,
    read,
    row_of,
    with_itemsize,
)

CHUNK_KEYS = 32  # keys and values that are copied into L1 at a time
KEY_STRIDE = MAX_HEAD_DIM + 16  # floats. With a power of two, a chunk's keys would compete for a few cache sets.
CHUNK_FLOATS = CHUNK_KEYS * KEY_STRIDE


class Piece(NamedTuple):
    """Some queries of one sequence that share a KV head. A sequence's queries are counted by token, then by head."""

    args: Attention
    kv_head: int
    first_query: int
    queries: int
    first_token: int  # of the sequence, among the step's tokens
    context: int
    paged: int  # the keys that lie in pages
    pages: Ints
    kv_lens: Ints  # of the sequence's tokens


class Chunk(NamedTuple):
    """Holds copies of some consecutive keys and values of one KV head, in float32."""

    keys: Floats
    values: Floats
    first: int
    length: int
    prefetch_first: int  # the bounds of the later keys that are prefetched meanwhile
    prefetch_end: int


class Run(NamedTuple):
    """Keys and values that lie in consecutive rows: of one page, or of the step's own tokens."""

    keys: Array
    values: Array
    length: int


@inline
def of_later_head(piece: Piece, distance: int) -> Piece:
    return Piece(
        args=piece.args,
        kv_head=piece.kv_head + distance,
        first_query=piece.first_query,
        queries=piece.queries,
        first_token=piece.first_token,
        context=piece.context,
        paged=piece.paged,
        pages=piece.pages,
        kv_lens=piece.kv_lens,
    )


@inline
def token_and_head(piece: Piece, query: int) -> tuple[int, int]:
    """Returns a query's token, counted within its sequence, and its head."""
    sharing = piece.args.heads // piece.args.kv_heads
    token, member = divmod(piece.first_query + query, sharing)
    return token, piece.kv_head * sharing + member


@inline
def head_of(piece: Piece, array: Array, query: int) -> Array:
    """Returns a query's channels in the queries or in the output."""
    token, head = token_and_head(piece, query)
    return from_column(row_of(array, piece.first_token + token), head * piece.args.head_dim)


@inline
def visible_keys(piece: Piece, query: int) -> tuple[int, int]:
    """Returns the first key that a query sees, and the end of those keys."""
    token, _ = token_and_head(piece, query)
    end = piece.kv_lens[token]
    window_end = min(end, piece.context + token + 1)
    return max(window_end - piece.args.window, 0), end


@jit
def visible_to_any(piece: Piece, first_query: int, end_query: int) -> tuple[int, int]:
    """Returns the bounds of the keys that any of these queries sees."""
    first, end = visible_keys(piece, first_query)
    for query in range(first_query + 1, end_query):
        own_first, own_end = visible_keys(piece, query)
        first = min(first, own_first)
        end = max(end, own_end)
    return first, end


@inline
def run_at(piece: Piece, key: int, end: int) -> Run:
    """Returns the longest run that starts at a key and stays below `end`."""
    args = piece.args
    column = piece.kv_head * args.head_dim
    if key >= piece.paged:
        token = piece.first_token + key - piece.paged
        keys = from_column(row_of(args.k, token), column)
        values = from_column(row_of(args.v, token), column)
        return Run(keys, values, end - key)
    page, slot_in_page = divmod(key, args.block_size)
    slot = piece.pages[page] * args.page_stride + slot_in_page
    keys = from_column(row_of(args.paged_keys, slot), column)
    values = from_column(row_of(args.paged_values, slot), column)
    return Run(keys, values, min(args.block_size - slot_in_page, min(piece.paged, end) - key))


@inline
def _copy_run(run: Run, head_dim: int, keys: Floats, values: Floats, itemsize: int) -> None:
    """Copies a run as float32. `itemsize` must be a constant."""
    for index in range(run.length):
        key = row_of(with_itemsize(run.keys, itemsize), index)
        value = row_of(with_itemsize(run.values, itemsize), index)
        for channel in range(0, head_dim, LANES):
            store(keys, index * KEY_STRIDE + channel, read(key, channel))
            store(values, index * KEY_STRIDE + channel, read(value, channel))


@jit
def copy_chunk(piece: Piece, first: int, count: int, keys: Floats, values: Floats) -> None:
    """Copies some keys and values as float32, and pads them with zeros to a whole number of vectors."""
    head_dim = piece.args.head_dim
    copied = 0
    while copied < count:
        run = run_at(piece, first + copied, first + count)
        key_rows = offset(keys, copied * KEY_STRIDE)
        value_rows = offset(values, copied * KEY_STRIDE)
        if run.keys.itemsize == BFLOAT16_BYTES:
            _copy_run(run, head_dim, key_rows, value_rows, BFLOAT16_BYTES)
        else:
            _copy_run(run, head_dim, key_rows, value_rows, FLOAT32_BYTES)
        copied += run.length
    for index in range(count, count + -count % LANES):
        for channel in range(0, head_dim, LANES):
            store(keys, index * KEY_STRIDE + channel, splat(0))
            store(values, index * KEY_STRIDE + channel, splat(0))


@inline
def _prefetch_rows(rows: Array, count: int, width: int) -> None:
    """Goes through memory in rising order, which makes the CPU's own prefetcher join in."""
    for index in range(count):
        for byte in range(0, width * rows.itemsize, CACHE_LINE):
            prefetch(row_of(rows, index).address + byte)


@jit
def prefetch_keys(piece: Piece, kv_heads: int, first: int, end: int) -> None:
    """Starts to fetch some keys and their values, in so many KV heads from the piece's own on."""
    while first < end:
        run = run_at(piece, first, end)
        _prefetch_rows(run.keys, run.length, kv_heads * piece.args.head_dim)
        _prefetch_rows(run.values, run.length, kv_heads * piece.args.head_dim)
        first += run.length
