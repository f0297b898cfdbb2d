"""Decodes an image in overlapping tiles, for a VAE that has no room to decode it whole."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

OVERLAP_DIVISOR = 4  # a tile shares a quarter of its side with the next


def decode_in_tiles(decode: Callable[[Tensor], Tensor], latents: Tensor, axes: tuple[int, int], side: int) -> Tensor:
    """Decodes tiles of at most `side` latents along the height and width `axes`, and blends them on the host."""
    height_axis, width_axis = axes
    height = latents.shape[height_axis]
    width = latents.shape[width_axis]
    tile_height = min(side, height)
    tile_width = min(side, width)
    total = torch.empty(0)
    total_weight = torch.empty(0)
    for top, left in product(_tile_starts(height, side), _tile_starts(width, side)):
        tile = latents.narrow(height_axis, top, tile_height).narrow(width_axis, left, tile_width)
        pixels = decode(tile).cpu().float()
        scale = pixels.shape[-2] // tile_height
        if not total.numel():  # the first tile shows the size of the result
            total_weight = torch.zeros(scale * height, scale * width)
            total = torch.zeros(*pixels.shape[:-2], *total_weight.shape)
        rows = slice(scale * top, scale * (top + tile_height))
        columns = slice(scale * left, scale * (left + tile_width))
        weight = _blend_weights(scale * tile_height)[:, None] * _blend_weights(scale * tile_width)
        total[..., rows, columns] += pixels * weight
        total_weight[rows, columns] += weight
    return total.div_(total_weight)


def _tile_starts(size: int, side: int) -> list[int]:
    last = max(size - side, 0)
    stride = side - side // OVERLAP_DIVISOR
    return [*range(0, last, stride), last]


def _blend_weights(length: int) -> Tensor:
    """Returns the weights along a tile's side. They are lowest at its edges, where convolutions see padding."""
    from_start = torch.arange(1.0, length + 1)
    return torch.minimum(from_start, from_start.flip(0)).square()
