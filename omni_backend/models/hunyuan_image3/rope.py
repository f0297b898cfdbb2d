"""HunyuanImage-3's two-dimensional RoPE. A position is a row and a column, which are equal for text."""

import torch
from torch import Tensor


def text_positions(indices: Tensor) -> Tensor:
    """Returns the positions of the tokens at these indices, as [tokens, 2]."""
    return indices[:, None].repeat(1, 2)


def grid_positions(start: int, height: int, width: int) -> Tensor:
    """Returns the positions of an image. It lies in the middle of those that as many text tokens would take."""
    tokens = height * width
    rows = start + (tokens - height) // 2 + torch.arange(height)
    columns = start + (tokens - width) // 2 + torch.arange(width)
    return torch.cartesian_prod(rows, columns)


def rope_angles(positions: Tensor, head_dim: int, theta: float) -> Tensor:
    """Returns [tokens, pairs]. The pairs of channels rotate with the row and with the column alternately."""
    frequencies = 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
    return positions.repeat(1, head_dim // 4) * frequencies
