"""Computes each output gate in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.activation import MAX_COLUMNS
from omni_backend.ops.kernels.launch import launch, rows_per_program


@triton.jit(do_not_specialize=["num_heads", "heads_per_token"])
def _gated_rms_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    num_heads: tl.tensor,  # of all tokens together
    heads_per_token: tl.tensor,
    gate_stride: tl.tensor,
    eps: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    head = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (head < num_heads) & (column < DIM)
    values = tl.load(x + head * DIM + column, inside, 0.0).to(tl.float32)
    gate_offset = head // heads_per_token * gate_stride + head % heads_per_token * DIM
    gates = tl.load(gate + gate_offset + column, inside, 0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 1) / DIM + eps)[:, None]
    normed *= tl.load(weight + column, column < DIM, 0.0)
    tl.store(out + head * DIM + column, normed * gates / (1 + tl.exp(-gates)), inside)


def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    if gate.stride(1) != 1:
        gate = gate.contiguous()
    out = x.new_empty(x.shape)
    head_dim = len(weight)
    num_heads = x.numel() // head_dim
    columns = triton.next_power_of_2(head_dim)
    rows = rows_per_program(columns)
    launch(
        _gated_rms_norm,
        (triton.cdiv(num_heads, rows),),
        x=x.contiguous(),
        gate=gate,
        weight=weight,
        out=out,
        num_heads=num_heads,
        heads_per_token=x.shape[1] // head_dim,
        gate_stride=gate.stride(0),
        eps=eps,
        DIM=head_dim,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _sigmoid_gate(
    x: tl.tensor,
    gate: tl.tensor,
    added: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    offset = token * WIDTH + column
    gates = tl.load(gate + token, token < tokens, 0.0) if GATE_WIDTH == 1 else tl.load(gate + offset, inside, 0.0)
    result = tl.load(x + offset, inside, 0.0).to(tl.float32) / (1 + tl.exp(-gates.to(tl.float32)))
    if added is not None:
        result += tl.load(added + offset, inside, 0.0).to(tl.float32)
    tl.store(out + offset, result, inside)


def sigmoid_gate(x: Tensor, gate: Tensor, added: Tensor | None = None) -> Tensor:
    tokens, width = x.shape
    out = x.new_empty(x.shape)
    columns = min(triton.next_power_of_2(width), MAX_COLUMNS)
    rows = rows_per_program(columns, MAX_COLUMNS)
    launch(
        _sigmoid_gate,
        (triton.cdiv(tokens, rows), triton.cdiv(width, columns)),
        x=x.contiguous(),
        gate=gate.contiguous(),
        added=None if added is None else added.contiguous(),
        out=out,
        tokens=tokens,
        WIDTH=width,
        GATE_WIDTH=gate.shape[1],
        ROWS=rows,
        COLUMNS=columns,
    )
    return out
