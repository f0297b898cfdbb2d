"""Decodes an image in overlapping tiles, for a VAE that has no room to decode it whole."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

OVERLAP = 4  # a tile shares a quarter of its side with the next


def decode_in_tiles(decode: Callable[[Tensor], Tensor], latents: Tensor, axes: tuple[int, int], side: int) -> Tensor:
    """Tiles have at most `side` latents along each of `axes`. The pixels gather on the host."""
    sizes = [latents.shape[axis] for axis in axes]
    height, width = (min(side, size) for size in sizes)
    total = weights = torch.empty(0)
    for top, left in product(*(_starts(size, side) for size in sizes)):
        pixels = decode(latents.narrow(axes[0], top, height).narrow(axes[1], left, width)).cpu().float()
        scale = pixels.shape[-2] // height
        if not total.numel():
            weights = torch.zeros(scale * sizes[0], scale * sizes[1])
            total = torch.zeros(*pixels.shape[:-2], *weights.shape)
        place = ..., slice(scale * top, scale * (top + height)), slice(scale * left, scale * (left + width))
        weight = _ramp(scale * height)[:, None] * _ramp(scale * width)
        total[place] += pixels * weight
        weights[place] += weight
    return total.div_(weights)


def _starts(size: int, side: int) -> list[int]:
    return [*range(0, size - side, side - side // OVERLAP), max(size - side, 0)]


def _ramp(length: int) -> Tensor:
    """A tile counts least at its edges, where its convolutions have seen padding."""
    places = torch.arange(1.0, length + 1)
    return torch.minimum(places, places.flip(0)).square()
