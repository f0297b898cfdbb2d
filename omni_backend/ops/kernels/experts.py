"""Computes a mixture of experts. The launches depend only on the number of tokens, so a graph can hold them.

A pair is a token and one of its experts. With a few tokens, each pair reads its expert's weights by itself. With more,
the pairs are listed by expert, and each expert is read once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from omni_backend.ops import experts as plain
from omni_backend.ops.experts import Experts
from omni_backend.ops.grouped import GroupedMatrix
from omni_backend.ops.kernels.activation import activated, gated_activation
from omni_backend.ops.kernels.fp8 import load_weights, tiling, weight_arguments
from omni_backend.ops.kernels.grouped import grouped_arguments, load_groups
from omni_backend.ops.kernels.launch import launch, rows_per_program
from omni_backend.ops.matrix import Matrix
from omni_backend.ops.plain import Activation, KernelActivation, kernel_activation

# The numbers of tokens from which another method is used.
LISTS_FROM = 4
WIDE_TILES_FROM = 129
LIBRARY_FROM = 1025  # torch's grouped product is tuned for many tokens, and no graph has so many

PAIRS_PER_ITERATION = 1024  # while they are listed
MAX_COLUMNS = 512
ROUTED_SCORES = 128  # by one program of `_route`
TILE_WEIGHTS = 4096  # in one iteration of `_multiply_pairs`


@triton.jit(do_not_specialize=["tokens", "first_own", "num_own"], do_not_specialize_on_alignment=["slots"])
def _route(
    scores: tl.tensor,
    slots: tl.tensor,
    chosen: tl.tensor,
    shares: tl.tensor,
    tokens: tl.tensor,
    first_own: tl.tensor,
    num_own: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    NORMALISED: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
) -> None:
    """Stores each pair's expert, as an index into this rank's or as -1, and its share of the token's result."""
    token = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.arange(0, PADDED_EXPERTS)[None, :]
    inside = (token < tokens) & (expert < EXPERTS)
    score = tl.load(scores + token * EXPERTS + expert, inside, 0.0)
    # A token that is not finite must still have experts, through which its NaN then comes.
    score = tl.where(score == score, score, 0.0)
    score = tl.minimum(tl.maximum(score, -1e30), 1e30)
    score = tl.where(inside, score, float("-inf"))
    weight = tl.exp(score - tl.max(score, 1)[:, None])

    choice = tl.full((ROWS, PADDED_EXPERTS), -1, tl.int32)  # 0 for a token's best expert, 1 for the next, and so on
    for index in tl.static_range(TOP_K):
        is_highest = score == tl.max(score, 1)[:, None]
        best = tl.min(tl.where(is_highest, expert, PADDED_EXPERTS), 1)[:, None]
        choice = tl.where(expert == best, index, choice)
        score = tl.where(expert == best, float("-inf"), score)
    if NORMALISED:
        weight = tl.where(choice >= 0, weight, 0.0)

    is_own = inside & (expert >= first_own) & (expert < first_own + num_own)
    if slots is not None:
        is_own &= tl.load(slots + token, token < tokens, -1) >= 0
    pair = token * TOP_K + choice
    tl.store(chosen + pair, tl.where(is_own, expert - first_own, -1), inside & (choice >= 0))
    tl.store(shares + pair, weight / tl.sum(weight, 1)[:, None], inside & (choice >= 0))


@triton.jit(do_not_specialize=["pairs", "list_size"])
def _list_pairs(
    chosen: tl.tensor, lists: tl.tensor, pairs: tl.tensor, list_size: tl.tensor, PAIRS: tl.constexpr
) -> None:
    """Writes one expert's list: the number of its pairs, and then those pairs."""
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for start in range(0, pairs, PAIRS):
        pair = start + tl.arange(0, PAIRS)
        matches = tl.load(chosen + pair, pair < pairs, -1) == expert
        tl.store(lists + expert * list_size + count + tl.cumsum(matches.to(tl.int32), 0), pair, matches)
        count += tl.sum(matches.to(tl.int32))
    tl.store(lists + expert * list_size, count)


def _matrix_arguments(matrix: Matrix, tile_inputs: int) -> dict[str, Any]:
    """Returns the arguments that describe a matrix of any format. With an `order`, INPUTS counts the stored columns."""
    if isinstance(matrix, GroupedMatrix):
        return grouped_arguments(matrix, tile_inputs) | {"order": matrix.order}
    without_groups = {"zeros": None, "order": None, "BITS": 0, "IS_FP4": False, "RUN": 0}
    sizes = {"INPUTS": matrix.inputs, "TILE_INPUTS": tile_inputs}
    return weight_arguments(matrix.values, matrix.scale) | without_groups | sizes


@triton.jit
def load_tile(
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    start: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    INPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> tl.tensor:
    """Returns [rows, TILE_INPUTS] of a matrix. BITS is 0 unless it is a `GroupedMatrix`."""
    if BITS == 0:
        tile = load_weights(weight, scale, row, exists, start, SCALE_WIDTH, INPUTS, TILE_INPUTS)
    else:
        tile = load_groups(
            weight, scale, zeros, row, exists, start, BITS, IS_FP4, SCALE_WIDTH, RUN, INPUTS, TILE_INPUTS
        )
    return tile


@triton.jit
def _multiply_pairs(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    out: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes some outputs of one pair. If GATED, the matrix has the gate's rows and then the up projection's."""
    pair = tl.program_id(1)
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    expert = tl.load(chosen + pair).to(tl.int64)
    if expert >= 0:
        row = expert * (2 * OUTPUTS if GATED else OUTPUTS) + output
        exists = output < OUTPUTS
        products = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
        up_products = tl.zeros((TILE_OUTPUTS, TILE_INPUTS), tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            column = start + tl.arange(0, TILE_INPUTS)[None, :]
            source = column if order is None else tl.load(order + expert * INPUTS + column, column < INPUTS, 0)
            inputs = tl.load(x + pair // PAIRS_PER_INPUT * X_WIDTH + source, column < INPUTS, 0.0).to(tl.float32)
            tile = load_tile(
                weight, scale, zeros, row, exists, start, BITS, IS_FP4, SCALE_WIDTH, RUN, INPUTS, TILE_INPUTS
            )
            products += inputs * tile.to(tl.float32)
            if GATED:
                tile = load_tile(
                    weight,
                    scale,
                    zeros,
                    row + OUTPUTS,
                    exists,
                    start,
                    BITS,
                    IS_FP4,
                    SCALE_WIDTH,
                    RUN,
                    INPUTS,
                    TILE_INPUTS,
                )
                up_products += inputs * tile.to(tl.float32)
        total = tl.sum(products, 1)
        if bias is not None:
            total += tl.load(bias + row, exists, 0.0).to(tl.float32)
        if GATED:
            up = tl.sum(up_products, 1)
            if bias is not None:
                up += tl.load(bias + row + OUTPUTS, exists, 0.0).to(tl.float32)
            total = activated(total, up, KIND, ALPHA, LIMIT)
        tl.store(out + pair * OUTPUTS + output, total, exists)


@triton.jit(do_not_specialize=["list_size"])
def _multiply_lists(
    x: tl.tensor,
    weight: tl.tensor,
    scale: tl.tensor,
    zeros: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    lists: tl.tensor,
    list_size: tl.tensor,
    out: tl.tensor,
    BITS: tl.constexpr,
    IS_FP4: tl.constexpr,
    SCALE_WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    X_WIDTH: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    GATED: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
) -> None:
    """Computes some outputs of all of one expert's pairs."""
    expert = tl.program_id(1).to(tl.int64)
    output = tl.program_id(0) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    row = expert * (2 * OUTPUTS if GATED else OUTPUTS) + output
    exists = output < OUTPUTS
    count = tl.load(lists + expert * list_size)
    for done in range(0, count, TILE_PAIRS):
        index = done + tl.arange(0, TILE_PAIRS)[:, None]
        pair = tl.load(lists + expert * list_size + 1 + index, index < count, 0).to(tl.int64)
        total = tl.zeros((TILE_PAIRS, TILE_OUTPUTS), tl.float32)
        up = tl.zeros((TILE_PAIRS, TILE_OUTPUTS), tl.float32)
        for start in range(0, INPUTS, TILE_INPUTS):
            column = start + tl.arange(0, TILE_INPUTS)[None, :]
            source = column if order is None else tl.load(order + expert * INPUTS + column, column < INPUTS, 0)
            inputs = tl.load(x + pair // PAIRS_PER_INPUT * X_WIDTH + source, (index < count) & (column < INPUTS), 0.0)
            tile = load_tile(
                weight, scale, zeros, row, exists, start, BITS, IS_FP4, SCALE_WIDTH, RUN, INPUTS, TILE_INPUTS
            )
            total = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), total, input_precision="ieee")
            if GATED:
                tile = load_tile(
                    weight,
                    scale,
                    zeros,
                    row + OUTPUTS,
                    exists,
                    start,
                    BITS,
                    IS_FP4,
                    SCALE_WIDTH,
                    RUN,
                    INPUTS,
                    TILE_INPUTS,
                )
                up = tl.dot(inputs, tl.trans(tile.to(inputs.dtype)), up, input_precision="ieee")
        if bias is not None:
            total += tl.load(bias + row, exists, 0.0).to(tl.float32)[None, :]
        if GATED:
            if bias is not None:
                up += tl.load(bias + row + OUTPUTS, exists, 0.0).to(tl.float32)[None, :]
            total = activated(total, up, KIND, ALPHA, LIMIT)
        tl.store(out + pair * OUTPUTS + output[None, :], total, (index < count) & exists[None, :])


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
    """Sums each token's pairs, weighted by their shares."""
    token = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        is_own = tl.load(chosen + pair, token < tokens, -1) >= 0
        output = tl.load(outputs + pair * WIDTH + column, is_own & (column < WIDTH), 0.0)
        total += output.to(tl.float32) * tl.load(shares + pair, is_own, 0.0)
    tl.store(out + token * WIDTH + column, total, (token < tokens) & (column < WIDTH))


class _Routing(NamedTuple):
    tokens: int
    chosen: Tensor  # each pair's expert, as an index into this rank's, or -1
    shares: Tensor  # each pair's weight in its token's result
    lists: Tensor | None  # [own experts, 1 + tokens], as `_list_pairs` writes them


def experts(x: Tensor, mixture: Experts, activation: Activation, slots: Tensor | None = None) -> Tensor:
    tokens, width = x.shape
    described = kernel_activation(activation)
    is_quantized = mixture.gate_up.scales is not None or mixture.down.scales is not None
    suits_library = len(mixture.own) == len(mixture.router) and not is_quantized
    if described is None or (tokens >= LIBRARY_FROM and suits_library):
        return plain.experts(x, mixture, activation, slots, gated_activation)
    routing = _routing(x, mixture, slots)
    inner = _multiply(x.contiguous(), mixture.gate_up, mixture.gate_up_bias, routing, described, gated=True)
    outputs = _multiply(inner, mixture.down, mixture.down_bias, routing, described, gated=False)
    out = x.new_empty(tokens, width)
    columns = min(triton.next_power_of_2(width), MAX_COLUMNS)
    rows = rows_per_program(columns, MAX_COLUMNS)
    launch(
        _add_pairs,
        (triton.cdiv(tokens, rows), triton.cdiv(width, columns)),
        outputs=outputs,
        chosen=routing.chosen,
        shares=routing.shares,
        out=out,
        tokens=tokens,
        WIDTH=width,
        TOP_K=mixture.top_k,
        ROWS=rows,
        COLUMNS=columns,
    )
    return out


def _choose(x: Tensor, mixture: Experts, slots: Tensor | None) -> tuple[Tensor, Tensor]:
    """Returns `_Routing`'s `chosen` and `shares`."""
    if mixture.routing:
        index = mixture.routing.chosen - mixture.own.start
        is_computed = (index >= 0) & (index < len(mixture.own))
        if slots is not None:
            is_computed &= slots[:, None] >= 0
        return index.masked_fill(~is_computed, -1).int().flatten(), mixture.routing.weights.float().flatten()
    tokens = len(x)
    pairs = tokens * mixture.top_k
    scores = mixture.scores(x)
    chosen = scores.new_empty(pairs, dtype=torch.int32)
    shares = scores.new_empty(pairs)
    padded_experts = triton.next_power_of_2(len(mixture.router))
    rows = rows_per_program(padded_experts, ROUTED_SCORES)
    launch(
        _route,
        (triton.cdiv(tokens, rows),),
        scores=scores,
        slots=slots,
        chosen=chosen,
        shares=shares,
        tokens=tokens,
        first_own=mixture.own.start,
        num_own=len(mixture.own),
        EXPERTS=len(mixture.router),
        TOP_K=mixture.top_k,
        NORMALISED=mixture.normalised,
        ROWS=rows,
        PADDED_EXPERTS=padded_experts,
    )
    return chosen, shares


def _routing(x: Tensor, mixture: Experts, slots: Tensor | None) -> _Routing:
    tokens = len(x)
    pairs = tokens * mixture.top_k
    chosen, shares = _choose(x, mixture, slots)
    if tokens < LISTS_FROM:
        return _Routing(tokens, chosen, shares, lists=None)
    lists = chosen.new_empty(len(mixture.own), 1 + tokens)
    grid = (len(mixture.own),)
    launch(_list_pairs, grid, chosen=chosen, lists=lists, pairs=pairs, list_size=1 + tokens, PAIRS=PAIRS_PER_ITERATION)
    return _Routing(tokens, chosen, shares, lists)


def _multiply(
    x: Tensor, matrix: Matrix, bias: Tensor | None, routing: _Routing, activation: KernelActivation, gated: bool
) -> Tensor:
    """Returns a row for each pair. `x` has a row for each token, or for each pair."""
    pairs = len(routing.chosen)
    outputs = matrix.outputs // 2 if gated else matrix.outputs
    out = x.new_empty(pairs, outputs)
    arguments = {
        "x": x,
        "bias": bias,
        "out": out,
        "OUTPUTS": outputs,
        "X_WIDTH": matrix.inputs,
        "PAIRS_PER_INPUT": pairs // len(x),
        "GATED": gated,
        "KIND": activation.kind,
        "ALPHA": activation.alpha,
        "LIMIT": activation.limit,
    }
    if routing.lists is None:
        tile_inputs = min(triton.next_power_of_2(matrix.inputs), MAX_COLUMNS)
        tile_outputs = rows_per_program(tile_inputs, TILE_WEIGHTS)
        launch(
            _multiply_pairs,
            (triton.cdiv(outputs, tile_outputs), pairs),
            chosen=routing.chosen,
            TILE_OUTPUTS=tile_outputs,
            **_matrix_arguments(matrix, tile_inputs),
            **arguments,
        )
        return out
    tile = tiling(routing.tokens < WIDE_TILES_FROM, x.itemsize)
    launch(
        _multiply_lists,
        (triton.cdiv(outputs, tile.outputs), len(routing.lists)),
        lists=routing.lists,
        list_size=routing.lists.shape[1],
        TILE_PAIRS=tile.tokens,
        TILE_OUTPUTS=tile.outputs,
        **_matrix_arguments(matrix, tile.inputs),
        **arguments,
    )
    return out
