"""The kernels that go along each token's row: sums, norms and activations."""

from collections.abc import Iterator

from omni_backend.ops.native.arguments import (
    Activation,
    Add,
    AddModulate,
    AddRmsNorm,
    Array,
    GatedActivation,
    Gelu,
    Ints,
)
from omni_backend.ops.native.kernels.language import LANES, Vector, address_of, inline, jit, splat
from omni_backend.ops.native.kernels.team import Worker, checked, tasks
from omni_backend.ops.native.kernels.vectors import (
    exp,
    inverse_rms,
    maximum,
    minimum,
    parts,
    read,
    row_of,
    sigmoid,
    sum_lanes,
    write,
)
from omni_backend.ops.plain import CLAMPED_SWIGLU, GELU_TANH, RELU

TOKENS_PER_TASK = 4

# GELU's approximation by tanh equals x * sigmoid(GELU_SLOPE * x * (1 + GELU_CUBIC * x * x)).
GELU_SLOPE = 1.59576912
GELU_CUBIC = 0.044715
INVERSE_SQRT_2 = 0.70710678


@jit
def own_tokens(worker: Worker, count: int) -> Iterator[int]:
    """Yields this thread's share of the tokens, as one phase."""
    for task in tasks(worker, parts(count, TOKENS_PER_TASK)):
        first = task * TOKENS_PER_TASK
        for token in range(first, min(first + TOKENS_PER_TASK, count)):  # noqa: UP028 (Numba has no `yield from`)
            yield token


@inline
def table_row(worker: Worker, row_of_token: Ints, token: int, rows: int) -> int:
    """Returns a token's row in a table of weights. Without `row_of_token`, all tokens take the first."""
    if not address_of(row_of_token):
        return 0
    return checked(worker, row_of_token[token], rows)


@jit
def _sum_of_squares(row: Array, width: int, mean: float) -> float:
    squares = splat(0)
    for column in range(0, width, LANES):
        value = read(row, column) - mean
        squares += value * value
    return sum_lanes(squares)


@jit
def _mean(row: Array, width: int) -> float:
    total = splat(0)
    for column in range(0, width, LANES):
        total += read(row, column)
    return sum_lanes(total) / width


@jit
def _add_rows(out: Array, first: Array, second: Array, width: int) -> None:
    for column in range(0, width, LANES):
        write(out, column, read(first, column) + read(second, column))


def add(worker: Worker, args: Add) -> None:
    for token in own_tokens(worker, args.tokens):
        _add_rows(row_of(args.out, token), row_of(args.first, token), row_of(args.second, token), args.width)


def add_rms_norm(worker: Worker, args: AddRmsNorm) -> None:
    for token in own_tokens(worker, args.tokens):
        total = row_of(args.total, token)
        if args.delta.address:
            _add_rows(total, row_of(args.hidden, token), row_of(args.delta, token), args.width)
        factor = inverse_rms(_sum_of_squares(total, args.width, 0), args.width, args.eps)
        weight = row_of(args.weight, table_row(worker, args.row_of_token, token, args.weight_rows))
        normed = row_of(args.normed, token)
        for column in range(0, args.width, LANES):
            write(normed, column, read(total, column) * factor * read(weight, column))


@jit
def _add_gated(args: AddModulate, token: int, gate: Array) -> None:
    total = row_of(args.total, token)
    hidden = row_of(args.hidden, token)
    delta = row_of(args.delta, token)
    factor = 1.0
    if args.sandwich:
        factor = inverse_rms(_sum_of_squares(delta, args.width, 0), args.width, args.eps)
    for column in range(0, args.width, LANES):
        write(total, column, read(hidden, column) + read(delta, column) * factor * read(gate, column))


def add_modulate(worker: Worker, args: AddModulate) -> None:
    for token in own_tokens(worker, args.tokens):
        row = table_row(worker, args.row_of_token, token, args.table_rows)
        if args.delta.address:
            _add_gated(args, token, row_of(args.gate, row))
        total = row_of(args.total, token)
        mean = 0.0 if args.sandwich else _mean(total, args.width)
        factor = inverse_rms(_sum_of_squares(total, args.width, mean), args.width, args.eps)
        scale = row_of(args.scale, row)
        shift = row_of(args.shift, row)
        normed = row_of(args.normed, token)
        for column in range(0, args.width, LANES):
            value = (read(total, column) - mean) * factor * read(scale, column)
            if not args.sandwich:
                value += read(shift, column)
            write(normed, column, value)


@inline
def _gelu(x: Vector) -> Vector:
    return x * sigmoid(GELU_SLOPE * x * (1 + GELU_CUBIC * x * x))


@inline
def _erfc(x: Vector) -> Vector:
    """Returns 1 - erf(x) for x >= 0, to within 1.5e-7. This is formula 7.1.26 of Abramowitz and Stegun."""
    t = 1 / (1 + 0.3275911 * x)
    series = splat(1.061405429)
    series = series * t - 1.453152027
    series = series * t + 1.421413741
    series = series * t - 0.284496736
    series = series * t + 0.254829592
    return series * t * exp(0 - x * x)


@inline
def _exact_gelu(x: Vector) -> Vector:
    size = maximum(x, 0 - x)
    return maximum(splat(0), x) - 0.5 * size * _erfc(size * INVERSE_SQRT_2)


@inline
def _activate(gate: Vector, up: Vector, activation: Activation) -> Vector:
    if activation.kind == RELU:
        return maximum(splat(0), gate) * up
    if activation.kind == GELU_TANH:
        return _gelu(gate) * up
    if activation.kind == CLAMPED_SWIGLU:
        limit = splat(activation.limit)
        gate = minimum(limit, gate)
        up = minimum(limit, maximum(0 - limit, up))
        return gate * sigmoid(activation.alpha * gate) * (up + 1)
    return gate * sigmoid(gate) * up


@jit
def activate_row(out: Array, gate_up: Array, width: int, activation: Activation) -> None:
    """Computes one token's gated activation. `out` may be the same row as `gate_up`."""
    for column in range(0, width, LANES):
        write(out, column, _activate(read(gate_up, column), read(gate_up, width + column), activation))


def gated_activation(worker: Worker, args: GatedActivation) -> None:
    for token in own_tokens(worker, args.tokens):
        activate_row(row_of(args.out, token), row_of(args.gate_up, token), args.width, args.activation)


def gelu(worker: Worker, args: Gelu) -> None:
    for token in own_tokens(worker, args.tokens):
        row = row_of(args.x, token)
        for column in range(0, args.width, LANES):
            x = read(row, column)
            write(row, column, _exact_gelu(x) if args.exact else _gelu(x))
