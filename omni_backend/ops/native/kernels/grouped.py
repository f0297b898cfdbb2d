"""Dequantizes the panels of a `GroupedMatrix`, whose lanes hold eight codes of 4 bits or four of 8 bits.

For a few rows, the weights are dequantized in registers as they are multiplied. For more, a panel is dequantized once
into scratch memory, and is then multiplied like any other. The activations are not rounded.
"""

from omni_backend.ops.native.arguments import FP4_CODES, INT4_CODES, INT8_CODES, Floats, Groups
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
    Vectors,
    bfloat16_pairs,
    fp4_numbers,
    inline,
    jit,
    load,
    offset,
    prefetch,
    splat,
    stack_vectors,
    store,
    unsigned_4_bits,
    unsigned_8_bits,
)
from omni_backend.ops.native.kernels.tiles import (
    IN_PAIRS,
    PANEL_OUTPUTS,
    TILE_ROWS,
    TileProduct,
    prefetch_step,
)
from omni_backend.ops.native.kernels.vectors import FOLDS, parts, read, row_of

FEW_ROWS = 4
GROUP_VECTORS = 4
STEP_VECTORS = 16  # the most dequantized vectors in a step: two for each of a lane's codes


@inline
def from_panel(groups: Groups, inputs: int, panel: int) -> Groups:
    """Returns the view of the scales and the zero points that starts at a panel."""
    if not groups.codes:
        return groups
    first_row = panel * parts(inputs, groups.size)
    return Groups(
        codes=groups.codes,
        size=groups.size,
        scales=row_of(groups.scales, first_row),
        zeros=row_of(groups.zeros, first_row),
        rounds_inputs=groups.rounds_inputs,
        scratch=groups.scratch,
    )


@inline
def zero_code(codes: int) -> int:
    """Returns the code of the value 0 in a matrix that has no zero points."""
    if codes == FP4_CODES:
        return 0
    return 8 if codes == INT4_CODES else 128


@inline
def read_scales(groups: Groups, group: int, count: int) -> tuple[Vector, Vector]:
    """Returns one group's scales for a panel's outputs, and prefetches the next panel's. Each has `count` groups."""
    prefetch(row_of(groups.scales, group + count).address)
    scales = row_of(groups.scales, group)
    return read(scales, 0), read(scales, LANES)


@inline
def _load_group(groups: Groups, group: int, count: int, scales: Vectors) -> None:
    """Fills `scales` with a group's two vectors of scales, and two of what its zero points add to each weight."""
    scales[0], scales[1] = read_scales(groups, group, count)
    for half in range(2):
        zeros = splat(zero_code(groups.codes))
        if groups.zeros.address:
            prefetch(row_of(groups.zeros, group + count).address)
            zeros = read(row_of(groups.zeros, group), half * LANES)
        scales[2 + half] = 0 - zeros * scales[half]


@inline
def _per_lane(codes: int) -> int:
    return 4 if codes == INT8_CODES else 8


@inline
def _numbers(lanes: Vector, codes: int, index: int) -> Vector:
    """Returns what the code at position `index` within each lane stands for, before its zero point and its scale."""
    if codes == INT4_CODES:
        return unsigned_4_bits(lanes, index)
    if codes == FP4_CODES:
        return fp4_numbers(lanes, index)
    return unsigned_8_bits(lanes, index)


@inline
def _dequantize_step(lanes: Floats, scales: Vectors, weights: Vectors, codes: int) -> None:
    """Writes two vectors for each input of one step to `weights`. `scales` is as `_load_group` has filled it."""
    for half in range(2):
        packed = load(lanes, half * LANES)
        for index in range(_per_lane(codes)):
            weights[2 * index + half] = _numbers(packed, codes, index) * scales[half] + scales[2 + half]


@inline
def _in_tile(column: int) -> int:
    """Returns where the first row of a tile of float32 has a column."""
    return (column >> FOLDS) * TILE_ROWS * LANES + (column & (LANES - 1))


@inline
def _add_step(weights: Vectors, x: Floats, results: Floats, rows: int, inputs: int) -> None:
    """Adds the products of one step's weights to two vectors for each row. `x` points to the step's first input."""
    for row in range(rows):
        left = splat(0)
        right = splat(0)
        for index in range(inputs):
            value = x[_in_tile(index) + row * LANES]
            left += weights[2 * index] * value
            right += weights[2 * index + 1] * value
        sums = offset(results, row * PANEL_OUTPUTS)
        store(sums, 0, load(sums, 0) + left)
        store(sums, LANES, load(sums, LANES) + right)


@inline
def _store_step(weights: Vectors, target: Floats, step: int, inputs: int, in_pairs: bool) -> None:
    for half in range(2):
        if in_pairs:
            for pair in range(inputs // 2):
                pairs = bfloat16_pairs(weights[4 * pair + half], weights[4 * pair + 2 + half])
                store(target, (step * inputs // 2 + pair) * PANEL_OUTPUTS + half * LANES, pairs)
        else:
            for index in range(inputs):
                store(target, (step * inputs + index) * PANEL_OUTPUTS + half * LANES, weights[2 * index + half])


@inline
def _read_panel(product: TileProduct, results: Floats, rows: int, codes: int) -> None:
    """Dequantizes a panel step by step, and multiplies so many rows by it. With no rows, it stores it in `results`.

    `codes` must be a compile-time constant, so that LLVM unrolls the loops over a step and keeps it in registers.
    """
    per_lane = _per_lane(codes)
    scales = stack_vectors(GROUP_VECTORS)
    weights = stack_vectors(STEP_VECTORS)
    size = product.groups.size
    count = parts(product.inputs, size)
    ahead = product.ahead
    for group in range(count):
        _load_group(product.groups, group, count, scales)
        for step in range(group * size // per_lane, min((group + 1) * size, product.inputs) // per_lane):
            ahead = prefetch_step(ahead, product.pace)
            _dequantize_step(offset(product.panel, step * PANEL_OUTPUTS), scales, weights, codes)
            if rows:
                _add_step(weights, offset(product.tile, _in_tile(step * per_lane)), results, rows, per_lane)
            else:
                _store_step(weights, results, step, per_lane, product.form == IN_PAIRS)


@inline
def _read_any_panel(product: TileProduct, results: Floats, rows: int) -> None:
    if product.groups.codes == INT4_CODES:
        _read_panel(product, results, rows, INT4_CODES)
    elif product.groups.codes == FP4_CODES:
        _read_panel(product, results, rows, FP4_CODES)
    else:
        _read_panel(product, results, rows, INT8_CODES)


@jit
def sum_few_rows(product: TileProduct, results: Floats, rows: int) -> None:
    """Multiplies a tile of float32 rows by a panel, and writes two vectors for each row to `results`."""
    for index in range(2 * rows):
        store(results, index * LANES, splat(0))
    if rows > 0:
        _read_any_panel(product, results, rows)


@jit
def dequantize_panel(product: TileProduct, target: Floats) -> None:
    """Writes the product's panel to `target`: in bfloat16 if its tile is IN_PAIRS, and otherwise in float32."""
    _read_any_panel(product, target, 0)
