"""Multiplies activations `x` by a weight matrix that `packing.py` has packed.

The terms in this module are:
- A lane is one four-byte element of a SIMD vector. It holds one float32, two bfloat16 or four int8 weights.
- A panel holds the weights of 2 * LANES outputs. The matrix is [panels, inputs / weights_per_lane, 2, LANES] lanes.
- A step is one iteration of the inner loop. It reads two vectors of a panel, which have one lane for each output.
- A tile holds a copy of up to TILE_ROWS rows of `x`. The tiles are [tiles, inputs / LANES, TILE_ROWS] vectors.
- A block is a range of tiles that are multiplied by a panel in one task.

While one tile is multiplied by one panel, all accumulators stay in registers, and the next panel is prefetched. So for
a small batch, reading the weights from memory overlaps with the arithmetic.
"""

from typing import Any, NamedTuple

from omni_backend.ops.native.arguments import THREADS, Array, Floats, Linear, Panels
from omni_backend.ops.native.kernels.language import (
    CACHE_LINE,
    HAS_BFLOAT16_DOT,
    LANES,
    TARGET,
    Vector,
    Vectors,
    add_bfloat16_dot,
    address_of,
    inline,
    jit,
    load,
    offset,
    prefetch,
    prefetch_for_writing,
    splat,
    stack_vectors,
    store,
    unpack_bfloat16,
    unpack_int8,
)
from omni_backend.ops.native.kernels.team import NO_TASK, Worker, claim, close_phase, open_phase, tasks
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    from_column,
    parts,
    read,
    row_of,
    write,
)

PANEL_OUTPUTS = TARGET.panel_outputs
TILE_ROWS = TARGET.tile_rows
TILE_SUMS = 2 * TILE_ROWS  # the number of accumulator vectors, two for each row of a tile
STEP_BYTES = PANEL_OUTPUTS * FLOAT32_BYTES  # the bytes of a panel that one step reads
BLOCK_BYTES = 320 << 10  # a block of this size stays in the L2 cache while it is multiplied by every panel
MIN_BLOCK_TILES = 8

# A matrix's dtype is identified by its `weights_per_lane`, which has one of these values.
FLOAT32 = 1
BFLOAT16 = 2
INT8 = 4


class TileProduct(NamedTuple):
    """Holds the operands for multiplying one tile by one panel, and says what to prefetch meanwhile."""

    tile: Floats
    panel: Floats
    inputs: int
    weights_per_lane: int
    in_pairs: bool  # whether the tile holds bfloat16 pairs instead of float32; see `takes_pairs`
    ahead: int  # the address in the next panel at which prefetching starts
    pace: int  # the bytes by which the prefetch address advances in each step


@inline
def takes_pairs(matrix: Panels, x: Array) -> bool:
    """Tells whether the product can use the CPU's bfloat16 dot-product instruction, which takes two inputs a lane."""
    both_bfloat16 = matrix.weights_per_lane == BFLOAT16 and x.itemsize == BFLOAT16_BYTES
    return HAS_BFLOAT16_DOT and both_bfloat16 and matrix.inputs % (2 * LANES) == 0


@inline
def panel_size(matrix: Panels) -> int:
    """Counts the lanes in one panel."""
    return matrix.inputs // matrix.weights_per_lane * PANEL_OUTPUTS


@inline
def _unpack(lanes: Vector, weights_per_lane: int, index: int) -> Vector:
    """Returns the weight at position `index` within each lane, converted to float32."""
    if weights_per_lane == BFLOAT16:
        return unpack_bfloat16(lanes, index)
    if weights_per_lane == INT8:
        return unpack_int8(lanes, index)
    return lanes


@inline
def _sum_tile(product: TileProduct, results: Vectors, rows: int, weights_per_lane: int, in_pairs: bool) -> None:
    """Multiplies a tile by a panel, and writes two vectors for each row to `results`.

    `rows`, `weights_per_lane` and `in_pairs` must be compile-time constants, so that LLVM unrolls the inner loops.
    """
    sums = stack_vectors(TILE_SUMS)
    for index in range(2 * rows):
        sums[index] = splat(0)
    x = product.tile
    weights = product.panel
    ahead = product.ahead
    lanes_per_step = 1 if in_pairs else weights_per_lane  # the lanes that one step reads from each row of the tile
    lane = 0
    for _ in range(product.inputs // weights_per_lane):
        prefetch(ahead)
        if STEP_BYTES > CACHE_LINE and product.pace > CACHE_LINE:
            prefetch(ahead + CACHE_LINE)
        ahead += product.pace
        for index in range(lanes_per_step):
            left = load(weights, 0)
            right = load(weights, LANES)
            if not in_pairs:
                left = _unpack(left, weights_per_lane, index)
                right = _unpack(right, weights_per_lane, index)
            for row in range(rows):
                value = splat(x[row * LANES + index])
                if in_pairs:
                    sums[2 * row] = add_bfloat16_dot(sums[2 * row], left, value)
                    sums[2 * row + 1] = add_bfloat16_dot(sums[2 * row + 1], right, value)
                else:
                    sums[2 * row] += left * value
                    sums[2 * row + 1] += right * value
        weights = offset(weights, PANEL_OUTPUTS)
        x = offset(x, lanes_per_step)
        lane += lanes_per_step
        if lane == LANES:  # each row's current vector is used up, so skip to the first row's next vector
            x = offset(x, (TILE_ROWS - 1) * LANES)
            lane = 0
    for index in range(2 * rows):
        results[index] = sums[index]


@inline
def _sum_tile_of_any_format(product: TileProduct, results: Vectors, rows: int) -> None:
    """Dispatches on the weights' dtype, so that each call of `_sum_tile` gets it as a compile-time constant."""
    if HAS_BFLOAT16_DOT and product.in_pairs:
        _sum_tile(product, results, rows, BFLOAT16, True)
    elif product.weights_per_lane == BFLOAT16:
        _sum_tile(product, results, rows, BFLOAT16, False)
    elif product.weights_per_lane == INT8:
        _sum_tile(product, results, rows, INT8, False)
    else:
        _sum_tile(product, results, rows, FLOAT32, False)


def _for_heights(lowest: int, highest: int) -> Any:
    """Returns a function that multiplies a tile of `lowest` to `highest` rows, inclusive.

    Each row count gets its own unrolled copy of `_sum_tile`. The returned function finds that copy by binary search.
    """
    if lowest == highest:

        @jit
        def sum_one_height(product: TileProduct, results: Vectors, rows: int) -> None:
            _sum_tile_of_any_format(product, results, highest)

        return sum_one_height
    middle = (lowest + highest) // 2
    sum_lower = _for_heights(lowest, middle)
    sum_higher = _for_heights(middle + 1, highest)

    @jit
    def sum_any_height(product: TileProduct, results: Vectors, rows: int) -> None:
        if rows <= middle:
            sum_lower(product, results, rows)
        else:
            sum_higher(product, results, rows)

    return sum_any_height


_sum_any_tile = _for_heights(1, TILE_ROWS)


@jit
def pack_row(tiles: Floats, tile: int, row: int, x: Array, inputs: int, in_pairs: bool) -> None:
    """Copies the first row of `x` into a row of a tile."""
    target = offset(tiles, tile * TILE_ROWS * inputs + row * LANES)
    if in_pairs:
        for lane in range(0, inputs // 2, LANES):
            store(target, lane * TILE_ROWS, load(x.address, lane))
    else:
        for column in range(0, inputs, LANES):
            store(target, column * TILE_ROWS, read(x, column))


@jit
def multiply_tile(product: TileProduct, rows: int, matrix: Panels, panel: int, out: Array, adds: bool) -> None:
    """Multiplies one tile by one panel, and applies the scales and the bias.

    The result goes to the panel's columns in the first `rows` rows of `out`. With `adds`, it is added to their values.
    """
    first_output = from_column(out, panel * PANEL_OUTPUTS)
    for byte in range(0, PANEL_OUTPUTS * out.itemsize, CACHE_LINE):
        for row in range(rows):
            prefetch_for_writing(row_of(first_output, row).address + byte)
    sums = stack_vectors(TILE_SUMS)
    _sum_any_tile(product, sums, rows)
    for half in range(2):
        column = panel * PANEL_OUTPUTS + half * LANES
        if column >= matrix.outputs:
            break
        scale = load(matrix.scales, column) if address_of(matrix.scales) else splat(1)
        bias = read(matrix.bias, column) if matrix.bias.address else splat(0)
        for row in range(rows):
            result = sums[2 * row + half] * scale + bias
            if adds:
                result += read(row_of(out, row), column)
            write(row_of(out, row), column, result)


@inline
def prefetch_pace(has_next: bool, tiles: int) -> int:
    """Returns the bytes to prefetch per step, so that the next panel is fetched once over `tiles` tile products."""
    return parts(STEP_BYTES, tiles) if has_next else 0


@jit
def _multiply_block(args: Linear, first_tile: int, end_tile: int, panel: int, next_panel: int) -> None:
    """Multiplies a range of tiles by `panel`. Meanwhile it prefetches `next_panel`, unless that is the same panel."""
    matrix = args.matrix
    tiles = parts(args.tokens, TILE_ROWS)
    size = panel_size(matrix)
    weights = offset(matrix.values, panel * size)
    ahead = address_of(offset(matrix.values, next_panel * size))
    pace = prefetch_pace(next_panel != panel, end_tile - first_tile)
    in_pairs = takes_pairs(matrix, args.x)
    for tile in range(first_tile, end_tile):
        first_row = tile * args.tokens // tiles
        end_row = (tile + 1) * args.tokens // tiles
        x = offset(args.tiles, tile * TILE_ROWS * matrix.inputs)
        product = TileProduct(x, weights, matrix.inputs, matrix.weights_per_lane, in_pairs, ahead, pace)
        multiply_tile(product, end_row - first_row, matrix, panel, row_of(args.out, first_row), args.adds != 0)
        ahead += pace * size // PANEL_OUTPUTS  # the next tile continues prefetching where this one stopped


def linear(worker: Worker, args: Linear) -> None:
    """Computes `x @ matrix.T + bias` in two phases.

    The first phase copies the rows of `x` into tiles, spreading them evenly. In the second phase, each task multiplies
    one block of tiles by one panel.
    """
    matrix = args.matrix
    tiles = parts(args.tokens, TILE_ROWS)
    in_pairs = takes_pairs(matrix, args.x)
    for tile in tasks(worker, tiles):
        first_row = tile * args.tokens // tiles
        for row in range(first_row, (tile + 1) * args.tokens // tiles):
            pack_row(args.tiles, tile, row - first_row, row_of(args.x, row), matrix.inputs, in_pairs)

    tile_bytes = TILE_ROWS * matrix.inputs * (BFLOAT16_BYTES if in_pairs else FLOAT32_BYTES)
    blocks = parts(tiles, max(BLOCK_BYTES // tile_bytes, MIN_BLOCK_TILES))
    panels = parts(matrix.outputs, PANEL_OUTPUTS)
    open_phase(worker, blocks * panels)
    task = claim(worker)
    while task != NO_TASK:
        # A thread claims its next task before running this one, so that it knows which panel to prefetch.
        # It stops doing so near the end of the phase, so that the last tasks go to whichever thread is free.
        claims_early = task + 2 * worker.program[THREADS] <= blocks * panels
        next_task = claim(worker) if claims_early else NO_TASK
        block, panel = divmod(task, panels)
        next_panel = panel if next_task == NO_TASK else next_task % panels
        _multiply_block(args, block * tiles // blocks, (block + 1) * tiles // blocks, panel, next_panel)
        task = claim(worker) if next_task == NO_TASK else next_task
    close_phase(worker)
