"""How a pool's bytes are laid out: [page, layer, key or value, slot, head, channel].

A page's layers lie together, so adjacent pages move as one descriptor.
"""

from dataclasses import dataclass, replace

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}


@dataclass(frozen=True)
class Layout:
    layers: tuple[int, ...]  # the model's layers that this pool keeps
    heads: int
    head_dim: int
    block_size: int
    dtype: str
    first_head: int = 0  # among the model's, where a rank keeps only some

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def layer_bytes(self) -> int:
        return 2 * self.block_size * self.heads * self.head_dim * self.item_bytes

    @property
    def page_bytes(self) -> int:
        return len(self.layers) * self.layer_bytes

    def side_layers(self, width: int) -> int:
        """How many further layers would hold `width` values for each token."""
        return -(-width // (2 * self.heads * self.head_dim)) if width else 0

    def with_side_layers(self, width: int) -> "Layout":
        return replace(self, layers=self.layers + (-1,) * self.side_layers(width))


# A tensors edge's pages lie in host memory. Each is one token, and holds 256 KiB of whatever the family packs.
TENSOR_LAYOUT = Layout((0,), 1, 1 << 15, 1, "float32")


def pages_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)
