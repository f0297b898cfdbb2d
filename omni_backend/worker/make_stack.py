"""Chooses what runs a model's blocks."""

import logging
from collections.abc import Callable, Iterable

from omni_backend.errors import StartError
from omni_backend.layers.block import Block, Layer, Shape
from omni_backend.layers.decoder import DecoderStack
from omni_backend.layers.native_stack import NativeStack, what_it_lacks
from omni_backend.layers.sharding import shard_layer
from omni_backend.layers.stack import Stack
from omni_backend.ops.device import Placement
from omni_backend.ops.native.build import Unavailable
from omni_backend.worker.graphs import GraphedStack
from omni_backend.worker.rank_stack import RankStack

log = logging.getLogger(__name__)


def make_stack(shape: Shape, read: Callable[[int], Layer], placement: Placement) -> Stack:
    """A stage has one at most. `read` is asked only for the layers that this rank runs."""
    if placement.rank:
        return RankStack(shape, read, placement, stack_of)
    return stack_of(shape, (shard_layer(read(layer), shape) for layer in range(shape.num_layers)), placement)


def stack_of(shape: Shape, blocks: Iterable[Block], placement: Placement) -> Stack:
    """If `blocks` makes each as it is taken, the weights are never in memory twice."""
    required, lacking = placement.kernels == "native", what_it_lacks(shape, placement)
    if required or (placement.kernels == "auto" and placement.device.type == "cpu" and not lacking):
        try:
            return NativeStack(shape, blocks, placement)
        except Unavailable as cause:
            if required:
                raise StartError(f"kernels: the CPU kernel cannot run this stage, because {cause}") from None
            log.warning("running in torch, which is slower than the CPU kernel, because %s", cause)
    stack = DecoderStack(shape, blocks, placement)
    return GraphedStack(stack) if placement.uses_triton and not placement.eager else stack
