"""Attention for many queries. Each has a lane, so keys and values are only broadcast, and no sum crosses lanes."""

from typing import NamedTuple

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Floats
from omni_backend.ops.native.kernels.language import (
    LANES,
    TARGET,
    Vector,
    Vectors,
    as_floats,
    inline,
    jit,
    load,
    offset,
    splat,
    stack_floats,
    stack_vectors,
    where,
)
from omni_backend.ops.native.kernels.pages import (
    CHUNK_KEYS,
    KEY_STRIDE,
    Chunk,
    Piece,
    copy_chunk,
    head_of,
    prefetch_keys,
    visible_keys,
    visible_to_any,
)
from omni_backend.ops.native.kernels.softmax import LOWEST_SCORE, initial_softmax, only_visible, soft_capped
from omni_backend.ops.native.kernels.vectors import (
    copy_row,
    exp,
    float32_rows,
    largest_lane,
    maximum,
    parts,
    write,
)

PIECE_QUERIES = 128
GROUP_QUERIES = 2 * LANES
MAX_GROUPS = PIECE_QUERIES // GROUP_QUERIES
BAND = min(TARGET.registers // 4, LANES)  # keys or channels whose sums stay in registers
BAND_SUMS = 2 * BAND
GROUP_SCORES = 2 * CHUNK_KEYS
PIECE_VECTORS = 2 * MAX_GROUPS
PIECE_CHANNELS = PIECE_VECTORS * MAX_HEAD_DIM


class Group(NamedTuple):
    """Holds the running softmax of two vectors of queries. Each field has two vectors, or two for each channel."""

    queries: Vectors
    weighted: Vectors  # the weighted sum of the values
    peak: Vectors  # the highest score
    total: Vectors  # the sum of the weights
    first_key: Vectors
    end_key: Vectors


@inline
def _sum_band(sums: Vectors, x: Floats, across: int, along: int, vectors: Vectors, depth: int, width: int) -> None:
    """Adds `x[i * across + d * along] * vectors[d]` to `sums[i]`, for each i in a band and each d below `depth`."""
    for step in range(depth):
        for index in range(BAND):
            value = x[index * across + step * along]
            for half in range(width):
                sums[2 * index + half] += vectors[2 * step + half] * value


@jit
def _weigh_scores(group: Group, half: int, scores: Vectors, chunk: Chunk, soft_cap: float) -> Vector:
    """Turns one vector of queries' scores into weights. Returns the factor by which the earlier weights fade."""
    first_key = group.first_key[half] - chunk.first
    end_key = group.end_key[half] - chunk.first
    if soft_cap:
        for key in range(chunk.length):
            scores[2 * key + half] = soft_capped(scores[2 * key + half], soft_cap)
    is_masked = largest_lane(first_key) > 0 or largest_lane(chunk.length - end_key) > 0
    if is_masked:
        for key in range(chunk.length):
            scores[2 * key + half] = only_visible(scores[2 * key + half], splat(key), first_key, end_key, LOWEST_SCORE)
    peak = group.peak[half]
    for key in range(chunk.length):
        peak = maximum(scores[2 * key + half], peak)
    total = splat(0)
    for key in range(chunk.length):
        score = scores[2 * key + half]
        weight = where(score == LOWEST_SCORE, 0, exp(score - peak))
        scores[2 * key + half] = weight
        total += weight
    fade = exp(group.peak[half] - peak)
    group.total[half] = group.total[half] * fade + total
    group.peak[half] = peak
    return fade


@inline
def _absorb(piece: Piece, group: Group, chunk: Chunk, width: int) -> None:
    """Adds one chunk to a group's running softmax. `width` counts its vectors of queries, and must be a constant."""
    head_dim = piece.args.head_dim
    scores = stack_vectors(GROUP_SCORES)
    sums = stack_vectors(BAND_SUMS)
    fades = stack_vectors(2)
    for key in range(0, chunk.length, BAND):
        ahead = chunk.prefetch_first + key
        if ahead < chunk.prefetch_end:
            prefetch_keys(piece, 1, ahead, min(ahead + BAND, chunk.prefetch_end))
        for index in range(BAND_SUMS):
            sums[index] = splat(0)
        _sum_band(sums, offset(chunk.keys, key * KEY_STRIDE), KEY_STRIDE, 1, group.queries, head_dim, width)
        for index in range(BAND):
            for half in range(width):
                scores[2 * (key + index) + half] = sums[2 * index + half]
    for half in range(width):
        fades[half] = _weigh_scores(group, half, scores, chunk, piece.args.soft_cap)
    for channel in range(0, head_dim, BAND):
        weighted = offset(group.weighted, 2 * channel)
        for index in range(BAND):
            for half in range(width):
                sums[2 * index + half] = weighted[2 * index + half] * fades[half]
        _sum_band(sums, offset(chunk.values, channel), 1, KEY_STRIDE, scores, chunk.length, width)
        for index in range(BAND):
            for half in range(width):
                weighted[2 * index + half] = sums[2 * index + half]


@inline
def _group_of(groups: Group, index: int, head_dim: int) -> Group:
    return Group(
        queries=offset(groups.queries, 2 * index * head_dim),
        weighted=offset(groups.weighted, 2 * index * head_dim),
        peak=offset(groups.peak, 2 * index),
        total=offset(groups.total, 2 * index),
        first_key=offset(groups.first_key, 2 * index),
        end_key=offset(groups.end_key, 2 * index),
    )


@jit
def _start_group(piece: Piece, group: Group, first_query: int) -> None:
    """Gives each of a group's queries its lane. Lanes beyond the piece's last query repeat that one."""
    args = piece.args
    channels = stack_floats(MAX_HEAD_DIM)
    for index in range(2 * args.head_dim):
        group.weighted[index] = splat(0)
    remaining = piece.queries - first_query
    for lane in range(GROUP_QUERIES if remaining > LANES else LANES):
        query = first_query + min(lane, remaining - 1)
        copy_row(float32_rows(channels, args.head_dim), head_of(piece, args.q, query), args.head_dim)
        for channel in range(args.head_dim):
            as_floats(group.queries)[channel * GROUP_QUERIES + lane] = channels[channel] * args.scale
        peak, total = initial_softmax(piece, query)
        first_key, end_key = visible_keys(piece, query)
        as_floats(group.peak)[lane] = peak
        as_floats(group.total)[lane] = total
        as_floats(group.first_key)[lane] = first_key
        as_floats(group.end_key)[lane] = end_key


@jit
def _finish_group(piece: Piece, group: Group, first_query: int) -> None:
    args = piece.args
    channels = stack_floats(MAX_HEAD_DIM)
    for lane in range(min(GROUP_QUERIES, piece.queries - first_query)):
        for channel in range(args.head_dim):
            channels[channel] = as_floats(group.weighted)[channel * GROUP_QUERIES + lane]
        out = head_of(piece, args.out, first_query + lane)
        share = 1 / as_floats(group.total)[lane]
        for channel in range(0, args.head_dim, LANES):
            write(out, channel, load(channels, channel) * share)


@jit
def attend_many(piece: Piece, keys: Floats, values: Floats) -> None:
    head_dim = piece.args.head_dim
    groups = Group(
        queries=stack_vectors(PIECE_CHANNELS),
        weighted=stack_vectors(PIECE_CHANNELS),
        peak=stack_vectors(PIECE_VECTORS),
        total=stack_vectors(PIECE_VECTORS),
        first_key=stack_vectors(PIECE_VECTORS),
        end_key=stack_vectors(PIECE_VECTORS),
    )
    group_count = parts(piece.queries, GROUP_QUERIES)
    for index in range(group_count):
        _start_group(piece, _group_of(groups, index, head_dim), index * GROUP_QUERIES)

    start, end = visible_to_any(piece, 0, piece.queries)
    for first in range(start, end, CHUNK_KEYS):
        count = min(CHUNK_KEYS, end - first)
        copy_chunk(piece, first, count, keys, values)
        for index in range(group_count):
            group = _group_of(groups, index, head_dim)
            is_wide = piece.queries - index * GROUP_QUERIES > LANES
            end_keys = maximum(group.end_key[0], group.end_key[1]) if is_wide else group.end_key[0]
            seen = min(count, int(largest_lane(end_keys)) - first)
            if seen <= 0:
                continue
            chunk = Chunk(keys, values, first, seen, first + CHUNK_KEYS, end if index == group_count - 1 else 0)
            if is_wide:
                _absorb(piece, group, chunk, 2)
            else:
                _absorb(piece, group, chunk, 1)

    for index in range(group_count):
        _finish_group(piece, _group_of(groups, index, head_dim), index * GROUP_QUERIES)
