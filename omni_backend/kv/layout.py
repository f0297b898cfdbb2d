"""Describes the layout of a pool's bytes, which is [page, layer, key or value, slot, head, channel].

A page's layers lie together, so a handoff moves adjacent pages as one range.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from omni_backend.kv.groups import LayerGroup
from omni_backend.kv.states import PartPages, StateLayout, place_parts

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
MAX_STEPS_IN_FLIGHT = 2
SIDE_LAYER = -1  # stands in `Layout.layers` for a layer that holds no keys and values


@dataclass(frozen=True)
class Layout:
    layers: tuple[int, ...]  # the model's layers that this pool keeps
    heads: int
    head_dim: int
    block_size: int
    dtype: str
    first_head: int = 0  # its index among the model's KV heads, where a rank keeps only some
    groups: tuple[LayerGroup, ...] = ()  # the whole model's groups. Without groups, a page holds all of `layers`.
    state: StateLayout | None = None  # if some of the model's layers are recurrent. Those are in no group.

    @property
    def windows(self) -> tuple[int | None, ...]:
        """Returns the window of each group. A layout without groups counts as one group without a window."""
        return tuple(group.window for group in self.groups) or (None,)

    @property
    def layers_by_group(self) -> list[tuple[int, ...]]:
        """Returns the layers that a page of each group holds in this pool, in their order in the page."""
        if not self.groups:
            return [self.layers]
        return [tuple(layer for layer in self.layers if layer in group.layers) for group in self.groups]

    @property
    def page_layers(self) -> int:
        """Returns how many layers a page has room for. It must also have room for one head of a state."""
        for_state = pages_for(self.state.largest_head_bytes, self.layer_bytes) if self.state else 0
        return max(*map(len, self.layers_by_group), for_state)

    @property
    def state_layers(self) -> tuple[int, ...]:
        """Returns the recurrent layers that this pool keeps."""
        return tuple(layer for layer in self.layers if layer in self.state.layers) if self.state else ()

    @cached_property
    def state_parts(self) -> list[PartPages]:
        return place_parts(self.state, len(self.state_layers), self.page_bytes) if self.state else []

    @property
    def state_pages(self) -> int:
        """Returns how many pages one sequence's state takes in this pool."""
        return sum(len(part.pages) for part in self.state_parts)

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def layer_bytes(self) -> int:
        return 2 * self.block_size * self.heads * self.head_dim * self.item_bytes

    @property
    def page_bytes(self) -> int:
        return self.page_layers * self.layer_bytes

    def side_layers(self, width: int) -> int:
        """Returns how many further layers would hold `width` values for each token."""
        return -(-width // (2 * self.heads * self.head_dim)) if width else 0

    def with_side_layers(self, width: int) -> "Layout":
        """Returns the layout with further layers, in which a family keeps `width` values for each token."""
        return replace(self, layers=self.layers + (SIDE_LAYER,) * self.side_layers(width))


# The pages of a `tensors` edge lie in host memory. Each counts as one token, and holds 256 KiB of packed tensors.
TENSOR_LAYOUT = Layout(layers=(0,), heads=1, head_dim=1 << 15, block_size=1, dtype="float32")


def pages_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


def window_pages(window: int, block_size: int, step_tokens: int) -> int:
    """Returns the most pages that a sequence holds in a group with this window, if a step has up to `step_tokens`."""
    # The last computed page may be partly full, and the steps in flight go on from there.
    ahead = block_size - 1 + MAX_STEPS_IN_FLIGHT * step_tokens
    return pages_for(window, block_size) + pages_for(ahead, block_size)


def sequence_pages(tokens: int, windows: Sequence[int | None], block_size: int, step_tokens: int) -> int:
    """Returns the most pages that a sequence of this many tokens holds at once, in all groups together."""
    length = pages_for(tokens, block_size)
    total = 0
    for window in windows:
        total += length if window is None else min(length, window_pages(window, block_size, step_tokens))
    return total
