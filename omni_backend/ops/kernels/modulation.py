"""Computes a gated residual sum and its modulated norm in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.modulation import TokenRows

FLOAT16_MAX = tl.constexpr(65504.0)


@triton.jit(do_not_specialize=["tokens"])
def _add_modulate(
    hidden: tl.tensor,
    delta: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    table_rows: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    SANDWICH: tl.constexpr,
    IS_FLOAT16: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    offset = token.to(tl.int64) * WIDTH + column
    table_offset = 0 * token + column
    if table_rows is not None:
        table_offset = tl.load(table_rows + token, token < tokens, 0) * WIDTH + column
    x = tl.load(hidden + offset, inside, 0.0).to(tl.float32)
    if delta is not None:
        added = tl.load(delta + offset, inside, 0.0).to(tl.float32)
        if SANDWICH:
            added *= tl.rsqrt(tl.sum(added * added, 1) / WIDTH + eps)[:, None]
        x += added * tl.load(gate + table_offset, inside, 0.0)
        if IS_FLOAT16:  # diffusers clips this sum, which would overflow
            x = tl.where(x > FLOAT16_MAX, FLOAT16_MAX, x)
            x = tl.where(x < -FLOAT16_MAX, -FLOAT16_MAX, x)
        tl.store(total + offset, x, inside)
    if not SANDWICH:
        x = tl.where(inside, x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * tl.load(scale + table_offset, inside, 0.0)
    if not SANDWICH:
        x += tl.load(shift + table_offset, inside, 0.0)
    tl.store(normed + offset, x, inside)


def add_modulate(
    hidden: Tensor,
    delta: Tensor | None,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    token_rows: TokenRows,
    eps: float,
    sandwich: bool = False,
) -> tuple[Tensor, Tensor]:
    hidden = hidden.contiguous()
    total = hidden if delta is None else torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    tokens, width = hidden.shape
    columns = triton.next_power_of_2(width)
    rows = rows_per_program(columns)
    launch(
        _add_modulate,
        (triton.cdiv(tokens, rows),),
        hidden=hidden,
        delta=None if delta is None else delta.contiguous(),
        gate=gate.contiguous(),
        scale=scale.contiguous(),
        shift=shift.contiguous(),
        table_rows=token_rows.of_tokens,
        total=total,
        normed=normed,
        tokens=tokens,
        eps=eps,
        SANDWICH=sandwich,
        IS_FLOAT16=hidden.dtype is torch.float16,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8,
    )
    return total, normed
