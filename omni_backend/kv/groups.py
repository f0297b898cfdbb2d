"""Splits a model's layers into groups, so that a layer with a sliding window can give up its old pages.

A page holds one group's layers, and a sequence has a list of pages for each group. The groups have about equally many
layers, so all pages have one size and come from one pool.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

NO_PAGE = -1  # the placeholder, in a list of pages, for a page that lies before the sliding window
MAX_GROUPS = 8  # the host builds attention metadata for each group in every step
TYPICAL_WINDOWS = 8  # the groups' size is chosen for a sequence that is this many windows long


@dataclass(frozen=True)
class LayerGroup:
    layers: tuple[int, ...]  # counted through the whole model
    window: int | None


def group_layers(windows: Mapping[int, int | None]) -> tuple[LayerGroup, ...]:
    """Groups the layers, given each one's window. There are no groups if they would save no memory."""
    by_window = defaultdict(list)
    for layer, window in windows.items():
        by_window[window].append(layer)
    if set(by_window) <= {None}:
        return ()
    layer_counts = {window: len(layers) for window, layers in by_window.items()}
    size = _group_size(layer_counts)
    if _memory(layer_counts, size) >= TYPICAL_WINDOWS * len(windows):
        return ()
    groups = []
    for window, layers in by_window.items():
        count = _groups_for(len(layers), size)
        # The layers are assigned round robin, so that each pipeline rank has about equally many layers of every group.
        groups += [LayerGroup(tuple(layers[first::count]), window) for first in range(count)]
    return tuple(groups)


def _group_size(layer_counts: Mapping[int | None, int]) -> int:
    """Returns the number of layers in a page that takes the least memory. Of equally good ones it takes the largest."""
    most_groups = max(MAX_GROUPS, len(layer_counts))
    sizes = []
    for size in range(max(layer_counts.values()), 0, -1):
        if sum(_groups_for(count, size) for count in layer_counts.values()) <= most_groups:
            sizes.append(size)
    return min(sizes, key=lambda size: _memory(layer_counts, size))


def _memory(layer_counts: Mapping[int | None, int], size: int) -> int:
    """Returns what a typical long sequence takes in groups of `size` layers. One window of one layer counts as 1."""
    total = 0
    for window, count in layer_counts.items():
        length = TYPICAL_WINDOWS if window is None else 1
        total += _groups_for(count, size) * size * length
    return total


def _groups_for(layers: int, size: int) -> int:
    return -(-layers // size)


def first_page_read(position: int, window: int | None, block_size: int) -> int:
    """Returns the index of the first page that the token at `position`, or any later one, attends to."""
    if window is None:
        return 0
    return max(position + 1 - window, 0) // block_size


def interleave(pages_by_group: Sequence[Sequence[int]], start: int = 0) -> list[int]:
    """Joins a sequence's lists of pages from index `start` on: the first of each group, then the second, and so on.

    Block tables and tickets have this order. It ends with the shortest list.
    """
    tails = [pages[start:] for pages in pages_by_group]
    return list(chain.from_iterable(zip(*tails, strict=False)))
