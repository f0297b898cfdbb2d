"""Describes the fixed-size state that recurrent layers keep for each sequence, and where it lies in pages.

A state is far larger than a page, so it takes a list of pages. Each head's part lies within one page.
"""

from dataclasses import dataclass
from typing import NamedTuple

STATE_ITEM_BYTES = 4  # a state is in float32 whatever the model's dtype, since its rounding errors add up
STATE_GROUP = -1  # stands for a state's pages where a group of layers is expected

# A step reads one state and writes another, so that it can be run again after a fault.
WORKING_STATES = 2


class StatePart(NamedTuple):
    """Describes one tensor of a layer's state, such as a convolution's latest inputs. Ranks split it by heads."""

    heads: int
    size: int  # the values of one head


@dataclass(frozen=True)
class StateLayout:
    layers: tuple[int, ...]  # the whole model's recurrent layers
    parts: tuple[StatePart, ...]  # of each of those layers, with all heads
    shard: int = 0  # a rank keeps this one of `shards` equal shares of the heads
    shards: int = 1

    @property
    def largest_head_bytes(self) -> int:
        return max(part.size for part in self.parts) * STATE_ITEM_BYTES


class PartPages(NamedTuple):
    """Tells where one rank keeps one part of a state. The heads follow each other, layer after layer."""

    heads: range  # those of each layer that the rank keeps
    size: int  # the values of one head
    heads_per_page: int
    pages: range  # indices into the state's list of pages


def place_parts(state: StateLayout, layers: int, page_bytes: int) -> list[PartPages]:
    """Lays out the state of a rank that has so many of the recurrent layers. Each part starts on a new page."""
    placed = []
    first_page = 0
    for part in state.parts:
        heads = part.heads // state.shards
        heads_per_page = page_bytes // (part.size * STATE_ITEM_BYTES)
        end_page = first_page - (-layers * heads // heads_per_page)
        own_heads = range(state.shard * heads, (state.shard + 1) * heads)
        placed.append(PartPages(own_heads, part.size, heads_per_page, range(first_page, end_page)))
        first_page = end_page
    return placed


def most_states(prefix_caching: bool) -> int:
    """Returns the most states that a sequence holds at once. One more is a snapshot that a step still reads."""
    return WORKING_STATES + prefix_caching
