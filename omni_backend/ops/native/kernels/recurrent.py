"""The kernels of recurrent layers: the causal convolution and the gated delta rule."""

import math

from omni_backend.ops.native.arguments import MAX_HEAD_DIM, Array, CausalConv, Floats, GatedDeltaRule, Ints, States
from omni_backend.ops.native.kernels.elementwise import own_tokens
from omni_backend.ops.native.kernels.gates import read_one
from omni_backend.ops.native.kernels.language import (
    LANES,
    inline,
    jit,
    load,
    offset,
    splat,
    stack_floats,
    stack_vectors,
    store,
)
from omni_backend.ops.native.kernels.team import Worker, tasks
from omni_backend.ops.native.kernels.vectors import from_column, read, row_of, sigmoid, sum_lanes, write
from omni_backend.ops.recurrent import FIRST_TOKEN, HAS_STATE, L2_NORM_EPS, NUM_TOKENS, PAGES, SOFTPLUS_IS_LINEAR

STRIP_VECTORS = 4  # a state's columns are updated so many vectors at a time, whose sums stay in registers
LOWEST_LOG_DECAY = -60.0  # a stronger decay would make the state denormal, which is slow


@inline
def _plan_row(states: States, index: int) -> Ints:
    return offset(states.rows, index * (PAGES + 2 * states.state_pages))


@inline
def _head_state(states: States, row: Ints, head: int, size: int, is_target: bool) -> Floats:
    """Returns one head of the state that a sequence reads, or of the one that it writes."""
    number = states.first_head + head
    first_page = PAGES + states.first_page + (states.state_pages if is_target else 0)
    page = row[first_page + number // states.heads_per_page]
    return offset(states.pool, page * states.page_size + number % states.heads_per_page * size)


@jit
def _convolve_head(args: CausalConv, token: int, head: int) -> None:
    row = _plan_row(args.states, args.states.row_of_token[token])
    position = token - row[FIRST_TOKEN]  # among its sequence's tokens in this step
    is_last = position + 1 == row[NUM_TOKENS]
    size = (args.taps - 1) * args.width
    source = _head_state(args.states, row, head, size, False)
    target = _head_state(args.states, row, head, size, True)
    for column in range(0, args.width, LANES):
        channel = head * args.width + column
        total = splat(0)
        for tap in range(args.taps):
            back = args.taps - 1 - tap
            value = splat(0)
            if position >= back:
                value = read(row_of(args.x, token - back), channel)
            elif row[HAS_STATE]:
                value = load(source, (position + tap) * args.width + column)
            total += value * load(args.weight, tap * args.heads * args.width + channel)
            if is_last and tap > 0:
                store(target, (tap - 1) * args.width + column, value)
        write(row_of(args.out, token), channel, total * sigmoid(total))


def causal_conv(worker: Worker, args: CausalConv) -> None:
    for token in own_tokens(worker, args.tokens):
        for head in range(args.heads):
            _convolve_head(args, token, head)


@jit
def _unit_vector(out: Floats, row: Array, width: int, length: float) -> None:
    """Copies a row, and scales it to this length."""
    squares = splat(0)
    for column in range(0, width, LANES):
        squares += read(row, column) * read(row, column)
    factor = length / math.sqrt(sum_lanes(squares) + L2_NORM_EPS)
    for column in range(0, width, LANES):
        store(out, column, read(row, column) * factor)


@inline
def _update_strip(
    state: Floats,
    q: Floats,
    k: Floats,
    v: Array,
    out: Array,
    key_dim: int,
    value_dim: int,
    strength: float,
    decay: float,
    vectors: int,
) -> None:
    """Applies one token to the first columns of a state, and writes their outputs."""
    errors = stack_vectors(STRIP_VECTORS)
    results = stack_vectors(STRIP_VECTORS)
    for index in range(vectors):
        errors[index] = splat(0)
        results[index] = splat(0)
    for channel in range(key_dim):
        for index in range(vectors):
            errors[index] += load(state, channel * value_dim + index * LANES) * k[channel]
    for index in range(vectors):
        errors[index] = (read(v, index * LANES) - errors[index] * decay) * strength
    for channel in range(key_dim):
        key = k[channel]
        query = q[channel]
        for index in range(vectors):
            position = channel * value_dim + index * LANES
            updated = load(state, position) * decay + errors[index] * key
            store(state, position, updated)
            results[index] += updated * query
    for index in range(vectors):
        write(out, index * LANES, results[index])


@jit
def _decay(args: GatedDeltaRule, token: int, head: int) -> float:
    softplus = read_one(row_of(args.a, token), head) + args.decay_bias[head]
    if softplus < SOFTPLUS_IS_LINEAR:
        softplus = math.log(1 + math.exp(softplus))
    return math.exp(max(-args.decay_rates[head] * softplus, LOWEST_LOG_DECAY))


@jit
def _apply_token(args: GatedDeltaRule, state: Floats, token: int, head: int) -> None:
    key_dim = args.key_dim
    value_dim = args.value_dim
    group = args.value_heads // args.key_heads
    key_head = from_column(row_of(args.qkv, token), head // group * (2 * key_dim + group * value_dim))
    q = stack_floats(MAX_HEAD_DIM)
    k = stack_floats(MAX_HEAD_DIM)
    _unit_vector(q, key_head, key_dim, 1 / math.sqrt(key_dim))
    _unit_vector(k, from_column(key_head, key_dim), key_dim, 1)
    strength = 1 / (1 + math.exp(-read_one(row_of(args.b, token), head)))
    decay = _decay(args, token, head)
    column = 0
    while column < value_dim:
        strip = offset(state, column)
        v = from_column(key_head, 2 * key_dim + head % group * value_dim + column)
        out = from_column(row_of(args.out, token), head * value_dim + column)
        if column + STRIP_VECTORS * LANES <= value_dim:
            _update_strip(strip, q, k, v, out, key_dim, value_dim, strength, decay, STRIP_VECTORS)
            column += STRIP_VECTORS * LANES
        else:
            _update_strip(strip, q, k, v, out, key_dim, value_dim, strength, decay, 1)
            column += LANES


def gated_delta_rule(worker: Worker, args: GatedDeltaRule) -> None:
    """A task takes one head of one sequence through its tokens. That head's state stays in the CPU's cache."""
    size = args.key_dim * args.value_dim
    for task in tasks(worker, args.states.header[0] * args.value_heads):
        row = _plan_row(args.states, task // args.value_heads)
        head = task % args.value_heads
        source = _head_state(args.states, row, head, size, False)
        state = _head_state(args.states, row, head, size, True)
        has_state = row[HAS_STATE]
        for index in range(0, size, LANES):
            store(state, index, load(source, index) if has_state else splat(0))
        for token in range(row[FIRST_TOKEN], row[FIRST_TOKEN] + row[NUM_TOKENS]):
            _apply_token(args, state, token, head)
