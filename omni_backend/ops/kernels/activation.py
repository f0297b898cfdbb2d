"""A gated MLP's activation and product, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import plain
from omni_backend.ops.kernels.launch import launch, rows_per_program

MAX_COLUMNS = 1024


@triton.jit
def activated(gate: tl.tensor, up: tl.tensor, SILU: tl.constexpr) -> tl.tensor:
    return (gate / (1 + tl.exp(-gate)) if SILU else tl.where(gate < 0, 0.0, gate)) * up


@triton.jit(do_not_specialize=["tokens"])
def _gated_activation(
    gate_up: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, activated(gate, up, SILU), inside)


def gated_activation(gate_up: Tensor, activation: plain.Activation) -> Tensor:
    if activation not in plain.KERNEL_ACTIVATIONS:
        return plain.gated_activation(gate_up, activation)
    tokens, width = len(gate_up), gate_up.shape[1] // 2
    out, columns = gate_up.new_empty(tokens, width), min(triton.next_power_of_2(width), MAX_COLUMNS)
    rows = rows_per_program(columns, MAX_COLUMNS)
    grid = triton.cdiv(tokens, rows), triton.cdiv(width, columns)
    launch(_gated_activation, grid, gate_up.contiguous(), out, tokens, width, activation is F.silu, rows, columns)
    return out
