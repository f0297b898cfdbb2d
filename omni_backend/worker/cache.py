"""The tensor behind a page pool."""

import torch

from omni_backend.errors import StartError
from omni_backend.kv.layout import Layout
from omni_backend.worker.device import Placement


class KVCache:
    def __init__(self, layout: Layout, pages: int, placement: Placement) -> None:
        self.layout = layout
        shape = (pages, len(layout.layers), 2, layout.block_size, layout.heads, layout.head_dim)
        try:
            # Not zeroed: attention never reads a slot that was not written, and untouched pages cost no RAM.
            self.tensor = torch.empty(shape, dtype=placement.dtype, device=placement.device)
        except RuntimeError as error:
            raise StartError(f"kv_cache_memory_bytes: cannot allocate {pages * layout.page_bytes} bytes") from error
        self.memory = self.tensor.view(-1).view(torch.uint8)
        self.page_stride = 2 * len(layout.layers) * layout.block_size  # in slots

    def slots(self, layer: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values of the pool's `layer`th layer, indexed by `page * page_stride + slot`."""
        flat = self.tensor.view(-1, self.layout.heads, self.layout.head_dim)
        return flat[2 * layer * self.layout.block_size :], flat[(2 * layer + 1) * self.layout.block_size :]
