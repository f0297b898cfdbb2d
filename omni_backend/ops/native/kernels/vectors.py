"""Provides math on SIMD vectors, and reads and writes arrays whose dtype is known only at run time.

A `Vector` has LANES float32 elements, which are called lanes. An `Array` holds float32 or bfloat16 rows.
"""

import math

from omni_backend.ops.native.arguments import Array, Floats
from omni_backend.ops.native.kernels.language import (
    LANES,
    Vector,
    address_of,
    even_and_odd,
    first_lane,
    inline,
    load,
    load_bfloat16,
    power_of_two,
    splat,
    store,
    store_bfloat16,
    where,
)

FLOAT32_BYTES = 4
BFLOAT16_BYTES = 2
FOLDS = LANES.bit_length() - 1  # log2(LANES), the number of pairwise steps that reduce a vector to one value

# `exp` clamps its argument to this range. The lower bound keeps later products from becoming denormals, which are slow.
# The upper bound keeps the result finite in float32.
LOWEST_EXPONENT = -60.0
HIGHEST_EXPONENT = 88.0
LOG2_E = 1.44269504
# ln(2) is LN2_HIGH + LN2_LOW. LN2_HIGH has few significant bits, so its product with a small integer is exact.
LN2_HIGH = 0.693359375
LN2_LOW = -2.12194440e-4
# Adding ROUNDER to a small float32 rounds it to the nearest integer, and leaves that integer in the sum's lowest bits.
ROUNDER = 1.5 * 2**23


@inline
def parts(total: int, size: int) -> int:
    """Returns `total / size`, rounded up."""
    return (total + size - 1) // size


@inline
def row_of(array: Array, row: int) -> Array:
    """Returns the view `array[row:]`."""
    return Array(array.address + row * array.stride, array.stride, array.itemsize)


@inline
def from_column(array: Array, column: int) -> Array:
    """Returns the view `array[:, column:]`."""
    return Array(array.address + column * array.itemsize, array.stride, array.itemsize)


@inline
def with_itemsize(array: Array, itemsize: int) -> Array:
    """Returns the same array. Pass its itemsize as a constant, and LLVM drops the dtype test in `read` and `write`."""
    return Array(array.address, array.stride, itemsize)


@inline
def float32_rows(floats: Floats, width: int) -> Array:
    return Array(address_of(floats), width * FLOAT32_BYTES, FLOAT32_BYTES)


@inline
def read(row: Array, column: int) -> Vector:
    """Loads LANES values from the array's first row, starting at `column`, and converts them to float32."""
    if row.itemsize == BFLOAT16_BYTES:
        return load_bfloat16(row.address, column)
    return load(row.address, column)


@inline
def write(row: Array, column: int, vector: Vector) -> None:
    if row.itemsize == BFLOAT16_BYTES:
        store_bfloat16(row.address, column, vector)
    else:
        store(row.address, column, vector)


@inline
def copy_row(target: Array, source: Array, width: int) -> None:
    for column in range(0, width, LANES):
        write(target, column, read(source, column))


@inline
def maximum(first: Vector, second: Vector) -> Vector:
    """Returns the elementwise maximum. Where either value is NaN, the result is the value from `second`."""
    return where(first > second, first, second)


@inline
def minimum(first: Vector, second: Vector) -> Vector:
    """Returns the elementwise minimum. Where either value is NaN, the result is the value from `second`."""
    return where(first < second, first, second)


@inline
def add_neighbours(first: Vector, second: Vector) -> Vector:
    """Returns the horizontal sums `[first[0] + first[1], first[2] + first[3], ..., second[0] + second[1], ...]`."""
    even, odd = even_and_odd(first, second)
    return even + odd


@inline
def sum_lanes(vector: Vector) -> float:
    for _ in range(FOLDS):
        vector = add_neighbours(vector, vector)
    return first_lane(vector)


@inline
def largest_lane(vector: Vector) -> float:
    for _ in range(FOLDS):
        even, odd = even_and_odd(vector, vector)
        vector = maximum(even, odd)
    return first_lane(vector)


@inline
def exp(x: Vector) -> Vector:
    """Returns e ** x, accurate to 2 ULP for x from LOWEST_EXPONENT to HIGHEST_EXPONENT. A NaN input gives NaN.

    It splits x into `twos * ln(2) + rest`, where `twos` is an integer. The result is `2 ** twos * e ** rest`, and a
    Taylor series gives `e ** rest`.
    """
    x = minimum(splat(HIGHEST_EXPONENT), maximum(splat(LOWEST_EXPONENT), x))
    rounded = x * LOG2_E + ROUNDER
    twos = rounded - ROUNDER
    rest = x - twos * LN2_HIGH - twos * LN2_LOW
    series = splat(1 / 5040)
    series = series * rest + 1 / 720
    series = series * rest + 1 / 120
    series = series * rest + 1 / 24
    series = series * rest + 1 / 6
    series = series * rest + 1 / 2
    series = series * rest + 1
    series = series * rest + 1
    return series * power_of_two(rounded)


@inline
def sigmoid(x: Vector) -> Vector:
    return 1 / (1 + exp(0 - x))


@inline
def inverse_rms(sum_of_squares: float, count: int, eps: float) -> float:
    return 1 / math.sqrt(sum_of_squares / count + eps)
