"""The kernel that adds LoRA adapters to a linear layer's output. Each token may have another adapter.

It works on runs of up to RUN_TOKENS adjacent tokens that have the same adapter, and reads only that adapter's ranks.
"""

from omni_backend.ops.native.arguments import AddLora
from omni_backend.ops.native.kernels.language import (
    CACHE_LINE,
    LANES,
    address_of,
    inline,
    jit,
    prefetch,
    splat,
    stack_vectors,
)
from omni_backend.ops.native.kernels.team import Worker, checked, tasks
from omni_backend.ops.native.kernels.vectors import (
    BFLOAT16_BYTES,
    FLOAT32_BYTES,
    from_column,
    parts,
    read,
    row_of,
    sum_lanes,
    with_itemsize,
    write,
)

RUN_TOKENS = 4
RUN_SUMS = 2 * RUN_TOKENS  # vectors: each token has two ranks at a time, or two vectors of outputs
TOKENS_PER_TASK = 32
RANK_PARTS = 4  # tasks that share out one adapter's ranks
OUTPUTS_PER_TASK = 256


@inline
def _project_down(args: AddLora, token: int, count: int, rank: int, end_rank: int, itemsize: int) -> None:
    """Computes two ranks of `inner` for `count` tokens. `itemsize` must be a constant.

    Where there are fewer tokens or ranks than it has sums for, it computes the last one again.
    """
    x = with_itemsize(args.x, itemsize)
    down = with_itemsize(args.down, itemsize)
    second_rank = min(rank + 1, end_rank - 1)
    first_row = row_of(down, rank)
    second_row = row_of(down, second_rank)
    sums = stack_vectors(RUN_SUMS)
    for index in range(RUN_SUMS):
        sums[index] = splat(0)
    for column in range(0, args.inputs, LANES):
        prefetch(first_row.address + 2 * down.stride + 2 * column * itemsize)
        first = read(first_row, column)
        second = read(second_row, column)
        for index in range(RUN_TOKENS):
            value = read(row_of(x, token + min(index, count - 1)), column)
            sums[2 * index] += first * value
            sums[2 * index + 1] += second * value
    for index in range(RUN_TOKENS):
        own = token + min(index, count - 1)
        scale = args.scale_of_token[own] if address_of(args.scale_of_token) else 1.0
        args.inner[own * args.ranks + rank] = sum_lanes(sums[2 * index]) * scale
        args.inner[own * args.ranks + second_rank] = sum_lanes(sums[2 * index + 1]) * scale


@inline
def _project_up(
    args: AddLora, token: int, count: int, column: int, first_rank: int, end_rank: int, itemsize: int
) -> None:
    """Adds two vectors of outputs for `count` tokens. `itemsize` must be a constant."""
    up = from_column(with_itemsize(args.up, itemsize), column)
    has_second = column + LANES < args.outputs
    second_column = LANES if has_second else 0
    sums = stack_vectors(RUN_SUMS)
    for index in range(RUN_SUMS):
        sums[index] = splat(0)
    for rank in range(first_rank, end_rank):
        row = row_of(up, rank)
        prefetch(row.address + 2 * CACHE_LINE)
        left = read(row, 0)
        right = read(row, second_column)
        for index in range(RUN_TOKENS):
            value = args.inner[(token + min(index, count - 1)) * args.ranks + rank]
            sums[2 * index] += left * value
            sums[2 * index + 1] += right * value
    for index in range(RUN_TOKENS):
        y = row_of(with_itemsize(args.y, itemsize), token + index)
        if index < count:
            write(y, column, read(y, column) + sums[2 * index])
        if index < count and has_second:
            write(y, column + LANES, read(y, column + LANES) + sums[2 * index + 1])


@jit
def _down_run(args: AddLora, token: int, count: int, first_rank: int, end_rank: int) -> None:
    for rank in range(first_rank, end_rank, 2):
        if args.x.itemsize == BFLOAT16_BYTES:
            _project_down(args, token, count, rank, end_rank, BFLOAT16_BYTES)
        else:
            _project_down(args, token, count, rank, end_rank, FLOAT32_BYTES)


@jit
def _up_run(args: AddLora, token: int, count: int, first_rank: int, end_rank: int, first_column: int) -> None:
    for column in range(first_column, min(first_column + OUTPUTS_PER_TASK, args.outputs), 2 * LANES):
        if args.x.itemsize == BFLOAT16_BYTES:
            _project_up(args, token, count, column, first_rank, end_rank, BFLOAT16_BYTES)
        else:
            _project_up(args, token, count, column, first_rank, end_rank, FLOAT32_BYTES)


@jit
def _run_at(worker: Worker, args: AddLora, token: int, end_token: int) -> tuple[int, int, int]:
    """Returns the length of the run that starts at a token, and the bounds of its adapter's ranks."""
    slot = checked(worker, args.slot_of_token[token], args.slots)
    count = 1
    while count < RUN_TOKENS and token + count < end_token and args.slot_of_token[token + count] == slot:
        count += 1
    first_rank = checked(worker, args.used_bounds[2 * slot], args.ranks + 1)
    end_rank = checked(worker, args.used_bounds[2 * slot + 1], args.ranks + 1)
    return count, first_rank, end_rank


def add_lora(worker: Worker, args: AddLora) -> None:
    token_parts = parts(args.tokens, TOKENS_PER_TASK)
    for task in tasks(worker, token_parts * RANK_PARTS):
        token_part, rank_part = divmod(task, RANK_PARTS)
        token = token_part * TOKENS_PER_TASK
        end_token = min(token + TOKENS_PER_TASK, args.tokens)
        while token < end_token:
            count, first_rank, end_rank = _run_at(worker, args, token, end_token)
            share = 2 * parts(end_rank - first_rank, 2 * RANK_PARTS)
            start = first_rank + rank_part * share
            _down_run(args, token, count, start, min(start + share, end_rank))
            token += count

    output_parts = parts(args.outputs, OUTPUTS_PER_TASK)
    for task in tasks(worker, token_parts * output_parts):
        token_part, output_part = divmod(task, output_parts)
        token = token_part * TOKENS_PER_TASK
        end_token = min(token + TOKENS_PER_TASK, args.tokens)
        while token < end_token:
            count, first_rank, end_rank = _run_at(worker, args, token, end_token)
            if first_rank < end_rank:
                _up_run(args, token, count, first_rank, end_rank, output_part * OUTPUTS_PER_TASK)
            token += count
