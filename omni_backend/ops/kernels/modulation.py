"""A gated sum and its modulated norm, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.modulation import Lines


@triton.jit(do_not_specialize=["tokens"])
def _add_modulate(
    hidden: tl.tensor,
    delta: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    lines: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    SANDWICH: tl.constexpr,
    HALF: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    at = token.to(tl.int64) * WIDTH + column
    line = tl.load(lines + token, token < tokens, 0) * WIDTH + column
    x = tl.load(hidden + at, inside, 0.0).to(tl.float32)
    if delta is not None:
        added = tl.load(delta + at, inside, 0.0).to(tl.float32)
        if SANDWICH:
            added *= tl.rsqrt(tl.sum(added * added, 1) / WIDTH + eps)[:, None]
        x += added * tl.load(gate + line, inside, 0.0)
        if HALF:
            x = tl.where(x > 65504.0, 65504.0, tl.where(x < -65504.0, -65504.0, x))
        tl.store(total + at, x, inside)
    if not SANDWICH:
        x = tl.where(inside, x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None] * tl.load(scale + line, inside, 0.0)
    if not SANDWICH:
        x += tl.load(shift + line, inside, 0.0)
    tl.store(normed + at, x, inside)


def add_modulate(
    hidden: Tensor,
    delta: Tensor | None,
    gate: Tensor,
    scale: Tensor,
    shift: Tensor,
    lines: Lines,
    eps: float,
    sandwich: bool = False,
) -> tuple[Tensor, Tensor]:
    hidden, delta = hidden.contiguous(), None if delta is None else delta.contiguous()
    total, normed = hidden if delta is None else torch.empty_like(hidden), torch.empty_like(hidden)
    tokens, width = hidden.shape
    columns = triton.next_power_of_2(width)
    rows = rows_per_program(columns, 2048)
    launch(
        _add_modulate,
        (triton.cdiv(tokens, rows),),
        *(hidden, delta, gate.contiguous(), scale.contiguous(), shift.contiguous(), lines.of_tokens, total, normed),
        *(tokens, eps, sandwich, hidden.dtype is torch.float16, width, rows, columns),
        num_warps=8,
    )
    return total, normed
