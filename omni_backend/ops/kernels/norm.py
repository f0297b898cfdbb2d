"""Computes a residual sum and its RMS norm in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.launch import launch, rows_per_program


@triton.jit(do_not_specialize=["tokens"])
def _add_rms_norm(
    hidden: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    branches: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    tokens: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    offset = token.to(tl.int64) * WIDTH + column
    x = tl.load(hidden + offset, inside, 0.0)
    if delta is not None:
        x += tl.load(delta + offset, inside, 0.0)
        tl.store(total + offset, x, inside)
    if branches is not None:
        weight_row = tl.load(branches + token, token < tokens, 0)
        scale = tl.load(weight + weight_row * WIDTH + column, inside, 0.0)
    else:
        scale = tl.load(weight + column, column < WIDTH, 0.0)
    precise = x.to(tl.float32)
    inverse_rms = tl.rsqrt(tl.sum(precise * precise, 1) / WIDTH + eps)
    tl.store(normed + offset, precise * inverse_rms[:, None] * scale.to(tl.float32), inside)


def add_rms_norm(
    hidden: Tensor, delta: Tensor | None, weight: Tensor, eps: float, branches: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    hidden = hidden.contiguous()
    total = hidden if delta is None else torch.empty_like(hidden)
    normed = torch.empty_like(hidden)
    tokens, width = hidden.shape
    columns = triton.next_power_of_2(width)
    rows = rows_per_program(columns)
    launch(
        _add_rms_norm,
        (triton.cdiv(tokens, rows),),
        hidden=hidden,
        delta=None if delta is None else delta.contiguous(),
        weight=weight,
        branches=branches,
        total=total,
        normed=normed,
        tokens=tokens,
        eps=eps,
        WIDTH=width,
        ROWS=rows,
        COLUMNS=columns,
        num_warps=8,
    )
    return total, normed
