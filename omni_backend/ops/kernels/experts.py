"""A mixture's experts. What is launched depends only on the number of tokens, so a graph can hold it.

A pair is a token and one of its experts. With a few tokens, each pair reads its expert's weights by itself. With more,
the pairs are listed by expert, and each expert is read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from omni_backend.ops import experts as plain
from omni_backend.ops.experts import Experts
from omni_backend.ops.fp8 import Scale
from omni_backend.ops.kernels.activation import activated, gated_activation
from omni_backend.ops.kernels.fp8 import operands, tiling, weights_at
from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.plain import KERNEL_ACTIVATIONS, Activation

GROUPED_FROM, WIDE_FROM = 4, 129  # tokens
LIBRARY_FROM = 1025  # torch's grouped product is tuned for many tokens, and no graph has so many
PAIRS = 1024  # that are listed at a time


@triton.jit(do_not_specialize=["tokens", "first", "owned"], do_not_specialize_on_alignment=["slots"])
def _route(
    scores: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    owned: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISED: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """For each pair: its expert's place among this rank's, or -1, and its share."""
    token, expert = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED)[None, :]
    inside = (token < tokens) & (expert < EXPERTS)
    left = tl.load(scores + token * EXPERTS + expert, inside, 0.0)
    # A token that is not finite must still have experts, through which its NaN then comes.
    left = tl.where(inside, tl.minimum(tl.maximum(tl.where(left == left, left, 0.0), -1e30), 1e30), float("-inf"))
    weight, rank = tl.exp(left - tl.max(left, 1)[:, None]), tl.full((ROWS, PADDED), -1, tl.int32)
    for place in tl.static_range(TOP_K):
        best = tl.min(tl.where(left == tl.max(left, 1)[:, None], expert, PADDED), 1)[:, None]
        rank, left = tl.where(expert == best, place, rank), tl.where(expert == best, float("-inf"), left)
    total = tl.sum(tl.where(rank >= 0, weight, 0.0) if NORMALISED else weight, 1)[:, None]
    ours = inside & (expert >= first) & (expert < first + owned)
    if slots is not None:
        ours &= tl.load(slots + token, token < tokens, -1) >= 0
    tl.store(chosen + token * TOP_K + rank, tl.where(ours, expert - first, -1), inside & (rank >= 0))
    tl.store(shares + token * TOP_K + rank, weight / total, inside & (rank >= 0))


@triton.jit(do_not_specialize=["pairs", "room"])
def _list_pairs(chosen: tl.tensor, lists: tl.tensor, pairs: tl.tensor, room: tl.tensor, PAIRS: tl.constexpr) -> None:
    """An expert's list is the number of its pairs, and then those."""
    expert, count = tl.program_id(0), tl.zeros((), tl.int32)
    for start in range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        ours = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(lists + expert * room + count + tl.cumsum(ours.to(tl.int32), 0), pair, ours)
        count += tl.sum(ours.to(tl.int32))
    tl.store(lists + expert * room, count)


@triton.jit
def _multiply_pairs(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    chosen: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    GATED: tl.constexpr,
    SILU: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """SHARING pairs have one row of `x`."""
    pair, output = tl.program_id(1), tl.program_id(0) * LINES + tl.arange(0, LINES)
    expert = tl.load(chosen + pair).to(tl.int64)
    if expert >= 0:
        line, there = expert * (2 if GATED else 1) * OUTPUTS + output, output < OUTPUTS
        first, second = tl.zeros((LINES, COLUMNS), tl.float32), tl.zeros((LINES, COLUMNS), tl.float32)
        for start in range(0, INPUTS, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            given = tl.load(x + pair // SHARING * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
            first += given * weights_at(weight, scale, line, there, start, WIDTH, INPUTS, COLUMNS).to(tl.float32)
            if GATED:
                up = weights_at(weight, scale, line + OUTPUTS, there, start, WIDTH, INPUTS, COLUMNS)
                second += given * up.to(tl.float32)
        total = activated(tl.sum(first, 1), tl.sum(second, 1), SILU) if GATED else tl.sum(first, 1)
        tl.store(out + pair * OUTPUTS + output, total, there)


@triton.jit(do_not_specialize=["room"])
def _multiply_lists(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    lists: tl.tensor,
    room: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SHARING: tl.constexpr,
    GATED: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    expert, output = tl.program_id(1).to(tl.int64), tl.program_id(0) * LINES + tl.arange(0, LINES)
    line, there = expert * (2 if GATED else 1) * OUTPUTS + output, output < OUTPUTS
    count = tl.load(lists + expert * room)
    for done in range(0, count, ROWS):
        row = done + tl.arange(0, ROWS)[:, None]
        pair = tl.load(lists + expert * room + 1 + row, row < count, 0).to(tl.int64)
        first, second = tl.zeros((ROWS, LINES), tl.float32), tl.zeros((ROWS, LINES), tl.float32)
        for start in range(0, INPUTS, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            given = tl.load(x + pair // SHARING * INPUTS + column, (row < count) & (column < INPUTS), 0.0)
            tile = weights_at(weight, scale, line, there, start, WIDTH, INPUTS, COLUMNS)
            first = tl.dot(given, tl.trans(tile.to(given.dtype)), first, input_precision="ieee")
            if GATED:
                tile = weights_at(weight, scale, line + OUTPUTS, there, start, WIDTH, INPUTS, COLUMNS)
                second = tl.dot(given, tl.trans(tile.to(given.dtype)), second, input_precision="ieee")
        total = activated(first, second, SILU) if GATED else first
        tl.store(out + pair * OUTPUTS + output[None, :], total, (row < count) & there[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _add_pairs(
    outputs: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        ours = tl.load(chosen + pair, token < tokens, -1) >= 0
        found = tl.load(outputs + pair * WIDTH + column, ours & (column < WIDTH), 0.0)
        total += found.to(tl.float32) * tl.load(shares + pair, ours, 0.0)
    tl.store(out + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))


def experts(x: Tensor, mixture: Experts, activation: Activation, slots: Tensor | None = None) -> Tensor:
    (tokens, width), top_k, owned = x.shape, mixture.top_k, len(mixture.own)
    whole = owned == len(mixture.router) and mixture.down.scale is None
    if activation not in KERNEL_ACTIVATIONS or (tokens >= LIBRARY_FROM and whole):
        return plain.experts(x, mixture, activation, slots, gated_activation)
    chosen, shares = _routed(x, mixture, slots)
    lists = None
    if tokens >= GROUPED_FROM:
        lists = chosen.new_empty(owned, 1 + tokens)
        launch(_list_pairs, (owned,), chosen, lists, len(chosen), 1 + tokens, PAIRS)

    def multiply(inputs: Tensor, weight: Tensor, scale: Scale | None, gated: bool) -> Tensor:
        outputs = weight.shape[1] // (2 if gated else 1)
        out, given = x.new_empty(len(chosen), outputs), (inputs, *operands(weight, scale))
        form = outputs, weight.shape[2], top_k if gated else 1, gated, activation is F.silu
        if lists is None:
            columns = min(triton.next_power_of_2(weight.shape[2]), 512)
            lines = rows_per_program(columns, 4096)
            launch(_multiply_pairs, (triton.cdiv(outputs, lines), len(out)), *given, chosen, out, *form, lines, columns)
        else:
            tile = tiling(tokens < WIDE_FROM, x.itemsize)
            launch(
                _multiply_lists,
                (triton.cdiv(outputs, tile.outputs), owned),
                *given,
                lists,
                1 + tokens,
                out,
                *form,
                *tile,
            )
        return out

    inner = multiply(x.contiguous(), mixture.gate_up.values, mixture.gate_up.scale, gated=True)
    outputs, out = multiply(inner, mixture.down.values, mixture.down.scale, gated=False), x.new_empty(tokens, width)
    columns = min(triton.next_power_of_2(width), 512)
    rows = rows_per_program(columns, 512)
    grid = triton.cdiv(tokens, rows), triton.cdiv(width, columns)
    launch(_add_pairs, grid, outputs, chosen, shares, out, tokens, width, top_k, rows, columns)
    return out


def _routed(x: Tensor, mixture: Experts, slots: Tensor | None) -> tuple[Tensor, Tensor]:
    scores, own, pairs = F.linear(x.float(), mixture.router.float()), mixture.own, len(x) * mixture.top_k
    chosen, shares = scores.new_empty(pairs, dtype=torch.int32), scores.new_empty(pairs)
    padded = triton.next_power_of_2(len(mixture.router))
    rows = min(rows_per_program(padded, 128), 256)
    form = len(mixture.router), mixture.top_k, mixture.normalised, rows, padded
    launch(_route, (triton.cdiv(len(x), rows),), scores, slots, chosen, shares, len(x), own.start, len(own), *form)
    return chosen, shares
