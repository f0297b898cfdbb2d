"""Lets all tokens of one sequence attend to each other, with the CPU's dot product of bfloat16 pairs.

The first phase copies each head's keys and values into consecutive memory. A lane of the keys holds two neighbouring
channels of one key, and a lane of the values holds one channel of two neighbouring tokens.

In the second phase, a task computes TASK_QUERIES queries of one head with an online softmax. Each query has a lane, so
keys and values are only broadcast, and no sum crosses lanes.
"""

from typing import NamedTuple

from omni_backend.ops.native.arguments import DENSE_KEYS_MULTIPLE, MAX_HEAD_DIM, Array, DenseAttention, Floats
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
    Vectors,
    add_bfloat16_dot,
    as_floats,
    bfloat16_pairs,
    inline,
    jit,
    load,
    offset,
    power_of_two,
    splat,
    stack_floats,
    stack_vectors,
    store,
)
from omni_backend.ops.native.kernels.softmax import LOWEST_SCORE
from omni_backend.ops.native.kernels.team import Worker, tasks
from omni_backend.ops.native.kernels.vectors import (
    LOG2_E,
    ROUNDER,
    from_column,
    maximum,
    parts,
    read,
    row_of,
    write,
)

WIDTH = 2  # vectors of queries in a task
TASK_QUERIES = WIDTH * LANES
BAND = DENSE_KEYS_MULTIPLE  # keys or channels whose sums stay in registers
BAND_SUMS = BAND * WIDTH
CHUNK_KEYS = 128  # whose scores stay in the L1 cache
CHUNK_SCORES = CHUNK_KEYS * WIDTH
TASK_CHANNELS = MAX_HEAD_DIM * WIDTH
LOWEST_POWER = -80.0  # of two. A smaller weight could make denormal products, which are slow.


class Softmax(NamedTuple):
    """Holds a task's running softmax. Each field has WIDTH vectors, or so many for each channel."""

    weighted: Vectors  # the weighted sum of the values
    peak: Vectors  # the highest score
    total: Vectors  # the sum of the weights


@inline
def _head(array: Array, token: int, head: int, head_dim: int) -> Array:
    return from_column(row_of(array, token), head * head_dim)


@inline
def _copied(scratch: Floats, args: DenseAttention, head: int, token: int) -> Floats:
    """Returns the place of a token in the copy of the keys or of the values."""
    padded_tokens = parts(args.tokens, BAND) * BAND
    return offset(scratch, (head * padded_tokens + token) * (args.head_dim // 2))


@jit
def _copy_band(args: DenseAttention, head: int, first: int) -> None:
    """Copies BAND keys and values. Those beyond the last token repeat it, and later get no weight."""
    last = args.tokens - 1
    for token in range(first, first + BAND):
        key = _head(args.k, min(token, last), head, args.head_dim)
        for lane in range(0, args.head_dim // 2, LANES):
            store(_copied(args.keys, args, head, token), lane, load(key.address, lane))
    for token in range(first, first + BAND, 2):
        even = _head(args.v, min(token, last), head, args.head_dim)
        odd = _head(args.v, min(token + 1, last), head, args.head_dim)
        for channel in range(0, args.head_dim, LANES):
            pairs = bfloat16_pairs(read(even, channel), read(odd, channel))
            store(_copied(args.values, args, head, token), channel, pairs)


@inline
def _add_band(sums: Vectors, pairs: Floats, across: int, along: int, vectors: Vectors, depth: int) -> None:
    """Adds `pairs[i * across + d * along] . vectors[d]` to `sums[i]`, for each i in a band and each d below `depth`."""
    for step in range(depth):
        for index in range(BAND):
            pair = splat(pairs[index * across + step * along])
            for part in range(WIDTH):
                at = WIDTH * index + part
                sums[at] = add_bfloat16_dot(sums[at], vectors[WIDTH * step + part], pair)


@inline
def _exp2(x: Vector) -> Vector:
    """Returns 2 ** x for x <= 0. Its relative error of 1e-4 is far below that of rounding to bfloat16."""
    x = maximum(splat(LOWEST_POWER), x)
    rounded = x + ROUNDER
    rest = x - (rounded - ROUNDER)
    series = ((0.05500893 * rest + 0.24221096) * rest + 0.69328293) * rest + 1
    return series * power_of_two(rounded)


@jit
def _score(scores: Vectors, peaks: Vectors, keys: Floats, count: int, queries: Vectors, depth: int) -> None:
    """Computes the scores of `count` keys, and raises `peaks` to the highest of them."""
    sums = stack_vectors(BAND_SUMS)
    for key in range(0, count, BAND):
        for index in range(BAND_SUMS):
            sums[index] = splat(0)
        _add_band(sums, offset(keys, key * depth), depth, 1, queries, depth)
        for part in range(WIDTH):
            peak = peaks[part]
            for index in range(BAND):
                scores[WIDTH * (key + index) + part] = sums[WIDTH * index + part]
                peak = maximum(sums[WIDTH * index + part], peak)
            peaks[part] = peak


@jit
def _weigh(softmax: Softmax, part: int, scores: Vectors, count: int, peak: Vector, factor: float) -> Vector:
    """Replaces one vector of queries' scores by pairs of weights. Returns the factor by which earlier weights fade."""
    total = splat(0)
    for pair in range(count // 2):
        even = _exp2((scores[WIDTH * 2 * pair + part] - peak) * factor)
        odd = _exp2((scores[WIDTH * (2 * pair + 1) + part] - peak) * factor)
        total += even + odd
        scores[WIDTH * pair + part] = bfloat16_pairs(even, odd)
    fade = _exp2((softmax.peak[part] - peak) * factor)
    softmax.total[part] = softmax.total[part] * fade + total
    softmax.peak[part] = peak
    return fade


@jit
def _add_values(weighted: Vectors, fades: Vectors, values: Floats, count: int, weights: Vectors, head_dim: int) -> None:
    sums = stack_vectors(BAND_SUMS)
    for channel in range(0, head_dim, BAND):
        band = offset(weighted, WIDTH * channel)
        for index in range(BAND_SUMS):
            sums[index] = band[index] * fades[index % WIDTH]
        _add_band(sums, offset(values, channel), 1, head_dim, weights, count // 2)
        for index in range(BAND_SUMS):
            band[index] = sums[index]


@jit
def _read_queries(args: DenseAttention, head: int, first: int, queries: Vectors) -> None:
    """Gives each query its lane. Lanes beyond the last token repeat that one."""
    for lane in range(TASK_QUERIES):
        pairs = as_floats(_head(args.q, min(first + lane, args.tokens - 1), head, args.head_dim).address)
        for pair in range(args.head_dim // 2):
            as_floats(queries)[pair * TASK_QUERIES + lane] = pairs[pair]


@jit
def _write_results(args: DenseAttention, head: int, first: int, softmax: Softmax) -> None:
    channels = stack_floats(MAX_HEAD_DIM)
    for lane in range(min(TASK_QUERIES, args.tokens - first)):
        for channel in range(args.head_dim):
            channels[channel] = as_floats(softmax.weighted)[channel * TASK_QUERIES + lane]
        out = _head(args.out, first + lane, head, args.head_dim)
        share = 1 / as_floats(softmax.total)[lane]
        for channel in range(0, args.head_dim, LANES):
            write(out, channel, load(channels, channel) * share)


@jit
def _attend(args: DenseAttention, head: int, first_query: int) -> None:
    queries = stack_vectors(TASK_CHANNELS)
    scores = stack_vectors(CHUNK_SCORES)
    peaks = stack_vectors(WIDTH)
    fades = stack_vectors(WIDTH)
    softmax = Softmax(stack_vectors(TASK_CHANNELS), stack_vectors(WIDTH), stack_vectors(WIDTH))
    _read_queries(args, head, first_query, queries)
    for index in range(WIDTH * args.head_dim):
        softmax.weighted[index] = splat(0)
    for part in range(WIDTH):
        peaks[part] = splat(LOWEST_SCORE)
        softmax.peak[part] = splat(LOWEST_SCORE)
        softmax.total[part] = splat(0)

    for first in range(0, args.tokens, CHUNK_KEYS):
        keys = min(CHUNK_KEYS, args.tokens - first)
        count = parts(keys, BAND) * BAND
        _score(scores, peaks, _copied(args.keys, args, head, first), count, queries, args.head_dim // 2)
        for index in range(WIDTH * keys, WIDTH * count):
            scores[index] = splat(LOWEST_SCORE)
        for part in range(WIDTH):
            fades[part] = _weigh(softmax, part, scores, count, peaks[part], args.scale * LOG2_E)
        _add_values(softmax.weighted, fades, _copied(args.values, args, head, first), count, scores, args.head_dim)
    _write_results(args, head, first_query, softmax)


def dense_attention(worker: Worker, args: DenseAttention) -> None:
    for band in tasks(worker, parts(args.tokens, BAND)):
        for head in range(args.heads):
            _copy_band(args, head, band * BAND)
    tasks_per_head = parts(args.tokens, TASK_QUERIES)
    for task in tasks(worker, args.heads * tasks_per_head):
        head, index = divmod(task, tasks_per_head)
        _attend(args, head, index * TASK_QUERIES)
