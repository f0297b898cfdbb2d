"""The base class of every model, and its lists of blocks."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from torch import Tensor, nn

from omni_backend.distributed.collectives import Collectives
from omni_backend.kv.states import StateLayout
from omni_backend.layers.attention import Attention
from omni_backend.layers.config import ModelConfig
from omni_backend.layers.forward_batch import ForwardBatch
from omni_backend.layers.kernels import Kernels
from omni_backend.layers.loader import LayerLoader, SavedTensors
from omni_backend.layers.offload import BlockOffloader
from omni_backend.layers.recurrent import RecurrentLayer
from omni_backend.layers.sharding import check_parallel
from omni_backend.ops.device import Placement

Layer = TypeVar("Layer", bound=nn.Module)


class Blocks(nn.ModuleList):
    """Holds consecutive blocks of a model. A step may run only some of them."""

    def __init__(self, blocks: list[nn.Module], first: int, offloader: BlockOffloader | None) -> None:
        super().__init__(blocks)
        self.indices = range(first, first + len(blocks))  # each block's index among all of the model's blocks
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
    """The base class of every transformer. `forward` takes a step's packed hidden states through the blocks.

    Every rank runs `forward` on its own shard of the blocks. A CUDA graph may replay it, so it must not read a tensor's
    values on the host.

    The layers before and after the blocks, such as the embeddings and the LM head, are not part of `forward`. They have
    methods of their own, which only the first rank calls.
    """

    def __init__(self, config: ModelConfig, placement: Placement) -> None:
        super().__init__()
        self.model_config = config
        self.placement = placement
        self.ranks = Collectives(placement.rank)
        # A request's number of sequences is not known yet. This `seqs` passes the check of CFG parallelism, which is
        # repeated once the runner exists.
        check_parallel(config, self.ranks.parallel, seqs=self.ranks.parallel.cfg)
        self.kernels = Kernels(placement, config.head_dim)
        self.own_layers = self.ranks.own_layers(config.num_layers)
        self.block_sizes: list[int] = []  # the bytes of this rank's shard of each block that it runs
        self.offloader = BlockOffloader(placement.device) if placement.offloads else None
        # The size of the last axis of a step's `cos_sin`. A subclass may change it.
        self.cos_sin_pairs = config.head_dim // 2
        self._num_blocks = 0

    def forward(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns the hidden states after the selected blocks. It leaves `hidden` as it is."""
        raise NotImplementedError

    def loader(self, weights: SavedTensors, prefix: str = "") -> LayerLoader:
        return LayerLoader(weights, prefix, self.placement, self.kernels, self.ranks)

    def make_blocks(self, loader: LayerLoader, count: int, build: Callable[[LayerLoader, int], nn.Module]) -> Blocks:
        """Builds a list of `count` blocks, whose indices follow those of the lists that were built before.

        `build` is called with each block's loader and the block's index within this list. The blocks of other pipeline
        ranks are built on the device `meta`, so they take no memory.
        """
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
        return {index: layer.window for index, layer in self._layers_of_kind(Attention) if layer.window}

    @property
    def state_layout(self) -> StateLayout | None:
        """Describes the state of the recurrent layers of all ranks, or returns None if there are none."""
        parts = {index: layer.state_parts for index, layer in self._layers_of_kind(RecurrentLayer)}
        if not parts:
            return None
        (common_parts,) = set(parts.values())
        return StateLayout(tuple(parts), common_parts)

    def _layers_of_kind(self, kind: type[Layer]) -> Iterator[tuple[int, Layer]]:
        """Yields the blocks' layers of one class, each with its block's index."""
        for blocks in self.modules():
            if not isinstance(blocks, Blocks):
                continue
            for index, block in zip(blocks.indices, blocks, strict=True):
                for module in block.modules():
                    if isinstance(module, kind):
                        yield index, module

    @property
    def weight_bytes(self) -> int:
        """Returns the bytes of the weights that this rank holds, including those that are offloaded to the host."""
        outside_blocks = [child for child in self.children() if not isinstance(child, Blocks)]
        others = weight_bytes(*outside_blocks) if self.ranks.is_first else 0
        return sum(self.block_sizes) + others


def weight_bytes(*modules: nn.Module) -> int:
    """Returns the bytes of the modules' parameters and buffers. A tensor that two modules share counts once."""
    tensors = {id(x): x for module in modules for x in chain(module.parameters(), module.buffers())}
    return sum(x.nbytes for x in tensors.values())
