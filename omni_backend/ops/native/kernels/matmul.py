"""Multiplies activations `x` by a weight matrix that `packing.py` has packed.

The terms in this module are:
- A lane is one four-byte element of a SIMD vector. It holds one float32, two bfloat16 or four int8 weights,
  or the codes of a `GroupedMatrix`, which `grouped.py` and `rounded.py` read.
- A panel holds the weights of 2 * LANES outputs. The matrix is [panels, inputs / weights_per_lane, 2, LANES] lanes.
- A step is one iteration of the inner loop. It reads two vectors of a panel, which have one lane for each output.
- A tile holds a copy of up to TILE_ROWS rows of `x`. The tiles are [tiles, inputs / LANES, TILE_ROWS] vectors.
- A block is a range of tiles that are multiplied by a panel in one task.

While one tile is multiplied by one panel, all accumulators stay in registers, and the next panel is prefetched. So for
a small batch, reading the weights from memory overlaps with the arithmetic.
"""

from typing import Any

from omni_backend.ops.native.arguments import NO_CODES, THREADS, Array, Floats, Groups, Linear, Panels
from omni_backend.ops.native.kernels.grouped import FEW_ROWS, dequantize_panel, from_panel, sum_few_rows
from omni_backend.ops.native.kernels.int8 import round_int8_row, sum_int8_tile
from omni_backend.ops.native.kernels.language import (
    CACHE_LINE,
    HAS_BFLOAT16_DOT,
    HAS_BYTE_DOT,
    LANES,
    Vector,
    Vectors,
    add_bfloat16_dot,
    address_of,
    as_floats,
    inline,
    jit,
    load,
    offset,
    prefetch_for_writing,
    splat,
    stack_vectors,
    store,
    unpack_bfloat16,
    unpack_int8,
)
from omni_backend.ops.native.kernels.rounded import round_row, sum_rounded_tile
from omni_backend.ops.native.kernels.team import NO_TASK, Worker, claim, close_phase, open_phase, tasks, thread_index
from omni_backend.ops.native.kernels.tiles import (
    AS_FLOATS,
    AS_INT8,
    IN_PAIRS,
    PANEL_OUTPUTS,
    ROUNDED,
    STEP_BYTES,
    TILE_ROWS,
    TILE_SUMS,
    TileProduct,
    prefetch_step,
)
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    from_column,
    parts,
    read,
    row_of,
    write,
)

BLOCK_BYTES = 320 << 10  # a block of this size stays in the L2 cache while it is multiplied by every panel
MIN_BLOCK_TILES = 8

# Unless a matrix has groups, its dtype is identified by its `weights_per_lane`, which has one of these values.
FLOAT32 = 1
BFLOAT16 = 2
INT8 = 4


@inline
def tile_form(matrix: Panels, x: Array, rows: int) -> int:
    """Chooses how the tiles hold `x`. `rows` is about how many rows each panel is multiplied by."""
    groups = matrix.groups
    if groups.rounds_inputs:
        return ROUNDED if groups.codes else AS_INT8
    has_bfloat16_panels = rows > FEW_ROWS if groups.codes else matrix.weights_per_lane == BFLOAT16
    both_bfloat16 = has_bfloat16_panels and x.itemsize == BFLOAT16_BYTES
    return IN_PAIRS if HAS_BFLOAT16_DOT and both_bfloat16 and matrix.inputs % (2 * LANES) == 0 else AS_FLOATS


@inline
def _value_bytes(form: int) -> int:
    """Returns about how many bytes a tile takes for one activation."""
    if form == AS_FLOATS:
        return FLOAT32_BYTES
    return 1 if form == AS_INT8 else BFLOAT16_BYTES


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
        ahead = prefetch_step(ahead, product.pace)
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
    if HAS_BYTE_DOT and product.form == AS_INT8:
        sum_int8_tile(product, results, rows)
    elif HAS_BFLOAT16_DOT and product.form == IN_PAIRS:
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
def pack_row(tiles: Floats, tile: int, row: int, x: Array, matrix: Panels, form: int) -> None:
    """Copies the first row of `x` into a row of a tile, to be multiplied by `matrix`."""
    inputs = matrix.inputs
    target = offset(tiles, tile * TILE_ROWS * inputs + row * LANES)
    if form == ROUNDED:
        round_row(offset(tiles, tile * TILE_ROWS * inputs), row, x, inputs, matrix.groups.codes)
    elif form == AS_INT8:
        round_int8_row(offset(tiles, tile * TILE_ROWS * inputs), row, x, inputs)
    elif form == IN_PAIRS:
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
    if product.form == ROUNDED:
        sum_rounded_tile(product, sums, rows)
    elif product.groups.codes:
        sum_few_rows(product, as_floats(sums), rows)
    else:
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
def open_panel(worker: Worker, matrix: Panels, panel: int, next_panel: int, rows: int, form: int) -> TileProduct:
    """Prepares to multiply so many rows by `panel`. `with_tile` completes the result for each of their tiles.

    The products prefetch `next_panel` once between them, unless that is the same panel.
    """
    size = panel_size(matrix)
    weights = offset(matrix.values, panel * size)
    ahead = address_of(offset(matrix.values, next_panel * size))
    groups = from_panel(matrix.groups, matrix.inputs, panel)
    is_dequantized = groups.codes != NO_CODES and form != ROUNDED and (form == IN_PAIRS or rows > FEW_ROWS)
    passes = 1 if is_dequantized else parts(rows, TILE_ROWS)  # over the panel
    pace = parts(STEP_BYTES, passes) if next_panel != panel else 0
    product = TileProduct(weights, weights, matrix.inputs, matrix.weights_per_lane, groups, form, ahead, pace)
    if not is_dequantized:
        return product
    scratch = offset(groups.scratch, thread_index(worker) * matrix.inputs * PANEL_OUTPUTS)
    dequantize_panel(product, scratch)
    no_groups = Groups(NO_CODES, 0, groups.scales, groups.zeros, 0, scratch)
    weights_per_lane = BFLOAT16 if form == IN_PAIRS else FLOAT32
    return TileProduct(weights, scratch, matrix.inputs, weights_per_lane, no_groups, form, ahead, 0)


@inline
def with_tile(product: TileProduct, tile: Floats, index: int) -> TileProduct:
    """Returns the product of a panel's tile number `index`, which goes on prefetching where the one before stopped."""
    return TileProduct(
        tile=tile,
        panel=product.panel,
        inputs=product.inputs,
        weights_per_lane=product.weights_per_lane,
        groups=product.groups,
        form=product.form,
        ahead=product.ahead + index * product.pace * (product.inputs // product.weights_per_lane),
        pace=product.pace,
    )


@jit
def _multiply_block(worker: Worker, args: Linear, first_tile: int, end_tile: int, panel: int, next_panel: int) -> None:
    """Multiplies a range of tiles by `panel`. Meanwhile it prefetches `next_panel`, unless that is the same panel."""
    matrix = args.matrix
    tiles = parts(args.tokens, TILE_ROWS)
    rows = min((end_tile - first_tile) * TILE_ROWS, args.tokens)
    opened = open_panel(worker, matrix, panel, next_panel, rows, tile_form(matrix, args.x, args.tokens))
    for tile in range(first_tile, end_tile):
        first_row = tile * args.tokens // tiles
        end_row = (tile + 1) * args.tokens // tiles
        product = with_tile(opened, offset(args.tiles, tile * TILE_ROWS * matrix.inputs), tile - first_tile)
        multiply_tile(product, end_row - first_row, matrix, panel, row_of(args.out, first_row), args.adds != 0)


def linear(worker: Worker, args: Linear) -> None:
    """Computes `x @ matrix.T + bias` in two phases.

    The first phase copies the rows of `x` into tiles, spreading them evenly. In the second phase, each task multiplies
    one block of tiles by one panel.
    """
    matrix = args.matrix
    tiles = parts(args.tokens, TILE_ROWS)
    form = tile_form(matrix, args.x, args.tokens)
    for tile in tasks(worker, tiles):
        first_row = tile * args.tokens // tiles
        for row in range(first_row, (tile + 1) * args.tokens // tiles):
            pack_row(args.tiles, tile, row - first_row, row_of(args.x, row), matrix, form)

    tile_bytes = TILE_ROWS * matrix.inputs * _value_bytes(form)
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
        _multiply_block(worker, args, block * tiles // blocks, (block + 1) * tiles // blocks, panel, next_panel)
        task = claim(worker) if next_task == NO_TASK else next_task
    close_phase(worker)
