"""Finds the queries, keys and values of one task of attention."""

from typing import NamedTuple

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Array, Attention, Floats, Ints
from omni_backend.ops.native.kernels.language import (
    CACHE_LINE,
    LANES,
    inline,
    jit,
    prefetch,
    splat,
    store,
)
from omni_backend.ops.native.kernels.vectors import from_column, read, row_of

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
def _key_and_value(piece: Piece, key: int) -> tuple[Array, Array]:
    args = piece.args
    column = piece.kv_head * args.head_dim
    if key < piece.paged:
        page, slot = divmod(key, args.block_size)
        slot += piece.pages[page] * args.page_stride
        return from_column(row_of(args.paged_keys, slot), column), from_column(row_of(args.paged_values, slot), column)
    token = piece.first_token + key - piece.paged
    return from_column(row_of(args.k, token), column), from_column(row_of(args.v, token), column)


@jit
def copy_chunk(piece: Piece, first: int, count: int, keys: Floats, values: Floats) -> None:
    """Copies some keys and values as float32, and pads them with zeros to a whole number of vectors."""
    head_dim = piece.args.head_dim
    for index in range(count):
        key, value = _key_and_value(piece, first + index)
        for channel in range(0, head_dim, LANES):
            store(keys, index * KEY_STRIDE + channel, read(key, channel))
            store(values, index * KEY_STRIDE + channel, read(value, channel))
    for index in range(count, count + -count % LANES):
        for channel in range(0, head_dim, LANES):
            store(keys, index * KEY_STRIDE + channel, splat(0))
            store(values, index * KEY_STRIDE + channel, splat(0))


@jit
def prefetch_keys(piece: Piece, first: int, end: int) -> None:
    """Starts to fetch some keys and their values."""
    for index in range(first, end):
        key, value = _key_and_value(piece, index)
        for byte in range(0, piece.args.head_dim * key.itemsize, CACHE_LINE):
            prefetch(key.address + byte)
            prefetch(value.address + byte)
