"""Works out which bytes one rank reads from each of the producer's ranks, in as few ranges as possible."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from omni_backend.kv.groups import NO_PAGE
from omni_backend.kv.layout import Layout
from omni_backend.kv.states import STATE_GROUP, STATE_ITEM_BYTES, PartPages
from omni_backend.transfer.connector import Moves
from omni_backend.transfer.ticket import Shard, sources

Ints = NDArray[np.int64]
Extents = NDArray[np.int64]  # [ranges, 3]: the offset in the producer's pool, the offset in ours, and the length


def extents(moves: Moves, shards: Sequence[Shard], layout: Layout, state: Sequence[int] = ()) -> dict[Shard, Extents]:
    """Returns the ranges to read from each shard. They cover only the layers and heads that `layout` keeps.

    `state` has the producer's pages of the recurrent state, if the model has one.
    """
    by_shard = defaultdict(list)
    state_moves = [move for move in moves if move.group == STATE_GROUP]
    if state_moves:
        for shard in shards:
            state_ranges = _state_ranges(state_moves, state, shard.layout(layout), layout)
            if len(state_ranges):
                by_shard[shard].append(state_ranges)
    for group in range(len(layout.windows)):
        pages = np.array([(move.theirs, move.ours, 0) for move in moves if move.group == group], np.int64)
        if len(pages) == 0:
            continue
        for shard, in_page in _ranges_in_page(shards, layout, group).items():
            page_offsets = pages * (shard.layout(layout).page_bytes, layout.page_bytes, 0)
            by_shard[shard].append((page_offsets[:, None] + in_page).reshape(-1, 3))
    return {shard: _joined(np.concatenate(ranges)) for shard, ranges in by_shard.items()}


def _ranges_in_page(shards: Sequence[Shard], layout: Layout, group: int) -> dict[Shard, Extents]:
    """Returns the ranges to read from each shard for one page of a group, counted from the start of the page."""
    our_layers = layout.layers_by_group[group]
    their_layers = {shard: shard.layout(layout).layers_by_group[group] for shard in shards}
    head_bytes = layout.head_dim * layout.item_bytes
    slots = np.arange(2 * layout.block_size)  # a layer's keys, and then its values
    by_shard = defaultdict(list)
    for shard, layer, heads in sources(shards, replace(layout, layers=our_layers)):
        first_head, end = shard.heads
        their_slots = their_layers[shard].index(layer) * len(slots) + slots
        our_slots = our_layers.index(layer) * len(slots) + slots
        theirs = their_slots * (end - first_head) + heads.start - first_head
        ours = our_slots * layout.heads + heads.start - layout.first_head
        lengths = np.full(len(slots), len(heads))
        by_shard[shard].append(np.column_stack([theirs, ours, lengths]) * head_bytes)
    return {shard: _joined(np.concatenate(ranges)) for shard, ranges in by_shard.items()}


def _state_ranges(moves: Moves, their_pages: Sequence[int], theirs: Layout, ours: Layout) -> Extents:
    """Returns a range for each head of a state that both pools keep, and that belongs in one of the moves' pages."""
    our_pages = np.full(ours.state_pages, NO_PAGE)
    for move in moves:
        our_pages[move.state_index] = move.ours
    layers = np.intersect1d(ours.state_layers, theirs.state_layers)
    ranges = []
    for our_part, their_part in zip(ours.state_parts, theirs.state_parts, strict=True):
        heads = np.intersect1d(our_part.heads, their_part.heads)
        their_offsets = _head_offsets(theirs, their_part, np.array(their_pages), layers, heads)
        our_offsets = _head_offsets(ours, our_part, our_pages, layers, heads)
        lengths = np.full(len(our_offsets), our_part.size * STATE_ITEM_BYTES)
        is_moved = our_offsets >= 0  # NO_PAGE gives a negative offset
        ranges.append(np.column_stack([their_offsets, our_offsets, lengths])[is_moved])
    return np.concatenate(ranges)


def _head_offsets(layout: Layout, part: PartPages, pages: Ints, layers: Ints, heads: Ints) -> Ints:
    """Returns the offset in the pool of some heads of some layers, in a state with these pages."""
    first_of_layer = np.searchsorted(layout.state_layers, layers) * len(part.heads)
    numbers = (first_of_layer[:, None] + heads - part.heads.start).ravel()
    page_index, in_page = np.divmod(numbers, part.heads_per_page)
    return pages[part.pages.start + page_index] * layout.page_bytes + in_page * part.size * STATE_ITEM_BYTES


def _joined(ranges: Extents) -> Extents:
    """Merges each range into the one before it, if it follows that one in both pools."""
    follows = (ranges[1:, :2] == ranges[:-1, :2] + ranges[:-1, 2:]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([ranges[firsts, :2], np.add.reduceat(ranges[:, 2], firsts)])
