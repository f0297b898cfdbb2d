"""Computes a short causal convolution over packed sequences. All tokens are computed in parallel."""

import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.kernels.states import (
    FIRST_TOKEN,
    HAS_STATE,
    NUM_TOKENS,
    PAGES,
    VARYING,
    head_offset,
    store_arguments,
)
from omni_backend.ops.recurrent import StateStore

MAX_COLUMNS = 256


@triton.jit(do_not_specialize=["tokens", *VARYING])
def _causal_conv(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    row_of_token: tl.tensor,
    tokens: tl.tensor,
    x_stride: tl.tensor,
    pool: tl.tensor,
    rows: tl.tensor,
    page_size: tl.tensor,
    state_pages: tl.tensor,
    first_page: tl.tensor,
    first_head: tl.tensor,
    heads_per_page: tl.tensor,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    head = tl.program_id(1)
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    channel = head * WIDTH + column
    row_index = tl.load(row_of_token + token, token < tokens, -1)
    is_token = row_index >= 0
    inside = is_token & (column < WIDTH)
    row = rows + row_index * (PAGES + 2 * state_pages)
    position = token - tl.load(row + FIRST_TOKEN, is_token, 0)  # among its sequence's tokens in this step
    is_last = position + 1 == tl.load(row + NUM_TOKENS, is_token, 0)
    has_state = tl.load(row + HAS_STATE, is_token, 0) != 0
    pages = row + PAGES + first_page
    number = first_head + head
    source = head_offset(pages, is_token, number, heads_per_page, page_size, (TAPS - 1) * WIDTH) + column
    target = head_offset(pages + state_pages, is_token, number, heads_per_page, page_size, (TAPS - 1) * WIDTH) + column

    total = tl.zeros((TOKENS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        from_step = tl.load(x + (token - back) * x_stride + channel, inside & (position >= back), 0.0)
        from_state = tl.load(pool + source + (position + tap) * WIDTH, inside & has_state & (position < back), 0.0)
        value = from_step.to(tl.float32) + from_state
        total += value * tl.load(weight + tap * HEADS * WIDTH + channel, column < WIDTH, 0.0)
        if tap > 0:
            tl.store(pool + target + (tap - 1) * WIDTH, value, inside & is_last)
    tl.store(out + token * HEADS * WIDTH + channel, total / (1 + tl.exp(-total)), inside)


def causal_conv(x: Tensor, weight: Tensor, store: StateStore) -> Tensor:
    tokens, heads, width = x.shape
    if x.stride()[1:] != (width, 1):
        x = x.contiguous()
    out = x.new_empty(x.shape)
    columns = min(triton.next_power_of_2(width), MAX_COLUMNS)
    tokens_per_program = rows_per_program(columns)
    launch(
        _causal_conv,
        (triton.cdiv(tokens, tokens_per_program), heads, triton.cdiv(width, columns)),
        x=x,
        weight=weight,
        out=out,
        row_of_token=store.plan.row_of_token,
        tokens=tokens,
        x_stride=x.stride(0),
        **store_arguments(store),
        HEADS=heads,
        WIDTH=width,
        TAPS=len(weight),
        TOKENS=tokens_per_program,
        COLUMNS=columns,
    )
    return out
