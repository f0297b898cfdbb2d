"""Multiplies by a `GroupedMatrix`, whose weights stay in 4 or 8 bits. The number of tokens chooses the method.

- One token is multiplied without tensor cores, by many small programs.
- Up to LIBRARY_FROM tokens are multiplied in tiles, which are dequantized in registers.
- For more tokens, a slice of the matrix is dequantized into memory, and cuBLAS multiplies by that.
"""

from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops.grouped import Codes, GroupedMatrix, linear_in_slices
from omni_backend.ops.kernels.fp8 import FEW_TOKENS, tiling
from omni_backend.ops.kernels.launch import launch, rows_per_program

LIBRARY_FROM = 257
WEIGHTS_AT_ONCE = 1 << 25  # are dequantized for cuBLAS, which takes 64 MiB in 16 bits
MAX_COLUMNS = 512
TILE_WEIGHTS = 4096  # in one iteration of `_grouped_vector`, and in one program of `_dequantize_groups`
# A matrix with few outputs would leave most of a GPU idle. So its inputs are split until there are so many programs.
WANTED_PROGRAMS = 512
MAX_SPLITS = 8
SUMS_PER_PROGRAM = 512


def grouped_arguments(matrix: GroupedMatrix, tile_inputs: int) -> dict[str, Any]:
    """Returns the arguments that a kernel passes on to `load_groups`."""
    has_one_group = matrix.scales.shape[-1] == 1
    return {
        "weight": matrix.values,
        "scale": matrix.scales,
        "zeros": matrix.zeros,
        "BITS": matrix.codes.bits,
        "IS_FP4": matrix.codes is Codes.FP4,
        "SCALE_WIDTH": matrix.group_size,
        "RUN": tile_inputs if has_one_group else gcd(matrix.group_size, tile_inputs),
        "INPUTS": matrix.columns,
        "TILE_INPUTS": tile_inputs,
    }


@triton.jit
def load_groups(
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    row_exists: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, TILE_INPUTS] of a matrix in float32, from the column `start` on.

    A group has SCALE_WIDTH columns. The tile is cut into runs of RUN columns, each of which lies within one group.
    Columns past the matrix's end get finite values, so the caller must multiply them by 0.
    """
    ROWS: tl.constexpr = row.shape[0]
    PER_BYTE: tl.constexpr = 8 // BITS
    ROW_BYTES: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    GROUPS: tl.constexpr = (INPUTS + SCALE_WIDTH - 1) // SCALE_WIDTH
    TILE_BYTES: tl.constexpr = TILE_INPUTS // PER_BYTE
    byte = start // TILE_INPUTS * TILE_BYTES + tl.arange(0, TILE_BYTES)[None, :]
    code = tl.load(weight + row[:, None] * ROW_BYTES + byte, row_exists[:, None] & (byte < ROW_BYTES), 0).to(tl.int32)
    if BITS == 4:
        code = tl.interleave(code & 15, code >> 4)
    code = tl.reshape(code, (ROWS, TILE_INPUTS // RUN, RUN))

    group = (start + RUN * tl.arange(0, TILE_INPUTS // RUN)[None, :]) // SCALE_WIDTH
    index = row[:, None] * GROUPS + group
    inside = row_exists[:, None] & (group < GROUPS)
    factor = tl.load(scale + index, inside, 0)
    if IS_FP4:
        # Moved into a float16, a code's bits mean 2 ** -14 times its value. A scale is a float32's exponent.
        half = (((code & 8) << 12) | ((code & 7) << 9)).to(tl.uint16).to(tl.float16, bitcast=True)
        number = half.to(tl.float32)
        factor = (factor.to(tl.int32) << 23).to(tl.float32, bitcast=True) * 16384.0
    else:
        # These bits are the float32 2 ** 23 + code. A GPU converts an integer to a float several times more slowly.
        number = (code | 0x4B000000).to(tl.float32, bitcast=True)
        if zeros is None:
            number -= 8388608.0 + (1 << (BITS - 1))
        else:
            zero = tl.load(zeros + index, inside, 0).to(tl.int32)
            number -= (zero | 0x4B000000).to(tl.float32, bitcast=True)[:, :, None]
    return tl.reshape(number * factor.to(tl.float32)[:, :, None], (ROWS, TILE_INPUTS))


@triton.jit
def _grouped_vector(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes some outputs of the only token."""
    row = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    exists = row < OUTPUTS
    products = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
    for start in range(0, INPUTS, TILE_INPUTS):
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        inputs = tl.load(x + column, column < INPUTS, 0.0).to(tl.float32)
        tile = load_groups(
            weight, scale, zeros, row, exists, start, BITS, IS_FP4, SCALE_WIDTH, RUN, INPUTS, TILE_INPUTS
        )
        products += inputs * tile
    total = tl.sum(products, 1)
    if bias is not None:
        total += tl.load(bias + row, exists, 0.0).to(tl.float32)
    tl.store(out + row, total, exists)


@triton.jit(do_not_specialize=["tokens"])
def _grouped_tiles(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes one tile of `out`, which is [SPLITS, tokens, OUTPUTS], from every SPLITS-th tile of the inputs."""
    token = (tl.program_id(0) * TILE_TOKENS + tl.arange(0, TILE_TOKENS)[:, None]).to(tl.int64)
    row = (tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    split = tl.program_id(2)
    exists = row < OUTPUTS
    total = tl.zeros((TILE_TOKENS, TILE_OUTPUTS), tl.float32)
    for first in range(0, INPUTS, SPLITS * TILE_INPUTS):
        start = first + split * TILE_INPUTS
        column = start + tl.arange(0, TILE_INPUTS)[None, :]
        inputs = tl.load(x + token * INPUTS + column, (token < tokens) & (column < INPUTS), 0.0)
        tile = load_groups(
            weight, scale, zeros, row, exists, start, BITS, IS_FP4, SCALE_WIDTH, RUN, INPUTS, TILE_INPUTS
        )
        total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + row, exists & (split == 0), 0.0).to(tl.float32)[None, :]
    tl.store(out + (split * tokens + token) * OUTPUTS + row[None, :], total, (token < tokens) & exists[None, :])


@triton.jit(do_not_specialize=["size"])
def _add_splits(parts: tl.tensor, out: tl.tensor, size: tl.tensor, SPLITS: tl.constexpr, SUMS: tl.constexpr) -> None:
    """Adds up [SPLITS, size] in a fixed order. With atomic additions, the rounding would change from run to run."""
    index = tl.program_id(0) * SUMS + tl.arange(0, SUMS)
    total = tl.zeros((SUMS,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts + split * size + index, index < size, 0.0)
    tl.store(out + index, total, index < size)


@triton.jit(do_not_specialize=["outputs"], do_not_specialize_on_alignment=["scale", "zeros"])
def _dequantize_groups(
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    out: tl.tensor,
    outputs: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)).to(tl.int64)
    exists = row < outputs
    start = tl.program_id(1) * TILE_INPUTS
    column = start + tl.arange(0, TILE_INPUTS)[None, :]
    tile = load_groups(weight, scale, zeros, row, exists, start, BITS, IS_FP4, SCALE_WIDTH, RUN, INPUTS, TILE_INPUTS)
    tl.store(out + row[:, None] * INPUTS + column, tile, exists[:, None] & (column < INPUTS))


def grouped_linear(x: Tensor, matrix: GroupedMatrix, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    tokens = x.numel() // matrix.inputs
    if tokens >= LIBRARY_FROM:
        return linear_in_slices(x, matrix, bias, out, WEIGHTS_AT_ONCE, _dequantized)
    rows = matrix.ordered(x).contiguous().view(tokens, matrix.columns)
    result = _multiply_vector(rows, matrix, bias) if tokens == 1 else _multiply_tiles(rows, matrix, bias)
    result = result.view(*x.shape[:-1], matrix.outputs)
    return result if out is None else out.copy_(result)


def _wide_tile(matrix: GroupedMatrix) -> tuple[int, int]:
    """Returns the outputs and the inputs of a tile for the kernels that use no tensor cores."""
    tile_inputs = min(triton.next_power_of_2(max(matrix.columns, 2)), MAX_COLUMNS)
    return rows_per_program(tile_inputs, TILE_WEIGHTS), tile_inputs


def _multiply_vector(x: Tensor, matrix: GroupedMatrix, bias: Tensor | None) -> Tensor:
    out = x.new_empty(1, matrix.outputs)
    tile_outputs, tile_inputs = _wide_tile(matrix)
    launch(
        _grouped_vector,
        (triton.cdiv(matrix.outputs, tile_outputs),),
        x=x,
        bias=bias,
        out=out,
        OUTPUTS=matrix.outputs,
        TILE_OUTPUTS=tile_outputs,
        **grouped_arguments(matrix, tile_inputs),
    )
    return out


def _multiply_tiles(x: Tensor, matrix: GroupedMatrix, bias: Tensor | None) -> Tensor:
    tokens = len(x)
    tile = tiling(tokens <= FEW_TOKENS, x.itemsize)
    output_tiles = triton.cdiv(matrix.outputs, tile.outputs)
    # The number of splits does not depend on the number of tokens, since each would be compiled anew.
    splits = max(min(WANTED_PROGRAMS // output_tiles, matrix.columns // (4 * tile.inputs), MAX_SPLITS), 1)
    out = x.new_empty(tokens, matrix.outputs)
    parts = out if splits == 1 else x.new_empty(splits, tokens, matrix.outputs, dtype=torch.float32)
    launch(
        _grouped_tiles,
        (triton.cdiv(tokens, tile.tokens), output_tiles, splits),
        x=x,
        bias=bias,
        out=parts,
        tokens=tokens,
        OUTPUTS=matrix.outputs,
        SPLITS=splits,
        TILE_TOKENS=tile.tokens,
        TILE_OUTPUTS=tile.outputs,
        **grouped_arguments(matrix, tile.inputs),
    )
    if splits > 1:
        grid = (triton.cdiv(out.numel(), SUMS_PER_PROGRAM),)
        launch(_add_splits, grid, parts=parts, out=out, size=out.numel(), SPLITS=splits, SUMS=SUMS_PER_PROGRAM)
    return out


def _dequantized(matrix: GroupedMatrix, dtype: torch.dtype) -> Tensor:
    out = matrix.values.new_empty(matrix.outputs, matrix.columns, dtype=dtype)
    tile_outputs, tile_inputs = _wide_tile(matrix)
    launch(
        _dequantize_groups,
        (triton.cdiv(matrix.outputs, tile_outputs), triton.cdiv(matrix.columns, tile_inputs)),
        out=out,
        outputs=matrix.outputs,
        TILE_OUTPUTS=tile_outputs,
        **grouped_arguments(matrix, tile_inputs),
    )
    return out
