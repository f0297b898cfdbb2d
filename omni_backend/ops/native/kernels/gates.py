"""The kernels that multiply an output by a gate."""

from omni_backend.ops.native.arguments import Array, GatedRmsNorm, SigmoidGate
from omni_backend.ops.native.kernels.elementwise import own_tokens
from omni_backend.ops.native.kernels.language import LANES, as_floats, first_lane, inline, load, splat, unpack_bfloat16
from omni_backend.ops.native.kernels.team import Worker
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    inverse_rms,
    read,
    row_of,
    sigmoid,
    sum_lanes,
    write,
)


@inline
def read_one(row: Array, column: int) -> float:
    """Loads one value of a row. `read` would load a whole vector, which may reach past the array's memory."""
    address = row.address + column * row.itemsize
    bytes_into_word = address % FLOAT32_BYTES
    word = splat(as_floats(address - bytes_into_word)[0])
    if row.itemsize == BFLOAT16_BYTES:
        word = unpack_bfloat16(word, bytes_into_word // BFLOAT16_BYTES)
    return first_lane(word)


def gated_rms_norm(worker: Worker, args: GatedRmsNorm) -> None:
    for token in own_tokens(worker, args.tokens):
        x = row_of(args.x, token)
        for first in range(0, args.width, args.head_dim):
            squares = splat(0)
            for column in range(first, first + args.head_dim, LANES):
                squares += read(x, column) * read(x, column)
            factor = inverse_rms(sum_lanes(squares), args.head_dim, args.eps)
            for column in range(first, first + args.head_dim, LANES):
                normed = read(x, column) * factor * load(args.weight, column - first)
                gate = read(row_of(args.gate, token), column)
                write(row_of(args.out, token), column, normed * gate * sigmoid(gate))


def sigmoid_gate(worker: Worker, args: SigmoidGate) -> None:
    for token in own_tokens(worker, args.tokens):
        gates = row_of(args.gate, token)
        factor = sigmoid(splat(read_one(gates, 0)))
        for column in range(0, args.width, LANES):
            if args.gate_width > 1:
                factor = sigmoid(read(gates, column))
            result = read(row_of(args.x, token), column) * factor
            if args.added.address:
                result += read(row_of(args.added, token), column)
            write(row_of(args.out, token), column, result)
