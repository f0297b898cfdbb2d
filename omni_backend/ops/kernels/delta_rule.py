"""Computes the gated delta rule. A program has some columns of one head's state, and keeps them in registers.

A sequence with one token updates its state directly. A longer one is computed in chunks with matrix products, as in
Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024). A chunk's updates depend on each other through a triangular
system, which is solved by inverting its matrix.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops import recurrent
from omni_backend.ops.kernels.launch import launch
from omni_backend.ops.kernels.softmax import padded_dim
from omni_backend.ops.kernels.states import (
    FIRST_TOKEN,
    HAS_STATE,
    NUM_TOKENS,
    PAGES,
    VARYING,
    head_offset,
    store_arguments,
)
from omni_backend.ops.recurrent import DeltaRule, StateStore

CHUNK_LEVELS = 4  # a chunk has 2 ** CHUNK_LEVELS tokens. With more, heads of 128 no longer fit in registers.
MAX_COLUMNS = 32  # of a state, in one program. With 32 heads of 128, one prompt then fills an H100.
L2_NORM_EPS = tl.constexpr(recurrent.L2_NORM_EPS)
SOFTPLUS_IS_LINEAR = tl.constexpr(recurrent.SOFTPLUS_IS_LINEAR)


@triton.jit
def unit_vectors(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Loads [tokens, key_dim], and scales each token's vector to a length of 1."""
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) + L2_NORM_EPS)[:, None]


@triton.jit
def inverse_of_unit_lower(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Inverts the sum of the identity and a strictly lower triangular matrix, of 2 ** LEVELS rows.

    It starts with the inverses of the diagonal's 2 x 2 blocks, and doubles the blocks' size at each level. That is
    forward substitution by blocks. Summing the matrix's powers would take as many products, and lose far more digits.
    """
    row = tl.arange(0, 1 << LEVELS)[:, None]
    column = tl.arange(0, 1 << LEVELS)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, LEVELS):
        between_blocks = tl.where((row ^ column) >> level == 1, lower, 0.0)
        product = tl.dot(inverse, between_blocks, input_precision=PRECISION)
        inverse -= tl.dot(product, inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def update_by_chunk(
    state: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns a chunk's outputs, and the state after it. A token that only pads the chunk has zeros everywhere."""
    row = tl.arange(0, 1 << LEVELS)[:, None]
    column = tl.arange(0, 1 << LEVELS)[None, :]
    since_start = tl.cumsum(log_decay, 0)
    whole_chunk = tl.sum(log_decay, 0)
    decay_since_start = tl.exp(since_start)[:, None]
    decay_between = tl.exp(tl.where(row >= column, since_start[:, None] - since_start[None, :], -float("inf")))

    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * decay_between * strength[:, None]
    inverse = inverse_of_unit_lower(tl.where(row > column, overlaps, 0.0), LEVELS, PRECISION)
    errors = v - decay_since_start * tl.dot(k, state, input_precision=PRECISION)
    updates = tl.dot(inverse, errors * strength[:, None], input_precision=PRECISION)

    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * decay_between
    out = decay_since_start * tl.dot(q, state, input_precision=PRECISION)
    out += tl.dot(scores, updates, input_precision=PRECISION)
    decayed_updates = updates * tl.exp(whole_chunk - since_start)[:, None]
    return out, state * tl.exp(whole_chunk) + tl.dot(tl.trans(k), decayed_updates, input_precision=PRECISION)


@triton.jit
def update_by_token(
    state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, strength: tl.tensor, log_decay: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Does the same as `update_by_chunk`, for a chunk of one token."""
    key = tl.trans(k)
    state *= tl.exp(log_decay)[:, None]
    error = v - tl.sum(state * key, 0)[None, :]
    state += key * (error * strength[:, None])
    return tl.sum(state * tl.trans(q), 0)[None, :], state


@triton.jit(do_not_specialize=["first_row", *VARYING])
def _gated_delta_rule(
    qkv: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    out: tl.tensor,
    header: tl.tensor,
    first_row: tl.tensor,
    gate_stride: tl.tensor,
    pool: tl.tensor,
    rows: tl.tensor,
    page_size: tl.tensor,
    state_pages: tl.tensor,
    first_page: tl.tensor,
    first_head: tl.tensor,
    heads_per_page: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,  # the value heads of one key head
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    row_index = first_row + tl.program_id(0)
    if row_index >= tl.load(header):  # a graph's padding
        return
    row = rows + row_index * (PAGES + 2 * state_pages)
    head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel = tl.arange(0, PADDED_KEY_DIM)
    in_head = channel[:, None] * VALUE_DIM + column
    in_state = (channel[:, None] < KEY_DIM) & (column < VALUE_DIM)
    pages = row + PAGES + first_page
    number = first_head + head
    source = head_offset(pages, True, number, heads_per_page, page_size, KEY_DIM * VALUE_DIM)
    target = head_offset(pages + state_pages, True, number, heads_per_page, page_size, KEY_DIM * VALUE_DIM)
    state = tl.load(pool + source + in_head, in_state & (tl.load(row + HAS_STATE) != 0), 0.0)

    rate = tl.load(decay_rates + head)
    bias = tl.load(decay_bias + head)
    width = 2 * KEY_DIM + GROUP * VALUE_DIM
    first_token = tl.load(row + FIRST_TOKEN)
    end_token = first_token + tl.load(row + NUM_TOKENS)
    for start in range(first_token, end_token, 1 << LEVELS):
        token = (start + tl.arange(0, 1 << LEVELS)).to(tl.int64)
        is_token = token < end_token
        key_head = qkv + (token[:, None] * KEY_HEADS + head // GROUP) * width
        in_key = is_token[:, None] & (channel[None, :] < KEY_DIM)
        in_value = is_token[:, None] & (column < VALUE_DIM)
        q = unit_vectors(key_head + channel[None, :], in_key) * SCALE
        k = unit_vectors(key_head + KEY_DIM + channel[None, :], in_key)
        v = tl.load(key_head + 2 * KEY_DIM + head % GROUP * VALUE_DIM + column, in_value, 0.0).to(tl.float32)
        strength_input = tl.load(b + token * gate_stride + head, is_token, 0.0).to(tl.float32)
        strength = tl.where(is_token, 1 / (1 + tl.exp(-strength_input)), 0.0)
        decay_input = tl.load(a + token * gate_stride + head, is_token, 0.0).to(tl.float32) + bias
        softplus = tl.where(decay_input > SOFTPLUS_IS_LINEAR, decay_input, tl.log(1 + tl.exp(decay_input)))
        log_decay = tl.where(is_token, -rate * softplus, 0.0)
        if LEVELS == 0:
            result, state = update_by_token(state, q, k, v, strength, log_decay)
        else:
            result, state = update_by_chunk(state, q, k, v, strength, log_decay, LEVELS, PRECISION)
        tl.store(out + (token[:, None] * KEY_HEADS * GROUP + head) * VALUE_DIM + column, result, in_value)
    tl.store(pool + target + in_head, state, in_state)


def gated_delta_rule(qkv: Tensor, b: Tensor, a: Tensor, rule: DeltaRule, store: StateStore) -> Tensor:
    tokens, key_heads, _ = qkv.shape
    value_heads = len(rule.decay_rates)
    if b.stride() != a.stride() or b.stride(1) != 1:
        b = b.contiguous()
        a = a.contiguous()
    qkv = qkv.contiguous()
    out = qkv.new_empty(tokens, value_heads, rule.value_dim)
    columns = min(padded_dim(rule.value_dim), MAX_COLUMNS)
    plan = store.plan
    for first_row, sequences, levels in ((0, plan.decodes, 0), (plan.decodes, plan.prompts, CHUNK_LEVELS)):
        if not sequences:
            continue
        launch(
            _gated_delta_rule,
            (sequences, value_heads, triton.cdiv(rule.value_dim, columns)),
            qkv=qkv,
            b=b,
            a=a,
            decay_rates=rule.decay_rates,
            decay_bias=rule.decay_bias,
            out=out,
            header=plan.header,
            first_row=first_row,
            gate_stride=b.stride(0),
            **store_arguments(store),
            KEY_HEADS=key_heads,
            GROUP=value_heads // key_heads,
            KEY_DIM=rule.key_dim,
            VALUE_DIM=rule.value_dim,
            SCALE=rule.key_dim**-0.5,
            PADDED_KEY_DIM=padded_dim(rule.key_dim),
            COLUMNS=columns,
            LEVELS=levels,
            # TF32 has more digits than the 16-bit activations do.
            PRECISION="ieee" if qkv.dtype is torch.float32 else "tf32",
            num_stages=1,
        )
    return out
