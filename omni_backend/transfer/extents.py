"""Which bytes one rank reads from each of the producer's ranks, in as few ranges as possible."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import Moves
from omni_backend.transfer.ticket import Shard, sources

Extents = NDArray[np.int64]  # a line for each range: their offset, our offset, and a length


def extents(moves: Moves, shards: Sequence[Shard], layout: Layout) -> dict[Shard, Extents]:
    """For just the layers and heads that `layout` keeps."""
    in_a_page = defaultdict(list)
    head = layout.layer_bytes // (2 * layout.block_size * layout.heads)
    for shard, layer, heads in sources(shards, layout):
        theirs, ours = shard.layers.index(layer), layout.layers.index(layer)
        slots, their_heads = np.arange(2 * layout.block_size), len(range(*shard.heads))
        starts = (
            ((theirs * len(slots) + slots) * their_heads + heads.start - shard.heads[0]) * head,
            ((ours * len(slots) + slots) * layout.heads + heads.start - layout.first_head) * head,
        )
        in_a_page[shard].append(np.stack([*starts, np.full(len(slots), len(heads) * head)], axis=1))
    pages, found = np.array([(move[0], move[1], 0) for move in moves], np.int64), {}
    for shard, ranges in in_a_page.items():
        their_page = replace(layout, layers=shard.layers, heads=len(range(*shard.heads))).page_bytes
        bases = pages * (their_page, layout.page_bytes, 0)
        found[shard] = _joined((bases[:, None] + _joined(np.concatenate(ranges))).reshape(-1, 3))
    return found


def _joined(ranges: Extents) -> Extents:
    follows = (ranges[1:, :2] == ranges[:-1, :2] + ranges[:-1, 2:]).all(axis=1)
    firsts = np.flatnonzero(np.concatenate([[True], ~follows]))
    return np.column_stack([ranges[firsts, :2], np.add.reduceat(ranges[:, 2], firsts)])
