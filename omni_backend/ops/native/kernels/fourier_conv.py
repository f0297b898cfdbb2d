"""Computes a convolution of seven taps through a short Fourier transform, as `ops/native/fourier.py` explains.

A window takes every `dilation`-th row of a sequence. The windows of all sequences are numbered through, and a block is
a range of them. A thread's scratch memory has the spectra of a block, as [products, tiles, vectors, TILE_ROWS, LANES]
with one window in each row of a tile. After those it has their products with a panel, as [products, windows, outputs].
"""

from omni_backend.ops.native.arguments import (
    FOURIER_CENTER,
    FOURIER_FREQUENCIES,
    FOURIER_OUTPUTS,
    FOURIER_PRODUCTS,
    FOURIER_TAPS,
    FOURIER_WINDOW,
    Floats,
    FourierConv,
    StreamingConv,
)
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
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
)
from omni_backend.ops.native.kernels.streaming_conv import (
    NO_BLOCK,
    PANEL_OUTPUTS,
    TILE_ROWS,
    TILE_SUMS,
    activated,
    input_row,
    multiply_taps,
)
from omni_backend.ops.native.kernels.team import Worker, tasks, thread_index
from omni_backend.ops.native.kernels.vectors import from_column, parts, read, row_of, write

HALF = FOURIER_WINDOW // 2
SINES = FOURIER_FREQUENCIES * FOURIER_FREQUENCIES  # where they start in `cos_sin`
TILE_STRIDE = TILE_ROWS * LANES  # the lanes between two vectors of a window


@inline
def _locate(conv: StreamingConv, window: int) -> tuple[int, int]:
    """Returns a window's sequence, and the first row that it gives."""
    span = FOURIER_OUTPUTS * conv.dilation
    sequence, index = divmod(window, parts(conv.rows, span) * conv.dilation)
    return sequence, index // conv.dilation * span + index % conv.dilation


@inline
def _tile_size(conv: StreamingConv) -> int:
    return TILE_ROWS * (conv.channels // 2 if conv.in_pairs else conv.channels)


@inline
def _store_input(conv: StreamingConv, target: Floats, vector: Vector) -> None:
    if conv.in_pairs:
        store_bfloat16(address_of(target), 0, vector)
    else:
        store(target, 0, vector)


@jit
def _transform_window(args: FourierConv, window: int, spectra: Floats) -> None:
    """Activates a window's rows, and writes the input of each product. Rows past the sequence's end count as zeros."""
    conv = args.conv
    sequence, first_output = _locate(conv, window)
    reach = (FOURIER_TAPS - 1) * conv.dilation
    product_size = conv.block_rows // TILE_ROWS * _tile_size(conv)
    x = stack_vectors(FOURIER_WINDOW)
    sums = stack_vectors(FOURIER_FREQUENCIES)
    differences = stack_vectors(FOURIER_FREQUENCIES)
    for column in range(0, conv.channels, LANES):
        for index in range(FOURIER_WINDOW):
            row = first_output - reach + index * conv.dilation
            x[index] = splat(0)
            if row < conv.rows:
                source = input_row(conv, sequence, row, reach)
                prefetch(from_column(source, column).address + conv.dilation * FOURIER_OUTPUTS * source.stride)
                x[index] = activated(conv, source, column)
        # The cosines are even and the sines are odd, so each takes a row together with its mirror image.
        sums[0] = x[0]
        sums[HALF] = x[HALF]
        for index in range(1, HALF):
            sums[index] = x[index] + x[FOURIER_WINDOW - index]
            differences[index] = x[index] - x[FOURIER_WINDOW - index]

        lane = column // 2 if conv.in_pairs else column
        target = offset(spectra, lane // LANES * TILE_STRIDE + lane % LANES)
        for frequency in range(FOURIER_FREQUENCIES):
            factors = offset(args.cos_sin, frequency * FOURIER_FREQUENCIES)
            real = splat(0)
            for index in range(FOURIER_FREQUENCIES):
                real += sums[index] * factors[index]
            if frequency % HALF == 0:
                _store_input(conv, offset(target, frequency // HALF * product_size), real)
                continue
            imaginary = splat(0)
            for index in range(1, HALF):
                imaginary += differences[index] * factors[SINES + index]
            _store_input(conv, offset(target, (3 * frequency - 1) * product_size), real + imaginary)
            _store_input(conv, offset(target, 3 * frequency * product_size), real)
            _store_input(conv, offset(target, (3 * frequency + 1) * product_size), imaginary)


@jit
def _write_window(args: FourierConv, window: int, panel: int, products: Floats) -> None:
    """Transforms a window's products with a panel back, and writes its rows."""
    conv = args.conv
    sequence, first_output = _locate(conv, window)
    out = row_of(conv.out, sequence * conv.rows)
    product_size = conv.block_rows * PANEL_OUTPUTS
    real = stack_vectors(FOURIER_FREQUENCIES)
    imaginary = stack_vectors(FOURIER_FREQUENCIES)
    for column in range(panel * PANEL_OUTPUTS, min((panel + 1) * PANEL_OUTPUTS, conv.matrix.outputs), LANES):
        own = offset(products, column - panel * PANEL_OUTPUTS)
        real[0] = load(own, 0) + read(conv.matrix.bias, column)
        real[HALF] = load(own, product_size)
        for frequency in range(1, HALF):
            shared = load(own, (3 * frequency - 1) * product_size)
            imaginary[frequency] = shared + load(own, 3 * frequency * product_size)
            real[frequency] = shared - load(own, (3 * frequency + 1) * product_size)
        # Two rows at the same distance from the center differ only in the sign of the sines.
        for distance in range(FOURIER_CENTER + 1):
            factors = offset(args.cos_sin, distance * FOURIER_FREQUENCIES)
            even = splat(0)
            odd = splat(0)
            for frequency in range(FOURIER_FREQUENCIES):
                even += real[frequency] * factors[frequency]
            for frequency in range(1, HALF):
                odd += imaginary[frequency] * factors[SINES + frequency]
            before = first_output + (FOURIER_CENTER - distance) * conv.dilation
            after = first_output + (FOURIER_CENTER + distance) * conv.dilation
            if before < conv.rows:
                prefetch_for_writing(from_column(row_of(out, before), column + PANEL_OUTPUTS).address)
                write(row_of(out, before), column, even - odd)
            if 0 < distance < FOURIER_OUTPUTS - FOURIER_CENTER and after < conv.rows:
                prefetch_for_writing(from_column(row_of(out, after), column + PANEL_OUTPUTS).address)
                write(row_of(out, after), column, even + odd)


@jit
def _multiply_block(conv: StreamingConv, spectra: Floats, tiles: int, panel: int, products: Floats) -> None:
    """Computes all products of so many tiles with a panel. Each prefetches the weights of the next."""
    steps = conv.channels // conv.matrix.weights_per_lane
    sums = stack_vectors(TILE_SUMS)
    for product in range(FOURIER_PRODUCTS):
        weights = offset(conv.matrix.values, (panel * FOURIER_PRODUCTS + product) * steps * PANEL_OUTPUTS)
        for tile in range(tiles):
            first_window = product * conv.block_rows + tile * TILE_ROWS
            ahead = address_of(offset(weights, steps * PANEL_OUTPUTS)) + tile * steps * conv.prefetch_bytes
            inputs = offset(spectra, first_window // TILE_ROWS * _tile_size(conv))
            multiply_taps(conv, inputs, 1, TILE_STRIDE, weights, ahead, sums)
            for index in range(TILE_SUMS):
                store(products, first_window * PANEL_OUTPUTS + index * LANES, sums[index])


def fourier_conv(worker: Worker, args: FourierConv) -> None:
    """Each task computes the outputs of one panel for one block."""
    conv = args.conv
    spectra_size = FOURIER_PRODUCTS * conv.block_rows * conv.channels
    products_size = FOURIER_PRODUCTS * conv.block_rows * PANEL_OUTPUTS
    spectra = offset(conv.scratch, thread_index(worker) * (spectra_size + products_size))
    products = offset(spectra, spectra_size)
    panels = parts(conv.matrix.outputs, PANEL_OUTPUTS)
    block_in_scratch = NO_BLOCK
    for task in tasks(worker, parts(args.tokens, conv.block_rows) * panels):
        block, panel = divmod(task, panels)
        first = block * conv.block_rows
        windows = min(conv.block_rows, args.tokens - first)
        tiles = parts(windows, TILE_ROWS)
        if block != block_in_scratch:
            for index in range(tiles * TILE_ROWS):  # the last window is repeated up to a whole number of tiles
                target = offset(spectra, index // TILE_ROWS * _tile_size(conv) + index % TILE_ROWS * LANES)
                _transform_window(args, first + min(index, windows - 1), target)
            block_in_scratch = block
        _multiply_block(conv, spectra, tiles, panel, products)
        for index in range(windows):
            _write_window(args, first + index, panel, offset(products, index * PANEL_OUTPUTS))
