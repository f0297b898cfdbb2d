"""The kernel for a mixture of experts. It routes the tokens, groups them by expert, and multiplies each group."""

import math

from omni_backend.ops.native.arguments import Array, Experts, Panels
from omni_backend.ops.native.kernels.elementwise import activate_row, own_tokens
from omni_backend.ops.native.kernels.grouped import from_panel
from omni_backend.ops.native.kernels.language import LANES, address_of, inline, jit, offset, splat
from omni_backend.ops.native.kernels.matmul import multiply_tile, open_panel, pack_row, panel_size, tile_form, with_tile
from omni_backend.ops.native.kernels.team import Worker, tasks
from omni_backend.ops.native.kernels.tiles import PANEL_OUTPUTS, TILE_ROWS
from omni_backend.ops.native.kernels.vectors import parts, read, row_of, sum_lanes, write

PANELS_PER_TASK = 8
GROUP_SIZE = 3  # numbers that describe a group
NO_ROW = -1  # of an assignment to another rank's expert


@jit
def _route(args: Experts, token: int) -> None:
    """Chooses a token's experts and their weights."""
    x = row_of(args.x, token)
    scores = offset(args.scores, token * args.experts)
    peak = -math.inf
    for expert in range(args.experts):
        router = row_of(args.router, expert)
        products = splat(0)
        for column in range(0, args.gate_up.inputs, LANES):
            products += read(x, column) * read(router, column)
        scores[expert] = sum_lanes(products)
        if address_of(args.router_bias):
            scores[expert] += args.router_bias[expert]
        peak = max(peak, scores[expert])
    all_weights = 0.0
    for expert in range(args.experts):
        all_weights += math.exp(scores[expert] - peak)

    assignments = range(token * args.top_k, (token + 1) * args.top_k)
    chosen_weights = 0.0
    for assignment in assignments:
        best = 0
        for expert in range(1, args.experts):
            if scores[expert] > scores[best]:
                best = expert
        args.chosen[assignment] = best - args.first_own
        args.weights[assignment] = math.exp(scores[best] - peak)
        chosen_weights += args.weights[assignment]
        scores[best] = -math.inf
    for assignment in assignments:
        args.weights[assignment] /= chosen_weights if args.normalised else all_weights


@jit
def _group_by_expert(args: Experts) -> None:
    """Fills `row_of_assignment` and `groups`."""
    assignments = args.tokens * args.top_k
    for assignment in range(assignments):
        args.row_of_assignment[assignment] = NO_ROW
    for index in range(args.own_experts * GROUP_SIZE):
        args.groups[index] = 0
    group = args.groups
    first_row = 0
    for expert in range(args.own_experts):
        rows = 0
        for assignment in range(assignments):
            if args.chosen[assignment] == expert:
                args.row_of_assignment[assignment] = first_row + rows
                rows += 1
        if rows:
            group[0] = expert
            group[1] = first_row
            group[2] = rows
            group = offset(group, GROUP_SIZE)
            first_row += parts(rows, TILE_ROWS) * TILE_ROWS


@inline
def _matrix_of(matrices: Panels, expert: int) -> Panels:
    first_panel = expert * parts(matrices.outputs, PANEL_OUTPUTS)
    return Panels(
        values=offset(matrices.values, first_panel * panel_size(matrices)),
        weights_per_lane=matrices.weights_per_lane,
        inputs=matrices.inputs,
        outputs=matrices.outputs,
        scales=offset(matrices.scales, expert * matrices.outputs) if address_of(matrices.scales) else matrices.scales,
        bias=row_of(matrices.bias, expert) if matrices.bias.address else matrices.bias,
        groups=from_panel(matrices.groups, matrices.inputs, first_panel),
    )


@jit
def _multiply_groups(worker: Worker, args: Experts, matrices: Panels, out: Array, form: int) -> None:
    """Multiplies each group's tiles by its expert's matrix, as one phase."""
    most_groups = min(args.own_experts, args.tokens * args.top_k)
    panels = parts(matrices.outputs, PANEL_OUTPUTS)
    tasks_per_group = parts(panels, PANELS_PER_TASK)
    for task in tasks(worker, most_groups * tasks_per_group):
        index, part = divmod(task, tasks_per_group)
        group = offset(args.groups, index * GROUP_SIZE)
        matrix = _matrix_of(matrices, group[0])
        first_row = group[1]
        rows = group[2]
        if not rows:
            continue
        end_panel = min((part + 1) * PANELS_PER_TASK, panels)
        for panel in range(part * PANELS_PER_TASK, end_panel):
            opened = open_panel(worker, matrix, panel, min(panel + 1, end_panel - 1), rows, form)
            for tile in range(parts(rows, TILE_ROWS)):
                row = first_row + tile * TILE_ROWS
                product = with_tile(opened, offset(args.tiles, row * matrix.inputs), tile)
                multiply_tile(product, min(TILE_ROWS, rows - tile * TILE_ROWS), matrix, panel, row_of(out, row), False)


@jit
def _add_up(args: Experts, token: int) -> None:
    out = row_of(args.out, token)
    for column in range(0, args.down.outputs, LANES):
        total = splat(0)
        for assignment in range(token * args.top_k, (token + 1) * args.top_k):
            row = args.row_of_assignment[assignment]
            if row != NO_ROW:
                total += read(row_of(args.results, row), column) * args.weights[assignment]
        write(out, column, total)


def experts(worker: Worker, args: Experts) -> None:
    assignments = args.tokens * args.top_k
    for token in tasks(worker, args.tokens):
        if not args.is_routed:
            _route(args, token)
    for _ in tasks(worker, 1):
        _group_by_expert(args)

    rows_per_expert = assignments // args.experts
    form = tile_form(args.gate_up, args.x, rows_per_expert)
    for assignment in own_tokens(worker, assignments):
        row = args.row_of_assignment[assignment]
        if row != NO_ROW:
            x = row_of(args.x, assignment // args.top_k)
            pack_row(args.tiles, row // TILE_ROWS, row % TILE_ROWS, x, args.gate_up, form)
    _multiply_groups(worker, args, args.gate_up, args.inner, form)

    form = tile_form(args.down, args.inner, rows_per_expert)
    for assignment in own_tokens(worker, assignments):
        row = args.row_of_assignment[assignment]
        if row != NO_ROW:
            inner = row_of(args.inner, row)
            activate_row(inner, inner, args.down.inputs, args.activation)
            pack_row(args.tiles, row // TILE_ROWS, row % TILE_ROWS, inner, args.down, form)
    _multiply_groups(worker, args, args.down, args.results, form)

    for token in own_tokens(worker, args.tokens):
        _add_up(args, token)
