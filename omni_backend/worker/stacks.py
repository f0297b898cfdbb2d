"""Chooses what runs a model's blocks."""

import logging
from collections.abc import Iterable

from omni_backend.worker.device import Placement
from omni_backend.worker.native.build import Unavailable
from omni_backend.worker.native.stack import NativeStack
from omni_backend.worker.stack import Block, Shape, Stack
from omni_backend.worker.torch_stack import TorchStack

log = logging.getLogger(__name__)


def make_stack(shape: Shape, blocks: Iterable[Block], placement: Placement) -> Stack:
    """If `blocks` lets go of each as it is taken, the weights are never in memory twice."""
    if placement.device.type == "cpu" and not placement.eager:
        try:
            return NativeStack(shape, blocks, placement)
        except Unavailable as cause:
            log.warning("running in torch, which is slower than the CPU kernel, because %s", cause)
    return TorchStack(shape, blocks, placement)
