"""Turns pairs of pages into as few byte ranges as possible."""

from collections.abc import Sequence

from omni_backend.kv.layout import Layout
from omni_backend.transfer.connector import PagePairs

Extent = list[int]  # their offset, our offset, and a length


def extents(pages: PagePairs, their_layers: Sequence[int], layout: Layout) -> list[Extent]:
    """For just the layers that `layout` keeps."""
    size, in_a_page, found = layout.layer_bytes, list[Extent](), list[Extent]()
    for index, layer in enumerate(layout.layers):
        _append(in_a_page, their_layers.index(layer) * size, index * size, size)
    their_page, our_page = len(their_layers) * size, layout.page_bytes
    for theirs, ours in pages:
        for source, target, length in in_a_page:
            _append(found, theirs * their_page + source, ours * our_page + target, length)
    return found


def _append(found: list[Extent], source: int, target: int, length: int) -> None:
    if found and source - found[-1][0] == target - found[-1][1] == found[-1][2]:
        found[-1][2] += length
    else:
        found.append([source, target, length])
