"""Chooses what runs a model's blocks."""

import logging
from collections.abc import Callable, Iterable

from omni_backend.worker.device import Placement
from omni_backend.worker.layer import Layer, cut
from omni_backend.worker.native.build import Unavailable
from omni_backend.worker.native.stack import NativeStack
from omni_backend.worker.ranks import RankStack
from omni_backend.worker.stack import Block, Shape, Stack
from omni_backend.worker.torch_stack import TorchStack

log = logging.getLogger(__name__)


def make_stack(shape: Shape, read: Callable[[int], Layer], placement: Placement) -> Stack:
    """A stage has one at most. `read` is asked only for the layers that this rank runs."""
    if placement.rank:
        return RankStack(shape, read, placement, stack_of)
    return stack_of(shape, (cut(read(layer), shape) for layer in range(shape.depth)), placement)


def stack_of(shape: Shape, blocks: Iterable[Block], placement: Placement) -> Stack:
    """If `blocks` makes each as it is taken, the weights are never in memory twice."""
    if placement.device.type == "cpu" and not placement.eager and shape.plain:
        try:
            return NativeStack(shape, blocks, placement)
        except Unavailable as cause:
            log.warning("running in torch, which is slower than the CPU kernel, because %s", cause)
    return TorchStack(shape, blocks, placement)
