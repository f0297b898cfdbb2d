"""The kernel that norms and rotates queries and keys, and stores keys and values in their pages."""

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Array, Floats, RopeStore
from omni_backend.ops.native.kernels.elementwise import own_tokens, table_row
from omni_backend.ops.native.kernels.language import (
    LANES,
    address_of,
    as_floats,
    jit,
    load,
    splat,
    stack_floats,
    store,
)
from omni_backend.ops.native.kernels.team import Worker, checked
from omni_backend.ops.native.kernels.vectors import (
    copy_row,
    float32_rows,
    from_column,
    inverse_rms,
    read,
    row_of,
    sum_lanes,
)


@jit
def _rotate(head: Floats, cos: Floats, sin: Floats, pairs: int) -> None:
    in_vectors = pairs - pairs % LANES
    for pair in range(0, in_vectors, LANES):
        lows = load(head, pair)
        highs = load(head, pairs + pair)
        store(head, pair, lows * load(cos, pair) - highs * load(sin, pair))
        store(head, pairs + pair, highs * load(cos, pair) + lows * load(sin, pair))
    for pair in range(in_vectors, pairs):
        low = head[pair]
        high = head[pairs + pair]
        head[pair] = low * cos[pair] - high * sin[pair]
        head[pairs + pair] = high * cos[pair] + low * sin[pair]


@jit
def _norm_each_group(head: Floats, args: RopeStore) -> None:
    """Norms equal parts of RoPE's pairs apart. Each part has channels in both halves of the head."""
    half = args.head_dim // 2
    size = half // args.norm_groups
    for first in range(0, half, size):
        squares = 0.0
        for channel in range(first, first + size):
            squares += head[channel] * head[channel] + head[half + channel] * head[half + channel]
        factor = inverse_rms(squares, 2 * size, args.eps)
        for channel in range(first, first + size):
            head[channel] *= factor
            head[half + channel] *= factor


@jit
def _norm(head: Floats, weight: Array, args: RopeStore) -> None:
    factor = 1.0
    if args.norm_groups > 1:
        _norm_each_group(head, args)
    else:
        squares = splat(0)
        for channel in range(0, args.head_dim, LANES):
            squares += load(head, channel) * load(head, channel)
        factor = inverse_rms(sum_lanes(squares), args.head_dim, args.eps)
    for channel in range(0, args.head_dim, LANES):
        store(head, channel, load(head, channel) * factor * read(weight, channel))


@jit
def _norm_and_rotate(args: RopeStore, token: int, weights: Array) -> None:
    head = stack_floats(MAX_HEAD_DIM)
    head_row = float32_rows(head, args.head_dim)
    cos = as_floats(row_of(args.cos, token).address)
    sin = as_floats(row_of(args.sin, token).address)
    has_norm = args.norm_weight.address != 0
    for index in range(args.heads + args.kv_heads):
        column = index * args.head_dim
        weight = from_column(weights, 0 if index < args.heads else args.head_dim)
        copy_row(head_row, from_column(row_of(args.qkv, token), column), args.head_dim)
        if has_norm and not args.norm_after_rope:
            _norm(head, weight, args)
        _rotate(head, cos, sin, args.pairs)
        if has_norm and args.norm_after_rope:
            _norm(head, weight, args)
        copy_row(from_column(row_of(args.qk, token), column), head_row, args.head_dim)


def rope_store(worker: Worker, args: RopeStore) -> None:
    first_key = args.heads * args.head_dim
    kv_width = args.kv_heads * args.head_dim
    for token in own_tokens(worker, args.tokens):
        weights = row_of(args.norm_weight, table_row(worker, args.row_of_token, token, args.norm_rows))
        _norm_and_rotate(args, token, weights)
        if address_of(args.slot_of_token):
            slot = checked(worker, args.slot_of_token[token], args.slots)
            copy_row(row_of(args.keys, slot), from_column(row_of(args.qk, token), first_key), kv_width)
            copy_row(row_of(args.values, slot), from_column(row_of(args.qkv, token), first_key + kv_width), kv_width)
