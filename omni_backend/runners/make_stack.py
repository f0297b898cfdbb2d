"""Chooses what runs a model's blocks."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import Any

from torch import Tensor

from omni_backend.layers.block import Block, Layer, Mixture, Mlp, Shape
from omni_backend.layers.decoder import DecoderStack
from omni_backend.layers.linear import Linear
from omni_backend.layers.native_stack import NativeStack, what_it_lacks
from omni_backend.layers.sharding import shard_layer
from omni_backend.layers.stack import Stack
from omni_backend.ops.device import Placement
from omni_backend.ops.native.choice import native_if_chosen
from omni_backend.runners.graphs import GraphedStack
from omni_backend.runners.rank_stack import RankStack


def make_stack(shape: Shape, read: Callable[[int], Layer], placement: Placement) -> Stack:
    """A stage has one at most. `read` is asked only for the layers that this rank runs."""
    if placement.rank:
        return RankStack(shape, read, placement, stack_of)
    layers: list[Layer] = []

    def block(index: int) -> Block:
        layer = read(index)
        layers.extend([_weightless(layer)] if shape.adapted else [])
        return shard_layer(layer, shape)

    stack = stack_of(shape, map(block, range(shape.num_layers)), placement)
    stack.layers = layers
    return stack


def _weightless(value: Any) -> Any:
    """With its adapters alone, which still share their memory with those that were read."""
    if isinstance(value, Linear):
        return Linear(value.weight.to("meta"), adapters=value.adapters)
    if isinstance(value, Layer | Mlp):
        return replace(value, **{each.name: _weightless(getattr(value, each.name)) for each in fields(value)})
    if isinstance(value, Tensor):
        return value.to("meta")
    return None if isinstance(value, Mixture) else value


def stack_of(shape: Shape, blocks: Iterable[Block], placement: Placement) -> Stack:
    """If `blocks` makes each as it is taken, the weights are never in memory twice."""
    suits = not what_it_lacks(shape, placement)
    if native := native_if_chosen(placement, suits, lambda: NativeStack(shape, blocks, placement)):
        return native
    stack = DecoderStack(shape, blocks, placement)
    return GraphedStack(stack) if placement.uses_graphs else stack
