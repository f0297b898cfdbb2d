"""Computes a codec's causal convolution in two kernels: its activation, and a matrix product over all its taps."""

import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.streaming_conv import ConvWeights

BLOCK_ROWS = 128
MIN_DOT_SIZE = 16  # of each axis of `tl.dot`


@triton.jit(do_not_specialize=["total_rows", "rows"])
def _activate_with_past(
    x: tl.tensor,
    past: tl.tensor,
    snake: tl.tensor,
    out: tl.tensor,
    total_rows: tl.tensor,  # of `out`
    rows: tl.tensor,  # of each sequence in `x`
    past_stride: tl.tensor,
    REACH: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    out_row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = (out_row < total_rows) & (column < CHANNELS)
    sequence = out_row // (REACH + rows)
    row = out_row % (REACH + rows) - REACH
    values = tl.load(x + (sequence * rows + row) * CHANNELS + column, inside & (row >= 0), 0.0).to(tl.float32)
    if past is not None:
        past_offset = sequence * past_stride + (REACH + row) * CHANNELS + column
        values += tl.load(past + past_offset, inside & (row < 0), 0.0).to(tl.float32)
    if snake is not None:
        sines = tl.sin(values * tl.load(snake + column, column < CHANNELS, 0.0))
        values += sines * sines * tl.load(snake + CHANNELS + column, column < CHANNELS, 0.0)
    tl.store(out + out_row * CHANNELS + column, values, inside)


@triton.jit(do_not_specialize=["total_rows", "rows"])
def _sum_taps(
    x: tl.tensor,  # with each sequence's past before it
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    total_rows: tl.tensor,  # of `out`
    rows: tl.tensor,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs have the same rows, which they then find in the L2 cache.
    column_blocks: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // column_blocks * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inputs = x + (row + row // rows * (TAPS - 1) * DILATION) * CHANNELS
    weights = weight + column * TAPS * CHANNELS
    steps_per_tap: tl.constexpr = (CHANNELS + DEPTH - 1) // DEPTH
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(TAPS * steps_per_tap):
        tap = step // steps_per_tap
        channel = step % steps_per_tap * DEPTH + tl.arange(0, DEPTH)
        has_input = (row < total_rows) & (channel[None, :] < CHANNELS)
        has_weight = (column < OUTPUTS) & (channel[:, None] < CHANNELS)
        left = tl.load(inputs + tap * DILATION * CHANNELS + channel[None, :], has_input, 0.0)
        right = tl.load(weights + tap * CHANNELS + channel[:, None], has_weight, 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    total += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    inside = (row < total_rows) & (column < OUTPUTS)
    if residual is not None:
        total += tl.load(residual + row * OUTPUTS + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, total, inside)


def streaming_conv(x: Tensor, past: Tensor | None, weights: ConvWeights, residual: Tensor | None = None) -> Tensor:
    sequences, rows, channels = x.shape
    matrix = weights.matrix
    out = x.new_empty(sequences, rows, matrix.outputs)
    columns = _block_width(matrix.outputs, 128)
    launch(
        _sum_taps,
        (triton.cdiv(sequences * rows, BLOCK_ROWS) * triton.cdiv(matrix.outputs, columns),),
        x=_activated(x, past, weights.snake),
        weight=matrix.values,
        bias=weights.bias,
        residual=None if residual is None else residual.contiguous(),
        out=out,
        total_rows=sequences * rows,
        rows=rows,
        TAPS=matrix.inputs // channels,
        DILATION=weights.dilation,
        CHANNELS=channels,
        OUTPUTS=matrix.outputs,
        ROWS=BLOCK_ROWS,
        COLUMNS=columns,
        DEPTH=_block_width(channels, 64 if x.itemsize == 2 else MIN_DOT_SIZE),
        num_warps=8 if columns == 128 else 4,
        num_stages=3,
    )
    return out


def _activated(x: Tensor, past: Tensor | None, snake: Tensor | None) -> Tensor:
    """Returns the activation of `past` and `x`, joined along the rows. Each sequence of `past` must be contiguous."""
    sequences, rows, channels = x.shape
    reach = 0 if past is None else past.shape[1]
    out = x.new_empty(sequences, reach + rows, channels)
    columns = _block_width(channels, 128)
    block_rows = rows_per_program(columns)
    launch(
        _activate_with_past,
        (triton.cdiv(sequences * (reach + rows), block_rows), triton.cdiv(channels, columns)),
        x=x.contiguous(),
        past=past,
        snake=snake,
        out=out,
        total_rows=sequences * (reach + rows),
        rows=rows,
        past_stride=0 if past is None else past.stride(0),
        REACH=reach,
        CHANNELS=channels,
        ROWS=block_rows,
        COLUMNS=columns,
    )
    return out


def _block_width(size: int, widest: int) -> int:
    """Returns the largest power of two that divides `size`, within the bounds of a block."""
    return max(min(size & -size, widest), MIN_DOT_SIZE)
