"""Multiplies int8 weights by activations that it rounds to int8, with the CPU's instruction for bytes (VNNI).

Each GROUP_INPUTS values of a row of activations get a scale of their own, so an outlier costs only its own group
precision. The weights have one scale for each output, which `multiply_tile` applies.

A tile starts with its bytes, as [inputs / LANES, TILE_ROWS, LANES]. Then it has two numbers for each group and row: the
scale, and the number from which the sums start. As in `rounded.py`, that number makes up for the weights being read as
unsigned, and lets the sums be read as a float32.
"""

from omni_backend.ops.native.arguments import Array, Floats
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vectors,
    add_byte_dot,
    inline,
    jit,
    keep_in_memory,
    load,
    offset,
    splat,
    stack_vectors,
    unsigned_bytes,
)
from omni_backend.ops.native.kernels.rounded import round_group
from omni_backend.ops.native.kernels.tiles import PANEL_OUTPUTS, TILE_ROWS, TILE_SUMS, TileProduct, prefetch_step
from omni_backend.ops.native.kernels.vectors import ROUNDER, from_column

GROUP_INPUTS = 64
BYTE_LANES = LANES // 4  # hold the bytes that one vector of activations is rounded to
UNSIGNED_ZERO = 128


@inline
def _group_numbers(tile: Floats, inputs: int) -> Floats:
    return offset(tile, TILE_ROWS * inputs // 4)


@jit
def round_int8_row(tile: Floats, row: int, x: Array, inputs: int) -> None:
    """Rounds the first row of `x` into a row of a tile."""
    numbers = offset(_group_numbers(tile, inputs), 2 * row)
    for first in range(0, inputs, GROUP_INPUTS):
        target = offset(tile, first // 4 * TILE_ROWS + row * BYTE_LANES)
        count = min(GROUP_INPUTS, inputs - first)
        scale, total = round_group(target, TILE_ROWS * BYTE_LANES, from_column(x, first), count, False)
        numbers[0] = scale
        numbers[1] = ROUNDER - UNSIGNED_ZERO * total
        numbers = offset(numbers, 2 * TILE_ROWS)


@inline
def sum_int8_tile(product: TileProduct, results: Vectors, rows: int) -> None:
    """Multiplies a tile by a panel, and writes two vectors for each row to `results`. `rows` must be a constant."""
    sums = stack_vectors(TILE_SUMS)
    for index in range(2 * rows):
        results[index] = splat(0)
    x = product.tile
    weights = product.panel
    ahead = product.ahead
    numbers = _group_numbers(x, product.inputs)
    for first in range(0, product.inputs, GROUP_INPUTS):
        for index in range(2 * rows):
            sums[index] = splat(numbers[index // 2 * 2 + 1])
        for _ in range(min(GROUP_INPUTS, product.inputs - first) // LANES):
            for lane in range(BYTE_LANES):
                ahead = prefetch_step(ahead, product.pace)
                left = unsigned_bytes(load(weights, 0))
                right = unsigned_bytes(load(weights, LANES))
                for row in range(rows):
                    value = splat(x[row * BYTE_LANES + lane])
                    sums[2 * row] = add_byte_dot(sums[2 * row], left, value)
                    sums[2 * row + 1] = add_byte_dot(sums[2 * row + 1], right, value)
                weights = offset(weights, PANEL_OUTPUTS)
            x = offset(x, TILE_ROWS * BYTE_LANES)
        keep_in_memory(results)
        for row in range(rows):
            scale = numbers[2 * row]
            results[2 * row] += (sums[2 * row] - ROUNDER) * scale
            results[2 * row + 1] += (sums[2 * row + 1] - ROUNDER) * scale
        numbers = offset(numbers, 2 * TILE_ROWS)
