"""A linear layer whose weights stay in fp8, so that a decode step reads half as many bytes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.fp8 import Scale
from omni_backend.ops.kernels.launch import launch

FEW_ROWS = 16


class Tiling(NamedTuple):
    rows: int
    outputs: int
    inputs: int


def tiling(few: bool, item_bytes: int) -> Tiling:
    """With few rows only the weights' bytes count, and narrow tiles make enough programs to fetch them."""
    return Tiling(FEW_ROWS, 32, 256 // item_bytes) if few else Tiling(64, 64, 128 // item_bytes)


def operands(weight: Tensor, scale: Scale | None) -> tuple[Tensor, Tensor | None, int]:
    """As `weights_at` takes them."""
    return (weight, None, 0) if scale is None else (weight.view(torch.uint8), scale.values, scale.width)


@triton.jit
def weights_at(
    weight: tl.tensor,
    scale: tl.tensor,
    line: tl.tensor,
    there: tl.tensor,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """[lines, COLUMNS] from the input `start` on. With a scale they are fp8, and come in float32."""
    column = start + tl.arange(0, COLUMNS)[None, :]
    inside = there[:, None] & (column < INPUTS)
    found = tl.load(weight + line[:, None] * INPUTS + column, inside, 0)
    if scale is not None:
        RUNS: tl.constexpr = (INPUTS + WIDTH - 1) // WIDTH
        if RUNS == 1 or WIDTH % COLUMNS == 0:
            factor = tl.load(scale + line * RUNS + start // WIDTH, there, 0.0)[:, None]
        else:
            factor = tl.load(scale + line[:, None] * RUNS + column // WIDTH, inside, 0.0)
        # In a float16's place, an fp8's bits mean a 256th of its value. That holds for subnormals too.
        bits = found.to(tl.uint16)
        half = (((bits & 0x80) << 8) | ((bits & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        found = half.to(tl.float32) * (256 * factor)
    return found


@triton.jit(do_not_specialize=["tokens"])
def _scaled_linear(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    line = (tl.program_id(1) * LINES + tl.arange(0, LINES)).to(tl.int64)
    total = tl.zeros((ROWS, LINES), tl.float32)
    for start in range(0, INPUTS, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        given = tl.load(x + token * INPUTS + column, (token < tokens) & (column < INPUTS), 0.0)
        tile = weights_at(weight, scale, line, line < OUTPUTS, start, WIDTH, INPUTS, COLUMNS)
        total = tl.dot(given, tl.trans(tile.to(given.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + line, line < OUTPUTS, 0.0).to(tl.float32)[None, :]
    tl.store(out + token * OUTPUTS + line[None, :], total, (token < tokens) & (line < OUTPUTS)[None, :])


def scaled_linear(x: Tensor, weight: Tensor, scale: Scale, bias: Tensor | None) -> Tensor:
    tokens, out = len(x), x.new_empty(len(x), len(weight))
    tile = tiling(tokens <= 2 * FEW_ROWS, x.itemsize)
    grid = triton.cdiv(tokens, tile.rows), triton.cdiv(len(weight), tile.outputs)
    launch(_scaled_linear, grid, x.contiguous(), *operands(weight, scale), bias, out, tokens, *weight.shape, *tile)
    return out
