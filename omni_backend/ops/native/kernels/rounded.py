"""Multiplies integer weights by activations that it rounds to int8, with the CPU's instruction for bytes (VNNI).

Only the setting `quantization: int4` allows this. Its weights have no zero points, and groups of ROUNDED_INPUTS.
Each such group of a row of activations gets a scale of its own.

A tile is [groups, TILE_ROWS, ROW_LANES]. A row's lanes hold its bytes, then its scale, and then the number from which
its sums start. That number makes up for the weights' codes, which the instruction reads as unsigned.

The sums are integers. They are added to the bits of ROUNDER, where they can be read as a float32 without a conversion.
"""

from omni_backend.ops.native.arguments import INT4_CODES, INT8_CODES, ROUNDED_INPUTS, Array, Floats
from omni_backend.ops.native.kernels.grouped import read_scales, zero_code
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
    Vectors,
    add_byte_dot,
    half_bytes,
    inline,
    jit,
    load,
    offset,
    splat,
    stack_vectors,
    store_low_bytes,
)
from omni_backend.ops.native.kernels.tiles import (
    PANEL_OUTPUTS,
    TILE_ROWS,
    TileProduct,
    prefetch_step,
)
from omni_backend.ops.native.kernels.vectors import ROUNDER, from_column, largest_lane, maximum, read, sum_lanes

BYTE_LANES = ROUNDED_INPUTS // 4
SCALE_LANE = BYTE_LANES
START_LANE = BYTE_LANES + 1
ROW_LANES = BYTE_LANES + 2
GROUP_VECTORS = 2 * BYTE_LANES  # of a panel's weights in one group, as bytes
ROWS_AT_ONCE = 4  # whose sums are independent, which hides the instruction's latency
SUMS = 2 * ROWS_AT_ONCE
LARGEST_BYTE = 127
SMALLEST_PEAK = 1e-30  # a group of zeros would get the scale 0, and dividing by that gives NaN


@inline
def round_group(target: Floats, stride: int, x: Array, count: int, by_parity: bool) -> tuple[float, float]:
    """Rounds the first `count` values of `x` to bytes. Returns their scale, and the sum of the bytes.

    The bytes of each vector of values start `stride` lanes after those of the one before.
    """
    peaks = splat(SMALLEST_PEAK)
    for column in range(0, count, LANES):
        values = read(x, column)
        peaks = maximum(peaks, maximum(values, 0 - values))
    peak = largest_lane(peaks)
    factor = LARGEST_BYTE / splat(peak)
    totals = splat(0)
    for column in range(0, count, LANES):
        rounded = read(x, column) * factor + ROUNDER
        store_low_bytes(offset(target, column // LANES * stride), rounded, by_parity)
        totals += rounded - ROUNDER
    total = sum_lanes(totals)
    return peak * (1 / LARGEST_BYTE) + 0 * total, total  # a NaN among the inputs makes the scale one too


@jit
def round_row(tile: Floats, row: int, x: Array, inputs: int, codes: int) -> None:
    """Rounds the first row of `x` into a row of a tile."""
    target = offset(tile, row * ROW_LANES)
    for first in range(0, inputs, ROUNDED_INPUTS):
        scale, total = round_group(target, LANES // 4, from_column(x, first), ROUNDED_INPUTS, codes == INT4_CODES)
        target[SCALE_LANE] = scale
        target[START_LANE] = ROUNDER - zero_code(codes) * total
        target = offset(target, TILE_ROWS * ROW_LANES)


@inline
def _add_rows(weights: Vectors, left: Vector, right: Vector, x: Floats, results: Vectors, rows: int) -> None:
    """Adds one group's products to two vectors for each row. `left` and `right` are the scales of `weights`."""
    sums = stack_vectors(SUMS)
    for index in range(2 * rows):
        sums[index] = splat(x[index // 2 * ROW_LANES + START_LANE])
    for lane in range(BYTE_LANES):
        for index in range(2 * rows):
            value = splat(x[index // 2 * ROW_LANES + lane])
            sums[index] = add_byte_dot(sums[index], weights[2 * lane + index % 2], value)
    for row in range(rows):
        scale = x[row * ROW_LANES + SCALE_LANE]
        results[2 * row] += (sums[2 * row] - ROUNDER) * (left * scale)
        results[2 * row + 1] += (sums[2 * row + 1] - ROUNDER) * (right * scale)


@inline
def _sum_tile(product: TileProduct, results: Vectors, rows: int, codes: int) -> None:
    """Holds one group's weights in registers while it multiplies all rows. `codes` must be a compile-time constant."""
    steps = BYTE_LANES // 2 if codes == INT4_CODES else BYTE_LANES  # in a group
    weights = stack_vectors(GROUP_VECTORS)
    ahead = product.ahead
    count = product.inputs // ROUNDED_INPUTS
    for group in range(count):
        for _ in range(steps):
            ahead = prefetch_step(ahead, product.pace)
        left, right = read_scales(product.groups, group, count)
        lanes = offset(product.panel, group * steps * PANEL_OUTPUTS)
        for index in range(GROUP_VECTORS):
            lane, half = divmod(index, 2)
            if codes == INT4_CODES:
                weights[index] = half_bytes(load(lanes, lane // 2 * PANEL_OUTPUTS + half * LANES), lane % 2)
            else:
                weights[index] = load(lanes, index * LANES)
        x = offset(product.tile, group * TILE_ROWS * ROW_LANES)
        row = 0
        while row + ROWS_AT_ONCE <= rows:
            _add_rows(weights, left, right, offset(x, row * ROW_LANES), offset(results, 2 * row), ROWS_AT_ONCE)
            row += ROWS_AT_ONCE
        while row < rows:
            _add_rows(weights, left, right, offset(x, row * ROW_LANES), offset(results, 2 * row), 1)
            row += 1


@jit
def sum_rounded_tile(product: TileProduct, results: Vectors, rows: int) -> None:
    """Multiplies a rounded tile by a panel, and writes two vectors for each row to `results`."""
    for index in range(2 * rows):
        results[index] = splat(0)
    if product.groups.codes == INT4_CODES:
        _sum_tile(product, results, rows, INT4_CODES)
    else:
        _sum_tile(product, results, rows, INT8_CODES)
