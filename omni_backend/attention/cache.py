"""Allocates the tensor that holds a page pool's keys and values."""

import torch

from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.ops.device import Placement, huge_pages


class KVCache:
    """Holds one rank's pages. The memory is not zeroed, since attention never reads a slot that was not written."""

    def __init__(self, layout: Layout, pages: int, placement: Placement) -> None:
        self.layout = layout
        self.pages = pages
        self.memory = _allocate(pages * layout.page_bytes, placement.device)
        shape = (pages, layout.page_layers, 2, layout.block_size, layout.heads, layout.head_dim)
        self.tensor = self.memory.view(placement.dtype).view(shape)
        self.page_stride = 2 * layout.page_layers * layout.block_size  # in slots

    def slots(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the keys and the values of each page's `layer`th layer, indexed by `page * page_stride + slot`."""
        flat = self.tensor.view(-1, self.layout.heads, self.layout.head_dim)
        first_key = 2 * layer * self.layout.block_size
        first_value = first_key + self.layout.block_size
        return flat[first_key:], flat[first_value:]


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    try:
        if device.type == "cpu":
            return huge_pages(size)
        return torch.empty(size, dtype=torch.uint8, device=device)
    except (RuntimeError, OSError, OverflowError) as error:
        raise StartError(f"kv_cache_memory_bytes: cannot allocate {size} bytes") from error
