"""Blocks whose weights wait in host memory. The device has two: the one that runs, and the next, which is arriving."""

from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from omni_backend.ops.device import CopyStream

ALIGNMENT = 256
Weights = Mapping[str, Tensor]


class OffloadedBlocks:
    def __init__(self, blocks: Iterable[Weights], device: torch.device) -> None:
        self._stream = CopyStream(device)
        self._host: list[Tensor] = []
        shapes = []
        for weights in blocks:
            self._host.append(self._stream.host_memory(sum(map(_room, weights.values()))))
            for name, view in _views(self._host[-1], weights).items():
                view.copy_(weights[name])
            shapes.append({name: x.to("meta") for name, x in weights.items()})
        self._slots = torch.empty(2, max(map(len, self._host)), dtype=torch.uint8, device=device)
        self._views = [[_views(slot, each) for each in shapes] for slot in self._slots]
        self._slot, self._arriving = 0, -1  # the slot that was filled last, and with which block

    def each(self, layers: range) -> Iterator[Weights]:
        """A block's weights are good until the next is asked for. After the last, the first comes for the next pass."""
        for layer, following in zip(layers, [*layers[1:], layers[0]], strict=True):
            if self._arriving != layer:
                self._fetch(layer)
            weights = self._views[self._slot][layer]
            self._stream.join()
            self._fetch(following)
            yield weights

    def _fetch(self, layer: int) -> None:
        self._slot, self._arriving, source = 1 - self._slot, layer, self._host[layer]
        self._stream.copy(self._slots[self._slot, : len(source)], source)


def _room(x: Tensor) -> int:
    return -(-x.nbytes // ALIGNMENT) * ALIGNMENT


def _views(memory: Tensor, like: Weights) -> dict[str, Tensor]:
    views, start = {}, 0
    for name, x in like.items():
        views[name] = memory[start : start + x.nbytes].view(x.dtype).view(x.shape)
        start += _room(x)
    return views
