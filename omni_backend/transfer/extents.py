"""Works out which bytes one rank reads from each of the producer's ranks, in as few ranges as possible."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Moves
from omni_backend.transfer.ticket import Shard, sources

Extents = NDArray[np.int64]  # [ranges, 3]: the offset in the producer's pool, the offset in ours, and the length


def extents(moves: Moves, shards: Sequence[Shard], layout: Layout) -> dict[Shard, Extents]:
    """Returns the ranges to read from each shard. They cover only the layers and heads that `layout` keeps."""
    by_shard = defaultdict(list)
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


def _joined(ranges: Extents) -> Extents:
    """Merges each range into the one before it, if it follows that one in both pools."""
    follows = (ranges[1:, :2] == ranges[:-1, :2] + ranges[:-1, 2:]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([ranges[firsts, :2], np.add.reduceat(ranges[:, 2], firsts)])
