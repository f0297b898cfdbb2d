"""Arithmetic on vectors, and access to rows whose dtype is known only at run time."""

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
FOLDS = LANES.bit_length() - 1  # halvings that bring a vector down to one lane

LOWEST_EXPONENT = -60.0  # keeps later products clear of denormals, which are slow
HIGHEST_EXPONENT = 88.0
LOG2_E = 1.44269504
LN2_HIGH = 0.693359375  # ln(2) in two parts, of which the first multiplies exactly
LN2_LOW = -2.12194440e-4
ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in a float32's lowest bits


@inline
def parts(total: int, size: int) -> int:
    """Counts the parts of this size that cover a total."""
    return (total + size - 1) // size


@inline
def row_of(array: Array, row: int) -> Array:
    return Array(array.address + row * array.stride, array.stride, array.itemsize)


@inline
def from_column(array: Array, column: int) -> Array:
    return Array(array.address + column * array.itemsize, array.stride, array.itemsize)


@inline
def with_itemsize(array: Array, itemsize: int) -> Array:
    """Restates an array's itemsize. If that is a constant, `read` and `write` need not test it."""
    return Array(array.address, array.stride, itemsize)


@inline
def float32_rows(floats: Floats, width: int) -> Array:
    return Array(address_of(floats), width * FLOAT32_BYTES, FLOAT32_BYTES)


@inline
def read(row: Array, column: int) -> Vector:
    """Returns the vector that starts at a column of the array's first row."""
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
    """Returns the larger of each lane, or `second` where either is NaN."""
    return where(first > second, first, second)


@inline
def minimum(first: Vector, second: Vector) -> Vector:
    """Returns the smaller of each lane, or `second` where either is NaN."""
    return where(first < second, first, second)


@inline
def add_neighbours(first: Vector, second: Vector) -> Vector:
    """Adds each two adjacent lanes of two vectors that are laid end to end."""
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
    """Is exact to two units in the last place, between the lowest and the highest exponent. A NaN stays one."""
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
