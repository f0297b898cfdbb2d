"""Offloads a denoiser of diffusers with the `BlockOffloader`, which copies a block in while the one before it runs."""

from collections import defaultdict
from functools import partial

import torch
from torch import nn

from omni_backend.layers.offload import BlockOffloader

_LARGE_LAYERS = (nn.Linear, nn.Conv2d, nn.Conv3d)


class DenoiserOffloader:
    """Offloads only the blocks' linear layers and convolutions, and has each fetch its block before it runs.

    So it is right in whatever order the denoiser calls them. Other tensors stay on the GPU, since a denoiser may read
    those from anywhere.
    """

    def __init__(self, denoiser: nn.Module, device: torch.device) -> None:
        """Takes a denoiser that is on the host. The caller then moves what is left of it to the device."""
        self._offloader = BlockOffloader(device)
        self._current: int | None = None
        blocks = _layers_by_block(denoiser)
        for index, layers in enumerate(blocks):
            for layer in layers:
                _turn_parameters_into_buffers(layer)
                layer.register_forward_pre_hook(partial(self._fetch, index))
            self._offloader.add(index, nn.ModuleList(layers))
        if blocks:
            self._offloader.allocate()

    def _fetch(self, index: int, layer: nn.Module, inputs: object) -> None:
        if index != self._current:
            self._offloader.prepare(index)
            self._current = index


def _layers_by_block(denoiser: nn.Module) -> list[list[nn.Module]]:
    """A layer's block is the innermost member of a module list that holds it and at least one other such layer."""
    block_of = {}
    for blocks in denoiser.modules():  # outer lists come first
        if not isinstance(blocks, nn.ModuleList):
            continue
        for block in blocks:
            layers = [module for module in block.modules() if isinstance(module, _LARGE_LAYERS)]
            if len(layers) > 1:
                block_of.update(dict.fromkeys(layers, block))
    layers_of: dict[nn.Module, list[nn.Module]] = defaultdict(list)
    for layer, block in block_of.items():
        layers_of[block].append(layer)
    return list(layers_of.values())


def _turn_parameters_into_buffers(layer: nn.Module) -> None:
    """The offloader moves only buffers, which is how our own layers hold their weights."""
    for name, parameter in list(layer.named_parameters(recurse=False)):
        delattr(layer, name)
        layer.register_buffer(name, parameter.detach())
