"""Computes a codec's causal convolution, with the activation before it and the residual sum after it.

It reads the panels that `matmul.py` describes. A block is a range of rows of one sequence, or several short sequences.
A thread applies the activation to a block once, and keeps the result in its scratch memory, where it stays in the
cache. There a sequence is [vectors of a row, rows, LANES], so each tap reads the same values from a later row on.
"""

import math

from omni_backend.ops.native.arguments import Array, Floats, StreamingConv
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
    store_bfloat16,
    unpack_bfloat16,
)
from omni_backend.ops.native.kernels.team import Worker, tasks, thread_index
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    ROUNDER,
    parts,
    read,
    row_of,
    write,
)

PANEL_OUTPUTS = TARGET.panel_outputs
TILE_ROWS = TARGET.tile_rows
TILE_SUMS = 2 * TILE_ROWS
BFLOAT16_PER_LANE = FLOAT32_BYTES // BFLOAT16_BYTES
NO_BLOCK = -1
# The Taylor series of sin(pi * x), from its highest power to its lowest. Its error is below 1e-7 up to x = 1/2.
SINE_SERIES = tuple((-1) ** (power // 2) * math.pi**power / math.factorial(power) for power in (11, 9, 7, 5, 3, 1))


@inline
def activated(args: StreamingConv, row: Array, column: int) -> Vector:
    x = read(row, column)
    if not address_of(args.snake):
        return x
    periods = x * (load(args.snake, column) * (1 / math.pi))  # a squared sine has the period pi
    rest = periods - ((periods + ROUNDER) - ROUNDER)
    square = rest * rest
    series = splat(SINE_SERIES[0])
    for index in range(1, len(SINE_SERIES)):
        series = series * square + SINE_SERIES[index]
    return x + series * series * square * load(args.snake, args.channels + column)


@inline
def input_row(args: StreamingConv, sequence: int, row: int, reach: int) -> Array:
    """Returns a row of a sequence. Those from `-reach` to -1 are its past."""
    if row >= 0:
        return row_of(args.x, sequence * args.rows + row)
    past = Array(row_of(args.past, sequence).address, args.channels * args.past.itemsize, args.past.itemsize)
    return row_of(past, reach + row)


@inline
def _reach(args: StreamingConv) -> int:
    return (args.matrix.inputs // args.channels - 1) * args.dilation


@inline
def _vector_stride(args: StreamingConv) -> int:
    """Counts the lanes in the scratch memory between two vectors of one row."""
    return (_reach(args) + args.block_rows) * LANES


@inline
def _sequence_size(args: StreamingConv) -> int:
    return args.channels // LANES * _vector_stride(args)


@jit
def _activate_row(args: StreamingConv, source: Array, target: Floats, stride: int) -> None:
    if args.in_pairs:
        for column in range(0, args.channels, 2 * LANES):
            store_bfloat16(address_of(target), 0, activated(args, source, column))
            store_bfloat16(address_of(target), LANES, activated(args, source, column + LANES))
            target = offset(target, stride)
    else:
        for column in range(0, args.channels, LANES):
            store(target, 0, activated(args, source, column))
            target = offset(target, stride)


@jit
def _activate_rows(args: StreamingConv, sequence: int, first_row: int, end_row: int, scratch: Floats) -> None:
    """Fills the scratch memory of one sequence. Its last row is repeated up to a whole number of tiles."""
    reach = _reach(args)
    stride = _vector_stride(args)
    for index in range(reach + parts(end_row - first_row, TILE_ROWS) * TILE_ROWS):
        row = min(first_row - reach + index, end_row - 1)
        _activate_row(args, input_row(args, sequence, row, reach), offset(scratch, index * LANES), stride)


@inline
def _sum_taps(
    args: StreamingConv,
    tile: Floats,
    taps: int,
    stride: int,
    weights: Floats,
    ahead: int,
    results: Vectors,
    per_lane: int,
    in_pairs: bool,
) -> None:
    """`per_lane` and `in_pairs` must be compile-time constants, so that LLVM unrolls the inner loops."""
    sums = stack_vectors(TILE_SUMS)
    for index in range(TILE_SUMS):
        sums[index] = splat(0)
    lanes_per_step = 1 if in_pairs else per_lane
    for tap in range(taps):
        x = offset(tile, tap * args.dilation * LANES)
        lane = 0
        for _ in range(args.channels // per_lane):
            prefetch(ahead)
            ahead += args.prefetch_bytes
            for index in range(lanes_per_step):
                for half in range(2):
                    lanes = load(weights, half * LANES)
                    if per_lane > 1 and not in_pairs:
                        lanes = unpack_bfloat16(lanes, index)
                    for row in range(TILE_ROWS):
                        value = splat(x[row * LANES + index])
                        total = sums[2 * row + half]
                        sums[2 * row + half] = (
                            add_bfloat16_dot(total, lanes, value) if in_pairs else total + lanes * value
                        )
            weights = offset(weights, PANEL_OUTPUTS)
            lane += lanes_per_step
            x = offset(x, lanes_per_step)
            if lane == LANES:
                lane = 0
                x = offset(x, stride - LANES)
    for index in range(TILE_SUMS):
        results[index] = sums[index]


@jit
def multiply_taps(
    args: StreamingConv, tile: Floats, taps: int, stride: int, weights: Floats, ahead: int, results: Vectors
) -> None:
    """Multiplies a tile by so many taps of a panel, and writes two vectors for each row to `results`.

    `stride` counts the lanes between two vectors of a row. Meanwhile it prefetches from the address `ahead` on.
    """
    if HAS_BFLOAT16_DOT and args.in_pairs:
        _sum_taps(args, tile, taps, stride, weights, ahead, results, BFLOAT16_PER_LANE, True)
    elif args.matrix.weights_per_lane == BFLOAT16_PER_LANE:
        _sum_taps(args, tile, taps, stride, weights, ahead, results, BFLOAT16_PER_LANE, False)
    else:
        _sum_taps(args, tile, taps, stride, weights, ahead, results, 1, False)


@jit
def _convolve_tile(args: StreamingConv, tile: Floats, panel: int, ahead: int, first_row: int, rows: int) -> None:
    """Writes the panel's outputs for so many rows. `first_row` counts through all sequences."""
    matrix = args.matrix
    first_column = panel * PANEL_OUTPUTS
    for byte in range(first_column * args.out.itemsize, (first_column + PANEL_OUTPUTS) * args.out.itemsize, CACHE_LINE):
        for row in range(first_row, first_row + rows):
            prefetch_for_writing(row_of(args.out, row).address + byte)
            if args.residual.address:
                prefetch(row_of(args.residual, row).address + byte)
    weights = offset(matrix.values, matrix.inputs // matrix.weights_per_lane * first_column)
    sums = stack_vectors(TILE_SUMS)
    multiply_taps(args, tile, matrix.inputs // args.channels, _vector_stride(args), weights, ahead, sums)
    for column in range(first_column, min(first_column + PANEL_OUTPUTS, matrix.outputs), LANES):
        bias = read(matrix.bias, column)
        half = (column - first_column) // LANES
        for row in range(rows):
            result = sums[2 * row + half] + bias
            if args.residual.address:
                result += read(row_of(args.residual, first_row + row), column)
            write(row_of(args.out, first_row + row), column, result)


def streaming_conv(worker: Worker, args: StreamingConv) -> None:
    """Each task multiplies one block by one panel, and prefetches the next panel meanwhile."""
    matrix = args.matrix
    sequences = args.tokens // args.rows
    sequence_size = _sequence_size(args)
    scratch = offset(args.scratch, thread_index(worker) * args.block_sequences * sequence_size)
    row_blocks = parts(args.rows, args.block_rows)
    panels = parts(matrix.outputs, PANEL_OUTPUTS)
    steps = matrix.inputs // matrix.weights_per_lane
    block_in_scratch = NO_BLOCK
    for task in tasks(worker, parts(sequences, args.block_sequences) * row_blocks * panels):
        block, panel = divmod(task, panels)
        first_sequence = block // row_blocks * args.block_sequences
        first_row = block % row_blocks * args.block_rows
        end_row = min(first_row + args.block_rows, args.rows)
        ahead = address_of(offset(matrix.values, (panel + 1) % panels * steps * PANEL_OUTPUTS))
        for sequence in range(first_sequence, min(first_sequence + args.block_sequences, sequences)):
            own_scratch = offset(scratch, (sequence - first_sequence) * sequence_size)
            if block != block_in_scratch:
                _activate_rows(args, sequence, first_row, end_row, own_scratch)
            for row in range(first_row, end_row, TILE_ROWS):
                tile = offset(own_scratch, (row - first_row) * LANES)
                _convolve_tile(args, tile, panel, ahead, sequence * args.rows + row, min(TILE_ROWS, end_row - row))
                ahead += steps * args.prefetch_bytes
        block_in_scratch = block
