"""The base class of every model, and its lists of blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import Tensor, nn

from omni_backend.distributed.collectives import Collectives
from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.offload import BlockOffloader
from omni_backend.layers.sharding import check_parallel
from omni_backend.ops.device import Placement


class Blocks(nn.ModuleList):
    """Holds consecutive blocks of a model. A step may run only some of them."""

    def __init__(self, blocks: list[nn.Module], first: int, offloader: BlockOffloader | None) -> None:
        super().__init__(blocks)
        self.indices = range(first, first + len(blocks))  # among all of the model's blocks
        self._offloader = offloader

    def selected(self, batch: ForwardBatch) -> Iterator[Any]:
        """Yields the blocks that this step runs on this rank, each with its weights on the device."""
        for index, block in zip(self.indices, self, strict=True):
            if index not in batch.layers:
                continue
            if self._offloader:
                self._offloader.prepare(index)
            yield block


class Model(nn.Module):
    """A transformer whose `forward` takes a step's packed hidden states through its blocks.

    Every rank runs `forward`, on its own shard of the blocks, and a graph may replay it. So it must not read a tensor's
    values on the host. The layers before and after the blocks have methods of their own, for the first rank alone.
    """

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        super().__init__()
        self.model_config = config
        self.placement = placement
        self.ranks = Collectives(placement.rank)
        check_parallel(config, self.ranks.parallel, seqs=self.ranks.parallel.cfg)  # the runner checks CFG later
        self.kernels = Kernels(placement, config.head_dim)
        self.own_layers = self.ranks.own_layers(config.num_layers)
        self.block_sizes: list[int] = []  # the bytes of this rank's shard of each block that it runs
        self.offloader = BlockOffloader(placement.device) if placement.offloads else None
        self.cos_sin_pairs = config.head_dim // 2  # the last axis of a step's `cos_sin`, which a model may change
        self._num_blocks = 0

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns the hidden states after the selected blocks. It leaves `hidden` as it is."""
        raise NotImplementedError

    def loader(self, weights: SavedTensors, prefix: str = "") -> LayerLoader:
        return LayerLoader(weights, prefix, self.placement, self.kernels, self.ranks)

    def make_blocks(self, loader: LayerLoader, count: int, build: Callable[[LayerLoader, int], nn.Module]) -> Blocks:
        """Builds the next `count` blocks. `build` gets the loader of each, and its index in this list."""
        first = self._num_blocks
        self._num_blocks += count
        blocks = []
        for number in range(count):
            index = first + number
            block_loader = replace(loader.at(number), cache_layer=index - self.own_layers.start)
            if index not in self.own_layers:
                blocks.append(build(block_loader.without_values(), number))
                continue
            block = build(block_loader, number)
            self.block_sizes.append(weight_bytes(block))
            if self.offloader:
                self.offloader.add(index, block)
            blocks.append(block)
        return Blocks(blocks, first, self.offloader)

    @property
    def windows(self) -> dict[int, int]:
        """Returns the sliding window of each block that has one, also of the blocks that other ranks run."""
        windows = {}
        for blocks in self.modules():
            if not isinstance(blocks, Blocks):
                continue
            for index, block in zip(blocks.indices, blocks, strict=True):
                for module in block.modules():
                    if isinstance(module, Attention) and module.window:
                        windows[index] = module.window
        return windows

    @property
    def weight_bytes(self) -> int:
        """Counts the weights that this rank holds, also those that are offloaded."""
        outside_blocks = [child for child in self.children() if not isinstance(child, Blocks)]
        others = weight_bytes(*outside_blocks) if self.ranks.is_first else 0
        return sum(self.block_sizes) + others


def weight_bytes(*modules: nn.Module) -> int:
    """Counts the modules' parameters and buffers. A tensor that two of them share counts once."""
    tensors = {id(x): x for module in modules for x in chain(module.parameters(), module.buffers())}
    return sum(x.nbytes for x in tensors.values())
