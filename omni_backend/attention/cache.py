"""The tensor behind a page pool."""

import torch

from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.ops.device import Placement, huge_pages


class KVCache:
    def __init__(self, layout: Layout, pages: int, placement: Placement) -> None:
        self.layout, self.pages = layout, pages
        shape = (pages, layout.page_layers, 2, layout.block_size, layout.heads, layout.head_dim)
        size, device = pages * layout.page_bytes, placement.device
        try:  # not zeroed: attention never reads a slot that was not written
            self.memory = (
                huge_pages(size) if device.type == "cpu" else torch.empty(size, dtype=torch.uint8, device=device)
            )
        except (RuntimeError, OSError, OverflowError) as error:
            raise StartError(f"kv_cache_memory_bytes: cannot allocate {size} bytes") from error
        self.tensor = self.memory.view(placement.dtype).view(shape)
        self.page_stride = 2 * layout.page_layers * layout.block_size  # in slots

    def slots(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values of the pool's `layer`th layer, indexed by `page * page_stride + slot`."""
        flat = self.tensor.view(-1, self.layout.heads, self.layout.head_dim)
        return flat[2 * layer * self.layout.block_size :], flat[(2 * layer + 1) * self.layout.block_size :]
