"""Computes a gated MLP's activation and product in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops import plain
from omni_backend.ops.kernels.launch import launch, rows_per_program

MAX_COLUMNS = 1024
SILU = tl.constexpr(plain.SILU)
RELU = tl.constexpr(plain.RELU)
GELU_TANH = tl.constexpr(plain.GELU_TANH)
GELU_SCALE = tl.constexpr(0.7978845608028654)  # sqrt(2 / pi)
GELU_CUBIC = tl.constexpr(0.044715)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Computes tanh from exp. Triton's own comes from libdevice, which its interpreter lacks."""
    return 2 / (1 + tl.exp(-2 * x)) - 1


@triton.jit
def activated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr
) -> tl.tensor:
    """Computes the activation that a `KernelActivation` describes. A NaN in `gate` or `up` stays one."""
    if KIND == SILU:
        result = gate / (1 + tl.exp(-gate)) * up
    elif KIND == RELU:
        result = tl.where(gate < 0, 0.0, gate) * up
    elif KIND == GELU_TANH:  # (1 + tanh(x)) / 2 is sigmoid(2 * x)
        inner = GELU_SCALE * (gate + GELU_CUBIC * gate * gate * gate)
        result = gate / (1 + tl.exp(-2 * inner)) * up
    else:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, up)
        up = tl.where(up < -LIMIT, -LIMIT, up)
        result = gate / (1 + tl.exp(-ALPHA * gate)) * (up + 1)
    return result


@triton.jit(do_not_specialize=["tokens"])
def _gated_activation(
    gate_up: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (token < tokens) & (column < WIDTH)
    gate = tl.load(gate_up + token * 2 * WIDTH + column, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + token * 2 * WIDTH + WIDTH + column, inside, 0.0).to(tl.float32)
    tl.store(out + token * WIDTH + column, activated(gate, up, KIND, ALPHA, LIMIT), inside)


def gated_activation(gate_up: Tensor, activation: plain.Activation) -> Tensor:
    described = plain.kernel_activation(activation)
    if described is None:
        return plain.gated_activation(gate_up, activation)
    tokens = len(gate_up)
    width = gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, width)
    columns = min(triton.next_power_of_2(width), MAX_COLUMNS)
    rows = rows_per_program(columns, MAX_COLUMNS)
    launch(
        _gated_activation,
        (triton.cdiv(tokens, rows), triton.cdiv(width, columns)),
        gate_up=gate_up.contiguous(),
        out=out,
        tokens=tokens,
        WIDTH=width,
        KIND=described.kind,
        ALPHA=described.alpha,
        LIMIT=described.limit,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out
