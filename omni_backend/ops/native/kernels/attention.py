"""The kernel for attention, with a running softmax over chunks of keys.

With many queries, each query has a lane. Keys and values are then only broadcast, and the softmax never crosses lanes.
With few, as in decoding, that would leave most lanes empty, so the lanes go to the channels.
"""

from typing import NamedTuple

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Attention, Floats
from omni_backend.ops.native.kernels.language import (
    LANES,
    TARGET,
    Vector,
    Vectors,
    address_of,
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
    where,
)
from omni_backend.ops.native.kernels.pages import (
    CHUNK_FLOATS,
    CHUNK_KEYS,
    KEY_STRIDE,
    Piece,
    copy_chunk,
    head_of,
    prefetch_keys,
    token_and_head,
    visible_keys,
    visible_to_any,
)
from omni_backend.ops.native.kernels.team import Worker, tasks
from omni_backend.ops.native.kernels.vectors import (
    add_neighbours,
    copy_row,
    exp,
    float32_rows,
    largest_lane,
    maximum,
    parts,
    read,
    sigmoid,
    sum_lanes,
    write,
)

PIECE_QUERIES = 128
LOWEST_SCORE = -1e30

FEW_QUERIES = LANES // 2
FEW_FLOATS = FEW_QUERIES * MAX_HEAD_DIM
CHUNK_VECTORS = CHUNK_KEYS // LANES
TREE_NODES = 2 * LANES
VALUE_SUMS = 4  # independent sums, so that each addition need not wait for the one before

GROUP_QUERIES = 2 * LANES
MAX_GROUPS = PIECE_QUERIES // GROUP_QUERIES
BAND = min(TARGET.registers // 4, LANES)  # keys or channels whose sums stay in registers
BAND_SUMS = 2 * BAND
GROUP_SCORES = 2 * CHUNK_KEYS
PIECE_VECTORS = 2 * MAX_GROUPS
PIECE_CHANNELS = PIECE_VECTORS * MAX_HEAD_DIM


class Chunk(NamedTuple):
    keys: Floats
    values: Floats
    first: int
    count: int
    prefetch_end: int  # the next chunk's keys below this are prefetched meanwhile


class Group(NamedTuple):
    """Holds the running softmax of two vectors of queries. Each field has two vectors, or two for each channel."""

    queries: Vectors
    weighted: Vectors  # the weighted sum of the values
    peak: Vectors  # the highest score
    total: Vectors  # the sum of the weights
    first_key: Vectors
    end_key: Vectors


@inline
def _soft_capped(scores: Vector, cap: float) -> Vector:
    """Returns `cap * tanh(scores / cap)`."""
    return (2 * sigmoid(scores * (2 / cap)) - 1) * cap


@inline
def _only_visible(values: Vector, key: Vector, first_key: Vector, end_key: Vector, otherwise: float) -> Vector:
    return where(key < end_key, where(key >= first_key, values, otherwise), otherwise)


@inline
def _initial_softmax(piece: Piece, query: int) -> tuple[float, float]:
    """Returns a query's peak and total before any key. A sink is a score that has no value."""
    if not address_of(piece.args.sinks):
        return LOWEST_SCORE, 0.0
    _, head = token_and_head(piece, query)
    return float(piece.args.sinks[head]), 1.0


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
        for key in range(0, chunk.count, VALUE_SUMS):
            for index in range(VALUE_SUMS):
                sums[index] += load(chunk.values, (key + index) * KEY_STRIDE + channel) * weights[key + index]
        result = load(weighted, channel) * fade
        for index in range(VALUE_SUMS):
            result += sums[index]
        store(weighted, channel, result)


@jit
def _attend_few(piece: Piece, keys: Floats, values: Floats) -> None:
    args = piece.args
    head_dim = args.head_dim
    queries = stack_floats(FEW_FLOATS)
    weighted = stack_floats(FEW_FLOATS)
    peaks = stack_vectors(FEW_QUERIES)  # the same in all lanes
    totals = stack_vectors(FEW_QUERIES)  # spread over the lanes
    first_keys = stack_ints(FEW_QUERIES)
    end_keys = stack_ints(FEW_QUERIES)
    scores = stack_vectors(CHUNK_VECTORS)
    start, end = visible_to_any(piece, 0, piece.queries)
    prefetch_keys(piece, start, min(start + CHUNK_KEYS, end))
    for query in range(piece.queries):
        first_keys[query], end_keys[query] = visible_keys(piece, query)
        source = head_of(piece, args.q, query)
        for channel in range(0, head_dim, LANES):
            store(queries, query * head_dim + channel, read(source, channel) * args.scale)
            store(weighted, query * head_dim + channel, splat(0))
        initial_peak, initial_total = _initial_softmax(piece, query)
        peaks[query] = splat(initial_peak)
        totals[query] = splat(initial_total / LANES)

    for first in range(start, end, CHUNK_KEYS):
        chunk = Chunk(keys, values, first, min(CHUNK_KEYS, end - first), end)
        copy_chunk(piece, first, chunk.count, keys, values)
        vectors = parts(chunk.count, LANES)
        share = parts(CHUNK_KEYS, piece.queries * vectors)  # of the next chunk, to prefetch with each vector of scores
        ahead = first + CHUNK_KEYS
        prefetch_end = min(ahead + CHUNK_KEYS, end)
        for query in range(piece.queries):
            lowest = splat(first_keys[query] - first)
            highest = splat(end_keys[query] - first)
            peak = peaks[query]
            for part in range(vectors):
                prefetch_keys(piece, ahead, min(ahead + share, prefetch_end))
                ahead += share
                score = _score_keys(
                    offset(queries, query * head_dim), offset(keys, part * LANES * KEY_STRIDE), head_dim
                )
                scores[part] = _soft_capped(score, args.soft_cap) if args.soft_cap else score
                key = lane_indices() + part * LANES
                peak = maximum(_only_visible(scores[part], key, lowest, highest, LOWEST_SCORE), peak)
            peak = splat(largest_lane(peak))
            fade = exp(peaks[query] - peak)
            peaks[query] = peak
            totals[query] *= fade
            for part in range(vectors):
                key = lane_indices() + part * LANES
                scores[part] = _only_visible(exp(scores[part] - peak), key, lowest, highest, 0)
                totals[query] += scores[part]
            _add_values(offset(weighted, query * head_dim), fade, as_floats(scores), chunk, head_dim)

    for query in range(piece.queries):
        out = head_of(piece, args.out, query)
        total = sum_lanes(totals[query])
        for channel in range(0, head_dim, LANES):
            write(out, channel, load(weighted, query * head_dim + channel) / total)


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
        for key in range(chunk.count):
            scores[2 * key + half] = _soft_capped(scores[2 * key + half], soft_cap)
    is_masked = largest_lane(first_key) > 0 or largest_lane(chunk.count - end_key) > 0
    if is_masked:
        for key in range(chunk.count):
            scores[2 * key + half] = _only_visible(scores[2 * key + half], splat(key), first_key, end_key, LOWEST_SCORE)
    peak = group.peak[half]
    for key in range(chunk.count):
        peak = maximum(scores[2 * key + half], peak)
    total = splat(0)
    for key in range(chunk.count):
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
    for key in range(0, chunk.count, BAND):
        ahead = chunk.first + CHUNK_KEYS + key
        if ahead < chunk.prefetch_end:
            prefetch_keys(piece, ahead, min(ahead + BAND, chunk.prefetch_end))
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
        _sum_band(sums, offset(chunk.values, channel), 1, KEY_STRIDE, scores, chunk.count, width)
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
        peak, total = _initial_softmax(piece, query)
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
def _attend_many(piece: Piece, keys: Floats, values: Floats) -> None:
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
            chunk = Chunk(keys, values, first, seen, end if index == group_count - 1 else 0)
            if is_wide:
                _absorb(piece, group, chunk, 2)
            else:
                _absorb(piece, group, chunk, 1)

    for index in range(group_count):
        _finish_group(piece, _group_of(groups, index, head_dim), index * GROUP_QUERIES)


def attention(worker: Worker, args: Attention) -> None:
    """A task is one piece of one sequence's queries."""
    keys = stack_floats(CHUNK_FLOATS)
    values = stack_floats(CHUNK_FLOATS)
    sharing = args.heads // args.kv_heads
    seqs = args.plan[0]
    kv_lens = offset(args.plan, 1)
    token_counts = offset(kv_lens, args.tokens)
    contexts = offset(token_counts, seqs)
    page_counts = offset(contexts, seqs)
    pages = offset(page_counts, seqs)
    all_pieces = 0
    for seq in range(seqs):
        all_pieces += args.kv_heads * parts(token_counts[seq] * sharing, PIECE_QUERIES)

    # A thread's tasks come in rising order, so it only ever moves on to later sequences.
    seq = 0
    first_task = 0
    first_token = 0
    for task in tasks(worker, all_pieces):
        pieces = parts(token_counts[seq] * sharing, PIECE_QUERIES)
        while task >= first_task + args.kv_heads * pieces:
            first_task += args.kv_heads * pieces
            first_token += token_counts[seq]
            pages = offset(pages, page_counts[seq])
            seq += 1
            pieces = parts(token_counts[seq] * sharing, PIECE_QUERIES)
        kv_head, index = divmod(task - first_task, pieces)
        piece = Piece(
            args=args,
            kv_head=kv_head,
            first_query=index * PIECE_QUERIES,
            queries=min(PIECE_QUERIES, token_counts[seq] * sharing - index * PIECE_QUERIES),
            first_token=first_token,
            context=contexts[seq],
            paged=contexts[seq] + token_counts[seq] if args.is_stored else contexts[seq],
            pages=pages,
            kv_lens=offset(kv_lens, first_token),
        )
        if piece.queries <= FEW_QUERIES:
            _attend_few(piece, keys, values)
        else:
            _attend_many(piece, keys, values)
